"""The kernels that are built ahead of time: those that plain calls on contiguous, aligned tensors use."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import lcm

from qdsl.codegen.heuristics import FEW_ELEMENTS, ROW_MULTIPLES
from qdsl.codegen.names import identifier
from qdsl.codegen.program import Program
from qdsl.codegen.targets import Target
from qdsl.errors import QdslError
from qdsl.model import jobs
from qdsl.model.calls import ROW_INDEX, SLOTS, Call, Strides
from qdsl.model.grids import COLS, round_up
from qdsl.model.jobs import Job, RowIndex
from qdsl.model.numbers import F32, I64, Float
from qdsl.model.recipe import Recipe
from qdsl.runtime.compile.tunings import tuned_program
from qdsl.transforms import rows as by_index

NAME_LENGTH = 150  # leaves room in a file's name
USUAL_WIDTH = 4096
_TABLE_SIDE = 1024


@dataclass(frozen=True)
class KernelSet:
    """The kernels of one source, which get one binary and one C header."""

    name: str
    recipe: Recipe
    job: Job
    program: Program
    call: Call  # one of those that it serves


def kernel_sets(
    recipe: Recipe, dtype: Float, cols: int, target: Target, indexed: bool = False
) -> Iterator[KernelSet]:
    """A set for each different source that some number of rows, or kind of seed, leads to."""
    for job in (*plain_jobs(recipe, dtype), *(indexed_jobs(recipe, dtype, cols) if indexed else ())):
        texts, seeds = set(), (True, False) if job.needs_seed else (True,)
        for by_value, (suffix, rows) in product(seeds, _row_counts(job, cols).items()):
            call = replace(dense_call(job, rows, cols), seed_by_value=by_value)
            program = tuned_program(job, call, target)
            if program.source.text not in texts:
                texts.add(program.source.text)
                name = f"{identifier(job.name)[:NAME_LENGTH]}_{dtype}_{cols}{suffix}"
                yield KernelSet(name if by_value else f"{name}_device_seed", recipe, job, program, call)


def plain_jobs(recipe: Recipe, dtype: Float) -> Iterator[Job]:
    """The jobs that quantize and dequantize with nothing optional given.

    An input with a value for each column is taken to be a weight or an activation, and the rest scales.
    """
    job = jobs.quantize(recipe, _needed(recipe, dtype))
    if "x" in job.inputs:  # or else the format has no encoder
        yield job
    yield jobs.dequantize(recipe, dtype)


def indexed_jobs(recipe: Recipe, dtype: Float, cols: int) -> Iterator[Job]:
    """The plain jobs with `rows=`, and `write`, for an index of int64, as far as the format has them."""
    index, (*quantizing, _) = RowIndex(ROW_INDEX, I64), plain_jobs(recipe, dtype)
    yield from (by_index.gathering(job, index) for job in quantizing)
    if by_index.decodes_rows_apart(recipe):
        yield by_index.taking(recipe, dtype, index)
    spanning = by_index.spanning_fields(recipe)
    given = {name: type for name, type in _needed(recipe, dtype).items() if name not in spanning}
    with suppress(QdslError):
        job = by_index.writing(recipe, given, RowIndex(SLOTS, I64), recipe.of_stages)
        by_index.require_separate_bytes(job, _indexed_rows(job), cols)
        yield from [job] * len(quantizing)


def usual_width(recipe: Recipe) -> int:
    """The one width of `x` that a format takes, or else a common one."""
    job = jobs.quantize(recipe, _needed(recipe, F32))
    return job.fixed_shape[COLS] or jobs.dequantize(recipe, F32).fixed_shape[COLS] or USUAL_WIDTH


def _needed(recipe: Recipe, dtype: Float) -> jobs.Given:
    needed = (node for node in recipe.inputs if node.name not in recipe.defaults)
    given = {node.name: dtype if node.grid.block[COLS] == 1 else F32 for node in needed}
    return given | {field.name: F32 for field in recipe.fields if field.must_be_given}


def _indexed_rows(job: Job) -> int:
    return round_up(USUAL_WIDTH, job.page_rows) if job.index else 0


def _row_counts(job: Job, cols: int) -> dict[str, int]:
    """A number of rows of each class, by the suffix of its name. The classes that assume least come first."""
    job.check_shape(0, cols)
    step = lcm(*(n for frame, axis, n, _ in job.multiples if axis == frame.row_axis))
    counts = {}
    for multiple in sorted(ROW_MULTIPLES):
        suffix, least = f"_by{multiple}" if multiple > 1 else "", lcm(multiple, step)
        counts[suffix] = (FEW_ELEMENTS + 1) * least
        counts[f"{suffix}_few"] = least if least > 1 else 3
    return counts | {"_one": step}


def dense_call(job: Job, rows: int, cols: int) -> Call:
    """A call on contiguous inputs. As in a call from torch, an axis of one value has stride 0."""
    indexed_rows, inputs = _indexed_rows(job), (node for node in job.inputs.values() if node.type)
    shapes = {node.name: node.grid.shape(indexed_rows if node.indexed else rows, cols) for node in inputs}
    tables = {name: tuple(n or _TABLE_SIDE for n in table.shape) for name, table in job.tables.items()}
    strides = {
        name: Strides(0, across * (down > 1), int(across > 1)) for name, (down, across) in shapes.items()
    }
    return Call(rows, cols, strides, tables=tables, indexed_rows=indexed_rows)
