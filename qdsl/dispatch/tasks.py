"""A request at one size: its job, and the stored tensors that it reads and writes. Sizes may be symbolic."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from qdsl.dispatch import requests
from qdsl.dispatch.requests import Request
from qdsl.dispatch.shapes import Geometry, Shape, View, array_view, contiguous, dtype_of, tensor_view
from qdsl.dispatch.tracing import AnyTensor
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS, OFFSETS, ROW_INDEX, SEED, SLOTS, Stacking
from qdsl.model.graph import Input
from qdsl.model.jobs import Job, RowIndex
from qdsl.model.numbers import F32, I32, I64, TYPES, Number
from qdsl.model.storage import Stored
from qdsl.model.symbols import value_of
from qdsl.transforms.adjoints import PREFIX
from qdsl.transforms.rows import require_separate_bytes
from qdsl.transforms.sharding import WHOLE_TENSOR

# By buffer name: tensors, and numbers that are passed by value.
Operands = dict[str, Any]

Tensors = dict[str, torch.Tensor]

FLOATS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
FLOATS_BY_NAME = {name: dtype for dtype, name in FLOATS.items()}

# What kernels read as it is. Anything else is converted to float32 first.
READABLE: dict[torch.dtype, Number] = {
    **{dtype: TYPES[name] for dtype, name in FLOATS.items()},
    torch.int32: I32,
    torch.int64: I64,
}


@dataclass(frozen=True)
class Task:
    job: Job
    geometry: Geometry
    defaults: dict[str, float]  # the inputs that the caller left out
    sources: dict[str, View]  # the operands that are stored tensors or arrays
    results: dict[str, View]
    indexed: Geometry | None = None  # of the buffers whose rows an index chooses; `geometry` has the chosen
    run: int = 1  # the rows that an entry of the index stands for

    def geometry_of(self, node: Input) -> Geometry:
        return self.indexed if self.indexed and node.indexed else self.geometry


def task_for(request: Request, shape: Shape, operands: Operands) -> Task:
    """The task of a request. `shape` is that of the `x` that is, or was, quantized."""
    if request.verb == requests.WRITE:
        return _writing(request, shape, operands)
    if request.verb == requests.DEQUANTIZE and ROW_INDEX in operands:
        return _taking(request, shape, operands)
    if request.verb == requests.QUANTIZE:
        return _quantizing(request._replace(dtype=float_name("x", operands["x"].dtype)), shape, operands)
    if request.verb == requests.BACKWARD:
        return _quantizing(request, shape, operands)
    geometry = geometry_of(shape, request.batched, operands)
    job = requests.job_for(request, {})
    if request.verb in (requests.REPACK, requests.PROVE_REPACK, requests.UNPACK, requests.PACK):
        return Task(job, geometry, {}, _views(job.sources.values(), geometry), _results(job, geometry))
    sources = _views(request.recipe.tensors, geometry) | _arrays(request, "")
    if request.verb == requests.DEQUANTIZE:
        return Task(job, geometry, {}, sources, _dequantized(request, geometry))
    return Task(job, geometry, {}, sources, _results(job, geometry))


def float_name(role: str, dtype: Any) -> str:
    if dtype not in FLOATS:
        found = dtype if isinstance(dtype, torch.dtype) else f"{dtype!r}, which is not a torch.dtype"
        raise QdslError(f"{role} must be bfloat16, float16 or float32, and is {found}")
    return FLOATS[dtype]


def display_name(buffer: str) -> str:
    """A buffer's name, as messages give it."""
    name = f"'{buffer.split('.')[0]}'"
    return f"{name} of the column half" if buffer.endswith(".T") else name


def require_tensor(buffer: str, value: object) -> Any:
    if not isinstance(value, AnyTensor):
        raise QdslError(
            f"{display_name(buffer)} must be a tensor, and not a {type(value_of(value)).__name__}"
        )
    return value


def geometry_of(shape: Shape, batched: bool, operands: Mapping[str, Any]) -> Geometry:
    batched = batched or COUNTS in operands
    least = 2 if batched else 1
    if len(shape) < least:
        raise QdslError(
            f"{'a batch' if batched else 'x'} needs {least} or more dimensions, and has {len(shape)}"
        )
    if OFFSETS not in operands:
        batch = Stacking.COUNTS if COUNTS in operands else Stacking.BATCH
        return Geometry(tuple(shape), batch if batched else Stacking.SINGLE)
    if batched:
        raise QdslError(
            "offsets= divides the rows of one matrix, so it goes with neither batched= nor counts="
        )
    offsets = require_tensor(OFFSETS, operands[OFFSETS])
    if len(offsets.shape) != 1:
        raise QdslError(f"'offsets' must be a vector of each group's end row, and is {list(offsets.shape)}")
    return Geometry(tuple(shape), Stacking.OFFSETS, offsets.shape[0])


def given_types(request: Request, operands: Operands) -> dict[str, Number | None]:
    """The type of each input and given field of a quantization or its backward pass; None for a number."""
    # Offsets change which sums a backward pass takes, so there they count.
    others = {
        "x",
        SEED,
        COUNTS,
        ROW_INDEX,
        SLOTS,
        *_given_arrays(request),
        *[OFFSETS] * (request.verb == requests.QUANTIZE),
    }
    types = {
        name: READABLE.get(value.dtype, F32) if isinstance(value, AnyTensor) else None
        for name, value in operands.items()
        if name not in others and not name.startswith((WHOLE_TENSOR, PREFIX))
    }
    # An input's default is a number like any other, so leaving it out needs no other kernel.
    tables = {
        table.name + suffix for suffix, half in _halves(request).items() for table in half.recipe.tables
    }
    return (
        dict.fromkeys(_defaults(request)) | types | {name: F32 for name in tables if types.get(name) == I64}
    )


