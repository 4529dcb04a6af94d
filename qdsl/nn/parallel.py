"""A training layer under tensor parallelism. Each rank multiplies its own shards, with the whole's scales."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from qdsl.api.formats import Format
from qdsl.dispatch.shapes import row_major
from qdsl.errors import QdslError
from qdsl.nn.recipes import GRADIENT, INPUT, WEIGHT, Recipe


class _Placed(NamedTuple):
    """How one dimension of the mesh places the tensors of a layer."""

    x: Placement
    weight: Placement
    gradient: Placement
    y: Placement
    of_x: Placement
    of_weight: Placement


class Sharding(NamedTuple):
    mesh: Any
    placed: list[_Placed]
    shapes: tuple[torch.Size, ...]  # of the whole input, weight and result
    orders: tuple[int, ...]  # as in a recipe, but 1 for what is sharded, and so cannot be padded

    def distributed(self, role: int, local: Tensor, formats: Sequence[Format | None]) -> tuple[Tensor, Any]:
        """The DTensor of a shard, which may be folded and padded, and the seed to quantize it with."""
        whole, shape, placements = self.shapes[role], list(local.shape), list[Placement]()
        for placement in (each[role] for each in self.placed):
            if isinstance(placement, Shard):
                dim = placement.dim if placement.dim < len(whole) - 1 else local.dim() - 1
                shape[dim], placement = whole[placement.dim], Shard(dim)
            placements.append(placement)
        x = DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=row_major(tuple(shape))
        )
        return x, self._own_seed(local) if any(each and each._stochastic for each in formats) else None

    def result(self, local: Tensor, bias: Tensor | None) -> Tensor:
        shape, placements = self.shapes[GRADIENT], [each.y for each in self.placed]
        y = DTensor.from_local(local, self.mesh, placements, shape=shape, stride=row_major(shape))
        return y if bias is None else y + bias.to(y.dtype)

    def _own_seed(self, like: Tensor) -> DTensor:
        """One for each rank, whose generators may well be in step."""
        seed = torch.randint(1 << 62, (1,), device=like.device) + self.mesh.get_rank()
        return DTensor.from_local(seed, self.mesh, [Shard(0)] * self.mesh.ndim)


def localize(x: Any, weight: Any, offsets: Tensor | None, recipe: Recipe) -> tuple[Sharding, Tensor, Tensor]:
    """This rank's shards. The weight stays where it is, and the input is redistributed to suit it."""
    if not (isinstance(x, DTensor) and isinstance(weight, DTensor)):
        raise QdslError(
            "the input and the weight must both be DTensors, or neither; with FSDP, swap the layers first"
        )
    if offsets is not None:
        raise QdslError("with offsets=, give each rank its own experts as plain tensors, as to_local() does")
    last = x.dim() - 1
    placed = [_place(*pair, last) for pair in zip(x.placements, weight.placements, strict=True)]
    is_cut = [
        any(each.weight == Shard(1) for each in placed),
        any(each.weight == Shard(0) for each in placed),
        any(isinstance(each.x, Shard) and each.x.dim < last for each in placed),
    ]
    # Padding folds the tokens into rows, which would hide how they are sharded.
    orders = tuple(1 if cut or is_cut[2] else order for cut, order in zip(is_cut, recipe.orders, strict=True))
    shapes = x.shape, weight.shape, torch.Size((*x.shape[:-1], weight.shape[0]))
    x = x.redistribute(placements=[each[INPUT] for each in placed])
    weight = weight.redistribute(placements=[each[WEIGHT] for each in placed])
    return (
        Sharding(weight.device_mesh, placed, shapes, orders),
        x.to_local(grad_placements=[each.of_x for each in placed]),
        weight.to_local(grad_placements=[each.of_weight for each in placed]),
    )


def _place(x: Placement, weight: Placement, last: int) -> _Placed:
    whole, features, summed = Replicate(), Shard(last), Partial()
    if weight == Shard(0):  # column-wise
        return _Placed(whole, weight, features, features, summed, weight)
    if weight == Shard(1):  # row-wise
        return _Placed(features, weight, whole, summed, features, weight)
    if type(x) is Shard and x.dim < last:  # by tokens
        return _Placed(x, whole, x, x, x, summed)
    return _Placed(*[whole] * 6)
