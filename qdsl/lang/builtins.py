"""The names that every spec starts with: functions, types, modes and blocks."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from qdsl.lang import limits
from qdsl.lang.diagnostics import Problem, Span, Undecided
from qdsl.lang.site import MODES, NAMED_BLOCKS, Site, mode_of
from qdsl.lang.values import BuiltIn, Operand, Unknown
from qdsl.model.graph import Butterfly, Decode, Encode, Node, Op, Pick, Position, Reduce, Reduction
from qdsl.model.grids import ELEMENT
from qdsl.model.layouts import LINEAR
from qdsl.model.numbers import TYPES, Number

if TYPE_CHECKING:
    from qdsl.lang.values import Value


def _apply(op: Op, site: Site, _: Span, *operands: Operand) -> Node:
    return site.nodes.apply(op, *(operand.node() for operand in operands))


def _where(site: Site, _: Span, condition: Operand, a: Operand, b: Operand) -> Node:
    return site.nodes.apply(Op.WHERE, condition.condition(), a.node(), b.node())


def _clamp(site: Site, _: Span, v: Operand, low: Operand, high: Operand) -> Node:
    return site.nodes.apply(Op.MIN, site.nodes.apply(Op.MAX, v.node(), low.node()), high.node())


def _largest(site: Site, _: Span, type: Operand) -> Node:
    return site.nodes.constant(type.type().largest)


def _reduce(kind: Reduction, site: Site, at: Span, v: Operand) -> Node:
    node = v.node()
    if isinstance(site.block, Unknown):
        raise Undecided
    if site.block is None:
        hint = "reduce in a field or a let that says over what, as in: per 1x32"
        raise Problem(at, f"'{kind}' reduces, but '{site.name}' has no block", hint)
    block = node.grid.block.coarsest(site.block)
    if block == node.grid.block:
        return site.nodes.apply(Op.ABS, node) if kind is Reduction.AMAX else node
    return site.nodes.share(Reduce(site.nodes.grid(block), (node,), kind))


def _hadamard(site: Site, _: Span, v: Operand, n: Operand) -> Node:
    order = n.integer("the order of 'hadamard'", 1, limits.BLOCK_SIDE)
    if order & (order - 1):
        raise Problem(n.at, f"the order of 'hadamard' cannot be {order}", "use a power of two")
    node = site.nodes.broadcast(v.node(), ELEMENT)
    for level in range(order.bit_length() - 1):
        node = site.nodes.share(Butterfly(node.grid, (node,), 1 << level))
    return node


def _position(site: Site, _: Span, n: Operand) -> Node:
    period = n.integer("the period of 'pos'", 1, limits.BLOCK_SIDE)
    return site.nodes.share(Position(site.nodes.grid(ELEMENT), (), period))


def _pick(site: Site, _: Span, v: Operand, i: Operand, around: Operand) -> Node:
    block, index = site.blocks.add(around), i.node()
    return site.nodes.share(Pick(site.nodes.grid(index.grid.block.finest(block)), (v.node(), index), block))


def cast(type: Number, site: Site, v: Operand, rounding: Operand | None = None) -> Node:
    mode, node = mode_of(rounding, type), v.node()
    codes = site.nodes.share(Encode(node.grid, (node,), type, mode, site.cast_salt(mode)))
    return site.nodes.share(Decode(node.grid, (codes,), type))


_UNARY = (Op.ABS, Op.SQRT, Op.EXP, Op.RINT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.POW2_FLOOR, Op.POW2_CEIL)
_FUNCTIONS = (
    *(BuiltIn(f"{op}(v)", partial(_apply, op)) for op in _UNARY),
    *(BuiltIn(f"{op}(a, b)", partial(_apply, op)) for op in (Op.MIN, Op.MAX)),
    *(BuiltIn(f"{kind}(v)", partial(_reduce, kind)) for kind in Reduction),
    BuiltIn("where(c, a, b)", _where),
    BuiltIn("clamp(v, lo, hi)", _clamp),
    BuiltIn("largest(TYPE)", _largest),
    BuiltIn("hadamard(v, n)", _hadamard),
    BuiltIn("pos(n)", _position),
    BuiltIn("pick(v, i, BLOCK)", _pick),
)
FUNCTIONS = {function.usage.partition("(")[0]: function for function in _FUNCTIONS}
BUILT_IN: dict[str, Value] = {**FUNCTIONS, **TYPES, **MODES, **NAMED_BLOCKS, "linear": LINEAR}
