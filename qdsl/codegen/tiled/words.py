"""Codes packed into the words that loads and stores move."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qdsl.codegen.codecs import group_size
from qdsl.codegen.expressions import call, guarded
from qdsl.codegen.index import Index, weigh
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.bits import LOOP, Order, leading, log2
from qdsl.codegen.tiled.builder import Builder, Cursor, Value, run_of
from qdsl.model.grids import ceil_div
from qdsl.model.numbers import Number

# What must hold for the entry `i` of a loop.
Conditions = Callable[[Order], Sequence[str]]


@dataclass(frozen=True)
class Words:
    """An array of vectors, each a bit stream of codes."""

    name: str
    bits: int
    order: Order
    vector_bits: int  # the leading bits of the order, which stay inside a vector

    @property
    def vectors(self) -> Order:
        return self.order.split(self.vector_bits)[1]

    @property
    def nbytes(self) -> int:
        """Of one vector."""
        return (self.bits << self.vector_bits) // 8

    @property
    def declaration(self) -> str:
        return f"u32 {self.name}[{self.vectors.size}][{ceil_div(self.nbytes, 4)}] = {{}};"

    def slot(self, loop: Order, group_bits: int = 0) -> str:
        """The vector and the place in it of entry `i`, counted in groups of codes."""
        groups = self.order.split(self.vector_bits)[0].split(group_bits)[1]
        return f"{self.name}[{loop.within(self.vectors)}], {loop.within(groups)}"

    @property
    def codes(self) -> Value:
        return Value(self.order, lambda loop: call(f"extract<{self.bits}>", self.slot(loop)))


def held(access: Access, cursor: Cursor) -> tuple[Order, int]:
    """A thread's cells in memory order, and how many of the bits make one vector."""
    registers = cursor.fragment.registers.bits
    reach = max(access.whole, len(access.byte_bits) if access.written else 0)
    return access.order.only(registers.__contains__), leading(
        access.order.bits[:reach], registers.__contains__
    )


def byte_offset(access: Access, cursor: Cursor, words: Words) -> Index:
    """Of vector `i`: a part for the thread, and one that is constant once the loop is unrolled."""
    first = cursor.place(words.order.only(access.order.flipped.__contains__), number=0)
    steps = weigh(LOOP, [access.strides[bit] for bit in words.vectors.bits])
    return access.at.offset(first.cell(access.at.grid)) // 8 + steps // 8


def pack(builder: Builder, words: Words, codes: Value, live: Conditions) -> None:
    value = guarded(live(words.order), codes.at(words.order), "0u")
    builder.emit(
        "pack", words=words, size=words.order.size, bits=words.bits, slot=words.slot(words.order), value=value
    )


def convert_and_pack(
    builder: Builder, words: Words, type: Number, packer: str, values: Value, live: Conditions
) -> None:
    group = group_size(type)
    loop = words.order.split(log2(group))[1]
    source = builder.arrange(values, words.order, f"{words.name.removesuffix('_words')}_unrounded")
    value = guarded(live(loop), call(packer, run_of(source, loop, group)), "0u")
    slot = words.slot(loop, log2(group))
    builder.emit("pack", words=words, size=loop.size, bits=words.bits * group, slot=slot, value=value)
