"""Encoding that works on several values together, where that beats making each code alone."""

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Builder
from qdsl.codegen.codecs import rounds_by_untying
from qdsl.codegen.layout import Order
from qdsl.codegen.nodes import name_of
from qdsl.codegen.text import Text, call
from qdsl.codegen.value_ranges import has_few_digits, integer_bound
from qdsl.codegen.values import Value, define
from qdsl.model.graph import Encode
from qdsl.model.numbers import Mode, Table


def in_groups(builder: Builder, node: Encode, values: Value) -> tuple[str, Value] | None:
    """The function that makes a word of the node's codes, and the values that it must be given."""
    (source,), codecs = node.args, builder.codecs
    if node.mode is Mode.EVEN:
        encoder = codecs.group_encoder(node.type, has_few_digits(source), integer_bound(source) is not None)
        return (encoder, values) if encoder else None
    if rounds_by_untying(node.type, node.mode) and (encoder := codecs.group_encoder(node.type)):
        return encoder, Value(values.order, lambda loop: call(f"untie<{node.mode.name}>", values.at(loop)))
    return None


def by_lanes(builder: Builder, node: Encode, values: Value) -> Value | None:
    """The codes in a table of up to 32, by a search in which each lane holds one midpoint of each level."""
    type = node.type
    is_worthwhile = values.order.size >= heuristics.CODES_FOR_A_TABLE_IN_LANES
    if not (isinstance(type, Table) and 2 <= type.bits <= 5 and is_worthwhile):
        return None
    (midpoints, codes), bits = builder.codecs.search(type), type.bits
    own = call(f"lane_midpoints<{bits}>", midpoints)
    levels = define(builder, f"{type}_midpoints", Order(), lambda _: own, f"Midpoints<{bits}>").at(Order())
    rank = call(f"search_lanes<{bits}>", levels, values.at(values.order))
    return define(
        builder, name_of(node), values.order, lambda _: Text(f"{codes}[{rank}]") if codes else rank, "u32"
    )
