"""Jobs that read a quantized tensor and write one result, for operands of one signature."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.dispatch import memory
from qdsl.dispatch.backends import Runner, Sizes
from qdsl.dispatch.binding import bind
from qdsl.dispatch.eager import Tensors
from qdsl.dispatch.requests import recipe_of
from qdsl.dispatch.shapes import View
from qdsl.dispatch.tasks import FLOATS, Task
from qdsl.model.calls import VECTOR_BYTES, Call
from qdsl.model.recipe import Recipe

Launch = Callable[[Tensors], Tensor]


class Site(NamedTuple):
    """Where a kernel is to run: all that follows from the first operands."""

    call: Call
    sizes: Sizes
    device: torch.device
    out: View

    def launch(self, runner: Runner, cleared: bool = False) -> Launch:
        run, allocate = runner.launch, memory.allocator(self.out, self.device)

        def launch(operands: Tensors) -> Tensor:
            out = allocate().zero_() if cleared else allocate()
            run(*map(Tensor.data_ptr, (*operands.values(), out)))
            return out

        return launch


class Kernel:
    """It is prepared by its first launch, so that asking for a choice compiles nothing."""

    def __init__(self, task: Task, prepare: Callable[[Site, Tensors], Launch]) -> None:
        self._task, self._prepare = task, prepare
        self.launch: Launch = self._first

    def _first(self, operands: Tensors) -> Tensor:
        task, out = self._task, self._task.results["out"]
        padded = {n: partial(memory.adopt, n, view=v) for n, v in task.sources.items() if v.hides_padding}
        conversions = bind(task, operands, {}).conversions | padded

        def converted(operands: Tensors) -> Tensors:
            return operands | {name: convert(operands[name]) for name, convert in conversions.items()}

        operands = converted(operands)
        binding = bind(task, operands, {})
        sizes = binding.sizes | {"out": out.nbytes}
        launch = self._prepare(
            Site(binding.call(task.geometry, operands), sizes, binding.device, out), operands
        )
        self.launch = (lambda operands: launch(converted(operands))) if conversions else launch
        return launch(operands)


def recipe_for(q: Quantized) -> Recipe:
    return recipe_of(q.format._text, FLOATS[q.dtype])


def aligned(tensor: Tensor) -> Tensor:
    """Row-major and starting on a whole vector, which vendors' kernels need and ours are fastest with."""
    tensor = tensor.contiguous().resolve_neg()
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor
