"""Groups of columns as the generated GEMM takes them: each padded with zeros to whole stages.

A stage's codes lie together, and so do its scales. So groups that were padded one by one, and stored one
after another, are one wide matrix.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qdsl.api.formats import Format, parse
from qdsl.api.quantized import Quantized
from qdsl.codegen.gemm.layouts import fine_layout
from qdsl.codegen.gemm.staging import DEPTH
from qdsl.dispatch import binding, memory
from qdsl.dispatch.shapes import Geometry, Shape, tensor_view
from qdsl.dispatch.tasks import task_for
from qdsl.dispatch.tracing import SymbolicTensor, deferred
from qdsl.gemm import torch_mm
from qdsl.gemm.choices import UnsuitedError, require
from qdsl.gemm.operands import factors, viewed
from qdsl.gemm.problem import Operand, Problem
from qdsl.model import graph
from qdsl.model.graph import Decode, Encode, Node
from qdsl.model.grids import WHOLE, Block, ceil_div
from qdsl.model.jobs import Job, Output
from qdsl.model.numbers import F32, TYPES, Number
from qdsl.model.storage import plain

_ELEMENTS = {number: name for name, number in TYPES.items() if number.bits == 8}
_PREFIX = "staged_"
_STAGES = """
layout scales = N (K k:{cells}) -> K k N
layout codes = {layout}
format stages {{
  scale: f32 per {block} in scales
  data:  {element} in codes
  decode = data * scale
}}
"""


class InStages(NamedTuple):
    """A product's operands, symbolic."""

    x: SymbolicTensor
    x_scales: SymbolicTensor
    codes: Number  # of `x`
    block: int  # the columns that share one of its scales
    w: Quantized
    ends: SymbolicTensor  # of the groups, in stages


def in_stages(problem: Problem) -> InStages:
    offsets, (m, n, k), device = problem.offsets, map(int, problem.sizes), problem.device
    assert offsets is not None and problem.target
    (a, of_a), (w, of_w) = _column_half("a", problem.a, offsets), _column_half("w", problem.w, offsets)
    count = int(offsets.shape[0])
    width = (k + count * (DEPTH - 1)) // DEPTH * DEPTH
    for_a = _format(*of_a, 1, f"N (K k:{DEPTH}) -> K N k")
    for_w = _format(*of_w, DEPTH, fine_layout(of_w[0].grid, 8, problem.target))
    scales, x = _copied(a, of_a, for_a, problem).values()
    block, stored = min(of_a[1].grid.block.cols, DEPTH), _copied(w, of_w, for_w, problem)

    def seen(flat: Any, dtype: torch.dtype, shape: Shape, strides: Shape) -> Any:
        return SymbolicTensor(deferred(viewed, flat, dtype, shape, strides), dtype, device, shape, strides)

    views = {t.name: tensor_view(t, Geometry((n, width))) for t in for_w.definition.recipe(F32).tensors}
    tensors = {
        key: seen(stored[_PREFIX + key], memory.torch_dtype(v), v.shape, v.strides)
        for key, v in views.items()
    }
    return InStages(
        seen(x, torch.uint8, (m, width), (width, 1)),
        seen(scales, torch.float32, (m, width // block), (1, m)),
        of_a[0].type,
        block,
        Quantized(for_w, torch.Size((n, width)), w.dtype, tensors),
        seen(deferred(_ends_in_stages, offsets, k), torch.int32, (count,), (1,)),
    )


def _column_half(name: str, operand: Operand, offsets: Tensor) -> tuple[Quantized, tuple[Decode, Node]]:
    """The operand, with the values of its codes and its scale."""
    if not (isinstance(operand, Quantized) and operand.grouped_columns and operand.offsets is not None):
        raise UnsuitedError(f"'{name}' is not a column half that was quantized with offsets")
    own, given = ((t.dtype, t.shape, t.stride(), t.data_ptr()) for t in (operand.offsets, offsets))
    require(operand.offsets is offsets or own == given, f"'{name}' has another tensor of offsets")
    values, zero, scale = factors(operand._decoding().recipe) or (None, None, None)
    if zero or not (values and scale and values.type in _ELEMENTS and len(values.grid.frame.steps) == 1):
        raise UnsuitedError(f"'{name}' does not decode as 8-bit codes times a scale")
    cols = scale.grid.block.cols
    fits = cols in (DEPTH // 4, DEPTH // 2, WHOLE) or cols % DEPTH == 0
    require(fits, f"the blocks of '{name}' do not fit stages of {DEPTH} columns")
    return operand, (values, scale)


@lru_cache(maxsize=256)
def _format(values: Decode, scale: Node, most_rows: int, layout: str) -> Format:
    """The format of the wide matrix, in which up to so many rows may share a scale."""
    rows, cols = scale.grid.block
    block = Block(most_rows if rows == WHOLE or rows % most_rows == 0 else 1, min(cols, DEPTH))
    element, cells = _ELEMENTS[values.type], DEPTH // block.cols
    return parse(_STAGES.format(block=block, element=element, cells=cells, layout=layout))


def _copied(q: Quantized, parts: tuple[Decode, Node], format: Format, problem: Problem) -> dict[str, Any]:
    """The flat tensors of the groups in that format."""
    task, job = (
        task_for(q._decoding(), tuple(map(int, q._x_shape())), q._operands()),
        _copying(*parts, format),
    )
    views = {each.tensor.name: tensor_view(each.tensor, task.geometry) for each in job.outputs}
    return binding.plan(replace(task, job=job, results=views), problem.backend, q._operands(), {})


@lru_cache(maxsize=256)
def _copying(values: Decode, scale: Node, format: Format) -> Job:
    of_scales, of_codes = (tensor.planes[0] for tensor in format.definition.recipe(F32).tensors)
    grid = scale.grid.per(of_scales.grid.block)
    scales = Encode(grid, (graph.broadcast(scale, grid),), F32, label="scale")
    outputs = (
        Output(plain(_PREFIX + plane.field, plane.type, codes.grid, plane.layout), (codes,))
        for plane, codes in ((of_scales, scales), (of_codes, values.args[0]))
    )
    return Job("stages", tuple(outputs))


def _ends_in_stages(offsets: Tensor, cols: int) -> Tensor:
    return ceil_div(torch_mm.bounds(offsets, cols).diff(), DEPTH).cumsum(0, dtype=torch.int32)
