"""Where each cell of a grid lies in its buffer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd

from qdsl.codegen.index import Index, index, symbol, total
from qdsl.model.grids import AXES, COLS, ROWS, WHOLE, Block, Grid, Split, ceil_div, round_up
from qdsl.model.layouts import Layout
from qdsl.model.storage import Stored, extent

Shape = tuple[Index, Index]


@dataclass(frozen=True, eq=False)
class KernelBuffer:
    """A pointer that kernels are given."""

    key: str  # the call's name for it
    pointer: str
    alignment: int  # in bytes, of every matrix's start
    advance: Index  # in bytes, from its start to that of the matrix at hand
    strides: tuple[str, ...] = ()  # the parameters that come with it
    offset: Index | int = 0  # into the call's buffer


@dataclass(frozen=True)
class Digit:
    """A term of an address: `coordinate / step % size` on one axis, times `stride` bits."""

    axis: int
    step: Index
    size: Index
    stride: Index
    leading: bool = False  # the slowest of its axis, which needs no modulo
    backwards: bool = False

    def of(self, coordinate: Index) -> Index:
        value = coordinate // self.step
        value = value if self.leading else value % self.size
        return self.size - (value + 1) if self.backwards else value


@dataclass(frozen=True)
class Addressing:
    """The map from a grid's cells to the bits of a buffer."""

    buffer: KernelBuffer
    grid: Grid
    bits: int  # of a code
    digits: tuple[Digit, ...]  # slowest first
    extent: Shape  # the cells that have memory, padding included
    tile: tuple[int, int] = (1, 1)  # what the grid is padded to
    start: Index | int = 0  # in bits
    plane: int = 0  # its place among those of a record
    is_input: bool = False
    first: int = 0  # the columns of cells before this one have no memory
    # If a row map says where the grid's rows lie: the rows that share a cell of the digits. Otherwise 0.
    mapped: int = 0
    is_unfolded: bool = False  # whether its rows are several dimensions, whose sizes only the call knows

    @property
    def has_rows_apart(self) -> bool:
        """Whether each row's address must be found by itself."""
        return bool(self.mapped) or self.is_unfolded

    def offset(self, cell: Shape) -> Index:
        """The address of a cell, in bits."""
        return total(digit.of(cell[digit.axis]) * digit.stride for digit in self.digits) + self.start

    def along(self, axis: int) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.axis == axis)

    @property
    def code_alignment(self) -> int:
        """The bits that divide every code's address."""
        strides = (digit.stride.multiple for digit in self.digits)
        return gcd(8 * self.buffer.alignment, index(self.start).multiple, *strides)


def of_plane(buffer: KernelBuffer, tensor: Stored, number: int, room: Shape) -> Addressing:
    plane, start = tensor.planes[number], index(0)
    digits: list[Digit] = []
    within: Block | None = None
    for record, place in tensor.path(number):
        sizes, (down, across) = record.member_bytes(*room), extent(record.grid, within, *room)
        within, start = record.grid.block, start + total(sizes[:place]) * 8
        cells = extent(plane.grid, within, *room)
        steps = (
            Digit(ROWS, cells[ROWS], down, total(sizes) * across * 8, leading=True),
            Digit(COLS, cells[COLS], across, total(sizes) * 8, leading=True),
        )
        digits += _after(digits, (digit for digit in steps if within[digit.axis] != WHOLE))
    arranged, tile = extent(plane.grid, within, *room), _tile(plane.layout, plane.bits)
    shape, cut = plane.grid.shape(*room), {digit.axis for digit in digits}
    rows, cols = (shape[axis] if axis in cut else round_up(arranged[axis], tile[axis]) for axis in AXES)
    digits += _after(digits, _arrange(plane.layout, arranged, plane.bits))
    return Addressing(buffer, plane.grid, plane.bits, tuple(digits), (rows, cols), tile, start, number)


def _after(slower: list[Digit], digits: Iterable[Digit]) -> list[Digit]:
    """The digits, of which none leads an axis that a slower one steps along."""
    taken = {digit.axis for digit in slower}
    return [replace(digit, leading=digit.leading and digit.axis not in taken) for digit in digits]


def of_strides(buffer: KernelBuffer, grid: Grid, bits: int, strides: Shape, live: Shape) -> Addressing:
    shape = grid.shape(*live)
    axes = (COLS, ROWS) if strides[ROWS] == 1 else AXES
    digits = (Digit(axis, index(1), shape[axis], strides[axis] * bits, leading=True) for axis in axes)
    return Addressing(buffer, grid, bits, tuple(digits), shape, is_input=True)


def unfolded(whole: Addressing, outer: Sequence[tuple[Index, Index]]) -> Addressing:
    """The addressing of strided rows with more leading dimensions: each one's inner size, and its stride."""
    (digit,), inside = whole.along(ROWS), []
    for inner, stride in outer:
        inside.append(replace(digit, size=inner, leading=False))
        digit = replace(digit, step=digit.step * inner, stride=stride * whole.bits)
    return replace(whole, digits=(digit, *inside[::-1], *whole.along(COLS)), is_unfolded=True)


