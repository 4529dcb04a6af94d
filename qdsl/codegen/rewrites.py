"""Rewrites of the graph that keep every bit."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from math import frexp, isfinite, ldexp

import numpy as np

from qdsl.codegen.codecs import rounds_without_codes
from qdsl.codegen.facts import is_integer_within
from qdsl.codegen.nodes import Invert, Less, Round
from qdsl.model.graph import (
    Apply,
    Constant,
    Decode,
    Encode,
    Node,
    Op,
    Position,
    Reduce,
    Reduction,
    apply,
    rebuild,
)
from qdsl.model.grids import WHOLE, Block
from qdsl.model.numbers import Exponent, Integer

ORDERED = Reduction.SUM, Reduction.PEAK

_FOLDS: dict[Op, Callable[..., float]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.truediv,
    Op.NEGATE: operator.neg,
    Op.POW2_FLOOR: lambda v: ldexp(0.5, frexp(v)[1]) if v else 0.0,
}


def fold_constants(node: Node) -> Node:
    values = [arg.value for arg in node.args if isinstance(arg, Constant) and isfinite(arg.value)]
    if isinstance(node, Apply) and node.op in _FOLDS and len(values) == len(node.args):
        with np.errstate(all="ignore"):
            result = float(_FOLDS[node.op](*map(np.float32, values)))
        if isfinite(result):
            return Constant(node.grid, (), result)
    return node


def multiply_by_exact_reciprocal(node: Node) -> Node:
    """A power of two from 2^-127 to 2^127 has an exact reciprocal, so both round the same real number."""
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
    """A cast whose code is not stored."""
    match node:
        case Decode(args=(Encode(type=type, mode=mode, args=(value,), label=""),)):
            if rounds_without_codes(type, mode):
                return Round(node.grid, (value,), type, mode, label=node.label)
    return node


def subtract_while_decoding(node: Node) -> Node:
    """Decoding an integer ends in a subtraction, which can take a zero point along."""
    match node:
        case Apply(op=Op.SUBTRACT, args=(Decode(type=Integer() as type, args=(codes,)), zero)):
            if type.bits <= 8 and is_integer_within(zero, 1024):
                return Less(node.grid, (codes, zero), type, label=node.label)
    return node


def first_position(node: Node) -> Node:
    match node:
        case Reduce(kind=Reduction.LOWEST, args=(Position(period=period),)):
            if WHOLE not in node.grid.block and period % node.grid.block.cols == 0:
                return Position(node.grid, (), period, label=node.label)
    return node


def reduce_rows_first(node: Node) -> Node:
    """Where order counts, each reduction runs along one axis."""
    if isinstance(node, Reduce) and node.kind in ORDERED:
        inner, outer = node.args[0].grid.block, node.grid.block
        if inner.rows < outer.rows and inner.cols < outer.cols:
            rows = Reduce(node.grid.per(Block(inner.rows, outer.cols)), node.args, node.kind)
            return replace(node, args=(rows,))
    return node


def reduce_something(node: Node) -> Node:
    if isinstance(node, Reduce) and node.grid == node.args[0].grid:
        return apply(Op.ABS, *node.args) if node.kind is Reduction.AMAX else node.args[0]
    return node


_REWRITES = (
    fold_constants,
    multiply_by_exact_reciprocal,
    drop_unit_factor,
    round_without_codes,
    subtract_while_decoding,
    first_position,
    reduce_rows_first,
    reduce_something,
)


def simplify(roots: Sequence[Node]) -> list[Node]:
    def rewrite(_: Node, node: Node) -> Node:
        for rule in _REWRITES:
            node = rule(node)
        return node

    return _share(rebuild(roots, rewrite))


def _share(roots: Sequence[Node]) -> list[Node]:
    """Computes equal subexpressions once."""
    seen: dict[tuple[object, ...], Node] = {}

    def first(_: Node, node: Node) -> Node:
        parts = (getattr(node, field.name) for field in fields(node) if field.name != "label")
        key = type(node), *(part.hex() if isinstance(part, float) else part for part in parts)
        return seen.setdefault(key, node)

    return rebuild(roots, first)
