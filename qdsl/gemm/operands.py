"""A quantized operand as vendors' kernels see it: row-major codes, less a zero point, times a scale.

Only the decode graph and the layout of the codes count. The scale and the zero point may be any expression
that is coarser than an element. What is stored as the kernel wants it is passed as it is, and anything else
is written in the wanted form by a small generated kernel.
"""

from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qdsl import lang
from qdsl.api.quantized import Quantized
from qdsl.dispatch import binding, memory
from qdsl.dispatch.backends import Backend
from qdsl.dispatch.shapes import Geometry, Shape, View, contiguous, dtype_of, row_major, tensor_view
from qdsl.dispatch.tasks import Task, task_for
from qdsl.dispatch.tracing import SymbolicTensor, deferred
from qdsl.gemm.choices import UnsuitedError, require
from qdsl.gemm.problem import Operand
from qdsl.model import graph, jobs
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Apply, Codes, Constant, Decode, Encode, Node, Op
from qdsl.model.grids import ELEMENT, TENSOR, WHOLE
from qdsl.model.jobs import Job, Output
from qdsl.model.layouts import LINEAR
from qdsl.model.numbers import F32, Number
from qdsl.model.recipe import Recipe
from qdsl.model.storage import Plane, Stored, plain
from qdsl.transforms.integer_sums import block_size

ROW_MAJOR, COLUMN_MAJOR = "row-major", "column-major"


class Form(NamedTuple):
    """How a kernel takes scales, in the words of a spec."""

    type: str
    block: str
    layout: str = "linear"

    def __str__(self) -> str:
        return f"{self.type} per {self.block} in {self.layout}"

    def shape(self, rows: int, cols: int) -> tuple[int, int]:
        return _plane(self).grid.shape(rows, cols)

    def holds(self, values: Node) -> bool:
        """Whether it can take the values with no loss."""
        plane = _plane(self)
        sides = zip(values.grid.block, plane.grid.block, strict=True)
        exact = plane.type == F32 or (isinstance(values, Decode) and values.type == plane.type)
        return exact and all(side == WHOLE or side % own == 0 for side, own in sides)


PER_TENSOR, PER_ROW = Form("f32", "tensor"), Form("f32", "row")


class Factored(NamedTuple):
    """A symbolic operand and its factors."""

    q: Quantized
    task: Task
    data: Stored
    zero: Node | None
    scale: Node

    @property
    def element(self) -> Number:
        return self.data.planes[0].type

    def codes(self) -> Any:
        """The codes as a matrix, in torch's dtype for them."""
        shape = prod(self.q.shape[:-1]), self.q.shape[-1] * self.element.bits // 8
        found = self._in_place(self.data.name, contiguous(dtype_of(self.element), shape))
        require(found is not None, f"the codes do not start on a multiple of {VECTOR_BYTES} bytes")
        return found

    def values(self, node: Node, form: Form, backend: Backend) -> Any:
        """A scale or a zero point, in a kernel's form."""
        job, geometry, source = _job(node, form), self.task.geometry, _stored_as_is(node)
        wanted = job.outputs[0].tensor
        view = tensor_view(wanted, geometry)
        if view.transposed:
            # The rows that pad a transposed layout go with the rows that pad the codes.
            view = view._replace(shape=(view.strides[1], view.shape[1]))
        if (
            source
            and self._lies_as(source, wanted)
            and (found := self._in_place(source.name, view)) is not None
        ):
            return found
        return binding.plan(
            replace(self.task, job=job, results={"out": view}), backend, self.q._operands(), {}
        )["out"]

    def strided_scales(self, backend: Backend) -> tuple[SymbolicTensor, int]:
        """The scales as a float32 matrix with a row for each of the operand's or for all, and their block."""
        block, source, geometry = self.scale.grid.block, _stored_as_is(self.scale), self.task.geometry
        name = "row" if block.cols == WHOLE else f"1x{block.cols}"
        forms = [Form("f32", name, layout) for layout in ("linear", "tma_aligned", "column_major")]
        forms = [PER_TENSOR] if block == TENSOR and self.q.offsets is None else forms
        stored = (f for f in forms if source and self._lies_as(source, _job(self.scale, f).outputs[0].tensor))
        form = next(stored, forms[0])
        view = tensor_view(_job(self.scale, form).outputs[0].tensor, geometry)
        scales = self.values(self.scale, form, backend)
        symbol = scales.symbol if isinstance(scales, SymbolicTensor) else scales
        return SymbolicTensor(symbol, torch.float32, self.q.device, view.shape, view.strides), block.cols

    def _lies_as(self, tensor: Stored, other: Stored) -> bool:
        """Whether the two hold their codes alike. Groups may each be padded, or laid out by columns."""
        geometry = self.task.geometry
        if self.q.offsets is not None and {tensor.planes[0].layout, other.planes[0].layout} != {LINEAR}:
            return False
        return _description(tensor, geometry) == _description(other, geometry)

    def _in_place(self, name: str, view: View) -> Any:
        """A stored tensor's own memory as `view`, or None if that cannot be had."""
        tensor: Any = self.q[name]
        own, dtype = self.task.sources[name], memory.torch_dtype(view)
        if memory.misalignment(tensor) or own.hides_padding or not memory.in_order(name, tensor, own):
            return None
        if (tensor.dtype, tensor.shape, tensor.strides) == (dtype, view.shape, view.strides):
            return tensor
        if tensor.dtype != dtype and not memory.has_strides(tensor, row_major(tensor.shape)):
            return None
        return deferred(viewed, tensor, dtype, view.shape, view.strides)


