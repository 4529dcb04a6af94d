"""Decoding that works on loaded words, where that beats taking each code out first."""

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.codecs import group_size
from qdsl.codegen.layout import Fragment, Order, log2
from qdsl.codegen.nodes import DecodeMinusZero, name_of
from qdsl.codegen.text import Text, call
from qdsl.codegen.values import Value, Words, array, define, run_of
from qdsl.model.graph import Decode, Node
from qdsl.model.numbers import Integer, Number, Table

_NO_ZERO = Value(Order(), lambda _: Text("0.0f"))


def unpack(builder: Builder, fragment: Fragment, node: Node, loaded: Words, *others: Value) -> Value | None:
    """The node's value from its first argument's words and the others' values, if there is a short way."""
    name, other = name_of(node), others[0] if others else _NO_ZERO
    match node:
        case Decode(type=Integer() as type) | DecodeMinusZero(type=type) if type.bits <= 8:
            order = fragment.among({*loaded.order.bits, *other.order.bits})
            value = call(f"extract_integer<{type.bits}, {type.lowest}>", *loaded.slot(order), other.at(order))
            return define(builder, name, order, lambda _: value)
        case Decode(type=Table() as type) if type.bits <= 5:
            return _from_lanes(builder, name, type, loaded)
        case Decode(type=type):
            return natively(builder, name, type, loaded)
    return None


def natively(builder: Builder, name: str, type: Number, loaded: Words) -> Value | None:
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
