"""The C expression of each node that works cell by cell, for the tiled and the general path alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import gcd, prod

from qdsl.codegen import ir
from qdsl.codegen.addressing import Addressing
from qdsl.codegen.builder import Builder
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.index import Index, greater, index, lesser, symbol, total
from qdsl.codegen.nodes import (
    CountingOrdinal,
    CoveringOrdinal,
    DecodeMinusZero,
    EncodePlusZero,
    Gather,
    HalfWord,
    Invert,
    Join,
    LaunchedTurn,
    MultiplyAdd,
    OnePlusExp,
    Ordinal,
    Read,
    Round,
    Widen,
)
from qdsl.codegen.text import (
    ATOM,
    BITWISE,
    BOTH,
    COMPARISON,
    EITHER,
    PRODUCT,
    SUM,
    Expression,
    Text,
    bit_slice,
    call,
    guarded,
    literal,
)
from qdsl.codegen.value_ranges import is_even
from qdsl.model import graph
from qdsl.model.calls import SEED, Stacking
from qdsl.model.graph import Node, Op
from qdsl.model.grids import COLS, ROWS
from qdsl.model.numbers import Mode

_INFIX = {
    Op.OR: ("||", EITHER),
    Op.AND: ("&&", BOTH),
    **{op: (op.value, COMPARISON) for op in Op if op.value in ("==", "!=", "<", "<=", ">", ">=")},
    **{op: (op.value, SUM) for op in (Op.ADD, Op.SUBTRACT)},
    **{op: (op.value, PRODUCT) for op in (Op.MULTIPLY, Op.DIVIDE)},
}

_FUNCTIONS = {
    Op.ABS: "magnitude",
    Op.SQRT: "square_root",
    Op.EXP: "exponential",
    Op.LOG2: "logarithm2",
    Op.RINT: "round_even",
    Op.FLOOR: "round_down",
    Op.CEIL: "round_up",
    Op.TRUNC: "round_zero",
    Op.MIN: "minimum",
    Op.MAX: "maximum",
    Op.POW2_FLOOR: "pow2_floor",
    Op.POW2_CEIL: "pow2_ceil",
}


def spell(node: Node, args: Sequence[Text], place: Coordinates, builder: Builder) -> Text:
    """The node's value at a place, given those of its operands."""
    codecs = builder.codecs
    match node:
        case graph.Constant(value=value):
            return Text(literal(value))
        case graph.Extent(axis=axis):
            return call("float", node.grid.frame.shape(*builder.live)[axis])
        case graph.Position(period=period):
            first = place.cell(node.grid)[COLS] * node.grid.block.cols
            return call("float", f"u32({first % period})")
        case graph.Count(cell=cell):
            height, width = place.window(node.grid.per(cell), node.grid.block, builder.live)[1]
            return call("float", height * width)
        case LaunchedTurn(repeat=repeat):
            builder.needs(repeat.counter)
            return call("float", repeat.counter)
        case graph.Input(name=name):
            return call("as_float", builder.number(name))
        case graph.Apply(op=op):
            return _operation(op, args)
        case OnePlusExp():
            return call("one_plus_exponential", *args)
        case EncodePlusZero(type=type):
            return call(f"at_most<{type.largest}>", count(node, args))
        case graph.Encode(type=type, mode=mode):
            random = [random_bits(node, place, builder)] if mode is Mode.STOCHASTIC else []
            return call(codecs.encoder(type, mode), *args, *random)
        case graph.Decode(type=type):
            return call(codecs.decoder(type), *args)
        case graph.Broadcast() | graph.Transpose() | graph.Reinterpret():
            return args[0]
        case graph.Resize(args=(source,)):
            return guarded(place.inside(source.grid, source.grid.shape(*builder.live)), args[0], "0.0f")
        case graph.Lookup():
            return _lookup(node, args, builder)
        case Round(type=type, mode=mode):
            return call(codecs.rounder(type, mode), *args)
        case DecodeMinusZero(type=type):
            return call(f"integer_minus<{type.lowest}>", *args)
        case Widen():
            return call("float", f"i64(u64({args[1]}) << 32 | {args[0].within(ATOM)})")
        case MultiplyAdd():
            return call("fused", *args)
        case Invert():
            return call("invert_exponent", *args)
        case Join(lows=lows, bits=bits):
            planes = " | ".join(
                arg.within(ATOM) + f" << {low}" * bool(low) for arg, low in zip(args, lows, strict=True)
            )
            return Text(f"({planes}) & {(1 << bits) - 1:#x}", BITWISE)
        case HalfWord(is_high=is_high):
            return bit_slice(args[0], 16 * is_high, 16, 32)
        case graph.HasRow():
            place = builder.with_slot(place)
            return call("float", f"{place.slot} < {place.slots}")
        case Read(at=at):
            place = builder.with_slot(place) if at.mapped else place
            return guarded(place.in_memory(at), _read(at, place, builder), "0u")
        case CountingOrdinal():
            return Text(f"({_counted(node, place)})")
        case CoveringOrdinal(source=source):
            return Text(f"({lesser(place.cell(source)[COLS], source.shape(*builder.live)[COLS] - 1)})")
        case Ordinal(source=source, block=block):
            height, width = place.window(source, block, builder.live)[1]
            return call("clamp_index", *args, height * width)
        case Gather(args=(CountingOrdinal() as ordinal, _)):
            return _gather(node, _counted(ordinal, place), place, builder)
        case Gather():
            return _gather(node, symbol(args[0].within(ATOM)), place, builder)
    raise AssertionError(f"{node} was not lowered")