def factored(name: str, operand: Operand, in_groups: bool = False) -> Factored:
    """The factors of one matrix, whose rows may have been quantized `in_groups`."""
    if not isinstance(operand, Quantized):
        raise UnsuitedError(f"'{name}' is plain")
    is_whole = operand.offsets is None or (in_groups and not operand.grouped_columns)
    require(is_whole and not operand.batched, f"'{name}' was quantized as several matrices")
    request, (*leading, cols) = operand._decoding(), operand._x_shape()
    recipe, task = request.recipe, task_for(request, (*leading, int(cols)), operand._operands())
    found = _factors(recipe)
    if found is None:
        raise UnsuitedError(f"{recipe.name} does not decode as one tensor of codes times a scale")
    data, sizes = found[0], (task.geometry.rows, task.geometry.cols)
    unpadded = recipe.frame.shape(*sizes) == data.grid.frame.shape(*sizes)
    unpadded = unpadded and (operand.offsets is None or data.grouped_rows(0, 2) == 0)
    dense = unpadded and _arrangement(data, task.geometry) == ROW_MAJOR
    require(dense, f"the codes of '{name}' are padded or not row-major")
    return Factored(operand, task, *found)


def row_major_factors(recipe: Recipe) -> tuple[Number, Node] | None:
    """The type of the codes and the scale, if there is no zero point and the codes may lie row by row."""
    data, zero, scale = _factors(recipe) or (None, None, None)
    if not data or zero or not scale:
        return None
    layout = data.planes[0].layout
    return (data.planes[0].type, scale) if layout.order == layout.splits[0] + layout.splits[1] else None


def viewed(tensor: Tensor, dtype: torch.dtype, shape: Shape, strides: Shape) -> Tensor:
    return tensor.view(dtype).as_strided(shape, strides)


def _description(tensor: Stored, geometry: Geometry) -> object:
    return tensor.planes[0].type, tensor.grid, _arrangement(tensor, geometry)


def _arrangement(tensor: Stored, geometry: Geometry) -> object:
    """What says where each code of a plain tensor lies at this size. Layouts that differ may share it."""
    (plane,) = tensor.planes
    layout, (down, across) = plane.layout, plane.grid.shape(geometry.rows, geometry.cols)
    if tensor.nbytes(geometry.rows, geometry.cols) * 8 != down * across * plane.bits:
        return layout
    rows, cols = layout.splits
    orders = {rows + cols: ROW_MAJOR, cols + rows: COLUMN_MAJOR}
    return layout if any(axis.backwards for axis in layout.order) else orders.get(layout.order, layout)


def _stored_as_is(values: Node) -> Stored | None:
    """The tensor that holds these values and nothing else."""
    codes = values.args[0] if isinstance(values, Decode) else None
    if isinstance(codes, Codes) and len(codes.tensors) == 1 and not codes.tensors[0].record:
        tensor = codes.tensors[0]
        return tensor if tensor.planes[0].bits == tensor.planes[0].type.bits else None
    return None


@lru_cache(maxsize=256)
def two_levels(scale: Node) -> tuple[Node, Node]:
    """A scale as a product whose second factor is one for the whole tensor."""
    one = Constant(scale.grid.per(TENSOR), (), 1.0)
    if _is(scale, Op.MULTIPLY) and _finer_first(scale)[1].grid.block == TENSOR:
        inner, outer = _finer_first(scale)
        return inner, outer
    if _is(scale, Op.DIVIDE) and scale.args[1].grid.block == TENSOR:
        return scale.args[0], graph.apply(Op.DIVIDE, one, scale.args[1])
    return scale, one


@lru_cache(maxsize=256)
def _factors(recipe: Recipe) -> tuple[Stored, Node | None, Node] | None:
    """As `factors`, with the tensor that holds the codes and nothing else."""
    found = factors(recipe)
    return (data, *found[1:]) if found and (data := _stored_as_is(found[0])) else None


@lru_cache(maxsize=256)
def factors(recipe: Recipe) -> tuple[Decode, Node | None, Node] | None:
    """The values of stored codes, the zero point and the scale."""
    stored: dict[Node, Node] = {field.codes: jobs.stored_codes(recipe, field) for field in recipe.fields}
    (decode,) = graph.substitute([recipe.decode], stored)
    if not _is(decode, Op.MULTIPLY):
        return None
    values, scale = _finer_first(decode)
    values, zero = values.args if _is(values, Op.SUBTRACT) else (values, None)
    coarse = all(node.grid.block != ELEMENT for node in (scale, zero) if node)
    if coarse and isinstance(values, Decode) and isinstance(values.args[0], Codes):
        return (values, zero, scale) if values.grid.block == ELEMENT else None
    return None


def _is(node: Node, op: Op) -> bool:
    return isinstance(node, Apply) and node.op is op


def _finer_first(node: Node) -> list[Node]:
    return sorted(node.args, key=block_size)


@cache
def _plane(form: Form) -> Plane:
    definition = lang.parse(f"format form {{ scale: {form}  data: f32  decode = data * scale }}")
    return definition.recipe(F32).tensors[0].planes[0]


@lru_cache(maxsize=1024)
def _job(values: Node, form: Form) -> Job:
    plane = _plane(form)
    grid = values.grid.per(plane.grid.block)
    codes = Encode(grid, (graph.broadcast(values, grid),), plane.type, label="out")
    return Job("scales", (Output(plain("out", plane.type, grid, plane.layout), (codes,)),))
