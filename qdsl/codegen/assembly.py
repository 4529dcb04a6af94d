"""Puts kernel bodies together into a Program: their parameters, their source and their launches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from qdsl.codegen import ir, stacking
from qdsl.codegen.buffers import MATRICES
from qdsl.codegen.builder import KernelBody, Pipeline, Unit
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.names import identifier
from qdsl.codegen.printer import print_unit
from qdsl.codegen.program import Address, Host, HostLaunch, Launch, Program, Repeat, Source, TensorMap
from qdsl.codegen.stacking import GRID_HEIGHT
from qdsl.codegen.targets import Family
from qdsl.codegen.templates import included_by
from qdsl.model.calls import COUNTS, OFFSETS, SCRATCH, Call, Stacking
from qdsl.model.grids import ceil_div

_HEADERS = {Family.CUDA: "nvidia.h", Family.HIP: "amd.h"}
_GEMM_HEADERS = {Family.CUDA: "gemm_ptx.h", Family.HIP: "gemm_amdgcn.h"}


class _KernelParameter(NamedTuple):
    type: str
    name: str
    buffer: str | None
    value: Index  # the offset into the buffer, or without one the number


@dataclass(frozen=True)
class _LaunchedKernel:
    """A kernel, and what the host needs to launch it."""

    function: ir.KernelFunction
    parameters: Sequence[_KernelParameter]
    blocks: Index  # thread blocks along x
    repeats: tuple[Repeat, ...]
    pipeline: Pipeline | None


def assemble(
    name: str, unit: Unit, bodies: Sequence[KernelBody], general_because: str | None, in_place: bool
) -> Program:
    name = identifier(name)
    kernels = list(_kernels(name, unit, bodies))
    pipeline = bodies[-1].pipeline if bodies else None
    text = print_unit(_translation_unit(name, unit, [kernel.function for kernel in kernels], pipeline))
    multiplication = pipeline.multiplication if pipeline else None
    if multiplication and len(bodies) > 1:
        multiplication = multiplication._replace(is_slow=True)
    return Program(
        Source(name, unit.target, text, included_by(text)),
        tuple(k.function.summary + "".join(f", {r.turns} times" for r in k.repeats) for k in kernels),
        general_because,
        in_place,
        partial(_launches, unit, kernels),
        lambda call: unit.buffers.scratch_bytes.evaluate(_values(unit, call)),
        _host(unit, kernels),
        multiplication,
    )


def _kernels(name: str, unit: Unit, bodies: Sequence[KernelBody]) -> Iterator[_LaunchedKernel]:
    grouped, table = unit.variant.stacking is Stacking.OFFSETS, index(0)
    if grouped:
        table = unit.buffers.reserve((MATRICES + 1) * stacking.table_columns(unit, bodies) * 8)
        locator = stacking.locator(unit, bodies)
        parameters = (
            _KernelParameter("const u8*", "offsets", OFFSETS, index(0)),
            _KernelParameter("u64*", "groups", SCRATCH, table),
            *_used(locator),
            *_numbers("all_rows", "cols", "matrices"),
        )
        yield _kernel(unit.names.fresh(f"{name}_groups"), locator, parameters)
    for number, body in enumerate(bodies):
        title = unit.names.fresh(name if len(bodies) == 1 else f"{name}_{body.purpose}")
        statements = [*(() if body.pipeline else stacking.prologue(unit, bodies, number)), *body.statements]
        blocks = unit.buffers.over_groups(body.blocks) if grouped else body.blocks
        whole = replace(body, statements=statements, blocks=blocks)
        yield _kernel(title, whole, (*_used(body), *_shape(unit, table)))


def _kernel(name: str, body: KernelBody, parameters: Sequence[_KernelParameter]) -> _LaunchedKernel:
    signature = [("TENSOR_MAP", name) for name in body.pipeline.tensor_maps] if body.pipeline else []
    signature += [(p.type, p.name) for p in parameters]
    function = ir.KernelFunction(name, body.summary, signature, body.threads, body.resident, body.statements)
    return _LaunchedKernel(function, parameters, body.blocks, body.repeats, body.pipeline)


def _numbers(*names: str) -> list[_KernelParameter]:
    return [_KernelParameter("u64", name, None, symbol(name)) for name in names]


def _used(body: KernelBody) -> Iterator[_KernelParameter]:
    """The parameters that a body has asked for."""
    for buffer, written in body.pointers.items():
        type = "u8*" if written else "const u8*"
        yield _KernelParameter(type, buffer.pointer, buffer.key, index(buffer.offset))
    yield from (_KernelParameter("u64", name, key, index(0)) for key, name in body.numbers.items())
    yield from _numbers(*(stride for buffer in body.pointers for stride in buffer.strides))
    yield from _numbers(*map(str, body.sizes))


def _shape(unit: Unit, table: Index) -> list[_KernelParameter]:
    """The parameters from which the prologue finds the shape of its matrix."""
    match unit.variant.stacking:
        case Stacking.SINGLE:
            return _numbers("rows", "cols")
        case Stacking.BATCH:
            return _numbers("rows", "cols", "matrices")
        case Stacking.COUNTS:
            counts = _KernelParameter("const u8*", "counts", COUNTS, index(0))
            return [counts, *_numbers("all_rows", "cols", "matrices")]
        case Stacking.OFFSETS:
            return [_KernelParameter("const u64*", "groups", SCRATCH, table), *_numbers("cols", "matrices")]


def _translation_unit(
    name: str, unit: Unit, kernels: Sequence[ir.KernelFunction], pipeline: Pipeline | None
) -> ir.TranslationUnit:
    comments = [f"{name} for {unit.target.name}. Generated by qdsl: edit the spec, not this file."]
    if assumptions := _assumptions(unit):
        comments.append(f"Assumes {', '.join(assumptions)}.")
    constants = {name: array.values or () for array, name in unit.constants.items()}
    headers = [_HEADERS[unit.target.family], "kernel.h"]
    headers += [_GEMM_HEADERS[unit.target.family], "gemm.h"] if pipeline else []
    settings = pipeline.settings if pipeline else {}
    return ir.TranslationUnit(comments, headers, unit.codecs.definitions, constants, kernels, settings)


def _values(unit: Unit, call: Call) -> dict[str, int]:
    shape = {"rows": call.rows, "all_rows": call.rows, "cols": call.cols, "matrices": call.matrices}
    return shape | {name: find(call) for name, find in unit.buffers.sizes.items()}


def _launches(unit: Unit, kernels: Sequence[_LaunchedKernel], call: Call) -> list[Launch]:
    launches = []
    stacked = call.matrices if call.stacking in (Stacking.BATCH, Stacking.COUNTS) else 1
    for kernel, values in _in_turn(kernels, _values(unit, call)):
        grid = kernel.blocks.evaluate(values), min(stacked, GRID_HEIGHT), ceil_div(stacked, GRID_HEIGHT)
        numbers = ((p.buffer, p.value.evaluate(values)) for p in kernel.parameters)
        args = tuple(Address(buffer, number) if buffer else number for buffer, number in numbers)
        early = bool(kernel.pipeline.tensor_maps) if kernel.pipeline else unit.target.dependent_launch
        launch = Launch(kernel.function.name, grid, kernel.function.threads, args, starts_early=early)
        if kernel.pipeline:
            launches.append(_pipelined(launch, kernel.pipeline, values))
        elif all(grid):
            launches.append(launch)
    return launches


def _pipelined(launch: Launch, pipeline: Pipeline, values: dict[str, int]) -> Launch:
    grid, shared_bytes = (launch.workgroups[0], 1, 1), pipeline.shared_bytes.evaluate(values)
    maps = (
        TensorMap(buffer, *(size.evaluate(values) for size in sizes))
        for buffer, sizes in pipeline.tensor_maps.values()
    )
    return replace(launch, workgroups=grid, shared_bytes=shared_bytes, tensor_maps=tuple(maps))


def _in_turn(
    kernels: Sequence[_LaunchedKernel], values: dict[str, int], level: int = 0
) -> Iterator[tuple[_LaunchedKernel, dict[str, int]]]:
    """The kernels as the host's loops launch them, each with the values of its sizes and counters."""
    for repeats, group in groupby(kernels, key=lambda kernel: kernel.repeats[level : level + 1]):
        body = list(group)
        if not repeats:
            yield from ((kernel, values) for kernel in body)
        for counter, turns in repeats:
            for turn in range(turns):
                yield from _in_turn(body, values | {str(counter): turn}, level + 1)


