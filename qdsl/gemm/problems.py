"""Checking that the operands of a product fit."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.codegen.targets import Target
from qdsl.dispatch import backends
from qdsl.dispatch.binding import common_device
from qdsl.dispatch.shapes import Shape
from qdsl.dispatch.tasks import float_name
from qdsl.errors import QdslError
from qdsl.gemm.choices import Operand


@dataclass(frozen=True)
class Problem:
    """A plan serves all operands like these, so it must not keep them."""

    a: Operand
    w: Operand
    bias: Tensor | None
    offsets: Tensor | None
    shape: Shape  # of the result
    dtype: torch.dtype  # that a quantized operand is decoded to
    out_dtype: torch.dtype
    device: torch.device
    backend_name: str | None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return prod(self.a.shape[:-1]), self.w.shape[-2], self.w.shape[-1]

    @property
    def backend(self) -> backends.Backend:
        return backends.find_backend(self.backend_name, self.device)

    @property
    def gpu(self) -> Target | None:
        return backends.gpu_of(self.device).target if self.backend.on_gpu else None


def check_kinds(a: object, w: object, bias: object, offsets: object) -> None:
    for name, value in (("a", a), ("w", w)):
        if not isinstance(value, Tensor | Quantized):
            raise QdslError(f"'{name}' must be a tensor or a Quantized, and not a {type(value).__name__}")
    for name, value in (("bias", bias), ("offsets", offsets)):
        if value is not None and not isinstance(value, Tensor):
            raise QdslError(f"'{name}' must be a tensor, and not a {type(value).__name__}")


def problem_of(
    a: Operand,
    w: Operand,
    bias: Tensor | None,
    offsets: Tensor | None,
    out_dtype: torch.dtype | None,
    backend: str | None,
) -> Problem:
    """Sizes may be symbolic."""
    dtype = _common_dtype(a, w)
    out_dtype = dtype if out_dtype is None else out_dtype
    float_name("out_dtype", out_dtype)
    shape = _shape(a, w) if offsets is None else _grouped_shape(a, w, offsets)
    if bias is not None:
        _check_bias(bias, w, offsets)
    device = common_device({"a": _any_tensor(a), "w": _any_tensor(w), "bias": bias, "offsets": offsets})
    backends.find_backend(backend, device)
    return Problem(a, w, bias, offsets, shape, dtype, out_dtype, device, backend)


def _any_tensor(operand: Operand) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand[next(iter(operand))]


def _common_dtype(a: Operand, w: Operand) -> torch.dtype:
    float_name("'a'", a.dtype)
    float_name("'w'", w.dtype)
    if isinstance(a, Tensor) and isinstance(w, Tensor) and a.dtype != w.dtype:
        raise QdslError(f"plain operands must have one dtype, but 'a' is {a.dtype} and 'w' is {w.dtype}")
    return w.dtype if isinstance(w, Tensor) else a.dtype


def _shape(a: Operand, w: Operand) -> Shape:
    if len(w.shape) != 2:
        hint = "; a stack of experts needs offsets=" if len(w.shape) == 3 else ""
        raise QdslError(f"'w' must be a matrix [N, K], and is {list(w.shape)}{hint}")
    _check_depth(a, w)
    return (*a.shape[:-1], w.shape[0])


def _grouped_shape(a: Operand, w: Operand, offsets: Tensor) -> Shape:
    if offsets.dim() != 1 or offsets.dtype not in (torch.int32, torch.int64):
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
    if tuple(bias.shape) != tuple(w.shape[:-1]):
        raise QdslError(
            f"'bias' must be {list(w.shape[:-1])}, a value for each row of 'w', and is {list(bias.shape)}"
        )
