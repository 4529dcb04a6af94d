"""A position in the matrix, and the cells of each grid that lie there."""

from collections.abc import Sequence
from dataclasses import dataclass

from qdsl.codegen.addressing import Addressing, Shape
from qdsl.codegen.index import Index, index, lesser
from qdsl.model.grids import AXES, COLS, ELEMENT, WHOLE, Block, Grid


@dataclass(frozen=True)
class Coordinates:
    """An element's row and column in the caller's `x`."""

    element: Shape
    bounds: tuple[Index | None, Index | None] = (None, None)  # what each is known to be less than
    slot: Index | None = None  # the row of the indexed buffers, in a job that has some
    slots: Index | None = None  # how many there are
    odd: Block = ELEMENT  # the tile's odd sides
    in_run: Shape = (
        index(0),
        index(0),
    )  # the part of `element` that lies in a run of such a side, or past it
    live: tuple[str, ...] = ()  # conditions on the column that tell the compiler early what lies beyond a row

    @classmethod
    def of_cell(cls, grid: Grid, cell: Shape) -> "Coordinates":
        row, col = (index(0) if side == WHOLE else n * side for n, side in zip(cell, grid.block, strict=True))
        return cls((col, row) if grid.frame.flipped else (row, col))

    def along(self, grid: Grid, axis: int) -> Index:
        """The element's coordinate. In a grid of whole runs, a place past a run's end belongs to it."""
        own = axis ^ grid.frame.flipped
        is_coarse = self.odd[own] > 1 and (grid.block[axis] == WHOLE or grid.block[axis] % self.odd[own] == 0)
        return self.element[own] + self.in_run[own] * -1 if is_coarse else self.element[own]

    def at_corner(self, grid: Grid) -> list[str]:
        """The conditions for the element to be the first of its cell."""
        offsets = []
        for axis, side in enumerate(grid.block):
            own = axis ^ grid.frame.flipped
            offsets.append(self.along(grid, axis) if side == WHOLE else self.along(grid, axis) % side)
            offsets += [self.in_run[own]] if side >= self.odd[own] else []
        return [f"{offset} == 0" for offset in offsets if offset != 0]

    def cell(self, grid: Grid) -> Shape:
        sides = grid.block
        row, col = (
            index(0) if sides[axis] == WHOLE else self.along(grid, axis) // sides[axis] for axis in AXES
        )
        return row, col

    def inside(self, grid: Grid, extent: Shape, axes: Sequence[int] = AXES) -> list[str]:
        """The conditions for the grid's cell here to be within `extent`, less those known to hold."""
        of_x = [axis ^ grid.frame.flipped for axis in axes]
        finer = [own for axis, own in zip(axes, of_x, strict=True) if grid.block[axis] < self.odd[own]]
        has_cols = COLS in of_x and grid.block[COLS ^ grid.frame.flipped] != WHOLE
        early = [*self.live * has_cols, *(f"{self.in_run[own]} < {self.odd[own]}" for own in finer)]
        return early + [
            f"{self.cell(grid)[axis]} < {extent[axis]}"
            for axis in axes
            if grid.block[axis] != WHOLE
            and self.bounds[axis ^ grid.frame.flipped] != extent[axis] * grid.block[axis]
        ]

    def in_memory(self, at: Addressing, axes: Sequence[int] = AXES) -> list[str]:
        """The conditions for the cell here to have memory."""
        after_first = [f"{self.cell(at.grid)[COLS]} >= {at.first}"] * (at.first > 0)
        if at.mapped:
            return [
                f"{self.slot} < {self.slots}",
                *after_first,
                *self.inside(at.grid, at.extent, [COLS] * (COLS in axes)),
            ]
        return after_first + self.inside(at.grid, at.extent, axes)

    def stored_cell(self, at: Addressing) -> Shape:
        """The cell here, as the digits of an addressing number it."""
        row, col = self.cell(at.grid)
        return (self.slot // at.mapped if self.slot and at.mapped else row), col

    def window(self, grid: Grid, block: Block, live: Shape) -> tuple[Shape, Shape]:
        """The first of a grid's cells in the block around this place, and their number on each axis."""
        firsts, counts = [], []
        for axis, (cells, size) in enumerate(zip(grid.cells(block), grid.shape(*live), strict=True)):
            if cells == 1:
                first, count = self.cell(grid)[axis], index(1)
            elif cells == WHOLE:
                first, count = index(0), size
            else:
                first = self.along(grid.per(block), axis) // block[axis] * cells
                count = index(cells) if size.multiple % cells == 0 else lesser(cells, size - first)
            firsts.append(first)
            counts.append(count)
        return (firsts[0], firsts[1]), (counts[0], counts[1])
