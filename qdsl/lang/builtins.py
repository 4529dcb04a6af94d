"""The names that every spec starts with: functions, types, modes and blocks."""

from functools import partial

from qdsl.lang import limits
from qdsl.lang.context import MODES, NAMED_BLOCKS, Context, keyword_first, mode_of
from qdsl.lang.diagnostics import Problem, Span
from qdsl.lang.values import BuiltIn, Operand, Value
from qdsl.model.graph import (
    Butterfly,
    Constant,
    Count,
    Decode,
    Encode,
    IsGiven,
    Node,
    Op,
    Pick,
    Position,
    Reduce,
    Reduction,
    Reinterpret,
    Slice,
)
from qdsl.model.grids import ELEMENT, TENSOR, Block, Grid
from qdsl.model.layouts import LINEAR
from qdsl.model.numbers import TYPES, Integer, Mode, Number


def _apply(op: Op, context: Context, _: Span, *operands: Operand) -> Node:
    return context.nodes.apply(op, *(operand.node() for operand in operands))


def _where(context: Context, _: Span, condition: Operand, a: Operand, b: Operand) -> Node:
    return context.nodes.apply(Op.WHERE, condition.condition(), a.node(), b.node())


def _given(context: Context, _: Span, field: Operand) -> Node:
    node = field.node()
    while isinstance(node, Slice):  # of a field outside the range
        node = node.args[0]
    match node:
        case Decode(args=(Encode(label=name),)) if name:
            flag = context.nodes.share(IsGiven(context.nodes.grid(TENSOR), (), 0.0, name))
            return context.nodes.apply(Op.UNEQUAL, flag, context.nodes.constant(0))
    raise Problem(field.at, "'given' takes a field", "name an earlier one")


def _clamp(context: Context, _: Span, v: Operand, low: Operand, high: Operand) -> Node:
    return context.nodes.apply(Op.MIN, context.nodes.apply(Op.MAX, v.node(), low.node()), high.node())


def _largest(context: Context, _: Span, type: Operand) -> Node:
    return context.nodes.constant(type.type().largest)


def _gathered(context: Context, at: Span, node: Node) -> Grid:
    """The grid of a reduction of the node."""
    if context.block is None:
        hint = "reduce in a field or a let that says over what, as in: per 1x32"
        raise Problem(at, f"'{at.text}' reduces, but '{context.name}' has no block", hint)
    block = node.grid.block.coarsest(context.known_block())
    if block == node.grid.block:
        hint = f"its argument has one value in each {context.block} block of '{context.name}'"
        context.nodes.remarks[at] = Problem(at, f"'{at.text}' gathers nothing", hint)
    return context.nodes.grid(block)


def _reduce(kind: Reduction, context: Context, at: Span, v: Operand) -> Node:
    node, nodes = v.node(), context.nodes
    grid = _gathered(context, at, node)
    if grid != node.grid:
        return nodes.share(Reduce(grid, (node,), kind))
    if kind is Reduction.SUM_IN_ORDER:
        return nodes.apply(Op.ADD, node, nodes.constant(0))
    return nodes.apply(Op.ABS, node) if kind is Reduction.AMAX else node


def _mean(context: Context, at: Span, v: Operand) -> Node:
    node, total = v.node(), _reduce(Reduction.SUM, context, at, v)
    if total is node:
        return node
    return context.nodes.apply(Op.DIVIDE, total, context.nodes.share(Count(total.grid, (), node.grid.block)))


def _argmin(_: Context, at: Span, v: Operand) -> Node:
    raise Problem(at, "'argmin' needs something to count", "write argmin(EXPR for i in range(N))")


def _hadamard(context: Context, _: Span, v: Operand, n: Operand) -> Node:
    order = n.integer("the order of 'hadamard'", 1, limits.BLOCK_SIDE)
    if order & (order - 1):
        raise Problem(n.at, f"the order of 'hadamard' cannot be {order}", "use a power of two")
    node = context.nodes.broadcast(v.node(), ELEMENT)
    for level in range(order.bit_length() - 1):
        node = context.nodes.share(Butterfly(node.grid, (node,), 1 << level))
    return node


