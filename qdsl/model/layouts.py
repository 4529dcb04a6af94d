"""Layouts: the order in memory of a grid's codes."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace
from math import prod

from qdsl.model.grids import Size, ceil_div, round_up
from qdsl.model.numbers import Number


@dataclass(frozen=True)
class Axis:
    """A factor of the rows or of the columns. The one without a size takes the rest."""

    name: str
    size: int | None = None
    backwards: bool = False


Groups = tuple[tuple[Axis, ...], ...]


_SIGNS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Alternative:
    """Another order inside each tile, for grids whose count of tiles on an axis compares so with `tiles`."""

    layout: Layout
    axis: int
    sign: str
    tiles: int

    def applies(self, tiles: int) -> bool:
        return bool(_SIGNS[self.sign](tiles, self.tiles))


@dataclass(frozen=True)
class Layout:
    name: str = field(compare=False)
    splits: tuple[tuple[Axis, ...], tuple[Axis, ...]]  # of the rows and of the columns, slowest first
    dimensions: Groups  # the same axes in memory order, grouped as torch sees them
    word: Number | None = None
    transposed: bool = False
    rows_start_on_bytes: bool = False
    reshaped: Groups = ()  # the axes grouped anew, for the tensor's shape alone
    alternative: Alternative | None = None  # `jobs.fitted` decides; until then it is ignored

    def __str__(self) -> str:
        return self.name

    @property
    def order(self) -> tuple[Axis, ...]:
        return tuple(axis for dimension in self.dimensions for axis in dimension)

    @property
    def shown(self) -> Groups:
        """The axes whose sizes make each dimension of the tensor."""
        return self.reshaped or self.dimensions

    @property
    def tile(self) -> tuple[int, int]:
        """The shape to whose multiple a grid is padded."""
        rows, cols = (prod(axis.size or 1 for axis in split) for split in self.splits)
        return rows, cols

    @property
    def open_axes(self) -> tuple[Axis, ...]:
        """The axes that take the rest of the rows and of the columns, and so count tiles."""
        return tuple(axis for split in self.splits for axis in split if axis.size is None)

    @property
    def tile_order(self) -> tuple[tuple[int, bool], ...] | None:
        """The order and directions of the open axes. None unless each tile lies together."""
        slowest = self.order[:2]
        if self.rows_start_on_bytes or {split[0] for split in self.splits} != set(slowest):
            return None
        if any(axis.size for axis in slowest):
            return None
        return tuple((self.open_axes.index(axis), axis.backwards) for axis in slowest)

    def anonymous(self) -> Layout:
        """The same layout, with its axes named by their places."""
        places = {axis.name: str(place) for place, axis in enumerate(self.splits[0] + self.splits[1])}

        def renamed(groups: Groups) -> Groups:
            return tuple(tuple(replace(axis, name=places[axis.name]) for axis in group) for group in groups)

        (rows, cols), dimensions, reshaped = map(renamed, (self.splits, self.dimensions, self.reshaped))
        return replace(self, splits=(rows, cols), dimensions=dimensions, reshaped=reshaped)

    def nbytes(self, rows: Size, cols: Size, bits: int) -> Size:
        """The size of a `rows` by `cols` grid of codes that are `bits` wide."""
        if self.rows_start_on_bytes:
            return rows * ceil_div(cols * bits, 8)
        return ceil_div(round_up(rows, self.tile[0]) * round_up(cols, self.tile[1]) * bits, 8)


_R, _C = Axis("R"), Axis("C")
LINEAR = Layout("linear", ((_R,), (_C,)), ((_R,), (_C,)), rows_start_on_bytes=True)
