"""Broadcasting a caller's tensor to an input's grid, by strides alone where they can say it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from qdsl.dispatch.shapes import Geometry, Shape
from qdsl.dispatch.tasks import display_name
from qdsl.errors import QdslError
from qdsl.model.calls import OuterRows, Stacking, Strides
from qdsl.model.grids import AXES, COLS, ROWS, WHOLE, Grid, Pad

# Leading dimensions that kernels step through without folding them, besides the innermost.
_MOST_OUTER_ROWS = 2


class Expansion(NamedTuple):
    """How a tensor fills a grid, whose dimensions are here as the caller writes them."""

    own: Shape  # the tensor's shape, with a 1 for each axis that it leaves out
    matrices: Shape
    rows: Shape
    cols: Shape

    @property
    def shape(self) -> Shape:
        return (*self.matrices, *self.rows, *self.cols)

    def expand(self, shape: Shape, strides: Shape) -> Shape:
        """The strides of the tensor once it is expanded to the grid."""
        steps = iter([stride for size, stride in zip(shape, strides, strict=True) if size != 1])
        return (0,) * (len(self.shape) - len(self.own)) + tuple(
            next(steps) if n != 1 else 0 for n in self.own
        )

    def fold(self, strides: Shape) -> Strides | None:
        """The strides by which kernels read the tensor, or None if it needs a copy."""
        rest = iter(strides)
        (matrix, stacked), (row, outer), (col, _) = (
            _folded(sizes, rest) for sizes in (self.matrices, self.rows, self.cols)
        )
        if not all(self.shape):
            return Strides(matrix, row, col)
        # Lanes take neighbouring columns of rows that lie apart, so those must be neighbours in memory.
        if stacked or len(outer) > _MOST_OUTER_ROWS or (outer and col > 1):
            return None
        return Strides(matrix, row, col, outer)


def _folded(sizes: Shape, strides: Iterator[int]) -> tuple[int, tuple[OuterRows, ...]]:
    """The stride of the innermost of some dimensions, and those that do not fold into it."""
    steps = [(size, stride) for size, stride in zip(sizes, strides, strict=False) if size != 1]
    outer, run = [], 1
    for (size, inner), (_, stride) in pairwise(reversed(steps)):
        run *= size
        if stride != size * inner:
            outer.append(OuterRows(run, stride))
            run = 1
    return steps[-1][1] if steps else 0, tuple(outer)


def broadcast(buffer: str, shape: Shape, grid: Grid, geometry: Geometry) -> Expansion:
    """How a tensor of `shape` fills a grid. One that does not is refused."""
    spellings = list(_spellings(grid, geometry))
    for own in (tuple(shape), _with_spanned_axes(shape, grid)):
        for expansion in (Expansion(own, *spelling) for spelling in spellings):
            pairs = zip(reversed(own), reversed(expansion.shape), strict=False)
            if len(own) <= len(expansion.shape) and all(size in (wanted, 1) for size, wanted in pairs):
                return expansion
    raise QdslError(
        f"{display_name(buffer)} has shape {list(shape)}, which does not broadcast to its grid "
        f"{[size for sizes in spellings[0] for size in sizes]} (one value per {grid.block})"
    )


def _spellings(grid: Grid, geometry: Geometry) -> Iterator[tuple[Shape, Shape, Shape]]:
    sizes = list(grid.shape(geometry.rows, geometry.cols))
    axis = grid.frame.row_axis
    pads = any(isinstance(step, Pad) and 1 < step.block[axis] < WHOLE for step in grid.frame.steps)
    follows_x = grid.block[axis] == 1 and not pads
    batch = geometry.batch
    if geometry.stacking is Stacking.OFFSETS:
        # Only the device knows how many blocks of rows a group has, so those share the group's value.
        batch, sizes[axis] = ((), sizes[axis]) if follows_x else (batch, 1)
    yield batch, (sizes[ROWS],), (sizes[COLS],)
    if follows_x and axis == ROWS and not geometry.batched:
        yield (), geometry.shape[:-1], (sizes[COLS],)


def _with_spanned_axes(shape: Shape, grid: Grid) -> Shape:
    """The shape with the axes that the block spans, which a caller may leave out."""
    sizes = list(shape)
    for axis in reversed(AXES):
        if grid.block[axis] == WHOLE and sizes:
            sizes.insert(len(sizes) - 1 + axis, 1)
    return tuple(sizes)