def _position(context: Context, _: Span, n: Operand) -> Node:
    period = n.integer("the period of 'pos'", 1, limits.BLOCK_SIDE)
    return context.nodes.share(Position(context.nodes.grid(ELEMENT), (), period))


def _pick(context: Context, _: Span, v: Operand, i: Operand, around: Operand) -> Node:
    if isinstance(keyword_first(around, "a block").value, Constant):
        around = Operand(around.at, Block(1, around.integer("a block's side", 1, limits.BLOCK_SIDE)))
    block, index = context.blocks.add(around), i.node()
    return context.nodes.share(
        Pick(context.nodes.grid(index.grid.block.finest(block)), (v.node(), index), block)
    )


def cast(type: Number, context: Context, v: Operand, rounding: Operand | None = None) -> Node:
    codes = _encode(type, context, v, rounding)
    return context.nodes.share(Decode(codes.grid, (codes,), type))


def _encode(type: Number, context: Context, v: Operand, rounding: Operand | None) -> Node:
    mode, node = mode_of(rounding, type), v.node()
    salt = context.cast_salt((rounding or v).at, mode)
    return context.nodes.share(Encode(node.grid, (node,), type, mode, salt))


def _code(context: Context, at: Span, type: Operand, v: Operand, rounding: Operand | None = None) -> Node:
    unsigned = _unsigned(at, type)
    return _read_as(unsigned, context, _encode(type.type(), context, v, rounding))


def _value(context: Context, at: Span, type: Operand, c: Operand) -> Node:
    node, unsigned = c.node(), _unsigned(at, type)
    return _read_as(
        type.type(), context, context.nodes.share(Encode(node.grid, (node,), unsigned, Mode.ZERO))
    )


def _unsigned(at: Span, type: Operand) -> Integer:
    """The unsigned type that has another's codes as its values."""
    bits = type.type().bits
    if bits > limits.CODE_BITS:
        hint = f"the limit is {limits.CODE_BITS}"
        raise Problem(type.at, f"'{at.text}' cannot take '{type.type()}', which has {bits} bits", hint)
    return Integer(f"u{bits}", bits, signed=False)


def _read_as(type: Number, context: Context, codes: Node) -> Node:
    same_bits = context.nodes.share(Reinterpret(codes.grid, (codes,)))
    return context.nodes.share(Decode(codes.grid, (same_bits,), type))


_UNARY = Op.ABS, Op.SQRT, Op.EXP, Op.LOG2, Op.RINT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.POW2_FLOOR, Op.POW2_CEIL
_FUNCTIONS = (
    *(BuiltIn(f"{op}(v)", partial(_apply, op)) for op in _UNARY),
    *(BuiltIn(f"{op}(a, b)", partial(_apply, op)) for op in (Op.MIN, Op.MAX)),
    *(BuiltIn(f"{kind}(v)", partial(_reduce, kind)) for kind in Reduction),
    BuiltIn("mean(v)", _mean),
    BuiltIn("argmin(EXPR for NAME in range(N))", _argmin),
    BuiltIn("code(TYPE, v) or code(TYPE, v, MODE)", _code),
    BuiltIn("value(TYPE, c)", _value),
    BuiltIn("where(c, a, b)", _where),
    BuiltIn("given(FIELD)", _given),
    BuiltIn("clamp(v, lo, hi)", _clamp),
    BuiltIn("largest(TYPE)", _largest),
    BuiltIn("hadamard(v, n)", _hadamard),
    BuiltIn("pos(n)", _position),
    BuiltIn("pick(v, i, BLOCK)", _pick),
)
FUNCTIONS = {function.usage.partition("(")[0]: function for function in _FUNCTIONS}
BUILT_IN: dict[str, Value] = {**FUNCTIONS, **TYPES, **MODES, **NAMED_BLOCKS, "linear": LINEAR}
