"""Quantizing a large weight a strip of rows at a time, since the emulator needs many times its input."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints.layers import quantize_weight
from qdsl.dispatch import shards
from qdsl.dispatch.requests import QUANTIZE, Request, recipe_of
from qdsl.dispatch.tasks import FLOATS
from qdsl.errors import QdslError
from qdsl.model.grids import COLS, ROWS, WHOLE, ceil_div
from qdsl.model.storage import Stored
from qdsl.transforms.sharding import Cut, Partial

STRIP_ELEMENTS, LEAST_HEIGHT = 1 << 19, 128


class _Slot(NamedTuple):
    """A stored tensor's bytes, as runs that each strip adds a piece to."""

    runs: np.ndarray
    is_shared: bool  # every strip gives all of it


def quantize_as(format: Format, weight: Tensor, target: Format) -> Quantized:
    """The bytes of `quantize_weight(format, weight).repack(target)`, in less memory."""
    rows, cols = weight.shape
    height = max(LEAST_HEIGHT, 1 << (STRIP_ELEMENTS // max(cols, 1)).bit_length())
    if weight.is_cpu and rows > height and cols:
        with suppress(QdslError):  # a format that cannot be cut takes the weight whole
            return _in_strips(format, weight, target, height)
    return _repacked(quantize_weight(format, weight), target)


def _repacked(q: Quantized, target: Format) -> Quantized:
    return q if q.format == target else q.repack(target)


def _in_strips(format: Format, weight: Tensor, target: Format, height: int) -> Quantized:
    tensors = recipe_of(target.definition.export(), FLOATS[weight.dtype]).tensors
    slots = {tensor.name: _slot(tensor, weight, height) for tensor in tensors}
    for index, strip in enumerate(_quantized_strips(format, weight, height)):
        packed = _repacked(strip, target)
        for tensor in tensors:
            runs, is_shared = slots[tensor.name]
            piece = np.frombuffer(packed.tobytes(tensor.name), np.uint8).reshape(len(runs), -1)
            start = 0 if is_shared else tensor.nbytes(index * height, weight.shape[1]) // len(runs)
            runs[:, start : start + piece.shape[1]] = piece
    stored = {name: torch.from_numpy(slot.runs).flatten() for name, slot in slots.items()}
    return target.wrap(weight.shape, dtype=weight.dtype, batched=False, counts=None, offsets=None, **stored)


def _quantized_strips(format: Format, weight: Tensor, height: int) -> Iterator[Quantized]:
    """Each strip in turn. They are shards of one tensor, so a reduction that spans them comes first."""
    request = Request(QUANTIZE, format.definition.export(), "", "", False, False, None, "")
    strips = weight.split(height)

    def reduce(partial: Partial, run: Callable[[Tensor], Tensor]) -> Tensor:
        return shards.down_columns(partial.kind, torch.cat([run(strip) for strip in strips]))

    cuts = {ROWS: Cut(frozenset({height}))}
    request, shared = shards.share(request, weight.shape, {"x": weight}, cuts, reduce)
    for strip in strips:
        yield Quantized(
            format, strip.shape, strip.dtype, shards.run(request, shared, strip, *format._tensors)
        )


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
