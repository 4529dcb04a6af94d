"""Stored tensors: which bits of which fields lie where."""

from dataclasses import dataclass, replace
from functools import reduce
from math import lcm
from operator import add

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


@dataclass(frozen=True)
class Stored:
    """One tensor in memory: a plane, or a record of several.

    A record holds its blocks in row-major order. Within a block its planes follow one another, each
    laid out as if the block were its whole grid.
    """

    name: str
    planes: tuple[Plane, ...]
    record: Block | None = None

    @property
    def grid(self) -> Grid:
        grid = self.planes[0].grid
        return grid.per(self.record) if self.record else grid

    def fitted(self, rows: int | None, cols: int) -> "Stored":
        return replace(self, planes=tuple(plane.fitted(rows, cols) for plane in self.planes))

    def extent(self, plane: Plane, rows: Size, cols: Size) -> tuple[Size, Size]:
        """The shape that a plane's layout arranges: its grid, or one record's part of it."""
        shape = plane.grid.shape(rows, cols)
        if not self.record:
            return shape
        cells = plane.grid.cells(self.record)
        height, width = (n if side == WHOLE else n * 0 + side for n, side in zip(shape, cells, strict=True))
        return height, width

    def plane_bytes(self, rows: Size, cols: Size) -> list[Size]:
        """The bytes that each plane takes: in all, or in one record."""
        return [plane.layout.nbytes(*self.extent(plane, rows, cols), plane.bits) for plane in self.planes]

    def nbytes(self, rows: Size, cols: Size) -> Size:
        """The size for one matrix, when the caller's `x` is `rows` by `cols`."""
        size: Size = reduce(add, self.plane_bytes(rows, cols))
        down, across = self.grid.shape(rows, cols)
        return size * down * across if self.record else size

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
