"""A GEMM's operands, checked, and the way from them to a plan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.codegen.targets import Target
from qdsl.dispatch import plans
from qdsl.dispatch.backends import Backend, BackendName, find_backend
from qdsl.dispatch.checks import common_device
from qdsl.dispatch.shapes import Shape
from qdsl.dispatch.tasks import float_name
from qdsl.dispatch.tracing import AnyTensor
from qdsl.errors import QdslError
from qdsl.model.symbols import value_of

Operand = Tensor | Quantized


@dataclass(frozen=True)
class Problem:
    """A product. While it is planned, its tensors and sizes are symbolic."""

    a: Operand
    w: Operand
    bias: Tensor | None
    offsets: Tensor | None
    shape: Shape  # of the result
    dtype: torch.dtype  # that a quantized operand is decoded to
    out_dtype: torch.dtype
    device: torch.device
    backend: Backend
    is_invariant: bool = False
    whole: tuple[Any, ...] = ()  # `a` and `w` as the caller's objects, for deferred calls

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return prod(self.a.shape[:-1]), self.w.shape[-2], self.w.shape[-1]

    @property
    def gpu(self) -> Target | None:
        return self.backend.gpu(self.device).target if self.backend.on_gpu else None

    @property
    def target(self) -> Target | None:
        """The target of the kernels, on a GPU or in a simulator."""
        target = self.backend.simulated or self.gpu
        return target.portable if target and self.backend.portable else target


def solve(
    planner: Callable[[Problem], Any],
    a: Operand,
    w: Operand,
    bias: Tensor | None,
    offsets: Tensor | None,
    out_dtype: torch.dtype | None,
    backend: BackendName,
    invariant: bool = False,
) -> Any:
    """The result of the planner's plan for these operands, or None if they must go through the op."""
    (of_a, a_parts), (of_w, w_parts) = _parts(a, -1), _parts(w, 0)
    key = planner, out_dtype, backend, invariant, of_a, of_w
    return plans.run(_plan, key, (a, w, bias, offsets, a_parts, w_parts))


def _parts(operand: Operand, steady: int) -> tuple[Any, Any]:
    """What the key holds of a quantized operand, with a size that seldom changes, and what guards see."""
    if not isinstance(operand, Quantized):
        return None, None
    tensors, shape = operand._operands(), operand.shape
    stacking = operand.batched, operand.grouped_columns
    return (operand.format._text, operand.dtype, stacking, shape[steady]), (shape, tensors)


def _plan(key: tuple[Any, ...], a: Any, w: Any, bias: Any, offsets: Any, *parts: Any) -> Any:
    planner, out_dtype, backend, invariant, *_ = key
    check_kinds(*map(value_of, (a, w, bias, offsets)))
    left, right = (
        whole if own is None else whole.value.flatten()[1]._replace(shape=own[0]).unflatten(own[1])
        for whole, own in zip((a, w), parts, strict=True)
    )
    return planner(
        replace(problem_of(left, right, bias, offsets, out_dtype, backend, invariant), whole=(a, w))
    )


def check_kinds(a: object, w: object, bias: object, offsets: object) -> None:
    for name, value in (("a", a), ("w", w)):
        if not isinstance(value, AnyTensor | Quantized):
            raise QdslError(f"'{name}' must be a tensor or a Quantized, and not a {type(value).__name__}")
    for name, value in (("bias", bias), ("offsets", offsets)):
        if value is not None and not isinstance(value, AnyTensor):
            raise QdslError(f"'{name}' must be a tensor, and not a {type(value).__name__}")


def problem_of(
    a: Operand,
    w: Operand,
    bias: Tensor | None,
    offsets: Tensor | None,
    out_dtype: torch.dtype | None,
    backend: BackendName,
    invariant: bool = False,
) -> Problem:
    """The problem, if the operands fit. Sizes may be symbolic."""
    dtype = _common_dtype(a, w)
    out_dtype = dtype if out_dtype is None else out_dtype
    float_name("out_dtype", out_dtype)
    shape = _shape(a, w) if offsets is None else _grouped_shape(a, w, offsets)
    if bias is not None:
        _check_bias(bias, w, offsets)
    if invariant and offsets is not None and len(w.shape) == 2:
        raise QdslError(
            "a product over groups of columns sums over the batch, so it cannot be batch-invariant"
        )
    device = common_device({"a": _any_tensor(a), "w": _any_tensor(w), "bias": bias, "offsets": offsets})
    return Problem(
        a, w, bias, offsets, shape, dtype, out_dtype, device, find_backend(backend, device), bool(invariant)
    )


def _any_tensor(operand: Operand) -> Tensor:
    return operand[next(iter(operand))] if isinstance(operand, Quantized) else operand


def _common_dtype(a: Operand, w: Operand) -> torch.dtype:
    float_name("'a'", a.dtype)
    float_name("'w'", w.dtype)
    if not isinstance(a, Quantized) and not isinstance(w, Quantized) and a.dtype != w.dtype:
        raise QdslError(f"plain operands must have one dtype, but 'a' is {a.dtype} and 'w' is {w.dtype}")
    return a.dtype if isinstance(w, Quantized) else w.dtype


def _shape(a: Operand, w: Operand) -> Shape:
    if len(w.shape) != 2:
        hint = "; a stack of experts needs offsets=" if len(w.shape) == 3 else ""
        raise QdslError(f"'w' must be a matrix [N, K], and is {list(w.shape)}{hint}")
    _check_depth(a, w)
    return (*a.shape[:-1], w.shape[0])


def _grouped_shape(a: Operand, w: Operand, offsets: Tensor) -> Shape:
    if len(offsets.shape) != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise QdslError(
            "'offsets' must be an int32 or int64 vector of where each group ends, "
            f"and is {offsets.dtype} {list(offsets.shape)}"
        )
    if len(a.shape) != 2 or len(w.shape) not in (2, 3):
        raise QdslError(
            "with offsets=, 'a' must be [M, K] and 'w' [groups, N, K] or [N, K], "
            f"and they are {list(a.shape)} and {list(w.shape)}"
        )
    _check_depth(a, w)
    if len(w.shape) == 2:
        return offsets.shape[0], a.shape[0], w.shape[0]
    if offsets.shape[0] != w.shape[0]:
        raise QdslError(f"'offsets' has {offsets.shape[0]} values, for the {w.shape[0]} matrices of 'w'")
    return a.shape[0], w.shape[1]


def _check_depth(a: Operand, w: Operand) -> None:
    if not a.shape or a.shape[-1] != w.shape[-1]:
        raise QdslError(
            f"a @ w.T needs equal last dimensions, but 'a' is {list(a.shape)} and 'w' is {list(w.shape)}"
        )


def _check_bias(bias: Tensor, w: Operand, offsets: Tensor | None) -> None:
    float_name("'bias'", bias.dtype)
    if offsets is not None and len(w.shape) == 2:
        raise QdslError("a product over groups of columns takes no 'bias'")
    if list(bias.shape) != list(w.shape[:-1]):
        raise QdslError(
            f"'bias' must be {list(w.shape[:-1])}, a value for each row of 'w', and is {list(bias.shape)}"
        )
