"""Tiles in shared memory, and the statements that move a fragment into them and out of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.index import Index, symbol, total
from qdsl.codegen.layout import LOOP, THREAD, LinearLayout, Order, log2, xor_sum
from qdsl.codegen.text import Text, call, subscript
from qdsl.codegen.values import Value, Words
from qdsl.model.calls import VECTOR_BYTES

# The bytes that all the banks serve at once.
BANK_BYTES = 128

# Entries of layouts, each with the variable that numbers it, which together name an element.
Parts = Sequence[tuple[LinearLayout, Index]]


@dataclass(frozen=True)
class SharedValues:
    """An array of scalars, with a layout for each of its subscripts."""

    name: str
    dimensions: tuple[LinearLayout, ...]

    def declare(self, builder: Builder, type: str = "float") -> None:
        builder.shared(self.name, type, *(dimension.size for dimension in self.dimensions))

    def at(self, parts: Parts) -> Text:
        return subscript(self.name, *(dimension.find(*parts) for dimension in self.dimensions))

    def write(self, builder: Builder, value: Value, threads: Parts, conditions: Sequence[str] = ()) -> None:
        store = ir.Assign(self.at([*threads, (value.order, LOOP)]), value.at(value.order))
        builder.emit(ir.Each(value.order.size, store, conditions))

    def read(self, registers: Order, threads: Parts) -> Value:
        """The values, which are loaded where they are used."""
        own = registers.bits.__contains__
        return Value(registers, lambda loop: self.at([*threads, (loop.keeping(own), LOOP)]))


@dataclass(frozen=True)
class SharedCodes:
    """A buffer of packed codes, which threads move as vectors."""

    name: str
    # The terms of an address, slowest first: an order, and its stride in bits. A record has several.
    dimensions: tuple[tuple[Order, int], ...]
    start: int = 0  # in bytes
    swizzle: str | None = None  # the function that then moves each byte, if all strides are powers of two

    @classmethod
    def declare(cls, builder: Builder, name: str, layout: LinearLayout, bits: int) -> "SharedCodes":
        """A new buffer in a linear layout, whose swizzle must move whole vectors."""
        nbytes, plain = layout.size * bits // 8, Order(layout.bits, layout.flipped)
        buffer, swizzle = builder.fresh(f"{name}_image"), builder.fresh(f"{name}_swizzle")
        moved = {(bits << k) // 8: layout.number(basis) * bits // 8 for k, basis in enumerate(plain.bases)}
        weights = [moved.get(1 << level, 1 << level) for level in range(nbytes.bit_length())]
        builder.shared(buffer, "u8", nbytes)
        builder.emit(ir.DefineFunction(swizzle, xor_sum((symbol("n"), weights))))
        return cls(buffer, ((plain, bits),), swizzle=swizzle)

    def write(self, builder: Builder, words: Words, threads: LinearLayout, conditions: Sequence[str]) -> None:
        address, piece = self._address(words, threads), self._piece(words)
        store = ir.Store(ir.Space.SHARED, address, words.vector, words.nbytes, piece)
        builder.emit(ir.Each(words.vectors.size, store, conditions))

    def read(self, builder: Builder, words: Words, threads: LinearLayout, conditions: Sequence[str]) -> None:
        """Declares the words, and loads them."""
        address, piece = self._address(words, threads), self._piece(words)
        load = ir.Load(ir.Space.SHARED, words.vector, address, words.nbytes, piece)
        builder.emit(words.declaration, ir.Each(words.vectors.size, load, conditions))

    def _address(self, words: Words, threads: LinearLayout) -> str:
        """The address of vector `i`. Its part for the register is constant once the loop is unrolled."""
        thread, register = self._offset(threads, THREAD), self._offset(words.vectors, LOOP)
        if self.swizzle:
            offset = symbol(f"({call(self.swizzle, thread)} ^ {call(self.swizzle, register)})")
        else:
            assert not set(threads.bits) & set(words.order.bits), "only XOR can add bases that overlap"
            offset = thread + register
        return f"{self.name} + {offset + self.start}"

    def _offset(self, part: LinearLayout, number: Index) -> Index:
        return total(part.within(order, number) * stride for order, stride in self.dimensions) // 8

    def _piece(self, words: Words) -> int:
        """The bytes of a vector that one instruction can move."""
        inner = words.order.bits[: words.vector_bits]
        steps = {bit: stride << k for order, stride in self.dimensions for k, bit in enumerate(order.bits)}
        outer = (step // 8 for bit, step in steps.items() if bit not in inner)
        return gcd(VECTOR_BYTES, words.nbytes, self.start, *outer)


def without_conflicts(image: Order, writers: LinearLayout, written: Words, unbroken: int) -> LinearLayout:
    """The image, with runs of `unbroken` bytes swizzled so that lanes that write at once differ in bank."""
    together = LinearLayout(writers.bases[: log2(BANK_BYTES // max(written.nbytes, 4))]).bits
    step = {bit: (written.bits << k) // 8 for k, bit in enumerate(image.bits)}
    colliding = (bit for bit in together if step.get(bit, 0) >= BANK_BYTES)
    spare = (bit for bit in image.bits if unbroken <= step[bit] < BANK_BYTES and bit not in together)
    return image.swizzled(dict(zip(colliding, spare, strict=False)))
