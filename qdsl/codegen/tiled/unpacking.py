"""Decoding that works on loaded words, where that beats taking each code out first."""

from qdsl.codegen.codecs import group_size
from qdsl.codegen.expressions import Text, call
from qdsl.codegen.nodes import Less, Scale, Tabulate, name_of
from qdsl.codegen.tiled import pairs
from qdsl.codegen.tiled.bits import Order, log2
from qdsl.codegen.tiled.builder import Builder, Value, array
from qdsl.codegen.tiled.words import Words
from qdsl.model.graph import Decode, Node
from qdsl.model.numbers import Integer, Number, Table

_NO_ZERO = Value(Order(()), lambda _: Text("0.0f"))


def unpack(builder: Builder, node: Node, loaded: Words, *others: Value) -> Value | None:
    """The node's value from its first argument's words and the others' values, if there is a short way."""
    codecs, name, other = builder.scope.unit.codecs, name_of(node), others[0] if others else _NO_ZERO
    match node:
        case Tabulate():
            return pairs.from_palettes(builder, node, loaded, other)
        case Scale():
            return pairs.scaled(builder, node, loaded, *others)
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
