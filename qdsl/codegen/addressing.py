"""Where each cell of a grid lies in its buffer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd

from qdsl.codegen.index import Index, index, symbol, total
from qdsl.model.grids import AXES, COLS, ROWS, WHOLE, Grid, Split, ceil_div, round_up
from qdsl.model.layouts import Layout
from qdsl.model.storage import Stored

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

    def offset(self, cell: Shape) -> Index:
        """The address of a cell, in bits."""
        return total(digit.of(cell[digit.axis]) * digit.stride for digit in self.digits) + self.start

    @property
    def code_alignment(self) -> int:
        """The bits that divide every code's address."""
        strides = (digit.stride.multiple for digit in self.digits)
        return gcd(8 * self.buffer.alignment, index(self.start).multiple, *strides)


def of_plane(buffer: KernelBuffer, tensor: Stored, number: int, room: Shape) -> Addressing:
    plane = tensor.planes[number]
    arranged = tensor.extent(plane, *room)
    digits, tile = tuple(_arrange(plane.layout, arranged, plane.bits)), _tile(plane.layout, plane.bits)
    extent = round_up(arranged[ROWS], tile[ROWS]), round_up(arranged[COLS], tile[COLS])
    if not tensor.record:
        return Addressing(buffer, plane.grid, plane.bits, digits, extent, tile)
    sizes = tensor.plane_bytes(*room)
    down, across = tensor.grid.shape(*room)
    records = (
        Digit(ROWS, arranged[ROWS], down, total(sizes) * across * 8, leading=True),
        Digit(COLS, arranged[COLS], across, total(sizes) * 8, leading=True),
    )
    cut = [axis for axis in AXES if tensor.record[axis] != WHOLE]
    inner = (replace(digit, leading=digit.leading and digit.axis not in cut) for digit in digits)
    digits = (*(records[axis] for axis in cut), *inner)
    shape = plane.grid.shape(*room)
    rows, cols = (shape[axis] if axis in cut else extent[axis] for axis in AXES)
    start = total(sizes[:number]) * 8
    return Addressing(buffer, plane.grid, plane.bits, digits, (rows, cols), tile, start, number)


def of_strides(buffer: KernelBuffer, grid: Grid, bits: int, strides: Shape, live: Shape) -> Addressing:
    shape = grid.shape(*live)
    axes = (COLS, ROWS) if strides[ROWS] == 1 else AXES
    digits = (Digit(axis, index(1), shape[axis], strides[axis] * bits, leading=True) for axis in axes)
    return Addressing(buffer, grid, bits, tuple(digits), shape, is_input=True)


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