def mapped(whole: Addressing, live: Shape) -> Addressing:
    """The addressing of a grid that has a row for each that a row map chooses of `whole`."""
    side, cols = whole.grid.block
    if side == WHOLE:
        return whole
    grid = whole.grid.per(Block(1, cols))
    extent = grid.shape(*live)[ROWS], whole.extent[COLS]
    return replace(whole, grid=grid, extent=extent, tile=(1, whole.tile[COLS]), mapped=side)


def transposed(whole: Addressing, grid: Grid) -> Addressing:
    digits = tuple(replace(digit, axis=1 - digit.axis) for digit in whole.digits)
    return replace(whole, grid=grid, digits=digits, extent=whole.extent[::-1])


def column(whole: Addressing, grid: Grid) -> Addressing:
    """The addressing of any one column, repeated over `grid`."""
    down = tuple(digit for digit in whole.digits if digit.axis == ROWS)
    step = gcd(*(digit.stride.multiple for digit in whole.digits if digit.axis == COLS))
    return replace(whole, grid=grid, digits=down, start=symbol("column") * step + whole.start)


def part(whole: Addressing, grid: Grid, number: int, live: Shape) -> Addressing:
    """The addressing of one part of a split of strided elements."""
    split, shape = grid.frame.steps[-1], grid.shape(*live)
    assert isinstance(split, Split)
    (place,) = (k for k, digit in enumerate(whole.digits) if digit.axis == COLS)
    run = index(split.run or shape[COLS])
    digits = [replace(whole.digits[place], size=run, leading=not split.run)]
    run_bits = digits[0].stride * run
    if split.run:
        digits.insert(0, Digit(COLS, run, shape[COLS] // run, run_bits * split.parts, leading=True))
    spliced = (*whole.digits[:place], *digits, *whole.digits[place + 1 :])
    return replace(whole, grid=grid, digits=spliced, extent=shape, start=run_bits * number + whole.start)


def pairs(whole: Addressing, grid: Grid, live: Shape) -> Addressing | None:
    """The addressing of aligned words that hold an element of each of two parts, and so load as vectors."""
    are_neighbours = [digit.stride for digit in whole.along(COLS)] == [16]
    if not (grid.frame.steps[-1] == Split(2, 1) and whole.bits == 16 and are_neighbours):
        return None
    first = part(whole, grid, 0, live)
    words = replace(first, bits=32, digits=tuple(digit for digit in first.digits if digit.size != 1))
    return words if words.code_alignment % 32 == 0 else None


def shifted(whole: Addressing, grid: Grid, cells: int, most: int | None) -> Addressing | None:
    """The addressing on another grid of what lies so many cells further, for at `most` so many columns.

    None if the shift cuts through the tiles of the layout.
    """
    place = next((k for k, digit in enumerate(whole.digits) if digit.axis == COLS), None)
    if place is None or not (outer := whole.digits[place]).leading or outer.backwards:
        return None
    if not (step := outer.step.constant) or cells % step:
        return None
    first, across, size = (
        max(whole.first - cells, 0),
        whole.extent[COLS] + -cells,
        outer.size + -cells // step,
    )
    if most is not None and (across.constant is None or across.constant > most):
        across, size = index(most), index(ceil_div(most, step))
    if (across.constant or 1) < 0:
        across = size = index(0)
    outer = replace(
        outer, size=symbol(str(size), gcd(size.multiple, first // step))
    )  # no vector crosses an end
    return replace(
        whole,
        grid=grid,
        digits=(*whole.digits[:place], outer, *whole.digits[place + 1 :]),
        extent=(whole.extent[ROWS], across),
        start=outer.stride * (cells // step) + whole.start,
        is_input=whole.is_input and step == 1,
        first=first,
    )


def _tile(layout: Layout, bits: int) -> tuple[int, int]:
    """The multiple of cells that have memory. A row that is padded to a byte may have room for more codes."""
    return (1, 8 // bits) if layout.rows_start_on_bytes and 8 % bits == 0 else layout.tile


def _arrange(layout: Layout, shape: Shape, bits: int) -> Iterator[Digit]:
    if layout.rows_start_on_bytes:
        cols = round_up(shape[COLS], _tile(layout, bits)[COLS])
        yield Digit(ROWS, index(1), shape[ROWS], ceil_div(cols * bits, 8) * 8, leading=True)
        yield Digit(COLS, index(1), cols, index(bits), leading=True)
        return
    digits: dict[str, Digit] = {}
    for axis, split in enumerate(layout.splits):
        step = index(1)
        for factor in reversed(split):
            size = index(factor.size or ceil_div(shape[axis], layout.tile[axis]))
            digits[factor.name] = Digit(axis, step, size, index(0), leading=factor is split[0])
            step *= size
    stride, placed = index(bits), []
    for factor in reversed(layout.order):
        placed.append(replace(digits[factor.name], stride=stride, backwards=factor.backwards))
        stride *= digits[factor.name].size
    yield from reversed(placed)
