"""Quantizing a tensor in shards, which first share the reductions that span them."""

from collections.abc import Callable, Mapping
from functools import cache

from torch import Tensor

from qdsl import lang
from qdsl.dispatch import ops
from qdsl.dispatch.requests import QUANTIZE, Request, stage_name
from qdsl.dispatch.shapes import Shape
from qdsl.dispatch.tasks import Operands, Tensors, task_for
from qdsl.model.graph import Reduction
from qdsl.transforms.sharding import Cut, Partial, check_cuts, shard

# It takes a partial reduction, and a function that runs it on a shard. It gives the whole tensor's result.
Reduce = Callable[[Partial, Callable[[Tensor], Tensor]], Tensor]


def share(
    request: Request, whole: Shape, operands: Operands, cuts: Mapping[int, Cut | None], reduce: Reduce
) -> tuple[Request, Operands]:
    """The request and the operands with which each shard of an `x` of shape `whole` finishes alone.

    Along an axis whose cut is None, the shards need not give the codes that the whole tensor would.
    """
    # These depend on nothing that differs between shards, so all refuse or none does.
    task = task_for(request, whole, operands)
    rows, cols = task.geometry.rows, task.geometry.cols
    task.job.check_shape(rows, cols)
    check_cuts(task.job, {axis: cut for axis, cut in cuts.items() if cut})
    sharded = shard(task.job, frozenset(cuts))
    shared = operands | {n: float(e.grid.frame.shape(rows, cols)[e.axis]) for n, e in sharded.extents.items()}
    for step, partial in enumerate(sharded.partials):
        staged = request._replace(stage=stage_name(step, cuts))
        shared[partial.name] = reduce(partial, lambda x, staged=staged: run(staged, shared, x, "out")["out"])  # type: ignore[misc]
    return request._replace(stage=stage_name(len(sharded.partials), cuts)), shared


def run(request: Request, operands: Operands, x: Tensor, *names: str) -> Tensors:
    """The results for the shard `x`."""
    return ops.run(request, x.shape, operands | {"x": x}, {}, names)


def down_columns(kind: Reduction, partials: Tensor) -> Tensor:
    """The reduction of the shards' partial results, which are a row each."""
    return run(Request(QUANTIZE, _reducer(kind), "", "", False, False, None, ""), {}, partials, "value")[
        "value"
    ]


@cache
def _reducer(kind: Reduction) -> str:
    return lang.parse(
        f"format {kind}_of_shards {{ value: f32 per column = {kind}(x) decode = value }}"
    ).export()
