"""The path through torch's scaled matmul: cuBLASLt, CUTLASS or hipBLASLt on 8-bit and 4-bit floats.

What torch takes depends on its build, so each scaling is first tried on a small product.
"""

import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from qdsl.api import formats
from qdsl.api.quantized import Quantized
from qdsl.dispatch import memory
from qdsl.dispatch.backends import Backend
from qdsl.dispatch.selfcheck import refuse_capture
from qdsl.dispatch.tracing import deferred
from qdsl.gemm.choices import Choice, Path, UnsuitedError, float32_error, narrow_error, require
from qdsl.gemm.operands import PER_TENSOR, Form, factored
from qdsl.gemm.problem import Problem, solve
from qdsl.gemm.scalings import SCALINGS, Scales, Scaling
from qdsl.gemm.torch_mm import aligned, finish
from qdsl.model.numbers import Number

_PROBE = 256, 512  # rows and columns that every scaling takes


def path(problem: Problem) -> Path:
    gpu = problem.gpu
    assert gpu
    a, w = factored("a", problem.a), factored("w", problem.w)
    elements = a.element, w.element
    require(not (a.zero or w.zero), "it takes no zero point")
    found = [s for s in SCALINGS if s.runs_on(gpu) and all(e in s.elements for e in elements)]
    native = all(element in gpu.native for element in elements) and elements[0].bits == elements[1].bits
    require(found and native, f"on {gpu.name} it does not multiply {elements[0]} by {elements[1]}")
    found = [s for s in found if s.a.holds(s.levels(a.scale)[0]) and s.w.holds(s.levels(w.scale)[0])]
    require(
        found,
        f"on {gpu.name} it does not take these scales, per {a.scale.grid.block} by {w.scale.grid.block}",
    )
    require(all(problem.sizes), "the product is empty")
    a.codes(), w.codes()
    reasons = []
    for scaling in found:
        try:
            fused = _is_fused(scaling, problem, elements)
        except UnsuitedError as error:
            reasons.append(str(error))
        else:
            how = f"torch's scaled matmul, with {scaling.name}"
            choice = Choice("scaled", how, torch.float32, narrow_error() + float32_error(problem.sizes[2]))
            return Path(choice, partial(_plan, scaling, fused, problem))
    raise UnsuitedError("; ".join(dict.fromkeys(reasons)))


def _is_fused(scaling: Scaling, problem: Problem, elements: tuple[Number, Number]) -> bool:
    """Whether torch adds the bias and rounds, or else writes float32. It raises if torch does neither."""
    (_, n, k), (_, across, deep) = problem.sizes, scaling.multiples
    require(n % across == 0 and k % deep == 0, f"N and K must be multiples of {across} and {deep}")
    bias, out_dtype = problem.bias, problem.out_dtype
    refusal = partial(_refusal, scaling, elements, problem.backend, problem.device)
    if (bias is None or bias.dtype == out_dtype != torch.float32) and not refusal(
        out_dtype, bias is not None
    ):
        return True
    if reason := refusal(torch.float32, False):
        raise UnsuitedError(reason)
    return False


def _plan(scaling: Scaling, fused: bool, problem: Problem) -> Any:
    a, w = factored("a", problem.a), factored("w", problem.w)
    scales = [
        operand.values(node, form, problem.backend)
        for operand, first in ((a, scaling.a), (w, scaling.w))
        for node, form in zip(scaling.levels(operand.scale), (first, PER_TENSOR), strict=False)
    ]
    ending = problem.bias, problem.out_dtype
    out = deferred(
        _multiply, scaling, a.codes(), w.codes(), scales, *(ending if fused else (None, torch.float32))
    )
    return deferred(memory.leading, out if fused else deferred(finish, out, *ending), problem.shape)


def _multiply(
    scaling: Scaling, a: Tensor, w: Tensor, scales: Scales, bias: Tensor | None, out: Any
) -> Tensor:
    if padding := -a.shape[0] % scaling.multiples[0]:
        a = torch.nn.functional.pad(a.view(torch.uint8), (0, 0, 0, padding)).view(a.dtype)
    return scaling.call(a, w.T, scales, None if bias is None else aligned(bias), out)


@cache
def _refusal(
    scaling: Scaling,
    elements: tuple[Number, Number],
    backend: Backend,
    device: torch.device,
    out_dtype: torch.dtype,
    adds: bool,
) -> str | None:
    """Why the scaling cannot be used: torch raises, or reads the scales in another layout."""
    refuse_capture(device)
    a, left = _sample(scaling.a, elements[0], scaling.outer, seed=0)
    w, right = _sample(scaling.w, elements[1], scaling.outer, seed=1)
    bias = (left[:, 0] * adds).to(out_dtype)
    operands = a.to(device), w.to(device), bias.to(device) if adds else None, None
    try:
        found = solve(partial(_plan, scaling, True), *operands, out_dtype, backend)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return f"torch refuses: {str(error).strip().splitlines()[0]}"
    wanted, size = left @ right.T + bias, left.abs() @ right.abs().T + bias.abs()
    if ((found.cpu() - wanted).abs() <= size * (narrow_error() + torch.finfo(out_dtype).eps)).all():
        return None
    reason = f"on this GPU, torch's scaled matmul with {scaling.name} gives a wrong product"
    warnings.warn(f"{reason}, so a slower path is used", RuntimeWarning, stacklevel=2)
    return reason


@cache
def _sample(form: Form, element: Number, outer: bool, seed: int) -> tuple[Quantized, torch.Tensor]:
    """An operand and its values. Its scales vary widely, so that one read from the wrong place shows."""
    random = torch.Generator().manual_seed(seed)
    extra = ("outer: f32 per tensor = 0.5", "(scale * outer)") if outer else ("", "scale")
    spec = f"format sample {{ {extra[0]}  scale: {form}  data: {element} = x  decode = data * {extra[1]} }}"
    codes = torch.randn(_PROBE, generator=random, device="cpu")
    scales = 2.0 ** torch.randint(-4, 3, form.shape(*_PROBE), generator=random, device="cpu")
    q = formats.parse(spec).quantize(codes, scale=scales)
    return q, q.dequantize(torch.float32).double()
