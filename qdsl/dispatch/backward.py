"""The backward pass of `fake_quantize`: generated kernels, and torch's scatter between them for `pick`."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from qdsl.dispatch import ops
from qdsl.dispatch.broadcasting import broadcast
from qdsl.dispatch.requests import Request, backward_for, step_name
from qdsl.dispatch.shapes import Geometry, Shape
from qdsl.dispatch.tasks import FLOATS_BY_NAME, Operands, Tensors, geometry_of, given_types
from qdsl.errors import QdslError
from qdsl.model.calls import Stacking
from qdsl.model.grids import Grid
from qdsl.transforms.adjoints import MOST_PLACES, ROW_NUMBERS, Join, Scatter
from qdsl.transforms.gradients import GRADIENT, Term, Value

# For a shard of a tensor: the request and operands with which it runs a step alone.
Share = Callable[[Request, Operands], tuple[Request, Operands]]


def terms(request: Request, operands: Operands) -> tuple[Term, ...]:
    """What the gradients of the buffers that `request.detail` names are sums of."""
    return backward_for(request, given_types(request, operands)).terms


def gradients(request: Request, shape: Shape, operands: Operands, share: Share | None = None) -> list[Tensor]:
    """The gradients of the buffers that `request.detail` names, for an `x` of `shape`."""
    geometry, gradient = geometry_of(shape, request.batched, operands), operands[GRADIENT]
    backward, made = backward_for(request, given_types(request, operands)), {}
    for number, (job, values) in enumerate(backward.steps):
        for name, node in job.inputs.items():
            if name.startswith(ROW_NUMBERS):
                made[name] = _row_numbers(node.grid, geometry, gradient.device)
        step = request._replace(detail=step_name(request.detail, number)), operands | made
        own, given = share(*step) if share else step
        outputs = ops.run(own, shape, given, {}, [output.tensor.name for output in job.outputs])
        made |= {value.name: _finished(value, outputs, geometry, operands) for value in values}
    found: Tensors = {}
    for buffer, grid, name in backward.terms:
        term = made[name]
        if grid and buffer != "x":
            expansion = broadcast(buffer, operands[buffer].shape, grid, geometry)
            term = term.reshape(expansion.shape).sum_to_size(expansion.own)
        found[buffer] = found[buffer] + term if buffer in found else term
    return [
        found[buffer].reshape(size).to(dtype) if buffer in found else gradient.new_zeros(size, dtype=dtype)
        for buffer, size, dtype in _results(request, shape, operands)
    ]


def _results(request: Request, shape: Shape, operands: Operands) -> list[tuple[str, Shape, torch.dtype]]:
    """The name, shape and dtype of each gradient. `x` is an operand only if a kernel reads it."""
    return [
        (name, shape, FLOATS_BY_NAME[request.dtype])
        if name == "x"
        else (name, operands[name].shape, operands[name].dtype)
        for name in request.detail.split()
    ]


def _finished(value: Value, outputs: Tensors, geometry: Geometry, operands: Operands) -> Tensor:
    first, *places = (outputs[name] for name in value.outputs)
    if isinstance(value.node, Join):
        return first.view(FLOATS_BY_NAME[value.type.name])
    if not isinstance(value.node, Scatter):
        return first
    array = value.node.array
    shape = operands[array.name].shape if array else _shape_of(value.node.grid, geometry)
    sizes = shape if array else (prod(shape[:-1]), shape[-1])
    if not all(sizes):
        return first.new_zeros(shape)
    indices = tuple(place.nan_to_num().clamp(0, n - 1).long() for place, n in zip(places, sizes, strict=True))
    # Unlike scatter_add_, this adds in a fixed order on a GPU.
    return first.new_zeros(sizes).index_put_(indices, first, accumulate=True).view(shape)


def _shape_of(grid: Grid, geometry: Geometry) -> Shape:
    return (*(geometry.batch if geometry.batched else ()), *grid.shape(geometry.rows, geometry.cols))


def _row_numbers(grid: Grid, geometry: Geometry, device: torch.device) -> Tensor:
    shape = _shape_of(grid, geometry)
    if max(prod(shape), geometry.cols) > MOST_PLACES:
        raise QdslError(f"the gradient through 'pick' takes at most {MOST_PLACES} rows, and as many columns")
    if geometry.stacking is Stacking.OFFSETS and grid.frame.pads_rows:
        raise QdslError("with offsets=, there is no gradient through a 'pick' in a format that pads its rows")
    return torch.arange(prod(shape), dtype=torch.float32, device=device).view(shape)


def _run(*arguments: Any) -> list[Tensor]:
    return gradients(*ops.unflatten(arguments))


def _fake(*arguments: Any) -> list[Tensor]:
    request, shape, operands = ops.unflatten(arguments)
    return [
        operands[GRADIENT].new_empty(n, dtype=dtype) for _, n, dtype in _results(request, shape, operands)
    ]


ops.register(f"gradients({ops.ARGUMENTS}) -> Tensor[]", _run, _fake)
