"""Handing a vendor's kernel the factors of a quantized tensor.

What is stored as the kernel wants it is passed as it is. Any other scale, whatever its type, block, layout or
expression, is written in the wanted form by a small generated kernel.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from torch import Tensor

from qdsl import lang
from qdsl.api.quantized import Quantized
from qdsl.dispatch import memory
from qdsl.dispatch.backends import Backend
from qdsl.dispatch.shapes import Geometry, View, contiguous, dtype_of, tensor_view
from qdsl.gemm.choices import UnsuitedError
from qdsl.gemm.factors import Factors, arrangement, stored_as_is
from qdsl.gemm.launches import Kernel
from qdsl.model import graph
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Decode, Encode, Node
from qdsl.model.grids import WHOLE
from qdsl.model.jobs import Job, Output
from qdsl.model.numbers import F32
from qdsl.model.storage import Plane, Stored, plain

Reader = Callable[[Quantized], Tensor]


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


def codes_reader(q: Quantized, factors: Factors) -> Reader:
    """It gives the codes as a matrix, in torch's dtype for them."""
    shape = q.shape[:-1].numel(), q.shape[-1] * factors.element.bits // 8
    reader = _in_place(q, factors.data.name, contiguous(dtype_of(factors.element), shape))
    if reader is None:
        raise UnsuitedError(f"the codes do not start on a multiple of {VECTOR_BYTES} bytes")
    return reader


def values_reader(q: Quantized, values: Node, form: Form, backend: Backend) -> Reader:
    job, task, source = _job(values, form), q._task(), stored_as_is(values)
    wanted = job.outputs[0].tensor
    view = tensor_view(wanted, task.geometry)
    if view.hides_padding:
        # The rows that pad a transposed layout go with the rows that pad the codes.
        view = view._replace(shape=(view.strides[1], view.shape[1]))
    if source and _is_alike(source, wanted, task.geometry) and (reader := _in_place(q, source.name, view)):
        return reader
    kernel = Kernel(
        replace(task, job=job, results={"out": view}),
        lambda site, _: site.launch(backend.prepare(job, site.call, site.sizes, site.device)),
    )
    return lambda q: kernel.launch(q._tensors)


def _in_place(q: Quantized, name: str, view: View) -> Reader | None:
    """A reader of the stored tensor's own memory, if that can be had."""
    tensor, own, dtype = q[name], q._task().sources[name], memory.torch_dtype(view)
    if tensor.data_ptr() % VECTOR_BYTES or own.hides_padding or not memory.in_order(name, tensor, own):
        return None
    if (tensor.dtype, tensor.shape, tensor.stride()) == (dtype, view.shape, view.strides):
        return lambda q: q._tensors[name]
    if tensor.dtype != dtype and not tensor.is_contiguous():
        return None
    return lambda q: q._tensors[name].view(dtype).as_strided(view.shape, view.strides)


def _is_alike(source: Stored, wanted: Stored, geometry: Geometry) -> bool:
    have, want = ((t.planes[0].type, t.grid, arrangement(t, geometry)) for t in (source, wanted))
    return have == want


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
