"""An addressing, seen as bits: which are neighbours in memory, and how far a vector can reach."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import gcd

from qdsl.codegen import heuristics
from qdsl.codegen.addressing import Addressing, Digit, column
from qdsl.codegen.builder import UntiledError
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.index import Index, index, symbol, weigh
from qdsl.codegen.layout import LOOP, Bit, Order, bits_for, leading, log2
from qdsl.codegen.nodes import Gather, Read
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.tiled.odd_sides import nests
from qdsl.codegen.values import Words
from qdsl.codegen.variant import is_per_element
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Node
from qdsl.model.grids import COLS, ELEMENT, ROWS, WHOLE, Block, Range, ceil_div

# No tile spans more bits of an axis.
_OPEN_BITS = 16


@dataclass(frozen=True, eq=False)
class Access:
    """A load or a store of a plane."""

    at: Addressing
    written: bool
    order: Order  # fastest first
    strides: dict[Bit, Index]  # in bits
    adjacent: int  # the leading bits that make a run of neighbours
    whole: int  # and of those, the ones that never cross an edge
    gathered: Addressing | None = None  # the grid of which `at` is any one column
    overhangs: bool = False  # whether vectors cross that edge all the same, and so begin and end anywhere

    @property
    def weight(self) -> float:
        """The bits that it moves for each element, as a cost."""
        share = heuristics.GATHER_COST if self.gathered else 1
        for step in self.at.grid.frame.steps:
            if isinstance(step, Range):
                share *= (step.stop - step.start) / step.width
        return self.at.bits / self.at.grid.block.rows / self.at.grid.block.cols * share

    @property
    def cells(self) -> float:
        """The codes that it moves for each element, as a cost."""
        return self.weight / self.at.bits

    @property
    def straddles(self) -> bool:
        """Whether some codes lie in two words."""
        return 32 % self.at.bits != 0

    @property
    def byte_bits(self) -> tuple[Bit, ...]:
        """The fewest leading bits that make whole bytes."""
        return self.order.bits[: log2(8 // gcd(8, self.at.bits))]

    @property
    def is_clipped(self) -> bool:
        """Whether a row may end part of the way through those bytes."""
        return self.whole < len(self.byte_bits)

    @property
    def longest(self) -> int:
        """The leading bits that a vector may have."""
        return self.adjacent if self.overhangs else self.whole

    def run(self, nbytes: int) -> tuple[Bit, ...]:
        """The leading bits that make up to `nbytes` of neighbours."""
        return self.order.bits[: min(self.adjacent, log2(max(8 * nbytes // self.at.bits, 1)))]

    def vector(self, nbytes: int) -> tuple[Bit, ...]:
        """The part of that run that moves as one."""
        return self.run(nbytes)[: self.longest]

    def held(self, registers: Order) -> tuple[Order, int]:
        """A thread's cells in memory order, and how many of the bits make one vector."""
        longest = max(self.longest, len(self.byte_bits) if self.written else 0)
        is_held = registers.bits.__contains__
        return self.order.only(is_held), leading(self.order.bits[:longest], is_held)

    def byte_offset(self, cursor: Cursor, words: Words) -> Index:
        """The offset of vector `i`: a part for the thread, and one that unrolling makes constant."""
        first = cursor.place(words.order.only(self.order.flipped.__contains__), number=0)
        (row, col), strides = first.cell(self.at.grid), self.strides
        if self.at.has_rows_apart:
            row = cursor.place(words.vectors).stored_cell(self.at)[ROWS]
            strides = {bit: index(0) if bit.axis == ROWS else stride for bit, stride in strides.items()}
        steps = weigh(LOOP, [strides[bit] for bit in words.vectors.bits])
        return self.at.offset((row, col)) // 8 + steps // 8

    def in_line(self, place: Coordinates) -> tuple[Index, Index]:
        """How many bytes of its line lie before a vector, and how many the line has."""
        at, axis = self.at, self.order.bits[0].axis ^ self.at.grid.frame.flipped
        return place.cell(at.grid)[axis] * at.bits // 8, ceil_div(at.extent[axis] * at.bits, 8)

    def span(self, bits: Collection[Bit]) -> float:
        """The bytes of a run of neighbours, for one who holds `bits`."""
        return (self.at.bits << leading(self.order.bits[: self.adjacent], bits.__contains__)) / 8

    def sectors(self, bits: Collection[Bit], sector_bytes: int) -> float:
        """How many times the sectors that it fills are touched by one who holds `bits`."""
        return sector_bytes * 8 / (self.at.bits << sum(bit in bits for bit in self.run(sector_bytes)))

    def alignment(self, count: int) -> int:
        """The bits that divide the address of every vector of `count` leading bits."""
        strides = (self.strides[bit].multiple for bit in self.order.bits[count:])
        return gcd(8 * self.at.buffer.alignment, index(self.at.start).multiple, *strides)

    def piece(self, count: int) -> int:
        """The bytes of such a vector that one instruction can move; 0 if it is not whole bytes."""
        return gcd(self.at.bits << count, self.alignment(count), 8 * VECTOR_BYTES) // 8


