"""The stored tensors of a quantized tensor that is gathered from others along one dimension."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qdsl.dispatch import memory, ops, requests
from qdsl.dispatch.requests import Request
from qdsl.dispatch.shapes import Shape
from qdsl.dispatch.tasks import Tensors
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS
from qdsl.model.grids import COLS, ROWS
from qdsl.transforms import cutting
from qdsl.transforms.cutting import Origins

_WORDS = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


class Part(NamedTuple):
    """A quantized tensor of a request's format."""

    shape: Shape  # of its `x`
    tensors: Tensors  # the stored tensors and arrays as flat bytes, and the counts if there are any


def gather(request: Request, parts: Sequence[Part], dim: int, picks: np.ndarray, split: int) -> Tensors:
    """The entries `picks` of dimension `dim`, which count through the parts, in memory of their own.

    `x` is `split` times as wide as the values that `picks` count.
    """
    recipe, (shape, first) = request.recipe, parts[0]
    shape = (*shape[:dim], len(picks) * (split if dim == len(shape) - 1 else 1), *shape[dim + 1 :])
    tensors = {array.name: _common(parts, array.name) for array in recipe.arrays}
    if request.batched and dim < len(shape) - 2:
        for name in first.keys() - tensors.keys():
            matrices = [_by_matrix(part.tensors[name], part.shape) for part in parts]
            taken = _take(_joined(matrices, dim), dim, picks).clone(memory_format=torch.contiguous_format)
            tensors[name] = taken[..., 0] if name == COUNTS else taken.flatten()
        return tensors
    if dim == len(shape) - 1:
        origins = Origins.of(COLS, [part.shape[-1] // split for part in parts], picks)
    else:
        origins = _rows(
            [part.shape[-2 if request.batched else 0 : -1] for part in parts], dim - len(shape), picks
        )
    cutting.check_decode(recipe, origins)
    if COUNTS in first:
        tensors[COUNTS] = _common(parts, COUNTS) if origins.axis == COLS else _counts(parts, picks)
    codes = _gather_codes(request, parts, shape, origins)
    names = [tensor.name for tensor in recipe.tensors]
    return tensors | ops.run(request._replace(verb=requests.PACK), shape, codes, {}, names)


def _gather_codes(request: Request, parts: Sequence[Part], shape: Shape, origins: Origins) -> Tensors:
    """The new tensor's unpacked fields."""
    recipe, axis = request.recipe, origins.axis
    fields = {cutting.unpacked(field): field for field in recipe.fields}
    unpack, names = request._replace(verb=requests.UNPACK), [tensor.name for tensor in fields]
    own = {tensor.name for tensor in recipe.tensors}
    stored = ({name: each for name, each in part.tensors.items() if name in own} for part in parts)
    unpacked = [
        ops.run(unpack, part.shape, each, {}, names) for part, each in zip(parts, stored, strict=True)
    ]
    rows, codes = shape[-2] if request.batched else prod(shape[:-1]), {}
    for tensor, field in fields.items():
        grids = [each.pop(tensor.name).view(_WORDS[tensor.planes[0].bits]) for each in unpacked]
        taken, twins = cutting.cells(recipe, field, origins, [grid.shape[axis - 2] for grid in grids])
        joined = _joined(grids, axis - 2)
        if twins.size and _differ(*(_take(joined, axis - 2, each) for each in twins)):
            raise QdslError(f"they differ in '{field.name}', which has one value per {tensor.grid.block}")
        grid = joined.new_zeros(*joined.shape[:-2], *tensor.grid.shape(rows, shape[-1]))  # with its padding
        grid.narrow(axis - 2, 0, len(taken)).copy_(_take(joined, axis - 2, taken))
        codes[tensor.name] = memory.raw(grid, grid.nbytes)
    return codes


def _rows(leading: Sequence[Shape], dim: int, picks: np.ndarray) -> Origins:
    """The origins of the rows into which the `leading` dimensions fold. `dim` counts from the end."""
    sizes = [prod(each) for each in leading]
    numbers = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    joined = np.concatenate([*map(np.reshape, numbers, leading)], dim + 1)
    return Origins.of(ROWS, sizes, joined.take(picks, dim + 1).ravel())


def _counts(parts: Sequence[Part], picks: np.ndarray) -> Tensor:
    if len(parts) > 1:
        raise QdslError("the rows past a count would lie between the others")
    counts = parts[0].tensors[COUNTS]
    return (torch.as_tensor(picks, device=counts.device) < counts[..., None]).sum(-1).to(counts.dtype)


def _by_matrix(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor.reshape(*shape[:-2], tensor.numel() // max(prod(shape[:-2]), 1))


def _common(parts: Sequence[Part], name: str) -> Tensor:
    first, *others = (part.tensors[name] for part in parts)
    if any(_differ(first, other) for other in others):
        raise QdslError(f"they differ in '{name}'")
    return first


def _differ(a: Tensor, b: Tensor) -> bool:
    return not a.is_meta and not torch.equal(a, b)


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _take(tensor: Tensor, dim: int, index: np.ndarray) -> Tensor:
    if (np.diff(index) == 1).all():
        return tensor.narrow(dim, int(index[0]) if len(index) else 0, len(index))
    return tensor.index_select(dim, torch.as_tensor(index, device=tensor.device))
