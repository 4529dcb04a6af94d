"""Linear layouts: which element of a tile each register, thread or slot of shared memory holds.

A tile's sides are powers of two, so an element is the set of the bits that are set in its coordinates. A
layout numbers elements by a map that is linear under XOR, as Triton's linear layouts do. A thread's
registers, a tensor core's operand and a swizzled buffer are all such maps.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import gcd
from operator import or_, xor
from typing import NamedTuple

from qdsl.codegen.index import Index, symbol, total, weigh
from qdsl.model.grids import Block, Grid

# The counter of an unrolled loop over registers, and a thread's number in its block.
LOOP, THREAD = symbol("i"), symbol("thread")

_ALL_LEVELS = range(64)


def log2(size: int) -> int:
    return size.bit_length() - 1


def ceil_pow2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def bits_for(size: int) -> int:
    """How many bits number so many things."""
    return log2(ceil_pow2(size))


def is_pow2(size: int) -> bool:
    return size.bit_count() == 1


class Bit(NamedTuple):
    """A bit of an element's coordinate on one axis of `x`."""

    axis: int
    level: int

    def changes(self, grid: Grid) -> bool:
        """Whether elements that differ in this bit lie in different cells."""
        return 1 << self.level >= grid.block[self.axis ^ grid.frame.flipped]

    def never_crosses(self, grid: Grid, shape: tuple[Index, Index], odd: Block) -> bool:
        """Whether elements that differ in just this bit lie on one side of the edge of `shape` cells.

        The end of each run of an odd side is an edge too.
        """
        axis = self.axis ^ grid.frame.flipped
        run = odd[self.axis] if grid.block[axis] < odd[self.axis] else 0
        return gcd(shape[axis].multiple * grid.block[axis], run) % (2 << self.level) == 0


Element = frozenset[Bit]
ORIGIN: Element = frozenset()


@dataclass(frozen=True)
class LinearLayout:
    """Entry n holds the XOR of `bases[k]` over the bits k that are set in n.

    A basis of several bits is a swizzle, and an empty one makes copies. The bits in `flipped` run backwards.
    """

    bases: tuple[Element, ...]
    flipped: Element = ORIGIN

    @property
    def size(self) -> int:
        return 1 << len(self.bases)

    @cached_property
    def bits(self) -> tuple[Bit, ...]:
        """The bits in which its entries differ, fastest first."""
        return tuple(dict.fromkeys(bit for basis in self.bases for bit in sorted(basis)))

    @property
    def copies(self) -> int:
        """The mask of the bits of a number that do not change its element."""
        return sum(1 << k for k, basis in enumerate(self.bases) if not basis)

    def mask(self, bits: Collection[Bit]) -> int:
        """The mask of the bits of a number that each stand for one of `bits`."""
        return sum(1 << k for k, b in enumerate(self.bases) if len(b) == 1 and b.intersection(bits))

    def element(self, number: int) -> Element:
        """The XOR of the bases that a number chooses."""
        return reduce(xor, (basis for k, basis in enumerate(self.bases) if number >> k & 1), ORIGIN)

    def number(self, element: Element) -> int:
        """The inverse of `element`, which ignores the bits that this layout lacks."""
        number, rest = _eliminate(element.intersection(self.bits), self._pivots)
        if rest:
            raise ValueError(f"no entry of {self} holds {element}")
        return number

    @cached_property
    def _pivots(self) -> dict[Bit, tuple[int, Element]]:
        """The bases in echelon form: for each highest bit, a number and its element."""
        pivots: dict[Bit, tuple[int, Element]] = {}
        for k, basis in enumerate(self.bases):
            number, rest = _eliminate(basis, pivots)
            if rest:
                pivots[max(rest)] = number ^ 1 << k, rest
        return pivots

    def keeping(self, keep: Callable[[Bit], bool]) -> LinearLayout:
        """The layout of values that depend only on some bits. It has copies where it had the others."""
        return LinearLayout(tuple(frozenset(filter(keep, basis)) for basis in self.bases), self.flipped)

    def swizzled(self, moves: Mapping[Bit, Bit]) -> LinearLayout:
        """The layout in which each key of `moves` is XORed into its value."""
        bases = (reduce(xor, ({moves[bit]} for bit in basis if bit in moves), basis) for basis in self.bases)
        return LinearLayout(tuple(bases), self.flipped)

    def unflipped(self, number: Index, flipped: Element = ORIGIN) -> Index:
        """An entry's number if the bits in `flipped`, and no others, ran backwards."""
        differing = self.flipped ^ flipped
        assert all(len(basis) < 2 for basis in self.bases if basis & differing), "a swizzle cannot be flipped"
        return number ^ self.mask(differing) if differing else number

    def coordinate(self, axis: int, number: Index = LOOP, levels: range = _ALL_LEVELS) -> Index:
        """What the entry `number` adds to the coordinate on an axis, or to the number that some bits make."""
        own = (
            [bit.level for bit in basis if bit.axis == axis and bit.level in levels] for basis in self.bases
        )
        steps = [sum(1 << level - levels.start for level in each) for each in own]
        return xor_sum((self.unflipped(number), steps))

    def within(self, other: LinearLayout, number: Index = LOOP) -> Index:
        """The number in `other` of the entry `number`."""
        return other.find((self, number))

    def find(self, *parts: tuple[LinearLayout, Index]) -> Index:
        """The number of the element that entries of other layouts, such as threads and registers, make up."""
        return xor_sum(*((p.unflipped(n, self.flipped), list(map(self.number, p.bases))) for p, n in parts))