def analyse(at: Addressing, written: bool, odd: Block = ELEMENT) -> Access:
    """The access to a plane. Raises UntiledError if tiles cannot follow its layout."""
    strides: dict[Bit, Index] = {}
    flipped: set[Bit] = set()
    adjacent = whole = 0
    for digit in reversed(_with_rows_apart(at) if at.has_rows_apart else at.digits):
        bits, run = digit_bits(at, digit, odd), _run(at, digit, odd)
        if len(strides) == adjacent and digit.stride == at.bits << adjacent:
            divides = log2(gcd(digit.size.multiple, 1 << len(bits), run if run > 1 else 0))
            whole += divides if whole == adjacent else 0
            adjacent += len(bits)
        low = bits_for(run)
        strides |= {bit: digit.stride * (1 << k if k < low else run << k - low) for k, bit in enumerate(bits)}
        flipped.update(bits if digit.backwards else ())
    access = Access(at, written, Order(tuple(strides), frozenset(flipped)), strides, adjacent, whole)
    if written and not _fills_bytes(access):
        if odd != ELEMENT:
            raise UntiledError(f"a run of {max(odd)} elements does not fill whole bytes of '{at.buffer.key}'")
        raise UntiledError(f"the bytes of '{at.buffer.key}' do not hold the same cells in every tile")
    return access


def overhanging(access: Access) -> Access:
    """The access with vectors that overhang, if it has plain lines whose ends leave only short ones."""
    at = access.at
    if not access.adjacent or access.gathered or at.first or not access.piece(len(access.byte_bits)):
        return access
    axis = access.order.bits[0].axis ^ at.grid.frame.flipped
    is_plain = [(digit.leading, digit.step.constant) for digit in at.along(axis)] == [(True, 1)]
    # Of scales that lie down the columns a thread holds too few to repay a shift.
    is_line = access.order.bits[0].axis == COLS and at.grid.block[axis] == 1 and not access.written
    is_dense = is_per_element(at.grid) or is_line
    neighbours = min(1 << access.whole, access.alignment(access.adjacent) // (at.bits & -at.bits))
    are_short = neighbours < min(heuristics.FEWEST_NEIGHBOURS, 1 << len(access.run(VECTOR_BYTES)))
    return replace(access, overhangs=is_plain and is_dense and are_short)


def _with_rows_apart(at: Addressing) -> tuple[Digit, ...]:
    """The digits of an addressing whose rows may lie anywhere."""
    step = gcd(*(digit.stride.multiple for digit in at.along(ROWS) if digit.size != 1))
    return Digit(ROWS, index(1), symbol("rows"), symbol("row_stride", step), leading=True), *at.along(COLS)


def is_irregular(at: Addressing, written: bool) -> bool:
    """Whether tiles cannot follow a layout, but its codes are few enough to be moved one at a time."""
    try:
        analyse(at, written)
    except UntiledError:
        return not is_per_element(at.grid)
    return False


def reads_of(nodes: Iterable[Node], odd: Block = ELEMENT) -> dict[Node, Access]:
    """The accesses of the nodes that may load vectors."""
    reads: dict[Node, Access] = {}
    for node in nodes:
        match node:
            case Read(at=at) if not is_irregular(at, written=False):
                reads[node] = analyse(at, written=False, odd=odd)
            case Gather(args=(_, Read(at=at))) if (
                not at.has_rows_apart and at.grid.block.rows == node.grid.block.rows
            ):
                with suppress(UntiledError):
                    reads[node] = replace(analyse(column(at, node.grid), written=False, odd=odd), gathered=at)
    return reads


def digit_bits(at: Addressing, digit: Digit, odd: Block = ELEMENT) -> list[Bit]:
    """The bits of an element that make up a digit of its address, fastest first."""
    side, step, size = at.grid.block[digit.axis], digit.step.constant, digit.size.constant
    if size == 1:
        return []
    if side == WHOLE:
        raise UntiledError(f"the layout of '{at.buffer.key}' pads an axis that has one value")
    axis = digit.axis ^ at.grid.frame.flipped
    run = max(odd[axis] // side, 1)  # in cells
    regular = not digit.backwards if digit.leading else step and size and nests(step * size, run)
    if not (step and nests(step, run) and regular) or (digit.backwards and _run(at, digit, odd) > 1):
        raise UntiledError(f"the layout of '{at.buffer.key}' does not split its axes by powers of two")
    count = _OPEN_BITS if digit.leading else bits_for(size or 1)
    return [Bit(axis, bits_for(side * step) + k) for k in range(count)]


def _run(at: Addressing, digit: Digit, odd: Block) -> int:
    """The values that a digit takes in one run of the odd side, if it reaches that run's end. Otherwise 1."""
    side = at.grid.block[digit.axis] * (digit.step.constant or 1)
    run = max(odd[digit.axis ^ at.grid.frame.flipped] // side, 1)
    return run if digit.leading or (digit.size.constant or 0) >= run else 1


def _fills_bytes(access: Access) -> bool:
    count, at = log2(8 // gcd(8, access.at.bits)), access.at
    if access.adjacent < count or not access.piece(count):
        return False
    return not access.is_clipped or [digit.stride for digit in at.digits] == [
        ceil_div(at.digits[-1].size * at.bits, 8) * 8,
        at.bits,
    ]
