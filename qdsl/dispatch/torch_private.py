"""Every name of torch's that starts with an underscore, so that an upgrade has one file to check."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., Any])

_guards: Any = _C._dynamo.guards

pytree = _pytree

# Symbols are looked up through it, to reach the very HIP runtime that owns torch's streams.
LIBRARY: str = _C.__file__

count_dispatch_modes = _C._len_torch_dispatch_stack
is_jit_tracing = _C._is_tracing
are_functorch_transforms_active = _C._are_functorch_transforms_active

bump_versions: Callable[[Sequence[Tensor]], None] = _C._increment_version

# What Inductor's code allocates with: (shape, strides, dtype). They skip the dispatcher and its modes.
empty_on_cpu: Callable[..., Tensor] = _guards._empty_strided_cpu
empty_on_current_gpu: Callable[..., Tensor] = _guards._empty_strided_cuda
# (tensor, shape, strides, offset): the same memory, as a tensor that autograd does not take for a view.
reinterpret: Callable[..., Tensor] = _guards._reinterpret_tensor

# A CPU build of torch has neither.
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def tensor_guard(
    tensors: Sequence[Tensor], shapes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """A test that its arguments are distinct and like these tensors. A size or stride of None may be any.

    In one call it compares classes, dtypes, devices and dispatch keys. The keys include those that tracing
    and functorch set for the thread, but not always those of modes.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def constant_result(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo, and take a second over it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a tensor only wraps or imitates one, as a fake tensor and a DTensor do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def scaled_mm(*arguments: Any) -> Tensor:
    return torch._scaled_mm(*arguments)


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, ends)


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` has taken the module's parameters."""
    return getattr(module, "_is_fsdp_managed_module", False)
