"""All that can be settled before a call, for tensors of given shapes, strides, dtypes and alignment."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qdsl.api import memory
from qdsl.api.backends import Sizes, find_backend, float_bits
from qdsl.api.binding import bind
from qdsl.api.requests import Request
from qdsl.api.tasks import Operands, task_for
from qdsl.api.views import BYTE, Shape, View, contiguous
from qdsl.model.calls import SEED, Call, Stacking
from qdsl.model.grids import ELEMENT
from qdsl.model.jobs import Job
from qdsl.model.layouts import LINEAR


class Hazard(NamedTuple):
    """An output of the caller's and another of its tensors, which may overlap. Both index the arguments."""

    out: int
    other: int
    out_bytes: int
    other_bytes: int
    may_coincide: bool


@dataclass(frozen=True)
class Launch:
    """It takes the caller's operands and outputs, the constants, the fresh outputs and the scratch."""

    run: Callable[..., None]
    hazards: tuple[Hazard, ...]
    constants: tuple[int, ...]
    fresh: tuple[tuple[str, Callable[[], Tensor]], ...]
    scratch: Callable[[], Tensor] | None


@dataclass(frozen=True)
class Plan:
    results: dict[str, View]
    # Without a launch the call is made again: with converted operands, or else on the CPU.
    launch: Launch | None = None
    conversions: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    # The caller's tensors that hide padding. Whether their storage holds it is checked on each call.
    padded: Mapping[str, View] = field(default_factory=dict)


def plan(request: Request, shape: Shape, operands: Operands, outs: dict[str, Tensor]) -> Plan:
    task = task_for(request, shape, operands)
    binding = bind(task, operands, outs)
    backend = find_backend(request.backend, binding.device)
    if binding.conversions or not (backend.on_gpu or binding.device.type == "cpu"):
        return Plan(task.results, conversions=binding.conversions)
    constants = {name: float_bits(value) for name, value in task.defaults.items()}
    if task.job.needs_seed and SEED not in operands:
        constants[SEED] = 0
    fresh = {name: view for name, view in task.results.items() if name not in outs}
    sizes = binding.sizes | dict.fromkeys(constants) | {name: view.nbytes for name, view in fresh.items()}
    call = binding.call(task.geometry, operands | outs)
    runner = backend.prepare(task.job, call, sizes, binding.device)
    launch = Launch(
        runner.launch,
        tuple(_hazards(binding.sizes, outs, _twins(task.job, call) if runner.in_place else set())),
        tuple(constants.values()),
        tuple((name, memory.allocator(view, binding.device)) for name, view in fresh.items()),
        _scratch(runner.scratch_bytes, binding.device),
    )
    views = task.sources | {name: task.results[name] for name in outs}
    return Plan(
        task.results, launch, padded={name: view for name, view in views.items() if view.hides_padding}
    )


def _scratch(nbytes: int, device: torch.device) -> Callable[[], Tensor] | None:
    return memory.allocator(contiguous(BYTE, (nbytes,)), device) if nbytes else None


def _hazards(sizes: Sizes, outs: Mapping[str, Tensor], twins: set[tuple[str, str]]) -> Iterator[Hazard]:
    tensors = [(i, name, size) for i, (name, size) in enumerate(sizes.items()) if size]
    for i, name, size in tensors:
        if name in outs:
            yield from (
                Hazard(i, j, size, span, (name, other) in twins) for j, other, span in tensors if j < i
            )


def _twins(job: Job, call: Call) -> set[tuple[str, str]]:
    """Each output and input whose values would lie at the same offsets."""
    twins = set()
    for name, (matrix, row, col) in call.strides.items():
        node = job.inputs[name]
        down, across = node.grid.shape(call.rows, call.cols)
        apart = call.stacking is Stacking.OFFSETS or call.matrices <= 1 or matrix == down * across
        if (
            node.grid.block == ELEMENT
            and apart
            and (down <= 1 or row == across)
            and (across <= 1 or col == 1)
        ):
            for tensor in (output.tensor for output in job.outputs if not output.tensor.record):
                (plane,) = tensor.planes
                whole = plane.bits == plane.type.bits and plane.layout == LINEAR
                if whole and (plane.type, plane.grid) == (node.type, node.grid):
                    twins.add((tensor.name, name))
    return twins
