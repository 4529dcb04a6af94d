"""All that can be settled before a call, for tensors of given shapes, strides, dtypes and alignment."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from qdsl.dispatch import memory
from qdsl.dispatch.backends import Backend, Sizes, find_backend, float_bits
from qdsl.dispatch.binding import Binding, bind
from qdsl.dispatch.requests import Request
from qdsl.dispatch.shapes import Shape, View
from qdsl.dispatch.tasks import Operands, Task, task_for
from qdsl.model.calls import SEED, Call, Stacking
from qdsl.model.grids import ELEMENT
from qdsl.model.jobs import Job
from qdsl.model.layouts import LINEAR

# One of the caller's outputs and another of its tensors: their places among the arguments, their sizes, and
# whether they may be the very same memory. It is a bare tuple, which is cheaper to unpack.
Hazard = tuple[int, int, int, int, bool]


@dataclass(frozen=True)
class Launch:
    """It takes the caller's operands and outputs, the constants and the fresh outputs."""

    run: Callable[..., None]
    hazards: tuple[Hazard, ...]
    constants: tuple[int, ...]
    fresh: tuple[tuple[str, Callable[[], Tensor]], ...]


class Detour(NamedTuple):
    """The same call on copies: of operands that are converted, and of results that are then copied out."""

    conversions: Mapping[str, Callable[[Tensor], Tensor]]
    staged: Mapping[str, View]


@dataclass(frozen=True)
class Plan:
    names: tuple[str, ...]  # of the results
    detour: Detour
    launch: Launch | None = None
    # The caller's tensors that hide padding. The launch is for calls on which their storage holds it.
    padded: dict[str, View] = field(default_factory=dict)


def plan(request: Request, shape: Shape, operands: Operands, outs: dict[str, Tensor]) -> Plan:
    task = task_for(request, shape, operands)
    binding, names = bind(task, operands, outs), tuple(task.results)
    backend = find_backend(request.backend, binding.device)
    if binding.conversions or binding.scattered:
        return Plan(names, Detour(binding.conversions, binding.scattered))
    if not backend.on_gpu and binding.device.type != "cpu":
        tensors = (name for name, value in operands.items() if isinstance(value, Tensor))
        return Plan(names, Detour(dict.fromkeys(tensors, partial(memory.moved, device="cpu")), task.results))
    read = {name: view for name, view in task.sources.items() if view.hides_padding}
    written = {name: view for name, view in task.results.items() if view.hides_padding and name in outs}
    detour = Detour({name: partial(memory.adopt, name, view=view) for name, view in read.items()}, written)
    return Plan(names, detour, _launch(task, binding, backend, operands, outs), read | written)


def _launch(
    task: Task, binding: Binding, backend: Backend, operands: Operands, outs: dict[str, Tensor]
) -> Launch:
    constants = {name: float_bits(value) for name, value in task.defaults.items()}
    if task.job.needs_seed and SEED not in operands:
        constants[SEED] = 0
    fresh = {name: view for name, view in task.results.items() if name not in outs}
    sizes = binding.sizes | dict.fromkeys(constants) | {name: view.nbytes for name, view in fresh.items()}
    call = binding.call(task.geometry, operands | outs)
    runner = backend.prepare(task.job, call, sizes, binding.device)
    return Launch(
        runner.launch,
        tuple(_hazards(binding.sizes, outs, _twins(task.job, call) if runner.in_place else set())),
        tuple(constants.values()),
        tuple((name, memory.allocator(view, binding.device)) for name, view in fresh.items()),
    )


def _hazards(sizes: Sizes, outs: Mapping[str, Tensor], twins: set[tuple[str, str]]) -> Iterator[Hazard]:
    tensors = [(i, name, size) for i, (name, size) in enumerate(sizes.items()) if size]
    for i, name, size in tensors:
        if name in outs:
            yield from ((i, j, size, span, (name, other) in twins) for j, other, span in tensors if j < i)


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
