"""Decoded values in autograd's graph. torch.compile traces this, so it uses plain data only."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import qdsl.dispatch.backward  # noqa: F401 (it registers the op)
from qdsl.dispatch import ops
from qdsl.dispatch.requests import BACKWARD, recipe_of
from qdsl.dispatch.tasks import FLOATS, Operands
from qdsl.dispatch.torch_private import constant_result
from qdsl.model.calls import COUNTS, OFFSETS
from qdsl.transforms.gradients import GRADIENT, passes_straight_through, reads_x


def wanted(operands: Operands) -> list[str]:
    """The operands that need a gradient."""
    enabled = torch.is_grad_enabled()
    return [name for name, value in operands.items() if enabled and getattr(value, "requires_grad", False)]


def attached(decoded: Tensor, text: str, operands: Operands, batched: bool, backend: Any) -> Tensor:
    """The decoded values as a function of the operands that were quantized to the format `text`."""
    x, names = operands["x"], wanted(operands)
    if not names:
        return decoded
    is_plain, needs_x = _traits(text, FLOATS[x.dtype])
    # Rows past a count, or in no group, decode to 0 whatever they hold.
    if is_plain and names[0] == "x" and COUNTS not in operands and OFFSETS not in operands:
        decoded, names = _StraightThrough.apply(x, decoded), names[1:]  # type: ignore[no-untyped-call]
        if not names:
            return decoded
    tensors = {name: value for name, value in operands.items() if isinstance(value, Tensor)}
    numbers = {name: value for name, value in operands.items() if name not in tensors}
    keeps_x = needs_x or names != ["x"] or is_sharded(x)
    request = BACKWARD, text, " ".join(names), FLOATS[x.dtype], batched, False, backend, ""
    call = request, list(tensors), numbers, keeps_x
    return _ThroughGraph.apply(decoded, call, *tensors.values())  # type: ignore[no-untyped-call,no-any-return]


def is_sharded(x: Tensor) -> bool:
    """Whether `x` is a DTensor, whose module takes most of a second to import."""
    return hasattr(x, "device_mesh")


class _StraightThrough(torch.autograd.Function):
    """The decoded values, with their gradient for `x`.

    The usual x + (decoded - x).detach() would round, and turn an infinite x into NaN.
    """

    @staticmethod
    def forward(x: Tensor, decoded: Tensor) -> Tensor:
        return decoded.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _ThroughGraph(torch.autograd.Function):
    """The decoded values, with gradients from generated kernels, which compute again what they need."""

    @staticmethod
    def forward(decoded: Tensor, call: Any, *tensors: Tensor) -> Tensor:
        return decoded.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.request, ctx.names, ctx.numbers, keeps_x = inputs[1]
        ctx.shape = inputs[2].shape
        ctx.save_for_backward(inputs[2] if keeps_x else None, *inputs[3:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = {name: t for name, t in zip(ctx.names, ctx.saved_tensors, strict=True) if t is not None}
        operands = saved | ctx.numbers | {GRADIENT: gradient}
        if is_sharded(gradient):
            import qdsl.api.dtensor as dtensor

            results = dtensor.gradients(ctx.request, operands)
        else:
            results = torch.ops.qdsl.gradients(*ctx.request, list(ctx.shape), *ops.flatten(operands))
        found = dict(zip(ctx.request[2].split(), results, strict=True))
        return gradient if ctx.needs_input_grad[0] else None, None, *[found.get(name) for name in ctx.names]


@constant_result
def _traits(text: str, dtype: str) -> tuple[bool, bool]:
    """Whether the gradient of `x` is that of the decoded values, and whether finding it reads `x`."""
    return _cached_traits(text, dtype)


@lru_cache(maxsize=256)
def _cached_traits(text: str, dtype: str) -> tuple[bool, bool]:
    recipe = recipe_of(text, dtype)
    return passes_straight_through(recipe), reads_x(recipe)
