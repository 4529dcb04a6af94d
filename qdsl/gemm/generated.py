"""The generated GEMM, which decodes the weights in registers."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qdsl.api import formats
from qdsl.api.quantized import Quantized
from qdsl.codegen import Tuning
from qdsl.codegen.program import Multiplication, Program
from qdsl.dispatch import binding
from qdsl.dispatch.shapes import contiguous, dtype_of, row_major
from qdsl.dispatch.tasks import READABLE, Operands, Task, task_for
from qdsl.dispatch.tracing import SymbolicTensor, deferred
from qdsl.gemm.choices import Choice, Path, UnsuitedError, float32_error, narrow_error, require
from qdsl.gemm.columns import in_stages
from qdsl.gemm.dequantized import values_of
from qdsl.gemm.operands import factored
from qdsl.gemm.problem import Problem
from qdsl.model import jobs
from qdsl.model.calls import OFFSETS, VECTOR_BYTES
from qdsl.model.grids import ceil_div, round_up
from qdsl.model.jobs import BIAS, X_SCALES, Product
from qdsl.model.numbers import F32, Float

# Above these rows, for each matrix of the weights, a dequantized copy or torch's own FP8 kernel is faster.
MOST_ROWS_WHEN_SLOW = 16  # where the decode waits for global memory, or no tensor core is used
MOST_ROWS_WITHOUT_WARPGROUPS = 128
MOST_ROWS_IN_LOW_TILES = 640
MOST_ROWS_AHEAD_OF_SCALED = 64  # or more, while that leaves multiprocessors idle

_multiply = lru_cache(maxsize=1024)(jobs.multiply)


class _Launch(NamedTuple):
    task: Task
    operands: Operands
    program: Program


def path(problem: Problem) -> Path:
    target, rows, depth = problem.target, problem.sizes[0], problem.sizes[2]
    if target is None:
        raise UnsuitedError("the emulator runs no kernel")
    require(all(problem.sizes) and all(problem.w.shape), "the product is empty")
    has_columns = problem.offsets is not None and len(problem.w.shape) == 2
    task, operands, program = (
        _by_columns(problem) if has_columns else _by_bytes(problem) or _by_halves(problem)
    )
    made, product = program.multiplication, task.job.product
    assert product
    if not _is_required(problem):
        most = _most_rows(problem, product, made)
        require(
            most is None or rows <= most,
            f"'a' has {rows} rows, and with this format on this GPU it takes {most}",
        )

    how, error = f"the generated kernel {task.job.name}, which decodes the weights in registers", 0.0
    if not made:
        slow = "which is slow and uses no tensor core"
        how = f"the generated scalar kernel {task.job.name}, {slow}: {program.general_because}"
    elif product.codes:
        how += f", and multiplies {made.operand} by {product.codes}"
        error = narrow_error(made.is_subnormal) if isinstance(product.codes, Float) else 0.0
    decoded_to = torch.float32 if made and made.scales_sums else problem.dtype
    choice = Choice("fused", how, decoded_to, error + float32_error(depth))
    return Path(choice, lambda: binding.plan(task, problem.backend, operands, {})["out"])


def beats_torch(problem: Problem) -> bool:
    """Whether it is faster than torch's 8-bit kernels."""
    target, (m, n, k) = problem.target, problem.sizes
    launch = _by_bytes(problem) if target and target.warpgroups and all(problem.sizes) else None
    if not (target and launch and (made := launch.program.multiplication)):
        return False
    # torch's tiles are 128 square and take all of K. Cutting K gains little where it is short.
    tiles = 0.75 * target.multiprocessors / (1 + 4096 / int(k))
    most = max(MOST_ROWS_AHEAD_OF_SCALED, 128 * int(tiles / ceil_div(int(n), 128)))
    return not isinstance(made.operand, Float) or m <= most


def _most_rows(problem: Problem, product: Product, made: Multiplication | None) -> int | None:
    """The rows above which a dequantized copy is faster, if there are any."""
    if not made or made.is_slow:
        return MOST_ROWS_WHEN_SLOW * prod(problem.w.shape[:-2])
    if product.grouped or product.codes:
        return None
    if not (problem.target and problem.target.warpgroups):
        return MOST_ROWS_WITHOUT_WARPGROUPS
    return MOST_ROWS_IN_LOW_TILES if made.has_low_tiles else None


def _is_required(problem: Problem) -> bool:
    return problem.is_invariant or problem.backend.simulated is not None


