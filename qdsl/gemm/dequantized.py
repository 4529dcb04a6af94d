"""The paths through a dequantized copy, which torch then multiplies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.dispatch import memory
from qdsl.dispatch.backends import Backend
from qdsl.dispatch.tracing import deferred
from qdsl.gemm import torch_mm
from qdsl.gemm.choices import Choice, Path, float32_error, require
from qdsl.gemm.problem import Operand, Problem

# Elsewhere torch's grouped matmul reads the offsets on the host.
_TARGETS = "sm_90", "sm_100a", "sm_103a"
_MOST_GROUPS = 1023


def dense(problem: Problem) -> Path:
    return _path(problem, "decoded", "dequantize, then torch's matmul", torch_mm.dense)


def grouped(problem: Problem) -> Path:
    assert problem.offsets is not None
    gpu, (m, n, k) = problem.gpu, problem.sizes
    require(gpu and gpu.name in _TARGETS, f"torch has a grouped kernel only for {' and '.join(_TARGETS)}")
    require(problem.dtype == problem.out_dtype == torch.bfloat16, "it takes and gives only bfloat16")
    require(problem.bias is None, "it adds no bias")
    require(
        m and n and k and 0 < problem.offsets.shape[0] <= _MOST_GROUPS, "it is empty or has too many groups"
    )
    widths = (n, k) if len(problem.w.shape) == 3 else (m, n)
    require(all(width % 8 == 0 for width in widths), f"the widths {list(widths)} are not multiples of 8")
    return _path(problem, "grouped", "dequantize, then torch's grouped matmul", torch_mm.grouped)


def in_tiles(problem: Problem) -> Path:
    how = "dequantize, then torch's batched matmul on tiles of the groups"
    return _path(problem, "tiles", how, torch_mm.in_tiles)


def values_of(operand: Operand, dtype: torch.dtype, backend: Backend) -> Tensor:
    return operand.dequantize(dtype, backend=backend) if isinstance(operand, Quantized) else operand  # type: ignore[arg-type]


def _path(problem: Problem, name: str, how: str, multiply: Callable[..., Tensor]) -> Path:
    def plan() -> Any:
        a, w = (deferred(values_of, each, problem.dtype, problem.backend) for each in problem.whole)
        out = deferred(
            torch_mm.in_order if problem.is_invariant else multiply,
            a,
            w,
            problem.bias,
            problem.offsets,
            problem.out_dtype,
        )
        return deferred(memory.leading, deferred(Tensor.contiguous, out), problem.shape)

    return Path(Choice(name, how, problem.dtype, float32_error(problem.sizes[2])), plan)
