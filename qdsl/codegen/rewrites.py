"""Rewrites of the graph that keep every bit."""

from collections.abc import Sequence
from dataclasses import fields, replace
from math import copysign, frexp

from qdsl.codegen.codecs import is_counted, rounds_without_codes
from qdsl.codegen.nodes import DecodeMinusZero, EncodePlusZero, Invert, OnePlusExp, Round
from qdsl.codegen.value_ranges import is_even, is_integer_within
from qdsl.codegen.variant import Variant
from qdsl.model.folding import fold_constants
from qdsl.model.graph import (
    Apply,
    Broadcast,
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
    Transpose,
    apply,
    broadcast,
    constant,
    rebuild,
)
from qdsl.model.grids import COLS, TENSOR, WHOLE, Block
from qdsl.model.numbers import Exponent, Float, Integer, Mode, Specials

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


def round_once(node: Node) -> Node:
    """Rounds `TYPE(v, MODE) + 0` once if it is stored in that type, after clearing what would round to -0."""
    match node:
        case Encode(
            type=Float(specials=Specials.NONE) as type, mode=Mode.EVEN, args=(Apply(op=Op.ADD) as total,)
        ):
            match total.args:
                case Round(args=(value,)) as cast, Constant(value=0) as zero if (
                    cast.type == type and _is_plus(zero)
                ):
                    test = Op.LESS if cast.mode is Mode.AWAY else Op.AT_MOST
                    vanishes = apply(test, apply(Op.ABS, value), replace(zero, value=type.smallest / 2))
                    return replace(node, args=(apply(Op.WHERE, vanishes, zero, value),), mode=cast.mode)
    return node


def _is_plus(zero: Constant) -> bool:
    return copysign(1, zero.value) > 0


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


def add_while_encoding(node: Node) -> Node:
    """Merges `rint` and a zero point into the rounding that encodes an unsigned integer."""
    match node:
        case Encode(args=(Apply(op=Op.ADD, args=terms),)) if is_counted(node.type, node.mode):
            for whole, zero in (terms, terms[::-1]):
                if isinstance(whole, Apply) and whole.op is Op.RINT and is_integer_within(zero, 1 << 17):
                    return EncodePlusZero(node.grid, (*whole.args, zero), node.type, label=node.label)
                if is_integer_within(whole, 1 << 17) and is_even(zero):
                    return EncodePlusZero(node.grid, (whole, zero), node.type, label=node.label)
    return node


def drop_zero_term(node: Node) -> Node:
    """Drops the `+ 0` before an integer's encoding, to which the sign of a zero means nothing."""
    match node:
        case Encode(type=Integer(), args=(Apply(op=Op.ADD, args=(value, Constant(value=0))),)):
            return replace(node, args=(value,)) if value.grid == node.args[0].grid else node
    return node


def decode_constant(node: Node) -> Node:
    """Reads a field that holds one positive integer as that number."""
    match node:
        case Decode(type=Integer() as type, args=(Encode(mode=Mode.EVEN, args=(source,)) as codes,)):
            source = source.args[0] if isinstance(source, Broadcast) else source
            if isinstance(source, Constant) and source.value in range(1, min(type.largest, 256) + 1):
                return broadcast(source, node.grid) if codes.type == type else node
    return node


def add_one_to_exp(node: Node) -> Node:
    """Merges the sum in a sigmoid into its `exp`."""
    match node:
        case Apply(op=Op.ADD, args=(Constant(value=1), power) | (power, Constant(value=1))):
            if isinstance(power, Apply) and power.op is Op.EXP:
                return OnePlusExp(node.grid, power.args, label=node.label)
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


def last_position(node: Node, variant: Variant) -> Node:
    """Turns the greatest `pos` of a block into a number, if no block is cut short."""
    match node:
        case Reduce(kind=Reduction.HIGHEST, args=(Position(period=period) as position,)):
            is_whole = node.grid.frame.shape(*variant.live)[COLS].multiple % period == 0
            if is_whole and position.grid.block.cols == 1 and node.grid.block == (1, period):
                return broadcast(constant(node.grid, period - 1.0), node.grid)
    return node


def reduce_rows_first(node: Node) -> Node:
    """Splits a reduction that goes along the rows and then down them into one for each axis."""
    if isinstance(node, Reduce) and node.kind in (Reduction.SUM, Reduction.PEAK):
        inner, outer = node.args[0].grid.block, node.grid.block
        if inner.rows < outer.rows and inner.cols < outer.cols:
            rows = Reduce(node.grid.per(Block(inner.rows, outer.cols)), node.args, node.kind)
            return replace(node, args=(rows,))
    return node


def reduce_before_transposing(node: Node) -> Node:
    """Takes a tensor's extreme from the untransposed values, so that both halves of a dual share it."""
    match node:
        case Reduce(kind=kind, args=(Transpose(args=(values,)),)):
            if node.grid.block == TENSOR and kind not in ORDERED:
                extreme = Reduce(values.grid.per(TENSOR), (values,), kind, label=node.label)
                return Transpose(node.grid, (extreme,))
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
    round_once,
    keep_codes,
    subtract_while_decoding,
    add_while_encoding,
    drop_zero_term,
    decode_constant,
    add_one_to_exp,
    slice_of_concat,
    first_position,
    reduce_rows_first,
    reduce_before_transposing,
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
