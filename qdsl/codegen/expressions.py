"""Spells the nodes that work cell by cell. Both paths use it."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from qdsl.codegen.addressing import Addressing
from qdsl.codegen.facts import integer_bound
from qdsl.codegen.index import Index, greater, symbol, total
from qdsl.codegen.nodes import Gather, Invert, Join, Less, Ordinal, Read, Round, Scale, Tabulate
from qdsl.codegen.places import Place
from qdsl.codegen.scope import Scope
from qdsl.codegen.templates import literal
from qdsl.model import graph
from qdsl.model.calls import SEED, Stacking
from qdsl.model.graph import Node, Op
from qdsl.model.grids import COLS
from qdsl.model.numbers import Mode

CHOICE, EITHER, BOTH, BITWISE, COMPARISON, SUM, PRODUCT, ATOM = range(8)


class Text(NamedTuple):
    """A C expression, and how tightly it binds."""

    text: str
    rank: int = ATOM

    def __str__(self) -> str:
        return self.text

    def within(self, rank: int) -> str:
        return self.text if self.rank >= rank else f"({self.text})"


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
    Op.RINT: "round_even",
    Op.FLOOR: "round_down",
    Op.CEIL: "round_up",
    Op.TRUNC: "round_zero",
    Op.MIN: "minimum",
    Op.MAX: "maximum",
    Op.POW2_FLOOR: "pow2_floor",
    Op.POW2_CEIL: "pow2_ceil",
}


def call(function: str, *args: object) -> Text:
    return Text(f"{function}({', '.join(map(str, args))})")


def guarded(conditions: Sequence[str], value: Text, otherwise: str) -> Text:
    return (
        Text(f"{' && '.join(conditions)} ? {value.within(EITHER)} : {otherwise}", CHOICE)
        if conditions
        else value
    )


def bit_slice(codes: Text, low: int, bits: int, width: int) -> Text:
    """The bits of a plane, from codes that are `width` wide."""
    if low >= width:
        return Text("0u")
    shifted = Text(f"{codes.within(ATOM)} >> {low}", BITWISE) if low else codes
    return (
        Text(f"{shifted.within(BITWISE)} & {(1 << bits) - 1:#x}", BITWISE) if low + bits < width else shifted
    )


def spell(node: Node, args: Sequence[Text], place: Place, scope: Scope) -> Text:
    """The node's value at a place, given those of its operands."""
    codecs = scope.unit.codecs
    match node:
        case graph.Constant(value=value):
            return Text(literal(value))
        case graph.Extent(axis=axis):
            return call("float", node.grid.frame.shape(*scope.live)[axis])
        case graph.Position(period=period):
            first = place.cell(node.grid)[COLS] * node.grid.block.cols
            return call("float", f"u32({first % period})")
        case graph.Input(name=name):
            return call("as_float", scope.number(name))
        case graph.Apply(op=op):
            return _operation(op, args)
        case graph.Encode(type=type, mode=mode):
            random = [_random(node, place, scope)] if mode is Mode.STOCHASTIC else []
            is_whole = integer_bound(node.args[0]) is not None
            return call(codecs.encoder(type, mode, is_whole), *args, *random)
        case graph.Decode(type=type):
            return call(codecs.decoder(type), *args)
        case graph.Broadcast() | graph.Transpose():
            return args[0]
        case graph.Resize(args=(source,)):
            return guarded(place.inside(source.grid, source.grid.shape(*scope.live)), args[0], "0.0f")
        case graph.Lookup():
            return _lookup(node, args, scope)
        case Round(type=type, mode=mode):
            return call(codecs.rounder(type, mode), *args)
        case Less(type=type):
            return _operation(Op.SUBTRACT, [call(codecs.decoder(type), args[0]), args[1]])
        case Tabulate(element=element, type=type):
            scaled = _operation(Op.MULTIPLY, [call(codecs.decoder(element), args[0]), args[1]])
            return call(codecs.encoder(type, Mode.EVEN), scaled)
        case Scale(element=element, type=type):
            steps = _operation(Op.SUBTRACT, [call(codecs.decoder(element), args[0]), args[1]])
            return call(codecs.encoder(type, Mode.EVEN), _operation(Op.MULTIPLY, [steps, args[2]]))
        case Invert():
            return call("invert_exponent", *args)
        case Join(lows=lows, bits=bits):
            planes = " | ".join(
                arg.within(ATOM) + f" << {low}" * bool(low) for arg, low in zip(args, lows, strict=True)
            )
            return Text(f"({planes}) & {(1 << bits) - 1:#x}", BITWISE)
        case Read(at=at):
            return guarded(place.inside(at.grid, at.extent), _read(at, place, scope), "0u")
        case Ordinal(source=source, block=block):
            height, width = place.window(source, block, scope.live)[1]
            return call("clamp_index", *args, height * width)
        case Gather():
            return _gather(node, symbol(args[0].within(ATOM)), place, scope)
    raise AssertionError(f"{node} was not lowered")


