"""torch's int8 matmul. Its sums are exact, and the scales and the zero point are applied afterwards."""

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.gemm.choices import Choice, Plan, float32_error, require
from qdsl.gemm.factors import factors_of
from qdsl.gemm.problems import Problem
from qdsl.gemm.readers import codes_reader, values_reader
from qdsl.gemm.schemes import PER_ROW
from qdsl.model.numbers import TYPES

_FEWEST_ROWS = 17
_MOST_DEPTH = 2**31 // 128**2 - 1  # so that int32 holds any sum


def plan(problem: Problem) -> Plan:
    require(problem.gpu, "it needs a GPU")
    (a, of_a), (w, of_w) = factors_of("a", problem.a), factors_of("w", problem.w)
    require(of_a.element == of_w.element == TYPES["i8"], "the codes are not both i8")
    require(of_w.zero is None, "only 'a' may have a zero point")
    factors = [node for node in (of_a.scale, of_w.scale, of_a.zero) if node]
    require(all(map(PER_ROW.holds, factors)), "a scale or a zero point varies along a row")
    rows, n, k = problem.sizes
    require(rows >= _FEWEST_ROWS, f"it needs {_FEWEST_ROWS} rows or more")
    require(n and k and n % 16 == k % 16 == 0, "N and K must be positive multiples of 16")
    require(k <= _MOST_DEPTH, "the sums could overflow")

    a_codes, w_codes = codes_reader(a, of_a), codes_reader(w, of_w)
    a_scale, w_scale, *a_zero = (
        values_reader(q, node, PER_ROW, problem.backend) for q, node in zip((a, w, a), factors, strict=False)
    )
    shape, out_dtype = problem.shape, problem.out_dtype

    def run(a: Quantized, w: Quantized, bias: Tensor | None, _: None) -> Tensor:
        sums = _sums(a_codes(a), w_codes(w).T, *(read(a) for read in a_zero))
        return _scaled(sums * a_scale(a), w_scale(w).T, bias, out_dtype).view(shape)

    how = f"torch's int8 matmul, {'with' if a_zero else 'without'} a zero point"
    return Plan(Choice("int8", how, torch.float32, float32_error(0)), run)


def _sums(a: Tensor, b: Tensor, zero: Tensor | None = None) -> Tensor:
    if zero is None:
        return torch._int_mm(a, b)
    # A further row of ones sums each channel's weights in the same pass.
    sums = torch._int_mm(torch.nn.functional.pad(a, (0, 0, 0, 1), value=1), b)
    # The two terms may nearly cancel, so they meet in float64, which holds both exactly.
    out = torch.empty_like(sums[:-1], dtype=torch.float32)
    return torch.addcmul(sums[:-1], zero.double(), sums[-1:].double(), value=-1, out=out)


def _scaled(sums: Tensor, scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(sums, dtype=out_dtype)
    return torch.mul(sums, scale, out=out) if bias is None else torch.addcmul(bias, sums, scale, out=out)
