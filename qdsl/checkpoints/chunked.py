"""Quantizing a large weight a strip of rows at a time, since the emulator needs many times its input."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Outline, Quantized
from qdsl.dispatch import shards
from qdsl.dispatch.requests import QUANTIZE, Request, recipe_of
from qdsl.dispatch.tasks import FLOATS, Operands, task_for
from qdsl.errors import QdslError
from qdsl.model.calls import SEED
from qdsl.model.grids import COLS, ROWS, WHOLE, ceil_div
from qdsl.model.recipe import Recipe
from qdsl.model.storage import Stored
from qdsl.transforms.sharding import Cut, Partial, check_cuts

STRIP_ELEMENTS, LEAST_HEIGHT = 1 << 19, 128

Inspector = Callable[[Tensor, Quantized], None]


class _Slot(NamedTuple):
    """A stored tensor's bytes, as runs that each strip adds a piece to."""

    runs: np.ndarray
    is_shared: bool  # every strip gives all of it


class Shared(NamedTuple):
    """What several matrices have in common, which are quantized as shards of one tensor."""

    request: Request
    operands: Operands


def quantize_weight(format: Format, weight: Tensor, given: Operands | None = None) -> Quantized:
    """Quantizes a weight of [outputs, inputs]. The seed is fixed, so every run and rank agree."""
    q = format.quantize(weight.detach(), seed=0, **given or {})
    if q.shape != weight.shape:
        raise QdslError("a stage of the format changes the shape")
    return q


def quantize_as(
    format: Format,
    weight: Tensor,
    target: Format,
    shared: Shared | None = None,
    inspect: Inspector = lambda *_: None,
) -> Quantized:
    """The bytes of `quantize_weight(format, weight).repack(target)`, in less memory.

    `inspect` is shown each strip of `weight`, and its result.
    """
    height = _strip_height(weight)
    if height < len(weight):
        with suppress(QdslError):  # a format that cannot be cut takes the weight whole
            return _in_strips(format, weight, target, height, shared, inspect)
    q = quantize_weight(format, weight) if shared is None else _finish(format, weight, shared)
    inspect(weight, q)
    return _repacked(q, target)


def unshared(format: Format, given: Operands | None = None) -> Shared:
    """What a matrix is quantized with when it stands alone. `given` has inputs of the format."""
    return Shared(Request(QUANTIZE, format.definition.export(), "", "", False, False, None, ""), given or {})


def share_reductions(format: Format, matrices: Sequence[Tensor], given: Operands | None = None) -> Shared:
    """The format's reductions down the rows, of matrices of one width that are taken for one tensor."""
    strips = [strip for matrix in matrices for strip in matrix.split(_strip_height(matrix))]

    def reduce(partial: Partial, run: Callable[[Tensor], Tensor]) -> Tensor:
        return shards.down_columns(partial.kind, torch.cat([run(strip) for strip in strips]))

    request, operands = unshared(format, given)
    whole = sum(map(len, matrices)), matrices[0].shape[1]
    request, operands = shards.share(
        request, whole, {**operands, "x": strips[0], SEED: 0}, {ROWS: None}, reduce
    )
    return Shared(request, {name: value for name, value in operands.items() if name != "x"})


def _strip_height(weight: Tensor) -> int:
    rows, cols = weight.shape
    if not (weight.is_cpu and cols):
        return max(rows, 1)
    return max(LEAST_HEIGHT, 1 << (STRIP_ELEMENTS // cols).bit_length())


def _finish(format: Format, x: Tensor, shared: Shared) -> Quantized:
    names = [tensor.name for tensor in _recipe(format, x).tensors]
    return Outline(format, x.shape, x.dtype).unflatten(shards.run(*shared, x, *names))


def _repacked(q: Quantized, target: Format) -> Quantized:
    return q if q.format == target else q.repack(target)


def _recipe(format: Format, weight: Tensor) -> Recipe:
    return recipe_of(format.definition.export(), FLOATS[weight.dtype])


def _in_strips(
    format: Format, weight: Tensor, target: Format, height: int, shared: Shared | None, inspect: Inspector
) -> Quantized:
    request = unshared(format).request
    check_cuts(task_for(request, weight.shape, {"x": weight}).job, {ROWS: Cut(frozenset({height}))})
    tensors = _recipe(target, weight).tensors
    slots = {tensor.name: _slot(tensor, weight, height) for tensor in tensors}
    shared = shared or share_reductions(format, [weight])
    for index, strip in enumerate(weight.split(height)):
        q = _finish(format, strip, shared)
        inspect(strip, q)
        packed = _repacked(q, target)
        for tensor in tensors:
            runs, is_shared = slots[tensor.name]
            piece = packed.raw(tensor.name).numpy().reshape(len(runs), -1)
            start = 0 if is_shared else tensor.nbytes(index * height, weight.shape[1]) // len(runs)
            runs[:, start : start + piece.shape[1]] = piece
    stored = {name: torch.from_numpy(slot.runs).flatten() for name, slot in slots.items()}
    return target.wrap(weight.shape, dtype=weight.dtype, batched=False, counts=None, offsets=None, **stored)


def _slot(tensor: Stored, weight: Tensor, height: int) -> _Slot:
    rows, cols = weight.shape
    is_shared = tensor.grid.block.rows == WHOLE
    if is_shared and any(plane.grid.block.rows != WHOLE for plane in tensor.planes):
        raise QdslError(f"a record of '{tensor.name}' spans the strips")
    runs = 1 if is_shared or tensor.record else _count_runs(tensor, cols, height)
    return _Slot(np.empty((runs, tensor.nbytes(rows, cols) // runs), np.uint8), is_shared)


def _count_runs(tensor: Stored, cols: int, height: int) -> int:
    """How often memory passes down the rows: once for each place on the axes that are slower."""
    (plane,) = tensor.planes
    layout, slowest = plane.layout, plane.layout.splits[ROWS][0]
    tiles_across = ceil_div(plane.grid.shape(height, cols)[COLS], layout.tile[COLS])
    sizes = [axis.size or tiles_across for axis in layout.order]
    place = [axis.name for axis in layout.order].index(slowest.name)
    on_bytes = layout.rows_start_on_bytes or prod(sizes[place + 1 :]) * plane.bits % 8 == 0
    whole_tiles = height % (plane.grid.block.rows * layout.tile[ROWS]) == 0
    if slowest.size or layout.order[place].backwards or not on_bytes or not whole_tiles:
        raise QdslError(f"the layout of '{tensor.name}' mixes the strips")
    return prod(sizes[:place])