def _operation(op: Op, args: Sequence[Text]) -> Text:
    if op is Op.WHERE:
        return guarded([args[0].within(EITHER)], args[1], args[2].text)
    if op is Op.NEGATE:
        return Text(f"-({args[0]})" if args[0].text.startswith("-") else f"-{args[0].within(ATOM)}")
    if op in _FUNCTIONS:
        return call(_FUNCTIONS[op], *args)
    sign, rank = _INFIX[op]
    return Text(f"{args[0].within(rank)} {sign} {args[1].within(rank + 1)}", rank)


def _random(node: graph.Encode, place: Place, scope: Scope) -> Text:
    if scope.unit.variant.seed_by_value:
        seed = scope.number(SEED)
    else:
        seed = f"read_seed({scope.pointer(scope.unit.memory.shared_by_all(SEED))})"
    if scope.unit.variant.stacking is not Stacking.SINGLE:
        seed += " + matrix * 0x9e3779b97f4a7c15"  # each matrix has bits of its own
    return call("random_bits", seed, f"{node.salt:#x}", *place.cell(node.grid))


def read_code(pointer: str, bits: int, alignment: int, offset: Index) -> Text:
    """`alignment` and `offset` are in bits."""
    if bits % 8 or alignment % 8:
        return call(f"read_bits<{bits}>", pointer, offset)
    return call(f"read_bytes<{bits // 8}, {gcd(bits, alignment) // 8}>", f"{pointer} + {offset // 8}")


def _read(at: Addressing, place: Place, scope: Scope) -> Text:
    return read_code(scope.pointer(at.buffer), at.bits, at.code_alignment, at.offset(place.cell(at.grid)))


def _lookup(node: graph.Lookup, args: Sequence[Text], scope: Scope) -> Text:
    array = node.array
    number = total(
        symbol(call("clamp_index", arg, size).text) * prod(array.shape[axis + 1 :])
        for axis, (arg, size) in enumerate(zip(args, array.shape, strict=True))
    )
    if array.values is not None:
        return Text(f"{scope.unit.constant(array)}[{number}]")
    buffer, bits = scope.unit.memory.shared_by_all(array.name), array.type.bits
    code = read_code(scope.pointer(buffer), bits, 8 * buffer.alignment, number * bits)
    return call(scope.unit.codecs.decoder(array.type), code)


def _gather(node: Gather, number: Index, place: Place, scope: Scope) -> Text:
    ordinal, source = node.args
    assert isinstance(ordinal, Ordinal)
    (top, left), (height, width) = place.window(source.grid, ordinal.block, scope.live)
    width = greater(width, 1)
    cell = (top, left + number) if height == 1 else (top + number // width, left + number % width)
    there = Place.of_cell(source.grid, cell)

    def value(node: Node) -> Text:
        return spell(node, [value(arg) for arg in node.args], there, scope)

    if scope.unit.variant.may_be_empty:
        return guarded(there.inside(source.grid, source.grid.shape(*scope.live)), value(source), "0.0f")
    return value(source)
