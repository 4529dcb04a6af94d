"""torch's scaled matmul: cuBLASLt, CUTLASS or hipBLASLt on 8-bit and 4-bit floats."""

import torch

from qdsl.api.quantized import Quantized
from qdsl.gemm.choices import Choice, Plan, Run, UnsuitedError, float32_error, require
from qdsl.gemm.decoded import finish
from qdsl.gemm.factors import factors_of
from qdsl.gemm.problems import Problem
from qdsl.gemm.schemes import NARROW_ERROR, SCHEMES, Scheme, bind_scheme, scales_of
from qdsl.gemm.trials import refusal_of
from qdsl.model.numbers import Number


def plan(problem: Problem) -> Plan:
    gpu, (_, _, depth) = problem.gpu, problem.sizes
    if gpu is None:
        raise UnsuitedError("it needs a GPU")
    (a, of_a), (w, of_w) = factors_of("a", problem.a), factors_of("w", problem.w)
    elements = of_a.element, of_w.element
    require(not (of_a.zero or of_w.zero), "it takes no zero point")
    schemes = [s for s in SCHEMES if s.runs_on(gpu) and all(e in s.elements for e in elements)]
    native = all(element in gpu.native for element in elements) and elements[0].bits == elements[1].bits
    require(schemes and native, f"on {gpu.name} it does not multiply {elements[0]} by {elements[1]}")
    schemes = [s for s in schemes if s.a.holds(scales_of(s, of_a)[0]) and s.w.holds(scales_of(s, of_w)[0])]
    blocks = f"{of_a.scale.grid.block} by {of_w.scale.grid.block}"
    require(schemes, f"on {gpu.name} it does not take these scales, per {blocks}")
    reasons = []
    for scheme in schemes:
        try:
            run = _checked_run(scheme, problem, a, w, elements)
        except UnsuitedError as error:
            reasons.append(str(error))
        else:
            how = f"torch's scaled matmul, with {scheme.name}"
            return Plan(Choice("scaled", how, torch.float32, NARROW_ERROR + float32_error(depth)), run)
    raise UnsuitedError("; ".join(dict.fromkeys(reasons)))


def _checked_run(
    scheme: Scheme, problem: Problem, a: Quantized, w: Quantized, elements: tuple[Number, Number]
) -> Run:
    (_, n, k), (_, across, deep) = problem.sizes, scheme.multiples
    require(all(problem.sizes), "the product is empty")
    require(n % across == 0 and k % deep == 0, f"N and K must be multiples of {across} and {deep}")
    bias, out_dtype, backend = problem.bias, problem.out_dtype, problem.backend

    def refusal(dtype: torch.dtype, adds: bool) -> str | None:
        return refusal_of(scheme, elements, dtype, adds, backend, problem.device)

    fuses = bias is None or bias.dtype == out_dtype != torch.float32
    if fuses and not refusal(out_dtype, bias is not None):
        return bind_scheme(scheme, a, w, out_dtype, backend)
    if reason := refusal(torch.float32, False):
        raise UnsuitedError(reason)
    wide = bind_scheme(scheme, a, w, torch.float32, backend)
    return lambda a, w, bias, _: finish(wide(a, w, None, None), bias, out_dtype)
