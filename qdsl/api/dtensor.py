"""Quantizing a DTensor: each rank takes its own shard, after the reductions that span shards."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor import Partial as Unreduced

from qdsl.dispatch import backward, shards
from qdsl.dispatch.requests import BACKWARD, Request
from qdsl.dispatch.shapes import Shape, row_major
from qdsl.dispatch.tasks import Operands, display_name, geometry_of, task_for
from qdsl.emulator.rounding import seed_of_matrix
from qdsl.errors import QdslError
from qdsl.model.calls import SEED, Stacking
from qdsl.model.grids import COLS, ROWS, WHOLE, Grid, ceil_div
from qdsl.transforms.gradients import GRADIENT
from qdsl.transforms.sharding import Cut, Partial


class _Level(NamedTuple):
    """A dimension of the mesh that cuts the matrices of `x`."""

    group: Any
    axis: int
    live: int  # the ranks of the group whose shards are not empty; they come first


def localize(asked: tuple[Any, ...], operands: Operands) -> tuple[Request, Operands]:
    """The request and operands with which this rank finishes alone."""
    request, x = Request(*asked), operands["x"]
    own_seeds = isinstance(seed := operands.get(SEED), DTensor) and seed.numel() == seed.device_mesh.size()
    operands = {name: _local(name, value) for name, value in operands.items()}
    stacking = geometry_of(x.shape, request.batched, operands).stacking
    cuts, levels = _cuts(x, request.batched)
    if cuts and stacking in (Stacking.COUNTS, Stacking.OFFSETS):
        raise QdslError(f"with {stacking}=, a DTensor may be sharded only between its matrices")
    if task_for(request, x.shape, operands).job.needs_seed:
        # In 64 bits with a sign, so that a tensor can add it.
        step = (seed_of_matrix(2**63, _first_matrix(x) if request.batched else 0)) - 2**63
        operands[SEED] = operands[SEED] + step
    local, cuts = operands["x"], {axis: cut._replace(own_seeds=own_seeds) for axis, cut in cuts.items()}
    if request.verb == BACKWARD:  # the forward pass took these cuts, and a gradient's sums may have any order
        cuts = dict.fromkeys(cuts, Cut(frozenset()))
    return shards.share(request, x.shape, operands, cuts, lambda p, run: _all_reduce(run(local), p, levels))


def like(x: Tensor, local: Tensor, shape: Shape, placements: Sequence[Placement] | None = None) -> DTensor:
    """This rank's shard of a DTensor of `shape`, which by default is placed as `x` is."""
    assert isinstance(x, DTensor)
    placements, strides = placements or x.placements, row_major(shape)
    return DTensor.from_local(local, x.device_mesh, placements, shape=torch.Size(shape), stride=strides)


def of_first_rank(seed: Tensor, x: Tensor) -> Tensor:
    """The seed that the first rank of the mesh of `x` drew, since replicas must round alike."""
    assert isinstance(x, DTensor)
    for dim in range(x.device_mesh.ndim):
        dist.broadcast(seed, group=x.device_mesh.get_group(dim), group_src=0)
    return seed


def gradients(asked: tuple[Any, ...], operands: Operands) -> list[Tensor]:
    """The results of a backward request. Each is a DTensor if its operand is."""
    request, x = Request(*asked), operands["x"]
    operands = operands | {GRADIENT: operands[GRADIENT].redistribute(placements=x.placements)}
    local: Operands = {name: _local(name, value) for name, value in operands.items()}
    found = backward.gradients(
        request, local["x"].shape, local, lambda r, given: localize(r, given | {"x": x})
    )
    grids = {term.buffer: term.grid for term in backward.terms(request, local)}
    for i, name in enumerate(request.detail.split()):
        if isinstance(value := operands[name], DTensor):
            placements = [
                Unreduced()
                if own.is_replicate() and _is_partial(x, cut, grids.get(name), request.batched)
                else own
                for own, cut in zip(value.placements, x.placements, strict=True)
            ]
            found[i] = like(value, found[i], value.shape, placements).redistribute(
                placements=value.placements
            )
    return found


def _is_partial(x: DTensor, cut: Placement, grid: Grid | None, batched: bool) -> bool:
    """Whether a shard has only its part of a replicated value's gradient. A block that spans shards sums."""
    if not isinstance(cut, Shard):
        return False
    between_matrices = batched and cut.dim < x.dim() - 2
    return between_matrices or grid is None or grid.block[COLS if cut.dim == x.dim() - 1 else ROWS] != WHOLE


def _local(name: str, value: object) -> object:
    if not isinstance(value, DTensor):
        return value
    for placement in value.placements:
        if not (placement.is_replicate() or type(placement) is Shard):
            raise QdslError(
                f"{display_name(name)} is placed as {placement!r}; redistribute it to Shard or Replicate"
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


def _first_matrix(x: DTensor) -> int:
    """The number, in the whole batch, of this rank's first matrix. Each has random bits of its own."""
    first, sizes = 0, list(x.shape[:-2])
    for index, placement in enumerate(x.placements):
        if isinstance(placement, Shard) and (dim := placement.dim) < len(sizes):
            if prod(x.shape[:dim]) > 1:
                raise QdslError(
                    "stochastic rounding numbers the matrices, so shard a batch's first dimension"
                )
            chunks, rank = _chunks(sizes[dim], x.device_mesh.size(index)), x.device_mesh.get_local_rank(index)
            first, sizes[dim] = first + sum(chunks[:rank]) * prod(x.shape[dim + 1 : -2]), chunks[rank]
    return first


def _chunks(size: int, ranks: int) -> list[int]:
    length = ceil_div(size, ranks)
    return [min(length, max(size - rank * length, 0)) for rank in range(ranks)]


def _all_reduce(local: Tensor, partial: Partial, levels: list[_Level]) -> Tensor:
    """A reduction across ranks. It only gathers: a collective's own lose NaN and -0, and have no order."""
    for level in reversed(levels):
        if level.axis == partial.axis and local.numel():
            gathered = [torch.empty_like(local) for _ in range(dist.get_world_size(level.group))]
            dist.all_gather(gathered, local, group=level.group)
            by_rank = torch.stack(gathered).flatten(1)[: level.live]
            local = shards.down_columns(partial.kind, by_rank).view(local.shape)
    return local
