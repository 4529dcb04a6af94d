"""The generated kernel for few rows, which decodes the weights in registers."""

from math import prod

from qdsl.api.quantized import Quantized
from qdsl.codegen import Tuning
from qdsl.dispatch import binding
from qdsl.dispatch.requests import MULTIPLY, Request
from qdsl.dispatch.shapes import row_major
from qdsl.dispatch.tasks import FLOATS, Operands, task_for
from qdsl.dispatch.tracing import SymbolicTensor, deferred
from qdsl.gemm.choices import Choice, Path, float32_error, require
from qdsl.gemm.dequantized import values_of
from qdsl.gemm.problem import Problem
from qdsl.model.calls import OFFSETS
from qdsl.model.jobs import BIAS

MOST_ROWS = 16


def path(problem: Problem) -> Path:
    a, w, backend, grouped = problem.a, problem.w, problem.backend, problem.offsets is not None
    target = backend.simulated or problem.gpu
    require(target, "the emulator runs no kernel")
    require(isinstance(w, Quantized), "'w' is plain")
    assert target and isinstance(w, Quantized)
    rows, _, depth = problem.sizes
    require(w.offsets is None and w.counts is None, "'w' was quantized in groups")
    require(w.batched or not grouped, "'w' was not quantized with batched=True")
    require(len(w.shape) == 2 + grouped, "the groups are of columns")
    require(all(problem.sizes) and all(w.shape), "the product is empty")
    most = MOST_ROWS * prod(w.shape[:-2])
    require(rows <= most, f"'a' has {rows} rows, and it takes {most}")

    operands: Operands = {"x": a, **w, BIAS: problem.bias, OFFSETS: problem.offsets}
    if isinstance(a, Quantized):
        values = deferred(values_of, problem.whole[0], problem.dtype, backend)
        operands["x"] = SymbolicTensor(values, problem.dtype, problem.device, a.shape, row_major(a.shape))
    operands = {name: value for name, value in operands.items() if value is not None}
    request = Request(*w._request(MULTIPLY, FLOATS[problem.out_dtype], backend))._replace(batched=grouped)
    task = task_for(request, tuple(map(int, w._x_shape())), operands)
    call = binding.Reads(task, operands, problem.device).call
    how = f"the generated kernel {task.job.name}, which decodes the weights in registers"
    if reason := backend.generate(task.job, call, target, Tuning()).general_because:
        how = f"the generated scalar kernel {task.job.name}, which is slow and uses no tensor core: {reason}"
    choice = Choice("skinny", how, problem.dtype, float32_error(depth))
    return Path(choice, lambda: binding.plan(task, backend, operands, {})["out"])