def _assumptions(unit: Unit) -> tuple[str, ...]:
    """The conditions, as C, on which the kernels are right."""
    variant = unit.variant
    rows, cols = variant.room
    sizes = rows, cols, *(symbol(name, multiple) for name, multiple in unit.buffers.stride_multiples.items())
    conditions = [f"{size} % {size.multiple} == 0" for size in sizes if size.multiple > 1]
    if not variant.empty:
        conditions.append(f"{rows} > 0 && cols > 0")
    if unit.relies_on_width:
        conditions.append(f"cols <= {variant.reach}")
    return tuple(conditions)


def _host(unit: Unit, kernels: Sequence[_LaunchedKernel]) -> Host:
    def launch(kernel: _LaunchedKernel) -> HostLaunch:
        args = tuple((p.buffer, str(p.value)) for p in kernel.parameters)
        plain = HostLaunch(
            kernel.function.name, str(kernel.blocks), kernel.function.threads, args, kernel.repeats
        )
        if not (pipeline := kernel.pipeline):
            return plain
        maps = ((buffer, *map(str, sizes)) for buffer, sizes in pipeline.tensor_maps.values())
        return replace(plain, shared_bytes=str(pipeline.shared_bytes), tensor_maps=tuple(maps))

    buffers = unit.buffers
    stored = (tensor for buffer, tensor in buffers.tensors.items() if buffer.key != SCRATCH)
    return Host(
        tuple(map(launch, kernels)),
        str(buffers.scratch_bytes),
        tuple((name, str(value)) for name, value in buffers.dense_values.items()),
        _assumptions(unit),
        tuple((tensor.name, str(tensor.nbytes(*unit.variant.room))) for tensor in stored),
        tuple(buffers.free_sizes.items()),
        tuple(kernel.pipeline.limit for kernel in kernels if kernel.pipeline),
    )