def _halves(request: Request) -> dict[str, Request]:
    """By the suffix of its buffers, each half of a dual quantization, or else the request alone."""
    is_dual = request.verb == requests.QUANTIZE and request.detail
    return {"": request, ".T": request._replace(format=request.detail)} if is_dual else {"": request}


def _given_arrays(request: Request) -> dict[str, View]:
    return {name: view for s, half in _halves(request).items() for name, view in _arrays(half, s).items()}


def _defaults(request: Request) -> dict[str, float]:
    halves = _halves(request).items()
    return {name + suffix: value for suffix, half in halves for name, value in half.recipe.defaults.items()}


def _quantizing(request: Request, shape: Shape, operands: Operands) -> Task:
    """The task of a quantization, or of a step of its backward pass, which has the same operands and more."""
    types = given_types(request, operands)
    if ROW_INDEX not in operands:
        job, geometry = requests.job_for(request, types), geometry_of(shape, request.batched, operands)
        return Task(
            job, geometry, _left_out(request, job, operands), _given_arrays(request), _results(job, geometry)
        )
    if len(shape) < 2:
        raise QdslError(f"with rows=, x needs 2 or more dimensions, and has {len(shape)}")
    index, count = row_index(ROW_INDEX, operands, in_runs=len(shape) > 2)
    job = requests.indexed_job(request._replace(backend=None), frozenset(types.items()), index)
    geometry, left_out = (
        geometry_of((count, *shape[1:]), request.batched, operands),
        _left_out(request, job, operands),
    )
    return Task(
        job,
        geometry,
        left_out,
        _given_arrays(request),
        _results(job, geometry),
        Geometry(tuple(shape)),
        prod(shape[1:-1]),
    )


def _left_out(request: Request, job: Job, operands: Operands) -> dict[str, float]:
    """The defaults of the inputs that the caller has not given. One without a default is refused."""
    defaults = _defaults(request)
    for name in (*job.inputs, *job.tables, *_given_arrays(request)):
        if name not in operands and name not in defaults:
            raise QdslError(f"{display_name(name)} must be given to quantize to {request.recipe.name}")
    return {name: value for name, value in defaults.items() if name not in operands}


def row_index(name: str, operands: Operands, in_runs: bool = False) -> tuple[RowIndex, int]:
    """An index, and its length."""
    tensor = require_tensor(name, operands[name])
    if tensor.dtype not in (torch.int32, torch.int64) or len(tensor.shape) != 1:
        found = f"{tensor.dtype} {list(tensor.shape)}"
        raise QdslError(f"{display_name(name)} must be a vector of int32 or int64, and is {found}")
    return RowIndex(name, READABLE[tensor.dtype], in_runs), tensor.shape[0]


def _taking(request: Request, shape: Shape, operands: Operands) -> Task:
    (index, count), whole = row_index(ROW_INDEX, operands), Geometry(tuple(shape))
    job, geometry = (
        requests.indexed_job(request._replace(backend=None), frozenset(), index),
        Geometry((count, shape[-1])),
    )
    sources = _views(request.recipe.tensors, whole) | _arrays(request, "")
    return Task(job, geometry, {}, sources, _dequantized(request, geometry), whole)


def _writing(request: Request, shape: Shape, operands: Operands) -> Task:
    """The task of a write to a cache of `shape`. A slot takes a row, or an `x[i]` that `shape` ends in."""
    x, whole, recipe = require_tensor("x", operands["x"]), Geometry(tuple(shape)), request.recipe
    if tuple(x.shape[-1:]) != tuple(shape[-1:]):
        raise QdslError(f"x must have {shape[-1]} columns to be written here, and is {list(x.shape)}")
    geometry, (_, count) = Geometry((*x.shape[:-1], shape[-1])), row_index(SLOTS, operands)
    in_runs = (
        len(x.shape) > 2 and x.shape[0] == count and tuple(x.shape[1:]) == tuple(shape[1 - len(x.shape) :])
    )
    if not in_runs and geometry.rows != count:
        raise QdslError(f"'slots' has {count} values, for the {geometry.rows} rows of x")
    sources = _views(recipe.tensors, whole) | _arrays(request, "")
    types = given_types(request, {name: value for name, value in operands.items() if name not in sources})
    types["x"] = TYPES[float_name("x", x.dtype)]
    index = row_index(SLOTS, operands, in_runs)[0]
    job = requests.indexed_job(request._replace(backend=None), frozenset(types.items()), index)
    require_separate_bytes(job, whole.rows, whole.cols)
    results = {
        o.tensor.name: tensor_view(o.tensor, whole if o.tensor.indexed else geometry) for o in job.outputs
    }
    run = prod(x.shape[1:-1]) if in_runs else 1
    return Task(job, geometry, _left_out(request, job, operands), sources, results, whole, run)


def _arrays(request: Request, suffix: str) -> dict[str, View]:
    return {array.name + suffix: array_view(array) for array in request.recipe.arrays}


def _views(tensors: Iterable[Stored], geometry: Geometry) -> dict[str, View]:
    return {tensor.name: tensor_view(tensor, geometry) for tensor in tensors}


def _results(job: Job, geometry: Geometry) -> dict[str, View]:
    return _views((output.tensor for output in job.outputs), geometry)


def _dequantized(request: Request, geometry: Geometry) -> dict[str, View]:
    """The view of `out`, with the leading dimensions of `x`. Grouped columns join as the transpose."""
    rows, cols = request.recipe.frame.shape(geometry.rows, geometry.cols)
    shape = (*geometry.shape[:-1], rows if request.grouped_columns else cols)
    return {"out": contiguous(dtype_of(TYPES[request.detail]), shape)}
