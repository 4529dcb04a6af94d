"""Decoding that works on loaded words, where that beats taking each code out first.

A GEMM's 4-bit weights go further, straight to the pairs of 16-bit codes that tensor cores multiply.
"""

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.codecs import Codecs, group_size
from qdsl.codegen.layout import Fragment, Order, log2
from qdsl.codegen.nodes import DecodeMinusZero, DequantByTable, DequantInt4, Read, name_of
from qdsl.codegen.text import Text, call
from qdsl.codegen.tiled.access import analyse
from qdsl.codegen.value_ranges import is_integer_within
from qdsl.codegen.values import Value, Words, array, define, pack, run_of
from qdsl.model.graph import Apply, Constant, Decode, Encode, Node, Op, Resize
from qdsl.model.grids import COLS, TENSOR
from qdsl.model.numbers import F16, Float, Integer, Number, Specials, Table

_NO_ZERO = Value(Order(), lambda _: Text("0.0f"))
_WORD_BITS = 3  # that number the 4-bit codes of a word


def as_weights(codes: Node, codecs: Codecs) -> Node:
    """A GEMM's 16-bit weights as one node, if they are stored 4-bit codes times a scale."""
    assert isinstance(codes, Encode)
    value = codes.args[0].args[0] if isinstance(codes.args[0], Resize) else codes.args[0]
    if not (isinstance(value, Apply) and value.op is Op.MULTIPLY):
        return codes
    element, scale = value.args
    match element:
        case Decode(type=Float(bits=4, signed=True, specials=Specials.NONE) as type, args=(Read() as read,)):
            if not codecs.unpacker(type):
                return DequantByTable(codes.grid, (read, scale), type, codes.type)
        case Decode(type=Integer(bits=4) as integer) | DecodeMinusZero(type=Integer(bits=4) as integer):
            stored, zero, *_ = *element.args, Constant(codes.grid.per(TENSOR), (), 0.0)
            is_short = isinstance(scale, Decode) and scale.type in (codes.type, F16)
            if (
                codecs.has_halves
                and is_short
                and is_integer_within(zero, 16)
                and _pairs_up(stored, zero, scale)
            ):
                return DequantInt4(codes.grid, (stored, zero, scale), integer, codes.type)
    return codes


def _pairs_up(stored: Node, *others: Node) -> bool:
    """Whether a word's codes i and i + 4 are of one row, and share the other values."""
    word = analyse(stored.at, written=False).vector(4) if isinstance(stored, Read) else ()
    return len(word) == 3 and word[2].axis == COLS and not any(word[2].changes(n.grid) for n in others)


def unpack(builder: Builder, fragment: Fragment, node: Node, loaded: Words, *others: Value) -> Value | None:
    """The node's value from its first argument's words and the others' values, if there is a short way."""
    name, other = name_of(node), others[0] if others else _NO_ZERO
    match node:
        case DequantByTable() if loaded.vector_bits >= _WORD_BITS:
            return _from_palettes(builder, node, loaded, other)
        case DequantInt4() if loaded.vector_bits >= _WORD_BITS:
            return _in_pairs(builder, fragment, node, loaded, *others)
        case Decode(type=Integer() as type) | DecodeMinusZero(type=type) if type.bits <= 8:
            order = fragment.among({*loaded.order.bits, *other.order.bits})
            value = call(f"extract_integer<{type.bits}, {type.lowest}>", *loaded.slot(order), other.at(order))
            return define(builder, name, order, lambda _: value)
        case Decode(type=Table() as type) if type.bits <= 5:
            return _from_lanes(builder, name, type, loaded)
        case Decode(type=type):
            return _natively(builder, name, type, loaded)
    return None


def _natively(builder: Builder, name: str, type: Number, loaded: Words) -> Value | None:
    """The values by the target's instruction, a group at a time."""
    unpacker, group = builder.codecs.unpacker(type), group_size(type)
    if not unpacker or 1 << loaded.vector_bits < group:
        return None
    loop, name = loaded.order.split(log2(group))[1], builder.fresh(name)
    unpacking = call(unpacker, loaded.extract(loop, log2(group)), run_of(name, loop, group))
    builder.emit(ir.DefineArray("float", name, (loaded.order.size,)))
    builder.emit(ir.Each(loop.size, ir.Evaluate(unpacking)))
    return array(name, loaded.order)


def _from_lanes(builder: Builder, name: str, type: Table, loaded: Words) -> Value | None:
    """The values of a table of up to 32, of which each lane holds one."""
    if loaded.order.size < heuristics.CODES_FOR_A_TABLE_IN_LANES:
        return None
    own = call(builder.codecs.decoder(type), f"thread % {1 << type.bits}")
    entry = define(builder, f"{type}_entry", Order(), lambda _: own).at(Order())
    return define(builder, name, loaded.order, lambda loop: call("from_lane", entry, loaded.extract(loop)))


def _from_palettes(builder: Builder, node: DequantByTable, loaded: Words, scales: Value) -> Value | None:
    """The codes from a table for each block. A 4-bit float times a scale takes only eight magnitudes."""
    if not set(scales.order.bits) <= set(loaded.order.bits[_WORD_BITS:]):
        return None
    palette = call(builder.codecs.palette(node.element, node.type), scales.at(scales.order))
    palettes = define(builder, "palette", scales.order, lambda _: palette, "Palette")
    result = Words(builder.fresh("weight_words"), 16, loaded.order, _WORD_BITS)
    loop = result.vectors
    look_up = call("look_up", palettes.at(loop), loaded.extract(loop, _WORD_BITS), result.vector)
    builder.emit(result.declaration, ir.Each(loop.size, ir.Evaluate(look_up)))
    return result.codes


def _in_pairs(
    builder: Builder, fragment: Fragment, node: DequantInt4, loaded: Words, zeros: Value, scales: Value
) -> Value:
    """The codes by packed 16-bit arithmetic, on codes i and i + 4 of a word at once."""
    kind = f"to_{node.type}<{node.element.lowest}>"
    blocks = fragment.among({*zeros.order.bits, *scales.order.bits})
    scaling = call(f"scaling_{kind}", zeros.at(blocks), scales.at(blocks))
    scalings = define(builder, "scaling", blocks, lambda _: scaling, "Scaling")
    partner = loaded.order.bits[2]
    pairs = loaded.order.only(lambda bit: bit != partner)
    order = Order((partner, *pairs.bits), pairs.flipped)
    result = Words(builder.fresh("weight_words"), 16, order, _WORD_BITS)
    pair = call(f"scale_{kind}", scalings.at(pairs), f"{loaded.extract(pairs, _WORD_BITS)} >> i % 4 * 4")
    pack(builder, result, lambda _: pair, group_bits=1)
    return result.codes