def count(node: graph.Encode, args: Sequence[Text]) -> Text:
    """The code of a node that `is_counted`, before it saturates at the type's largest."""
    if not isinstance(node, EncodePlusZero):
        return call("count_from_even", *args, "0.0f")
    return call("count_from_even" if is_even(node.args[1]) else "count_from", *args)


def _operation(op: Op, args: Sequence[Text]) -> Text:
    if op is Op.WHERE:
        return guarded([args[0].within(EITHER)], args[1], args[2].text)
    if op is Op.NEGATE:
        return Text(f"-({args[0]})" if args[0].text.startswith("-") else f"-{args[0].within(ATOM)}")
    if op in _FUNCTIONS:
        return call(_FUNCTIONS[op], *args)
    sign, rank = _INFIX[op]
    return Text(f"{args[0].within(rank)} {sign} {args[1].within(rank + 1)}", rank)


def random_bits(node: graph.Encode, place: Coordinates, builder: Builder) -> Text:
    """The bits with which a cell is rounded stochastically."""
    if builder.unit.variant.seed_by_value:
        seed = builder.number(SEED)
    else:
        seed = f"read_seed({builder.pointer(builder.unit.buffers.shared_by_all(SEED))})"
    if builder.unit.variant.stacking is not Stacking.SINGLE:
        seed += " + matrix * 0x9e3779b97f4a7c15"  # each matrix has bits of its own
    return call("random_bits", seed, f"{node.salt:#x}", *place.cell(node.grid))


@contextmanager
def each_turn(builder: Builder, loop: graph.Loop) -> Iterator[Text]:
    """Emits a loop of the language around what is emitted meanwhile, and gives the number of its turn.

    The compiler may not unroll it, so the time to build it does not depend on its turns.
    """
    counter = builder.fresh("turn")
    with builder.inside(ir.For("u32", counter, 0, [f"{counter} < {loop.turns}"], unroll=1)):
        yield call("float", counter)


def read_partial(builder: Builder, at: Addressing) -> Text:
    """Number `n` of the partial results that an earlier pass has left."""
    return call("as_float", read_code(builder.pointer(at.buffer), 32, 32, symbol("n") * 32))


def across_32_lanes(kind: graph.Reduction, value: Expression) -> Text:
    """A reduction over 32 lanes, which every target's warp has. Each of them gets the result."""
    return call(f"across<{kind.name}, 1, 2, 4, 8, 16>", value)


def read_code(pointer: str, bits: int, alignment: int, offset: Index) -> Text:
    """One code from global memory. `alignment` and `offset` are in bits."""
    if bits % 8 or alignment % 8:
        return call(f"read_bits<{bits}>", pointer, offset)
    return call(f"read_bytes<{bits // 8}, {gcd(bits, alignment) // 8}>", f"{pointer} + {offset // 8}")


def _read(at: Addressing, place: Coordinates, builder: Builder) -> Text:
    return read_code(builder.pointer(at.buffer), at.bits, at.code_alignment, at.offset(place.stored_cell(at)))


def _lookup(node: graph.Lookup, args: Sequence[Text], builder: Builder) -> Text:
    array, buffers = node.array, builder.unit.buffers
    shape = buffers.table_shape(array) if array.is_input else list(map(index, array.shape))
    number = total(
        symbol(call("clamp_index", arg, size).text) * prod(shape[axis + 1 :], start=index(1))
        for axis, (arg, size) in enumerate(zip(args, shape, strict=True))
    )
    if array.values is not None:
        return Text(f"{builder.unit.constant(array)}[{number}]")
    buffer, bits = buffers.shared_by_all(array.name), array.type.bits
    builder.needs(*(size for size in shape if size.constant is None))
    code = read_code(builder.pointer(buffer), bits, 8 * buffer.alignment, number * bits)
    return call(builder.codecs.decoder(array.type), code)


def _counted(node: CountingOrdinal, place: Coordinates) -> Index:
    return place.cell(node.grid)[COLS] % node.period + node.first


def _gather(node: Gather, number: Index, place: Coordinates, builder: Builder) -> Text:
    ordinal, source = node.args
    assert isinstance(ordinal, Ordinal)
    (top, left), (height, width) = place.window(source.grid, ordinal.block, builder.live)
    width = greater(width, 1)
    cell = (top, left + number) if height == 1 else (top + number // width, left + number % width)
    there = Coordinates.of_cell(source.grid, cell)
    if height == 1 and not source.grid.frame.flipped:  # it is in the same row
        is_whole = isinstance(ordinal, CountingOrdinal)  # and so is its block
        there = replace(there, bounds=(place.bounds[ROWS], (place if is_whole else there).bounds[COLS]))

    def value(node: Node) -> Text:
        return spell(node, [value(arg) for arg in node.args], there, builder)

    if builder.unit.variant.may_be_empty:
        return guarded(there.inside(source.grid, source.grid.shape(*builder.live)), value(source), "0.0f")
    return value(source)