def _by_bytes(problem: Problem) -> _Launch | None:
    """The launch on 8-bit tensor cores, if the activations are such codes and the weights convert to some."""
    with suppress(UnsuitedError):
        a = factored("a", problem.a, in_groups=True)
        require(a.element.bits == 8 and not a.zero and isinstance(problem.w, Quantized), "they are not")
        scales, block = a.strided_scales(problem.backend)
        x = _padded(a.codes(), torch.uint8, problem)
        launch = _launch(problem, {"x": x, X_SCALES: scales}, codes=a.element, block=block)
        return launch if launch.program.multiplication else None
    return None


def _by_columns(problem: Problem) -> _Launch:
    """The launch for groups of columns, which is on 8-bit tensor cores or not at all."""
    x, scales, codes, block, w, ends = in_stages(problem)
    operands = {"x": x, X_SCALES: scales, OFFSETS: ends}
    wide = replace(problem, w=w, offsets=None)
    launch = _launch(wide, operands, codes=codes, block=block, column_groups=True)
    require(launch.program.multiplication, str(launch.program.general_because))
    return launch


def _by_halves(problem: Problem) -> _Launch:
    a, is_quantized = problem.a, isinstance(problem.a, Quantized)
    x = deferred(values_of, problem.whole[0], problem.dtype, problem.backend) if is_quantized else a
    # Scaling the sums leaves the weights unrounded, and the bound has one dtype for both operands.
    return _launch(problem, {"x": _padded(x, problem.dtype, problem)}, rounds_weights=is_quantized)


def _launch(problem: Problem, operands: Operands, **settings: Any) -> _Launch:
    assert problem.target
    w, bias, out = _weights(problem), problem.bias, READABLE[problem.out_dtype]
    request, grouped = w._decoding(), problem.offsets is not None
    product = Product(
        out, None if bias is None else READABLE[bias.dtype], grouped, problem.is_invariant, **settings
    )
    job = _multiply(request.recipe, F32 if product.codes else READABLE[problem.dtype], product)
    reading = task_for(request._replace(batched=grouped), tuple(map(int, w._x_shape())), {})
    task = Task(job, reading.geometry, {}, reading.sources, {"out": contiguous(dtype_of(out), problem.shape)})
    operands = {**w, BIAS: bias, OFFSETS: problem.offsets} | operands
    operands = {name: value for name, value in operands.items() if value is not None}
    call = binding.Reads(task, operands, problem.device).call
    return _Launch(task, operands, problem.backend.generate(job, call, problem.target, Tuning()))


def _weights(problem: Problem) -> Quantized:
    """The weights as stored matrices. Where the kernel is required, any others are taken as plain ones."""
    w, grouped = problem.w, problem.offsets is not None
    if isinstance(w, Quantized) and w.offsets is None and w.counts is None and (w.batched or not grouped):
        return w
    why = "'w' is plain" if not isinstance(w, Quantized) else "'w' was not quantized as whole matrices"
    require(_is_required(problem), why)
    values: Any = w
    if isinstance(w, Quantized):
        values = _dense(
            deferred(_contiguous_values, problem.whole[1], problem.dtype, problem.backend),
            problem.dtype,
            problem,
            w.shape,
        )
    return Quantized(_plain(), w.shape, problem.dtype, {"values": values}, grouped)


@cache
def _plain() -> formats.Format:
    return formats.parse("format plain { values: dtype = x  decode = values }")


def _contiguous_values(*arguments: Any) -> Tensor:
    return values_of(*arguments).contiguous()


def _padded(x: Any, dtype: torch.dtype, problem: Problem) -> SymbolicTensor:
    """The activations, with zeros that make each row whole vectors."""
    *leading, depth = problem.a.shape
    width = round_up(int(depth), VECTOR_BYTES // dtype.itemsize)
    if width != depth:
        return _dense(deferred(_with_zeros, x, dtype, width), dtype, problem, (*leading, width))
    if isinstance(x, SymbolicTensor):
        return x
    return _dense(deferred(Tensor.contiguous, x), dtype, problem, problem.a.shape)


def _dense(value: Any, dtype: torch.dtype, problem: Problem, shape: Any) -> SymbolicTensor:
    return SymbolicTensor(value, dtype, problem.device, shape, row_major(shape))


def _with_zeros(x: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    padded = x.new_zeros(*x.shape[:-1], width, dtype=dtype)
    padded[..., : x.shape[-1]] = x.detach() if x.dtype == dtype else x.view(dtype)
    return padded
