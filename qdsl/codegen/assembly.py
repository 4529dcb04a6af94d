"""Puts kernel bodies together into a Program: parameters, the choice of a matrix, and launches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.memory import MATRICES
from qdsl.codegen.names import identifier
from qdsl.codegen.program import Address, Host, HostLaunch, Launch, Program, Source
from qdsl.codegen.scope import Body, Scope, Unit
from qdsl.codegen.targets import Family
from qdsl.codegen.templates import included_by, render
from qdsl.model.calls import COUNTS, OFFSETS, SCRATCH, Call, Stacking
from qdsl.model.grids import ceil_div

# The most workgroups along y.
GRID_HEIGHT = 65535

_HEADERS = {Family.CUDA: "nvidia.h", Family.HIP: "amd.h"}


@dataclass(frozen=True)
class Parameter:
    declaration: str
    buffer: str | None
    value: Index  # the offset into the buffer, or without one the number


@dataclass(frozen=True)
class Kernel:
    name: str
    body: Body
    parameters: tuple[Parameter, ...]
    workgroups: Index  # along x


def assemble(
    name: str, unit: Unit, bodies: Sequence[Body], general_because: str | None, in_place: bool
) -> Program:
    name, variant, memory = identifier(name), unit.variant, unit.memory
    grouped = variant.stacking is Stacking.OFFSETS
    columns = 1 + len(memory.tensors) + len(bodies)
    table = memory.reserve((MATRICES + 1) * columns * 8) if grouped else index(0)
    kernels = [_locator(name, unit, bodies, table)] if grouped else []
    for body in bodies:
        title = unit.names.fresh(name if len(bodies) == 1 else f"{name}_{body.purpose}")
        count = memory.over_groups(body.workgroups) if grouped else body.workgroups
        kernels.append(Kernel(title, body, _parameters(body.scope, table), count))
    text = render(
        "source.j2",
        name=name,
        unit=unit,
        header=_HEADERS[unit.target.family],
        assumes=_assumptions(unit),
        kernels=kernels,
        columns=columns,
        grid_height=GRID_HEIGHT,
    )
    return Program(
        Source(name, unit.target, text, included_by(text)),
        tuple(kernel.body.summary for kernel in kernels),
        general_because,
        in_place,
        partial(_launches, unit, kernels),
        lambda call: memory.scratch_bytes.evaluate(_values(unit, call)),
        _host(unit, kernels),
    )


def _number(name: str) -> Parameter:
    return Parameter(f"u64 {name}", None, symbol(name))


def _parameters(scope: Scope, table: Index) -> tuple[Parameter, ...]:
    found = [
        Parameter(f"{'' if written else 'const '}u8* {buffer.pointer}", buffer.key, index(buffer.offset))
        for buffer, written in scope.buffers.items()
    ]
    found += [Parameter(f"u64 {name}", key, index(0)) for key, name in scope.numbers.items()]
    found += [_number(stride) for buffer in scope.buffers for stride in buffer.strides]
    found += [_number(str(size)) for size in scope.sizes]
    match scope.unit.variant.stacking:
        case Stacking.SINGLE:
            return (*found, _number("rows"), _number("cols"))
        case Stacking.BATCH:
            found.append(_number("rows"))
        case Stacking.COUNTS:
            found += [Parameter("const u8* counts", COUNTS, index(0)), _number("all_rows")]
        case Stacking.OFFSETS:
            found.append(Parameter("const u64* groups", SCRATCH, table))
    return (*found, _number("cols"), _number("matrices"))


def _locator(name: str, unit: Unit, bodies: Sequence[Body], table: Index) -> Kernel:
    """The kernel that tabulates where each group of rows begins, and clears the bytes after the last."""
    memory, threads, workgroups = unit.memory, 256, 128
    written = {buffer for body in bodies for buffer, writes in body.scope.buffers.items() if writes}
    tails = [
        (column, buffer, memory.size(f"{tensor.name}_bytes", partial(Call.nbytes, tensor=tensor)))
        for column, (buffer, tensor) in enumerate(memory.tensors.items(), 1)
        if buffer in written and buffer.key != SCRATCH
    ]
    sizes = [tensor.nbytes(*unit.variant.room) for tensor in memory.tensors.values()]
    growth = [symbol("rows"), *sizes, *(body.workgroups for body in bodies)]
    text = render("groups.j2", growth=growth, tails=tails, threads=threads, all_threads=threads * workgroups)
    parameters = (
        Parameter("const u8* offsets", OFFSETS, index(0)),
        Parameter("u64* groups", SCRATCH, table),
        *(Parameter(f"u8* {buffer.pointer}", buffer.key, index(0)) for _, buffer, _ in tails),
        *(_number(str(size)) for *_, size in tails),
        *map(_number, ("all_rows", "cols", "matrices")),
    )
    body = Body("groups", "groups: where each begins", Scope(unit), threads, index(workgroups), text)
    return Kernel(unit.names.fresh(f"{name}_groups"), body, parameters, body.workgroups)


def _values(unit: Unit, call: Call) -> dict[str, int]:
    shape = {"rows": call.rows, "all_rows": call.rows, "cols": call.cols, "matrices": call.matrices}
    return shape | {name: find(call) for name, find in unit.memory.sizes.items()}


def _launches(unit: Unit, kernels: Sequence[Kernel], call: Call) -> list[Launch]:
    values, launches = _values(unit, call), []
    stacked = call.matrices if call.stacking in (Stacking.BATCH, Stacking.COUNTS) else 1
    for kernel in kernels:
        grid = kernel.workgroups.evaluate(values), min(stacked, GRID_HEIGHT), ceil_div(stacked, GRID_HEIGHT)
        numbers = ((p.buffer, p.value.evaluate(values)) for p in kernel.parameters)
        args = tuple(Address(buffer, number) if buffer else number for buffer, number in numbers)
        if all(grid):
            launches.append(Launch(kernel.name, grid, kernel.body.threads, args))
    return launches


def _assumptions(unit: Unit) -> tuple[str, ...]:
    variant = unit.variant
    rows, cols = variant.room
    sizes = rows, cols, *(symbol(name, multiple) for name, multiple in unit.memory.stride_multiples.items())
    conditions = [f"{size} % {size.multiple} == 0" for size in sizes if size.multiple > 1]
    if not variant.empty:
        conditions.append(f"{rows} > 0 && cols > 0")
    if unit.relies_on_width:
        conditions.append(f"cols <= {variant.width}")
    return tuple(conditions)


def _host(unit: Unit, kernels: Sequence[Kernel]) -> Host:
    memory = unit.memory
    launches = (
        HostLaunch(
            k.name, str(k.workgroups), k.body.threads, tuple((p.buffer, str(p.value)) for p in k.parameters)
        )
        for k in kernels
    )
    stored = (tensor for buffer, tensor in memory.tensors.items() if buffer.key != SCRATCH)
    return Host(
        tuple(launches),
        str(memory.scratch_bytes),
        tuple((name, str(value)) for name, value in memory.dense_strides.items()),
        _assumptions(unit),
        tuple((tensor.name, str(tensor.nbytes(*unit.variant.room))) for tensor in stored),
    )
