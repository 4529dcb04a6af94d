"""Decoding that works on loaded words, where that beats taking each code out first."""

from qdsl.codegen.codecs import Codecs, group_size
from qdsl.codegen.expressions import Text, call
from qdsl.codegen.nodes import Less, Read, Tabulate, name_of
from qdsl.codegen.tiled.bits import Order, log2
from qdsl.codegen.tiled.builder import Builder, Value, array
from qdsl.codegen.tiled.words import Words
from qdsl.model.graph import Apply, Decode, Encode, Node, Op, Resize
from qdsl.model.numbers import Float, Integer, Number, Specials, Table

_NO_ZERO = Value(Order(()), lambda _: Text("0.0f"))


def tabulated(codes: Node, codecs: Codecs) -> Node:
    """For the weights of a product: a 4-bit float times a scale takes only eight magnitudes in a block."""
    value = codes.args[0]
    match value.args[0] if isinstance(value, Resize) else value:
        case Apply(op=Op.MULTIPLY, args=(Decode(type=Float() as type, args=(Read() as read,)), scale)):
            is_symmetric = type.bits == 4 and type.signed and type.specials is Specials.NONE
            if is_symmetric and not codecs.unpacker(type) and isinstance(codes, Encode):
                return Tabulate(codes.grid, (read, scale), type, codes.type)
    return codes


def unpack(builder: Builder, node: Node, loaded: Words, other: Value = _NO_ZERO) -> Value | None:
    """The node's value from its first argument's words and its second's values, if there is a short way."""
    codecs, name = builder.scope.unit.codecs, name_of(node)
    match node:
        case Tabulate() if loaded.vector_bits >= 3 and set(other.order.bits) <= set(loaded.order.bits[3:]):
            return _from_palettes(builder, node, loaded, other)
        case Decode(type=Integer() as type) | Less(type=type) if type.bits <= 8:
            order = builder.among({*loaded.order.bits, *other.order.bits})
            function = f"extract_integer<{type.bits}, {type.lowest}>"
            return builder.define(name, order, lambda loop: call(function, loaded.slot(loop), other.at(loop)))
        case Decode(type=Table() as type) if type.bits <= 5 and len(loaded.order.bits) >= 3:
            own = call(codecs.decoder(type), f"thread % {1 << type.bits}")
            entry = builder.define(f"{type}_entry", Order(()), lambda _: own).at(Order(()))
            return builder.define(
                name, loaded.order, lambda loop: call("from_lane", entry, loaded.codes.at(loop))
            )
        case Decode(type=type) if (
            unpacker := codecs.unpacker(type)
        ) and 1 << loaded.vector_bits >= group_size(type):
            return _natively(builder, loaded, type, unpacker, name)
    return None


def _natively(builder: Builder, loaded: Words, type: Number, unpacker: str, name: str) -> Value:
    group = group_size(type)
    loop, name = loaded.order.split(log2(group))[1], builder.scope.names.fresh(name)
    word = call(f"extract<{loaded.bits * group}>", loaded.slot(loop, log2(group)))
    builder.emit("unpack", name=name, size=loop.size, group=group, unpacker=unpacker, word=word)
    return array(name, loaded.order)


def _from_palettes(builder: Builder, node: Tabulate, loaded: Words, scales: Value) -> Value:
    function = builder.scope.unit.codecs.palette(node.element, node.type)
    palettes = builder.define(
        "palette", scales.order, lambda loop: call(function, scales.at(loop)), "Palette"
    )
    result = Words(builder.scope.names.fresh("weight_words"), 16, loaded.order, vector_bits=3)
    loop = result.vectors
    builder.emit(
        "look_up",
        words=result,
        palette=palettes.at(loop),
        word=call("extract<32>", loaded.slot(loop, 3)),
    )
    return result.codes
