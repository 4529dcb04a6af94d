"""What the kernels may assume of a call. Calls of one variant share them."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from qdsl.codegen.heuristics import FEW_ELEMENTS, PER_ELEMENT_BLOCK, ROW_MULTIPLES, WIDTH_STEPS
from qdsl.codegen.index import Index, symbol
from qdsl.codegen.layout import ceil_pow2
from qdsl.model.calls import VECTOR_BYTES, Call, Stacking, Strides
from qdsl.model.graph import Input, Reduce
from qdsl.model.grids import COLS, ROWS, WHOLE, Frame, Grid, round_up
from qdsl.model.jobs import Job
from qdsl.model.storage import Plane


@dataclass(frozen=True)
class Spacing:
    """An input's axis whose elements are neighbours, if any, and what divides its other strides."""

    dense_axis: int | None
    multiple: int
    outer: int = 0  # leading dimensions that do not fold


@dataclass(frozen=True)
class Variant:
    """The part of a call that kernels specialise on."""

    row_multiple: int
    col_multiple: int
    reach: int  # the most columns: a power of two, or if rows are reduced whole some eighths of one
    small: bool
    empty: bool
    stacking: Stacking
    seed_by_value: bool
    spacings: tuple[tuple[str, Spacing], ...]
    alignment: tuple[tuple[str, int], ...]

    @property
    def rows_on_device(self) -> bool:
        return self.stacking in (Stacking.COUNTS, Stacking.OFFSETS)

    @property
    def may_be_empty(self) -> bool:
        return self.empty or self.rows_on_device

    @property
    def live(self) -> tuple[Index, Index]:
        """The shape of the matrix at hand."""
        rows = symbol("rows", 1 if self.rows_on_device else self.row_multiple)
        return rows, symbol("cols", self.col_multiple)

    @property
    def room(self) -> tuple[Index, Index]:
        """The shape for which that matrix is stored."""
        rows, cols = self.live
        return symbol("all_rows", self.row_multiple) if self.stacking is Stacking.COUNTS else rows, cols

    def width_of(self, frame: Frame) -> int:
        """A power of two that holds a frame along the columns of `x`."""
        return ceil_pow2(self.reach_of(frame))

    def reach_of(self, frame: Frame) -> int:
        """The most that a frame can have along the columns of `x`."""
        return frame.shape(1, self.reach)[COLS ^ frame.flipped]

    def multiple_of(self, frame: Frame) -> int:
        """A power of two that divides a frame's extent along the columns of `x`."""
        return gcd(frame.shape(*self.live)[COLS ^ frame.flipped].multiple, self.width_of(frame))


def classify(job: Job, call: Call) -> Variant:
    tensors = {name: node for name, node in job.inputs.items() if node.type}
    tensors |= {"x": activations(job)} if job.product else {}
    spacings = {name: _spacing(node, call.strides[name], call) for name, node in tensors.items()}
    by_columns = _stores_down_columns(job) or any(
        spacings[name].dense_axis == ROWS ^ node.grid.frame.flipped and is_per_element(node.grid)
        for name, node in tensors.items()
        if not node.indexed
    )
    by_rows = (by_columns or job.product) and call.stacking is not Stacking.OFFSETS
    width = ceil_pow2(call.cols)
    step = max(width // WIDTH_STEPS, 1) if _reduces_whole_rows(job) and not job.product else width
    return Variant(
        row_multiple=next(m for m in ROW_MULTIPLES if call.rows % m == 0) if by_rows else 1,
        col_multiple=gcd(call.cols, width),
        reach=round_up(max(int(call.cols), 1), step),
        small=not (by_columns or job.product) and call.rows * call.cols * _copies(call) <= FEW_ELEMENTS,
        empty=not (call.rows and call.cols),
        stacking=call.stacking,
        seed_by_value=call.seed_by_value,
        spacings=tuple(spacings.items()),
        alignment=tuple(sorted(call.alignment.items())),
    )


def activations(job: Job) -> Input:
    """The `x` of a GEMM."""
    (plane,) = job.outputs[0].tensor.planes
    return Input(plane.grid, (), "x", (job.product and job.product.codes) or plane.type)


def is_per_element(grid: Grid) -> bool:
    """Whether a grid has about a value for each element, and so a large share of the traffic."""
    return grid.block.rows * grid.block.cols <= PER_ELEMENT_BLOCK


def _copies(call: Call) -> int:
    return 1 if call.stacking is Stacking.OFFSETS else call.matrices


def _spacing(node: Input, strides: Strides, call: Call) -> Spacing:
    assert node.type
    steps = {COLS: strides.col, ROWS: strides.row}
    steps = {axis: step for axis, step in steps.items() if node.grid.block[axis] != WHOLE}
    is_linear = {COLS: True, ROWS: not strides.outer}
    dense = next((axis for axis, step in steps.items() if is_linear[axis] and step == 1), None)
    others = [step for axis, step in steps.items() if axis != dense] + [each.stride for each in strides.outer]
    if call.stacking is not Stacking.SINGLE:
        others.append(strides.matrix)
    vector = VECTOR_BYTES * 8 // node.type.bits
    multiple = 1 if dense is None else gcd(vector, *(step % vector for step in others))
    return Spacing(dense, multiple, len(strides.outer))


@lru_cache(maxsize=1024)
def _stores_down_columns(job: Job) -> bool:
    """Whether the number of rows decides where words, or even bytes, begin."""
    tensors = [*(output.tensor for output in job.outputs), *job.sources.values()]
    planes = (plane for tensor in tensors if not tensor.indexed for plane in tensor.planes)
    return any(
        _last_open_axis(plane) == ROWS and (is_per_element(plane.grid) or plane.bits % 8) for plane in planes
    )


@lru_cache(maxsize=1024)
def _reduces_whole_rows(job: Job) -> bool:
    """Whether a tile may have to be as wide as the matrix."""
    grids = (node.grid for node in job.nodes if isinstance(node, Reduce))
    return any(
        grid.block[COLS ^ grid.frame.flipped] == WHOLE != grid.block[grid.frame.row_axis] for grid in grids
    )


def _last_open_axis(plane: Plane) -> int:
    last = [axis.name for axis in plane.layout.order if axis.size is None][-1]
    return any(axis.name == last for axis in plane.layout.splits[COLS]) ^ plane.grid.frame.flipped
