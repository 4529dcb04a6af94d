"""The 4-bit weights of a product, decoded straight to the pairs of 16-bit codes that it multiplies."""

from qdsl.codegen.codecs import Codecs
from qdsl.codegen.expressions import call
from qdsl.codegen.facts import is_integer_within
from qdsl.codegen.nodes import Less, Read, Scale, Tabulate
from qdsl.codegen.tiled.access import analyse
from qdsl.codegen.tiled.bits import Order
from qdsl.codegen.tiled.builder import Builder, Value
from qdsl.codegen.tiled.words import Words
from qdsl.model.graph import Apply, Constant, Decode, Encode, Node, Op, Resize
from qdsl.model.grids import COLS, TENSOR
from qdsl.model.numbers import F16, Float, Integer, Specials


def as_weights(codes: Node, codecs: Codecs) -> Node:
    """The same codes by a shorter way, if they are a product of stored codes and a scale."""
    assert isinstance(codes, Encode)
    value = codes.args[0].args[0] if isinstance(codes.args[0], Resize) else codes.args[0]
    if not (isinstance(value, Apply) and value.op is Op.MULTIPLY):
        return codes
    element, scale = value.args
    match element:
        case Decode(type=Float(bits=4, signed=True, specials=Specials.NONE) as type, args=(Read() as read,)):
            if not codecs.unpacker(type):
                return Tabulate(codes.grid, (read, scale), type, codes.type)
        case Decode(type=Integer(bits=4) as integer) | Less(type=Integer(bits=4) as integer):
            stored, zero, *_ = *element.args, Constant(codes.grid.per(TENSOR), (), 0.0)
            is_short = isinstance(scale, Decode) and scale.type in (codes.type, F16)
            if (
                codecs.has_halves
                and is_short
                and is_integer_within(zero, 16)
                and _pairs_up(stored, zero, scale)
            ):
                return Scale(codes.grid, (stored, zero, scale), integer, codes.type)
    return codes


def _pairs_up(stored: Node, *others: Node) -> bool:
    """Whether a word's codes i and i + 4 are of one row, and share the other values."""
    word = analyse(stored.at, written=False).vector(4) if isinstance(stored, Read) else ()
    return len(word) == 3 and word[2].axis == COLS and not any(word[2].changes(n.grid) for n in others)


def from_palettes(builder: Builder, node: Tabulate, loaded: Words, scales: Value) -> Value | None:
    """A 4-bit float times a scale takes only eight magnitudes in a block."""
    if loaded.vector_bits < 3 or not set(scales.order.bits) <= set(loaded.order.bits[3:]):
        return None
    function = builder.scope.unit.codecs.palette(node.element, node.type)
    palettes = builder.define(
        "palette", scales.order, lambda loop: call(function, scales.at(loop)), "Palette"
    )
    result = Words(builder.scope.names.fresh("weight_words"), 16, loaded.order, vector_bits=3)
    word = call("extract<32>", loaded.slot(result.vectors, 3))
    builder.emit("look_up", words=result, palette=palettes.at(result.vectors), word=word)
    return result.codes


def scaled(builder: Builder, node: Scale, loaded: Words, zeros: Value, scales: Value) -> Value | None:
    """Integers are decoded by 16-bit arithmetic, two at a time."""
    if loaded.vector_bits < 3:
        return None
    kind = f"to_{node.type}<{node.element.lowest}>"
    scalings = builder.define(
        "scaling",
        builder.among({*zeros.order.bits, *scales.order.bits}),
        lambda loop: call(f"scaling_{kind}", zeros.at(loop), scales.at(loop)),
        "Scaling",
    )
    partner = loaded.order.bits[2]
    loop = loaded.order.only(lambda bit: bit != partner)
    result = Words(
        builder.scope.names.fresh("weight_words"), 16, Order((partner, *loop.bits), loop.flipped), 3
    )
    word = f"{call('extract<32>', loaded.slot(loop, 3))} >> i % 4 * 4"
    pair = call(f"scale_{kind}", scalings.at(loop), word)
    builder.emit("pack", words=result, size=loop.size, bits=32, slot=result.slot(loop, 1), value=pair)
    return result.codes
