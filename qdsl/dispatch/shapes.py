"""How torch sees stored bytes: dtypes, shapes and strides. Sizes may be symbolic, and torch is not needed."""

from math import prod
from typing import NamedTuple

from qdsl.model.calls import Call, Stacking
from qdsl.model.grids import ROWS, ceil_div
from qdsl.model.layouts import Axis, Layout
from qdsl.model.numbers import TYPES, Number
from qdsl.model.storage import Array, Plane, Stored

Shape = tuple[int, ...]


class Dtype(NamedTuple):
    name: str  # in torch
    itemsize: int


BYTE = Dtype("uint8", 1)

DTYPES = {
    TYPES["f32"]: Dtype("float32", 4),
    TYPES["f16"]: Dtype("float16", 2),
    TYPES["bf16"]: Dtype("bfloat16", 2),
    TYPES["e4m3"]: Dtype("float8_e4m3fn", 1),
    TYPES["e5m2"]: Dtype("float8_e5m2", 1),
    TYPES["e4m3fnuz"]: Dtype("float8_e4m3fnuz", 1),
    TYPES["e5m2fnuz"]: Dtype("float8_e5m2fnuz", 1),
    TYPES["e8m0"]: Dtype("float8_e8m0fnu", 1),
    TYPES["e2m1"]: Dtype("float4_e2m1fn_x2", 1),
    TYPES["i8"]: Dtype("int8", 1),
    TYPES["i16"]: Dtype("int16", 2),
    TYPES["i32"]: Dtype("int32", 4),
}


class View(NamedTuple):
    dtype: Dtype
    shape: Shape
    strides: Shape
    nbytes: int  # with the padding that the strides hide
    transposed: bool = False  # only then may they hide any

    def __str__(self) -> str:
        strides = "" if self.strides == row_major(self.shape) else f" with strides {self.strides}"
        return f"{self.dtype.name} {list(self.shape)}{strides}"

    @property
    def hides_padding(self) -> bool:
        return self.transposed and prod(self.shape) * self.dtype.itemsize != self.nbytes

    def stacked(self, batch: Shape) -> "View":
        steps = (step * (self.nbytes // self.dtype.itemsize) for step in row_major(batch))
        shape, strides = (*batch, *self.shape), (*steps, *self.strides)
        return self._replace(shape=shape, strides=strides, nbytes=prod(batch) * self.nbytes)


class Geometry(NamedTuple):
    """How the shape of `x` divides into matrices."""

    shape: Shape
    stacking: Stacking = Stacking.SINGLE
    groups: int = 1  # under OFFSETS

    @property
    def batched(self) -> bool:
        return self.stacking in (Stacking.BATCH, Stacking.COUNTS)

    @property
    def batch(self) -> Shape:
        """The dimensions that number the matrices."""
        if self.stacking is Stacking.OFFSETS:
            return (self.groups,)
        return self.shape[:-2] if self.batched else ()

    @property
    def rows(self) -> int:
        return self.shape[-2] if self.batched else prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def call(self) -> Call:
        return Call(self.rows, self.cols, stacking=self.stacking, matrices=prod(self.batch))


def row_major(shape: Shape) -> Shape:
    return tuple(prod(shape[i + 1 :]) for i in range(len(shape)))


def contiguous(dtype: Dtype, shape: Shape) -> View:
    return View(dtype, shape, row_major(shape), prod(shape) * dtype.itemsize)


def dtype_of(type: Number) -> Dtype:
    """torch's own dtype for a type, or else unsigned words."""
    return DTYPES.get(type) or _unsigned(type.bits)


def tensor_view(tensor: Stored, geometry: Geometry) -> View:
    matrix = _matrix_view(tensor, geometry.rows, geometry.cols)
    if geometry.stacking is not Stacking.OFFSETS or tensor.grouped_rows(0, 1) is None:
        return matrix.stacked(geometry.batch)
    if _has_a_row_for_each(tensor):
        return matrix
    # Each group begins on a byte, which for narrow codes need not be the start of a word.
    dtype = BYTE if tensor.planes[0].layout.word else matrix.dtype
    return contiguous(dtype, (geometry.call.nbytes(tensor) // dtype.itemsize,))


def array_view(array: Array) -> View:
    return _packed(dtype_of(array.type), array.shape, array.type.bits)


def _unsigned(bits: int) -> Dtype:
    return Dtype(f"uint{bits}", bits // 8) if bits in (16, 32) else BYTE


def _has_a_row_for_each(tensor: Stored) -> bool:
    """Whether groups of any size, one after another, are stored as all their rows would be."""
    layout = tensor.planes[0].layout
    rows_first = tensor.record is not None or (
        _leads_with_rows(layout, layout.order) and not layout.transposed
    )
    unpadded = tensor.grouped_rows(0, 2) == 0 and tensor.grid.block.rows == 1
    return rows_first and unpadded and not tensor.grid.frame.flipped


def _leads_with_rows(layout: Layout, axes: tuple[Axis, ...]) -> bool:
    return axes[: len(layout.splits[ROWS])] == layout.splits[ROWS]


def _matrix_view(tensor: Stored, rows: int, cols: int) -> View:
    down, across = tensor.grid.shape(rows, cols)
    if tensor.record:
        return contiguous(BYTE, (down, across * sum(tensor.member_bytes(rows, cols))))
    (plane,) = tensor.planes
    dtype = dtype_of(plane.type) if plane.bits == plane.type.bits else _unsigned(plane.bits)
    if plane.layout.rows_start_on_bytes:
        return contiguous(dtype, (down, ceil_div(across * plane.bits, 8 * dtype.itemsize)))
    return _arranged(plane, dtype_of(plane.layout.word) if plane.layout.word else dtype, down, across)


def _arranged(plane: Plane, dtype: Dtype, down: int, across: int) -> View:
    layout = plane.layout
    sizes = {
        axis.name: axis.size or ceil_div(extent, tile)
        for split, extent, tile in zip(layout.splits, (down, across), layout.tile, strict=True)
        for axis in split
    }
    codes = tuple(prod(sizes[axis.name] for axis in dimension) for dimension in layout.shown)
    view = _packed(dtype, codes, plane.bits)
    if not layout.transposed or len(view.shape) < 2:
        return view
    shape = list(view.shape)
    for i, dimension in enumerate(layout.dimensions):
        if _leads_with_rows(layout, dimension):
            live = down * prod(sizes[axis.name] for axis in dimension[len(layout.splits[ROWS]) :])
            shape[i] = ceil_div(live * plane.bits, 8 * dtype.itemsize) if i == len(shape) - 1 else live
    return view._replace(shape=tuple(shape[::-1]), strides=view.strides[::-1], transposed=True)


def _packed(dtype: Dtype, codes: Shape, bits: int) -> View:
    """A view whose last dimension counts words, or flat bytes if that does not end on one."""
    word = 8 * dtype.itemsize
    if codes[-1] * bits % word == 0:
        return contiguous(dtype, (*codes[:-1], codes[-1] * bits // word))
    return contiguous(dtype if dtype.itemsize == 1 else BYTE, (ceil_div(prod(codes) * bits, 8),))