class Order(LinearLayout):
    """A layout whose bases are single bits: an array's numbering, with its dimensions in some order."""

    def __init__(self, bits: Iterable[Bit] = (), flipped: Element = ORIGIN) -> None:
        super().__init__(tuple(frozenset([bit]) for bit in bits), flipped)

    def only(self, keep: Callable[[Bit], bool]) -> Order:
        return Order(filter(keep, self.bits), self.flipped)

    def split(self, count: int) -> tuple[Order, Order]:
        """The fastest `count` bits, and the rest."""
        return Order(self.bits[:count], self.flipped), Order(self.bits[count:], self.flipped)


@dataclass(frozen=True)
class Fragment:
    """A tile in registers. An element is the XOR of its register's and its thread's."""

    registers: Order
    threads: LinearLayout  # lanes first, then warps

    def among(self, bits: Collection[Bit]) -> Order:
        """Some bits of the registers, in their order."""
        return self.registers.only(bits.__contains__)

    def registers_for(self, grid: Grid) -> Order:
        """The registers that a value for each cell of a grid takes."""
        return self.registers.only(lambda bit: bit.changes(grid))


def xor_sum(*terms: tuple[Index, Sequence[int]]) -> Index:
    """Over all terms (n, weights), the XOR of `weights[k]` for the bits k that are set in n.

    Weights that share no bit are added, since compilers fold a sum into an address.
    """
    weights = [weight for _, each in terms for weight in each]
    if sum(weights) == reduce(or_, weights, 0):
        return total(weigh(*term) for term in terms)
    return reduce(xor, (layer for term in terms for layer in _layers(*term)))


def _layers(number: Index, weights: Sequence[int]) -> Iterator[Index]:
    """Sums whose XOR is that of the weights. Each takes the highest free bit of every weight."""
    is_first = True
    while any(weights):
        layer: list[int] = []
        for weight in weights:
            free = weight & ~sum(layer)
            layer.append(free and 1 << log2(free))
        yield weigh(number, layer, bounded=is_first)
        weights, is_first = list(map(xor, weights, layer)), False


def leading(bits: Iterable[Bit], keep: Callable[[Bit], bool]) -> int:
    """How many bits pass before the first that does not."""
    bits = tuple(bits)
    return next((k for k, bit in enumerate(bits) if not keep(bit)), len(bits))


def _eliminate(element: Element, pivots: Mapping[Bit, tuple[int, Element]]) -> tuple[int, Element]:
    """A number that accounts for as much of the element as the pivots can, and what is left."""
    number = 0
    while element and (pivot := pivots.get(max(element))):
        number, element = number ^ pivot[0], element ^ pivot[1]
    return number, element
