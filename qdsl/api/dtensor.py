"""Quantizing a DTensor: each rank takes its own shard, after the reductions that span shards."""

from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from qdsl.api import ops
from qdsl.api.formats import down_columns
from qdsl.dispatch.requests import Request, stage_name
from qdsl.dispatch.tasks import Operands, geometry_of, spoken, task_for
from qdsl.errors import QdslError
from qdsl.model.calls import Stacking
from qdsl.model.grids import COLS, ROWS, ceil_div
from qdsl.transforms.sharding import Cut, Partial, check_cuts, in_stages


class _Level(NamedTuple):
    """A dimension of the mesh that cuts the matrices of `x`."""

    group: Any
    axis: int
    live: int  # the ranks of the group whose shards are not empty; they come first


def localize(asked: tuple[Any, ...], operands: Operands) -> tuple[Request, Operands]:
    """The request and operands with which this rank finishes alone."""
    request, x = Request(*asked), operands["x"]
    operands = {name: _local(name, value) for name, value in operands.items()}
    whole = geometry_of(x.shape, request.batched, operands)
    cuts, levels = _cuts(x, request.batched)
    if cuts and whole.stacking in (Stacking.COUNTS, Stacking.OFFSETS):
        raise QdslError(f"with {whole.stacking}=, a DTensor may be sharded only between its matrices")
    # These depend on nothing that differs between ranks, so all refuse or none does.
    job = task_for(request, (), operands).job
    job.check_shape(whole.rows, whole.cols)
    check_cuts(job, cuts)
    stages = in_stages(job, frozenset(cuts))
    for name, extent in stages.extents.items():
        operands[name] = float(extent.grid.frame.shape(whole.rows, whole.cols)[extent.axis])
    for step, partial in enumerate(stages.partials):
        local = ops.run(request._replace(stage=stage_name(step, cuts)), (), operands, {}, ("out",))["out"]
        operands[partial.name] = _all_reduce(local, partial, levels)
    return request._replace(stage=stage_name(len(stages.partials), cuts)), operands


def like(x: Tensor, local: Tensor) -> Tensor:
    """A shard of the same shape as this rank's of `x`, as a DTensor."""
    assert isinstance(x, DTensor)
    strides = torch.empty(x.shape, device="meta").stride()
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=x.shape, stride=strides)


def _local(name: str, value: object) -> object:
    if not isinstance(value, DTensor):
        return value
    for placement in value.placements:
        if not (placement.is_replicate() or type(placement) is Shard):
            raise QdslError(
                f"{spoken(name)} is placed as {placement!r}; redistribute it to Shard or Replicate"
            )
    return value.to_local()


def _cuts(x: DTensor, batched: bool) -> tuple[dict[int, Cut], list[_Level]]:
    cuts: dict[int, Cut] = {}
    levels = []
    # As torch.chunk does. A dimension may be cut again, and every rank follows all the pieces.
    mine, pieces = list(x.shape), [{size} for size in x.shape]
    for index, placement in enumerate(x.placements):
        ranks = x.device_mesh.size(index)
        if not isinstance(placement, Shard) or ranks == 1 or (batched and placement.dim < x.dim() - 2):
            continue
        dim = placement.dim
        axis = COLS if dim == x.dim() - 1 else ROWS
        inner = prod(x.shape[dim + 1 : -1])
        interleaved = axis == ROWS and not batched and prod(x.shape[:dim]) > 1
        lengths = {ceil_div(size, ranks) for size in pieces[dim] if size > 1}
        lengths |= {x.shape[dim]} if interleaved else set()
        before = cuts.get(axis, Cut(frozenset()))
        cuts[axis] = Cut(before.lengths | {n * inner for n in lengths}, before.interleaved or interleaved)
        chunks = _chunks(mine[dim], ranks)
        levels.append(_Level(x.device_mesh.get_group(index), axis, sum(map(bool, chunks))))
        mine[dim] = chunks[x.device_mesh.get_local_rank(index)]
        pieces[dim] = {chunk for size in pieces[dim] for chunk in _chunks(size, ranks)}
    return cuts, levels


def _chunks(size: int, ranks: int) -> list[int]:
    length = ceil_div(size, ranks)
    return [min(length, max(size - rank * length, 0)) for rank in range(ranks)]


def _all_reduce(local: Tensor, partial: Partial, levels: list[_Level]) -> Tensor:
    """A collective's own reductions lose NaN and -0 and have no fixed order, so it only gathers."""
    for level in reversed(levels):
        if level.axis == partial.axis and local.numel():
            gathered = [torch.empty_like(local) for _ in range(dist.get_world_size(level.group))]
            dist.all_gather(gathered, local, group=level.group)
            by_rank = torch.stack(gathered).flatten(1)[: level.live]
            local = down_columns(partial.kind).quantize(by_rank)["value"].view(local.shape)
    return local
