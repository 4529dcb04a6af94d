"""torch's int8 matmul. Its sums are exact, and the scales and the zero point are applied afterwards."""

from typing import Any

import torch
from torch import Tensor

from qdsl.dispatch import memory, torch_private
from qdsl.dispatch.tracing import deferred
from qdsl.gemm.choices import Choice, Path, float32_error, require
from qdsl.gemm.operands import PER_ROW, factored
from qdsl.gemm.problem import Problem
from qdsl.model.numbers import TYPES

_FEWEST_ROWS = 17
_MOST_DEPTH = 2**31 // 128**2 - 1  # so that int32 holds any sum


def path(problem: Problem) -> Path:
    a, w = factored("a", problem.a), factored("w", problem.w)
    require(a.element == w.element == TYPES["i8"], "the codes are not both i8")
    require(w.zero is None, "only 'a' may have a zero point")
    factors = [(operand, node) for operand, node in ((a, a.scale), (w, w.scale), (a, a.zero)) if node]
    require(all(PER_ROW.holds(node) for _, node in factors), "a scale or a zero point varies along a row")
    rows, n, k = problem.sizes
    require(rows >= _FEWEST_ROWS, f"it needs {_FEWEST_ROWS} rows or more")
    require(n and k and n % 16 == k % 16 == 0, "N and K must be positive multiples of 16")
    require(k <= _MOST_DEPTH, "the sums could overflow")
    codes = a.codes(), w.codes()

    def plan() -> Any:
        a_scale, w_scale, *zero = (
            operand.values(node, PER_ROW, problem.backend) for operand, node in factors
        )
        out = deferred(
            _scaled, deferred(_sums, *codes, *zero), a_scale, w_scale, problem.bias, problem.out_dtype
        )
        return deferred(memory.leading, out, problem.shape)

    how = f"torch's int8 matmul, {'with' if a.zero else 'without'} a zero point"
    return Path(Choice("int8", how, torch.float32, float32_error(0)), plan)


def _sums(a: Tensor, w: Tensor, zero: Tensor | None = None) -> Tensor:
    if zero is None:
        return torch_private.int_mm(a, w.T)
    # A further row of ones sums each channel's weights in the same pass.
    sums = torch_private.int_mm(torch.nn.functional.pad(a, (0, 0, 0, 1), value=1), w.T)
    # The two terms may nearly cancel, so they meet in float64, which holds both exactly.
    out = torch.empty_like(sums[:-1], dtype=torch.float32)
    return torch.addcmul(sums[:-1], zero.double(), sums[-1:].double(), value=-1, out=out)


def _scaled(sums: Tensor, of_a: Tensor, of_w: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    sums, scale, out = sums * of_a, of_w.T, torch.empty_like(sums, dtype=dtype)
    return torch.mul(sums, scale, out=out) if bias is None else torch.addcmul(bias, sums, scale, out=out)
