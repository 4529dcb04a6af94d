"""Stored tensors: which bits of which fields lie where."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import islice
from math import lcm
from operator import add
from typing import NamedTuple

from qdsl.model.grids import WHOLE, Block, Grid, Pad, Size, ceil_div
from qdsl.model.layouts import LINEAR, Layout
from qdsl.model.numbers import Number


@dataclass(frozen=True)
class Plane:
    """Bits `low` to `low + bits - 1` of a field's codes. A field that is not sliced is one plane."""

    field: str
    type: Number
    grid: Grid
    layout: Layout
    low: int
    bits: int

    @property
    def label(self) -> str:
        """Its field's name, with its bits if it has only some."""
        return (
            self.field if self.bits == self.type.bits else f"{self.field}[{self.low}:{self.low + self.bits}]"
        )

    def tiles(self, axis: int, rows: Size, cols: Size) -> Size:
        """How many of its layout's tiles lie along an axis of its grid."""
        return ceil_div(self.grid.shape(rows, cols)[axis], self.layout.tile[axis])

    def fitted(self, rows: int | None, cols: int) -> "Plane":
        """The plane with its layout's alternative taken or dropped, unless unknown `rows` decide that."""
        alternative = self.layout.alternative
        if not alternative:
            return self
        axis = alternative.axis
        if rows is None and axis == self.grid.frame.row_axis and self.grid.block[axis] != WHOLE:
            return self
        applies = alternative.applies(self.tiles(axis, 1 if rows is None else rows, cols))
        return replace(self, layout=alternative.layout if applies else replace(self.layout, alternative=None))


class Member(NamedTuple):
    """The shape of a record's member: a plane, or a record of its own."""

    planes: int
    record: Block | None = None
    nesting: tuple["Member", ...] = ()


@dataclass(frozen=True)
class Stored:
    """One tensor in memory: a plane, or a record of several.

    A record holds its blocks in row-major order. Within a block its members follow one another, each
    laid out as if the block were its whole grid.
    """

    name: str
    planes: tuple[Plane, ...]
    record: Block | None = None
    nesting: tuple[Member, ...] = ()  # which of the planes make each member, if any member is a record
    width: int | None = None  # that the frame must have, for a record that was written to span so many
    indexed: bool = False  # its rows are those that the job's index chooses from

    @property
    def grid(self) -> Grid:
        grid = self.planes[0].grid
        return grid.per(self.record) if self.record else grid

    @cached_property
    def members(self) -> list["Stored"]:
        """The members of a record, each as the tensor that it would be alone."""
        planes, nesting = iter(self.planes), self.nesting or [Member(1)] * len(self.planes)
        return [Stored(self.name, tuple(islice(planes, m.planes)), m.record, m.nesting) for m in nesting]

    @property
    def records(self) -> list["Stored"]:
        """The tensor, if it is a record, and all the records inside it."""
        return [self, *(inner for member in self.members for inner in member.records)] if self.record else []

    def path(self, number: int) -> Iterator[tuple["Stored", int]]:
        """The records around a plane, the outermost first, each with the place of the member that has it."""
        for place, member in enumerate(self.members if self.record else ()):
            if 0 <= number < len(member.planes):
                yield from ((self, place), *member.path(number))
            number -= len(member.planes)

    def fitted(self, rows: int | None, cols: int) -> "Stored":
        return replace(self, planes=tuple(plane.fitted(rows, cols) for plane in self.planes))

    def member_bytes(self, rows: Size, cols: Size) -> list[Size]:
        """The bytes that each member takes in one block of a record."""
        return [member.nbytes(rows, cols, self.record) for member in self.members]

    def nbytes(self, rows: Size, cols: Size, within: Block | None = None) -> Size:
        """The size for one matrix, or `within` one block of it, when `x` is `rows` by `cols`."""
        down, across = extent(self.grid, within, rows, cols)
        if not self.record:
            return self.planes[0].layout.nbytes(down, across, self.planes[0].bits)
        size: Size = reduce(add, self.member_bytes(rows, cols))
        return size * down * across

    def grouped_rows(self, rows: int, groups: int) -> int | None:
        """The most rows that `groups` matrices of `rows` rows in all can have, once each is padded.

        None where each group takes the same room whatever its rows.
        """
        frame, axis = self.grid.frame, self.grid.frame.row_axis
        sides = [plane.grid.block[axis] * plane.layout.tile[axis] for plane in self.planes]
        if min(sides) >= WHOLE:
            return None
        sides += [step.block[axis] for step in frame.steps if isinstance(step, Pad)]
        period = lcm(*(side for side in sides if side < WHOLE))
        if any(plane.bits % 8 and (frame.flipped or plane.layout != LINEAR) for plane in self.planes):
            period *= 8
        return (rows + groups * (period - 1)) // period * period


def extent(grid: Grid, within: Block | None, rows: Size, cols: Size) -> tuple[Size, Size]:
    """The shape of a grid, or of its part in one block of a record."""
    shape = grid.shape(rows, cols)
    if not within:
        return shape
    height, width = (
        n if side == WHOLE else n * 0 + side for n, side in zip(shape, grid.cells(within), strict=True)
    )
    return height, width


def plain(name: str, type: Number, grid: Grid, layout: Layout = LINEAR) -> Stored:
    """The tensor of a field that is neither sliced nor part of a record."""
    return Stored(name, (Plane(name, type, grid, layout, 0, type.bits),))


@dataclass(frozen=True)
class Array:
    """A constant, or without `values` a tensor that is given: a row-major bit stream of codes."""

    name: str
    type: Number
    shape: tuple[int, ...]
    values: tuple[float, ...] | None = None
    is_input: bool = False  # it is not stored, and its sizes may be ANY_SIZE


ANY_SIZE = 0
