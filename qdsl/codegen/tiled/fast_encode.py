"""Encoding that works on several values together, where that beats making each code alone."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Builder
from qdsl.codegen.codecs import SATURATED_BITS, carries_at_random, group_size, is_counted, rounds_by_untying
from qdsl.codegen.expressions import count, random_bits
from qdsl.codegen.layout import Order, log2
from qdsl.codegen.nodes import EncodePlusZero, name_of
from qdsl.codegen.text import Text, call, literal
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.tiled.fast_dequant import natively
from qdsl.codegen.value_ranges import has_few_digits
from qdsl.codegen.values import Value, Words, arrange, define, pack, run_of
from qdsl.model.graph import Encode
from qdsl.model.numbers import BF16, Float, Mode, Number, Specials, Table


class Packing(NamedTuple):
    """A function that makes a word of codes, and the arrays that it takes, by their C types."""

    function: str
    arrays: Mapping[str, Value]


def in_groups(builder: Builder, cursor: Cursor, node: Encode, operands: Sequence[Value]) -> Packing | None:
    """How the node's codes are made a word at a time, if that is cheaper than singly."""
    codecs, type, values, order = (
        builder.codecs,
        node.type,
        operands[0],
        cursor.fragment.registers_for(node.grid),
    )
    is_one_instruction = type.bits == 8 and len(operands) == 1
    if (
        is_counted(type, node.mode)
        and codecs.has_halves
        and type.bits in SATURATED_BITS
        and not is_one_instruction
    ):
        counts = Value(order, lambda loop: count(node, [each.at(loop) for each in operands]))
        return Packing(f"pack_counts<{type.bits}>", {"u32": counts})
    if isinstance(node, EncodePlusZero):
        return None
    if encoder := codecs.group_encoder(type, node.mode, has_few_digits(node.args[0])):
        return Packing(encoder, {"float": values})
    if rounds_by_untying(type, node.mode) and (encoder := codecs.group_encoder(type)):
        untie = f"{'untie_short' if has_few_digits(node.args[0]) else 'untie'}<{node.mode.name}>"
        untied = Value(order, lambda loop: call(untie, values.at(loop)))
        return Packing(encoder, {"float": untied})
    if isinstance(type, Float) and carries_at_random(type, node.mode):
        carry, largest = f"carried_at_random<{type.man}, {type.bias}>", literal(type.largest)
        sizes = Value(
            order, lambda n: call(carry, values.at(n), largest, random_bits(node, cursor.place(n), builder))
        )
        if codecs.has_fp8 and type.specials is Specials.NONE and type.bits > 2:
            return Packing(f"pack_top_bytes<{type.bits}>", {"float": values, "u32": sizes})
    return None


def cast(builder: Builder, name: str, type: Number, values: Value) -> Value | None:
    """The values after the target's instructions have rounded them to a type, a group at a time."""
    packer, group = builder.codecs.packer(type, Mode.EVEN), group_size(type)
    if not packer or values.order.size < group or type == BF16 or 32 % type.bits:
        return None
    order = Order(values.order.bits)
    words = Words(builder.fresh(f"{name}_words"), type.bits, order, len(order.bits))
    unrounded = arrange(builder, f"{name}_unrounded", values, order)
    word = call(packer, run_of(unrounded, order.split(log2(group))[1], group))
    pack(builder, words, lambda _: word, group_bits=log2(group))
    return natively(builder, name, type, words)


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
