"""Broadcasting a caller's tensor to an input's grid, by strides alone where they can say it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from qdsl.dispatch.shapes import Geometry, Shape
from qdsl.dispatch.tasks import spoken
from qdsl.errors import QdslError
from qdsl.model.calls import Stacking, Strides
from qdsl.model.grids import AXES, COLS, ROWS, WHOLE, Grid, Pad


class Target(NamedTuple):
    """A grid's dimensions as the caller may write them. Each group folds into one stride."""

    matrices: Shape
    rows: Shape
    cols: Shape

    @property
    def shape(self) -> Shape:
        return (*self.matrices, *self.rows, *self.cols)


def broadcast(buffer: str, tensor: Tensor, grid: Grid, geometry: Geometry) -> tuple[Tensor, Strides | None]:
    """The tensor expanded to the grid, and its strides if three are enough."""
    targets = list(_targets(grid, geometry))
    for candidate in (tensor, _with_spanned_axes(tensor, grid)):
        for target in targets:
            if _broadcasts(candidate.shape, target.shape):
                expanded = candidate.expand(target.shape)
                return expanded, _fold(expanded.stride(), target)
    raise QdslError(
        f"{spoken(buffer)} has shape {list(tensor.shape)}, which does not broadcast to its grid "
        f"{list(targets[0].shape)} (one value per {grid.block})"
    )


def _targets(grid: Grid, geometry: Geometry) -> Iterator[Target]:
    sizes = list(grid.shape(geometry.rows, geometry.cols))
    axis = grid.frame.row_axis
    pads = any(isinstance(step, Pad) and 1 < step.block[axis] < WHOLE for step in grid.frame.steps)
    follows_x = grid.block[axis] == 1 and not pads
    batch = geometry.batch
    if geometry.stacking is Stacking.OFFSETS:
        # Only the device knows how many blocks of rows a group has, so those share the group's value.
        batch, sizes[axis] = ((), sizes[axis]) if follows_x else (batch, 1)
    yield Target(batch, (sizes[ROWS],), (sizes[COLS],))
    if follows_x and axis == ROWS and not geometry.batched:
        yield Target((), geometry.shape[:-1], (sizes[COLS],))


def _with_spanned_axes(tensor: Tensor, grid: Grid) -> Tensor:
    """The caller may leave out an axis that the block spans: one scale for each row is a vector."""
    for axis in reversed(AXES):
        if grid.block[axis] == WHOLE and tensor.dim():
            tensor = tensor.unsqueeze(axis - 2)
    return tensor


def _broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _fold(strides: Shape, target: Target) -> Strides | None:
    rest, folded = iter(strides), []
    for sizes in target:
        steps = [(size, stride) for size, stride in zip(sizes, rest, strict=False) if size != 1]
        gaps = any(outer != size * inner for (_, outer), (size, inner) in pairwise(steps))
        if gaps and 0 not in target.shape:
            return None
        folded.append(steps[-1][1] if steps else 0)
    return Strides(*folded)
