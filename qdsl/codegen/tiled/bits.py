"""The bits of a tile's coordinates, and the ways to arrange them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from qdsl.codegen.index import Index, symbol, weigh
from qdsl.model.grids import Grid

LOOP, THREAD = symbol("i"), symbol("thread")


class UntiledError(Exception):
    """The tiled path cannot take a job, for the reason given."""


def log2(size: int) -> int:
    return size.bit_length() - 1


class Bit(NamedTuple):
    """A bit of the row or the column of an element of `x`."""

    axis: int
    level: int

    def changes(self, grid: Grid) -> bool:
        """Whether elements that differ in this bit lie in different cells."""
        return 1 << self.level >= grid.block[self.axis ^ grid.frame.flipped]

    def never_crosses(self, grid: Grid, shape: tuple[Index, Index]) -> bool:
        """Whether elements that differ in just this bit lie on one side of the edge of `shape` cells."""
        axis = self.axis ^ grid.frame.flipped
        return shape[axis].multiple * grid.block[axis] % (2 << self.level) == 0


@dataclass(frozen=True)
class Order:
    """A numbering, as of an array: bit k of the number is `bits[k]`, or its complement if that is flipped."""

    bits: tuple[Bit, ...]
    flipped: frozenset[Bit] = frozenset()

    @property
    def size(self) -> int:
        return 1 << len(self.bits)

    def only(self, keep: Callable[[Bit], bool]) -> "Order":
        return Order(tuple(filter(keep, self.bits)), self.flipped)

    def split(self, count: int) -> tuple["Order", "Order"]:
        return Order(self.bits[:count], self.flipped), Order(self.bits[count:], self.flipped)

    def mask(self, bits: Iterable[Bit]) -> int:
        return sum(1 << self.bits.index(bit) for bit in set(bits) if bit in self.bits)

    def coordinate(self, axis: int, number: Index = LOOP) -> Index:
        """What the entry `number` adds to a row or a column."""
        return weigh(number ^ self.mask(self.flipped), [(bit.axis == axis) << bit.level for bit in self.bits])

    def within(self, other: "Order", number: Index = LOOP) -> Index:
        """The place in `other` of the entry `number`. Bits that only `other` has add nothing."""
        differing = self.mask(self.flipped ^ other.flipped)
        return weigh(number ^ differing, [other.mask([bit]) for bit in self.bits])


@dataclass(frozen=True)
class Fragment:
    registers: Order
    threads: Order  # lanes first


def leading(bits: Iterable[Bit], keep: Callable[[Bit], bool]) -> int:
    """How many bits pass before the first that does not."""
    bits = tuple(bits)
    return next((k for k, bit in enumerate(bits) if not keep(bit)), len(bits))
