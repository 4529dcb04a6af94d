"""Rewrites of the graph that keep every bit."""

from collections.abc import Sequence
from dataclasses import fields, replace
from math import frexp

from qdsl.codegen.codecs import rounds_without_codes
from qdsl.codegen.nodes import DecodeMinusZero, Invert, Round
from qdsl.codegen.value_ranges import is_integer_within
from qdsl.model.folding import fold_constants
from qdsl.model.graph import (
    Apply,
    Concat,
    Constant,
    Decode,
    Encode,
    Node,
    Op,
    Position,
    Reduce,
    Reduction,
    Reinterpret,
    Slice,
    apply,
    rebuild,
)
from qdsl.model.grids import WHOLE, Block
from qdsl.model.numbers import Exponent, Integer

ORDERED = Reduction.SUM, Reduction.PEAK, Reduction.SUM_IN_ORDER


def multiply_by_exact_reciprocal(node: Node) -> Node:
    """Turns a division by a power of two into a product. From 2^-127 to 2^127 the reciprocal is exact."""
    match node:
        case Apply(op=Op.DIVIDE, args=(a, Constant(value=value) as b)):
            if abs(frexp(value)[0]) == 0.5 and abs(value) >= Exponent.smallest:
                return replace(node, op=Op.MULTIPLY, args=(a, replace(b, value=1 / value)))
        case Apply(op=Op.DIVIDE, args=(a, Decode(type=Exponent()) as b)):
            codes = Invert(b.grid, b.args)
            inverse = replace(b, args=(codes,), label=b.label and f"{b.label}_inverse")
            return replace(node, op=Op.MULTIPLY, args=(a, inverse))
    return node


def drop_unit_factor(node: Node) -> Node:
    match node:
        case Apply(op=Op.MULTIPLY, args=(Constant(value=1), other) | (other, Constant(value=1))):
            return other
    return node


def round_without_codes(node: Node) -> Node:
    """Turns a cast whose code is not stored into a rounding that makes no code."""
    match node:
        case Decode(args=(Encode(type=type, mode=mode, args=(value,), label=""),)):
            if rounds_without_codes(type, mode):
                return Round(node.grid, (value,), type, mode, label=node.label)
    return node


def keep_codes(node: Node) -> Node:
    """Drops the way from codes to whole numbers and back, as in `value(e2m1, data)`."""
    match node:
        case Reinterpret(args=(Encode(type=Integer(signed=False) as type, args=(Decode() as number,)),)):
            if number.type == type:
                (codes,) = number.args
                return replace(node, args=(codes,)) if isinstance(codes, Encode) else codes
    return node


def subtract_while_decoding(node: Node) -> Node:
    """Merges a zero point into the subtraction that ends the decoding of an integer."""
    match node:
        case Apply(op=Op.SUBTRACT, args=(Decode(type=Integer() as type, args=(codes,)), zero)):
            if type.bits <= 8 and is_integer_within(zero, 1024):
                return DecodeMinusZero(node.grid, (codes, zero), type, label=node.label)
    return node


def slice_of_concat(node: Node) -> Node:
    """Gives a range what a stage yielded for the same range."""
    match node:
        case Slice(args=(Concat(args=parts),)):
            return next((part for part in parts if part.grid == node.grid), node)
    return node


def first_position(node: Node) -> Node:
    """Turns the least `pos` of a block into the block's own position."""
    match node:
        case Reduce(kind=Reduction.LOWEST, args=(Position(period=period),)):
            if WHOLE not in node.grid.block and period % node.grid.block.cols == 0:
                return Position(node.grid, (), period, label=node.label)
    return node


def reduce_rows_first(node: Node) -> Node:
    """Splits a reduction that goes along the rows and then down them into one for each axis."""
    if isinstance(node, Reduce) and node.kind in (Reduction.SUM, Reduction.PEAK):
        inner, outer = node.args[0].grid.block, node.grid.block
        if inner.rows < outer.rows and inner.cols < outer.cols:
            rows = Reduce(node.grid.per(Block(inner.rows, outer.cols)), node.args, node.kind)
            return replace(node, args=(rows,))
    return node


def drop_trivial_reduction(node: Node) -> Node:
    """Removes a reduction of single values."""
    if isinstance(node, Reduce) and node.grid == node.args[0].grid:
        return apply(Op.ABS, *node.args) if node.kind is Reduction.AMAX else node.args[0]
    return node


_REWRITES = (
    fold_constants,
    multiply_by_exact_reciprocal,
    drop_unit_factor,
    round_without_codes,
    keep_codes,
    subtract_while_decoding,
    slice_of_concat,
    first_position,
    reduce_rows_first,
    drop_trivial_reduction,
)


def simplify(roots: Sequence[Node]) -> list[Node]:
    """The roots after every rewrite."""

    def rewrite(_: Node, node: Node) -> Node:
        for rule in _REWRITES:
            node = rule(node)
        return node

    return _share(rebuild(roots, rewrite))


def _share(roots: Sequence[Node]) -> list[Node]:
    """The roots with equal subexpressions merged."""
    seen: dict[tuple[object, ...], Node] = {}

    def first(_: Node, node: Node) -> Node:
        parts = (getattr(node, field.name) for field in fields(node) if field.name != "label")
        key = type(node), *(part.hex() if isinstance(part, float) else part for part in parts)
        return seen.setdefault(key, node)

    return rebuild(roots, first)
