"""A position in the matrix, and the cells of each grid that lie there."""

from collections.abc import Sequence
from dataclasses import dataclass

from qdsl.codegen.addressing import Shape
from qdsl.codegen.index import Index, index, lesser
from qdsl.model.grids import AXES, WHOLE, Block, Grid


@dataclass(frozen=True)
class Coordinates:
    """An element's row and column in the caller's `x`."""

    element: Shape
    bounds: tuple[Index | None, Index | None] = (None, None)  # what each is known to be less than

    @classmethod
    def of_cell(cls, grid: Grid, cell: Shape) -> "Coordinates":
        row, col = (index(0) if side == WHOLE else n * side for n, side in zip(cell, grid.block, strict=True))
        return cls((col, row) if grid.frame.flipped else (row, col))

    def along(self, grid: Grid, axis: int) -> Index:
        return self.element[axis ^ grid.frame.flipped]

    def cell(self, grid: Grid) -> Shape:
        sides = grid.block
        row, col = (
            index(0) if sides[axis] == WHOLE else self.along(grid, axis) // sides[axis] for axis in AXES
        )
        return row, col

    def inside(self, grid: Grid, extent: Shape, axes: Sequence[int] = AXES) -> list[str]:
        """The conditions for the grid's cell here to be within `extent`, less those known to hold."""
        return [
            f"{self.cell(grid)[axis]} < {extent[axis]}"
            for axis in axes
            if grid.block[axis] != WHOLE
            and self.bounds[axis ^ grid.frame.flipped] != extent[axis] * grid.block[axis]
        ]

    def window(self, grid: Grid, block: Block, live: Shape) -> tuple[Shape, Shape]:
        """The first of a grid's cells in the block around this place, and their number on each axis."""
        firsts, counts = [], []
        for axis, (cells, size) in enumerate(zip(grid.cells(block), grid.shape(*live), strict=True)):
            if cells == 1:
                first, count = self.cell(grid)[axis], index(1)
            elif cells == WHOLE:
                first, count = index(0), size
            else:
                first = self.along(grid, axis) // block[axis] * cells
                count = index(cells) if size.multiple % cells == 0 else lesser(cells, size - first)
            firsts.append(first)
            counts.append(count)
        return (firsts[0], firsts[1]), (counts[0], counts[1])
