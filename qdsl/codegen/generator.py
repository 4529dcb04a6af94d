"""Takes a job down the tiled path if it can, and otherwise down the general one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from qdsl.codegen import general
from qdsl.codegen.assembly import assemble
from qdsl.codegen.builder import KernelBody, Unit, UntiledError
from qdsl.codegen.gemm.choice import Chosen, choose
from qdsl.codegen.gemm.scalar import scalar_gemm
from qdsl.codegen.nodes import Gather, Read, Write, operands
from qdsl.codegen.program import Program
from qdsl.codegen.schedule import NO_TILE, Pass, TileLimits, needs_a_tile, relay, schedule, storing
from qdsl.codegen.targets import Target
from qdsl.codegen.tiled.access import is_irregular
from qdsl.codegen.tiled.kernel import tiled
from qdsl.codegen.tiled.tile_limits import tile_limits
from qdsl.codegen.tuning import Tuning
from qdsl.codegen.variant import Variant, classify
from qdsl.model.calls import Call
from qdsl.model.graph import Concat, Decode, Encode, Node, Part, Slice, walk
from qdsl.model.grids import AXES, WHOLE
from qdsl.model.jobs import Job, fitted

_DEFAULT = Tuning()


def generate(job: Job, call: Call, target: Target, tuning: Tuning = _DEFAULT) -> Program:
    """The kernels of a job, which serve every call of the same variant."""
    job = fitted(job, call)
    variant = classify(job, call)
    if not job.product or variant.empty or tuning.general:
        return _generate(job, variant, target, tuning)
    try:
        return _multiplying(choose(job, call, variant, target, tuning))
    except UntiledError as error:
        return _without_tensor_cores(job, variant, target, str(error))


@lru_cache(maxsize=1024)
def _multiplying(chosen: Chosen) -> Program:
    job, variant = chosen.series.job, chosen.series.variant
    return _tiled(job, Unit(chosen.series.target, variant), next(tile_limits(job, variant)), _DEFAULT, chosen)


@lru_cache(maxsize=256)
def _without_tensor_cores(job: Job, variant: Variant, target: Target, reason: str) -> Program:
    return _general(job, Unit(target, variant), reason)


@lru_cache(maxsize=1024)
def _generate(job: Job, variant: Variant, target: Target, tuning: Tuning) -> Program:
    reason = "the matrix is empty" if variant.empty else "it was asked for"
    for limits in () if variant.empty or tuning.general else tile_limits(job, variant):
        try:
            return _tiled(job, Unit(target, variant, job.index), limits, tuning)
        except UntiledError as error:
            reason = str(error)
    return _general(job, Unit(target, variant, job.index), reason)


def _tiled(job: Job, unit: Unit, limits: TileLimits, tuning: Tuning, gemm: Chosen | None = None) -> Program:
    passes, last = schedule(job, unit.buffers, limits)
    has_host_loops = any(step.repeats for step in passes)

    def kernels(step: Pass) -> list[KernelBody]:
        nodes = walk((write.codes for write in step.writes), operands)
        # A search over the tensor spends passes on a few numbers, which must not cost the rest their tiles.
        if step.is_fold or (has_host_loops and _is_a_line(nodes) and not needs_a_tile(nodes)):
            return _untiled(step, unit)
        return [
            replace(tiled(step.writes, unit, tuning, backwards=not unit.variant.small), repeats=step.repeats)
        ]

    writes = () if job.product else storing(last, unit.buffers).writes
    passes, late = _hoisted(passes, writes)
    bodies = [
        *(body for step in passes for body in kernels(step)),
        *([gemm.kernel(last, unit)] if gemm else _stores(last, late, unit, tuning)),
    ]
    reads_elsewhere = any(
        isinstance(node, Gather | Part | Slice | Concat) for node in (*job.nodes, *last.nodes)
    )
    in_place = not (reads_elsewhere or job.product) and len(late) == len(writes)
    return assemble(job.name, unit, bodies, None, in_place)


def _hoisted(passes: Sequence[Pass], writes: Sequence[Write]) -> tuple[list[Pass], list[Write]]:
    """The passes, with each tensor stored by the one that spills its codes, and the writes that are left."""
    passes, late = list(passes), []
    spillers = {
        write.codes: number for number, step in enumerate(passes) for write in step.writes if not step.repeats
    }
    planes = Counter(write.at.buffer for write in writes)
    for write in writes:
        if (
            write.codes in spillers
            and planes[write.at.buffer] == 1
            and not is_irregular(write.at, written=True)
        ):
            number = spillers[write.codes]
            passes[number] = Pass((*passes[number].writes, write))
        else:
            late.append(write)
    return passes, late


def _stores(job: Job, writes: Sequence[Write], unit: Unit, tuning: Tuning) -> list[KernelBody]:
    """The kernels of the last pass. Scales in a layout that tiles cannot follow get their own launch."""
    if _only_converts_a_line(job):
        return [general.scatter(write, unit) for write in writes]
    relayed = {write: relay(write, unit.buffers) for write in writes if is_irregular(write.at, written=True)}
    first = [relayed[write][0] if write in relayed else write for write in writes]
    return [tiled(first, unit, tuning), *(general.scatter(second, unit) for _, second in relayed.values())]


def _only_converts_a_line(job: Job) -> bool:
    """Whether all that is left of a job is to store what a reduction across tiles has found."""
    return _is_a_line(job.nodes) and all(isinstance(node, Read | Decode | Encode) for node in job.nodes)


def _is_a_line(nodes: Sequence[Node]) -> bool:
    """Whether the nodes have one value along some axis."""
    return any(all(n.grid.block[axis ^ n.grid.frame.flipped] == WHOLE for n in nodes) for axis in AXES)


def _untiled(step: Pass, unit: Unit) -> list[KernelBody]:
    kernel = general.fold if step.is_fold else general.scatter
    return [replace(kernel(write, unit), repeats=step.repeats) for write in step.writes]


def _general(job: Job, unit: Unit, reason: str) -> Program:
    passes, last = schedule(job, unit.buffers, NO_TILE)
    passes += [] if job.product else [storing(last, unit.buffers)]
    bodies = [body for step in passes for body in _untiled(step, unit)]
    bodies += [scalar_gemm(last, unit)] if job.product else []
    return assemble(job.name, unit, bodies, reason, in_place=False)
