"""Blocks, the matrices that they tile, and the grids of values that result."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Protocol, Self, TypeVar

ROWS, COLS = AXES = 0, 1

# The side of a block that spans its axis. It compares as larger than any other side.
WHOLE = 1 << 62


class _Arithmetic(Protocol):
    def __add__(self, other: Self | int, /) -> Self: ...
    def __mul__(self, other: Self | int, /) -> Self: ...
    def __floordiv__(self, other: int, /) -> Self: ...


# Sizes are integers on the host, and symbols while a kernel is written.
Size = TypeVar("Size", bound=_Arithmetic)


def ceil_div(size: Size, step: int) -> Size:
    return (size + (step - 1)) // step


def round_up(size: Size, step: int) -> Size:
    return ceil_div(size, step) * step


def count_blocks(size: Size, side: int) -> Size:
    """The number of blocks along an axis. One that spans the axis exists even when that is empty."""
    return size * 0 + 1 if side == WHOLE else ceil_div(size, side)


class Block(NamedTuple):
    rows: int
    cols: int

    def __str__(self) -> str:
        named = {ROW: "row", COLUMN: "column", TENSOR: "tensor"}
        return named.get(self) or "x".join("all" if side == WHOLE else str(side) for side in self)

    def finest(self, other: Block) -> Block:
        return Block(*map(min, self, other))

    def coarsest(self, other: Block) -> Block:
        return Block(*map(max, self, other))


ELEMENT = Block(1, 1)
ROW = Block(1, WHOLE)
COLUMN = Block(WHOLE, 1)
TENSOR = Block(WHOLE, WHOLE)


@dataclass(frozen=True)
class Split:
    """A split of the columns: dealt out to `parts` in runs of `run`, or without one cut evenly."""

    parts: int
    run: int | None = None


@dataclass(frozen=True)
class Pad:
    block: Block


@dataclass(frozen=True)
class Flip:
    """A transposition."""


@dataclass(frozen=True)
class Range:
    """The columns from `start` up to `stop`, of a matrix that must have `width`."""

    start: int
    stop: int
    width: int


Step = Split | Pad | Flip | Range


@dataclass(frozen=True)
class Frame:
    """The matrix that a statement sees: the caller's `x` after some changes of shape."""

    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> Frame:
        return Frame((*self.steps, step))

    @property
    def split(self) -> Split:
        """The last step, for the frame of a split's parts."""
        step = self.steps[-1]
        assert isinstance(step, Split)
        return step

    @property
    def range(self) -> Range:
        """The last step, for the frame of a range of columns."""
        step = self.steps[-1]
        assert isinstance(step, Range)
        return step

    @property
    def parts(self) -> int:
        """How many columns of `x` its splits have made into one."""
        return prod(step.parts for step in self.steps if isinstance(step, Split))

    @property
    def pads_rows(self) -> bool:
        return any(isinstance(step, Pad) and 1 < step.block.rows < WHOLE for step in self.steps)

    @property
    def flipped(self) -> bool:
        return self.steps.count(Flip()) % 2 == 1

    @property
    def row_axis(self) -> int:
        """The frame's axis that counts the rows of `x`."""
        return COLS if self.flipped else ROWS

    def shape(self, rows: Size, cols: Size) -> tuple[Size, Size]:
        """This frame's shape when the caller's `x` is `rows` by `cols`."""
        for step in self.steps:
            match step:
                case Split(parts):
                    cols = cols // parts
                case Pad(block):
                    rows = rows if block.rows == WHOLE else round_up(rows, block.rows)
                    cols = cols if block.cols == WHOLE else round_up(cols, block.cols)
                case Range(start, stop):
                    cols = cols * 0 + (stop - start)
                case Flip():
                    rows, cols = cols, rows
        return rows, cols


@dataclass(frozen=True)
class Grid:
    """One value for each block of a frame."""

    frame: Frame
    block: Block = ELEMENT

    def per(self, block: Block) -> Grid:
        return Grid(self.frame, block)

    def shape(self, rows: Size, cols: Size) -> tuple[Size, Size]:
        """This grid's shape when the caller's `x` is `rows` by `cols`."""
        rows, cols = self.frame.shape(rows, cols)
        return count_blocks(rows, self.block.rows), count_blocks(cols, self.block.cols)

    def cells(self, block: Block) -> Block:
        """How many of this grid's values a full `block` holds along each axis."""
        sides = zip(self.block, block, strict=True)
        return Block(*(1 if own >= side else side if side == WHOLE else side // own for own, side in sides))
