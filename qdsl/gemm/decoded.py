"""Dequantize and multiply, with float32 sums whatever torch's global settings allow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from qdsl.gemm.choices import Choice, Operand, Plan, float32_error
from qdsl.gemm.problems import Problem

_REDUCTIONS = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
_settings_lock = threading.Lock()


def plan(problem: Problem) -> Plan:
    values = partial(values_of, dtype=problem.dtype, backend=problem.backend_name)
    (rows, _, depth), shape, out_dtype = problem.sizes, problem.shape, problem.out_dtype

    def run(a: Operand, w: Operand, bias: Tensor | None, _: None) -> Tensor:
        return multiply(values(a).reshape(rows, depth), values(w), bias, out_dtype).view(shape)

    return Plan(
        Choice("decoded", "dequantize, then torch's matmul", problem.dtype, float32_error(depth)), run
    )


def values_of(operand: Operand, dtype: torch.dtype, backend: str | None) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.dequantize(dtype, backend=backend)


def multiply(a: Tensor, w: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    alike = out_dtype == a.dtype and (bias is None or bias.dtype == a.dtype)
    if alike and a.is_cuda and a.dtype != torch.float32:
        with _full_precision(a.device):
            return torch.nn.functional.linear(a, w, bias)
    return finish(sums(a, w), bias, out_dtype)


def sums(a: Tensor, w: Tensor) -> Tensor:
    """`a @ w.mT` for matrices or stacks of them, in float32 or wider."""
    product = torch.mm if a.dim() == 2 else torch.bmm
    with _full_precision(a.device):
        if a.is_cuda and a.dtype != torch.float32 and not torch.version.hip and a.numel() and w.numel():
            return product(a, w.mT, out_dtype=torch.float32)
        # Where the user lets float32 products round their operands, float64 is the way to keep them whole.
        settings = torch.backends.cuda.matmul if a.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        wide = torch.float32 if settings.fp32_precision in ("none", "ieee") else torch.float64
        return product(a.to(wide), w.to(wide).mT)


def finish(total: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    """Adds the bias and rounds, in one pass."""
    if bias is None:
        return total.to(out_dtype)
    return torch.add(total, bias, out=torch.empty_like(total, dtype=out_dtype))


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """By default cuBLAS may round partial sums to 16 bits, and only a global setting forbids it."""
    settings = torch.backends.cuda.matmul
    with torch.autocast(device.type, enabled=False):
        if device.type != "cuda":
            yield
            return
        with _settings_lock:
            before = {n: (getattr(settings, n), getattr(settings, f"{n}_split_k")) for n in _REDUCTIONS}
            accumulation, settings.allow_fp16_accumulation = settings.allow_fp16_accumulation, False
            try:
                for name, (_, split) in before.items():
                    setattr(settings, name, (False, split))
                yield
            finally:
                settings.allow_fp16_accumulation = accumulation
                for name, value in before.items():
                    setattr(settings, name, value)
