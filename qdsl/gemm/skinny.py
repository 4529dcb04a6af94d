"""The generated kernel for few rows, which decodes the weights in registers."""

from dataclasses import replace
from functools import lru_cache, partial
from math import prod

from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.dispatch import memory
from qdsl.dispatch.backends import Backend
from qdsl.dispatch.eager import Tensors
from qdsl.dispatch.shapes import contiguous, dtype_of
from qdsl.dispatch.tasks import READABLE
from qdsl.gemm import selfcheck
from qdsl.gemm.choices import Choice, Operand, Plan, float32_error, require
from qdsl.gemm.decoded import values_of
from qdsl.gemm.launches import Kernel, Launch, Site, aligned, recipe_for
from qdsl.gemm.problems import Problem
from qdsl.model import jobs
from qdsl.model.calls import OFFSETS, Strides
from qdsl.model.jobs import BIAS, Job, Product

MOST_ROWS = 16

# Kernels are memoised by their job's identity.
_job = lru_cache(maxsize=1024)(jobs.multiply)


def plan(problem: Problem) -> Plan:
    w, backend, grouped = problem.w, problem.backend, problem.offsets is not None
    require(backend.on_gpu or backend.simulated, "the emulator runs no kernel")
    require(isinstance(w, Quantized), "'w' is plain")
    assert isinstance(w, Quantized)
    rows, _, depth = problem.sizes
    require(w.offsets is None and w.counts is None, "'w' was quantized in groups")
    require(w.batched or not grouped, "'w' was not quantized with batched=True")
    require(len(w.shape) == 2 + grouped, "the groups are of columns")
    require(all(problem.sizes) and all(w.shape), "the product is empty")
    most = MOST_ROWS * prod(w.shape[:-2])
    require(rows <= most, f"'a' has {rows} rows, and it takes {most}")

    bias_type = None if problem.bias is None else READABLE[problem.bias.dtype]
    product = Product(READABLE[problem.out_dtype], bias_type, grouped)
    job = _job(recipe_for(w), READABLE[problem.dtype], product)
    task = replace(w._task(), job=job, results={"out": contiguous(dtype_of(product.out), problem.shape)})
    # The weights without their tensors, which the plan must not keep.
    kind = partial(Quantized, w.format, w.shape, w.dtype, batched=w.batched)
    kernel = Kernel(task, partial(_prepare, job, backend, kind))
    dtype, device, backend_name = problem.dtype, problem.device, problem.backend_name
    elsewhere = device.type != "cpu" and not backend.on_gpu

    def run(a: Operand, w: Quantized, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        operands = {"x": aligned(values_of(a, dtype, backend_name)), **w._tensors}
        if bias is not None:
            operands[BIAS] = aligned(bias)
        if offsets is not None:
            operands[OFFSETS] = offsets
        if elsewhere:
            return kernel.launch({name: memory.moved(t, "cpu") for name, t in operands.items()}).to(device)
        return kernel.launch(operands)

    how = f"the generated kernel {job.name}, which decodes the weights in registers"
    return Plan(Choice("skinny", how, dtype, float32_error(depth)), run)


def _prepare(job: Job, backend: Backend, kind: selfcheck.Weights, site: Site, operands: Tensors) -> Launch:
    *leading, depth = operands["x"].shape
    site = site._replace(call=replace(site.call, tokens=prod(leading), strides={"x": Strides(0, depth, 1)}))
    if backend.on_gpu:
        runner = selfcheck.trusted(job, backend, kind, site, operands)
    else:
        runner = backend.prepare(job, site.call, site.sizes, site.device)
    # The kernel skips the rows that are in no group.
    return site.launch(runner, cleared=OFFSETS in operands)
