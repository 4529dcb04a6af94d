"""One test of a kernel, as plain data: which job is called, how, and on which values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import lru_cache
from itertools import cycle
from math import lcm, prod
from typing import Any, NamedTuple

from qdsl.emulator.arrays import Values
from qdsl.errors import QdslError
from qdsl.lang import Definition
from qdsl.model import jobs
from qdsl.model.calls import ROW_INDEX, SLOTS, Stacking
from qdsl.model.grids import COLS, ROWS, WHOLE, Grid, Pad, Split, round_up
from qdsl.model.jobs import Job, RowIndex
from qdsl.model.numbers import DTYPES, I64, TYPES, Float
from qdsl.model.recipe import Recipe
from qdsl.transforms import rows as by_index
from qdsl.verify import footprints

ABSENT, NUMBER = "absent", "number"
MOST_MATRICES = 4  # in a stack that is drawn
_TYPES = TYPES | {I64.name: I64}


class Verb(StrEnum):
    """The call that a case tests."""

    QUANTIZE = auto()
    DUAL = auto()
    DEQUANTIZE = auto()


class Indexing(StrEnum):
    """How a case's call chooses rows."""

    NONE = auto()
    ROWS = auto()  # of `x`, or those to decode
    SLOTS = auto()  # of a cache, into which it quantizes


class Memory(StrEnum):
    """The strides of a case's inputs."""

    CONTIGUOUS = auto()
    TRANSPOSED = auto()
    SLICED = auto()  # out of wider rows, which stay aligned
    RAGGED = auto()  # out of rows that are one element wider
    STEPPED = auto()  # every other column
    REPEATED = auto()  # `x` is contiguous, and the other inputs have one row for all
    UNFOLDED = auto()  # the rows of a single matrix are dimensions that do not fold into one stride


@dataclass(frozen=True)
class Setup:
    """A call without its values: all that can select another kernel. It suits any format, once `fitted`."""

    rows: int
    cols: int
    verb: Verb = Verb.QUANTIZE
    dtype: str = "bf16"  # of `x`, and of what is dequantized
    stacking: Stacking = Stacking.SINGLE
    memory: Memory = Memory.CONTIGUOUS
    misaligned: tuple[bool, bool] = (False, False)  # what is read, and what is written
    given: tuple[str, ...] = (ABSENT,)  # for each input and field in turn: ABSENT, NUMBER or a type
    seed_by_value: bool = True
    as_if_large: bool = False  # takes the kernels of a call with many more rows
    indexing: Indexing = Indexing.NONE
    index_type: str = "i64"

    @property
    def type(self) -> Float:
        return next(type for type in DTYPES if type.name == self.dtype)

    @property
    def is_plain(self) -> bool:
        """Whether any quantizer can be asked for it: to quantize one contiguous matrix."""
        return self == Setup(self.rows, self.cols, dtype=self.dtype)


class Matrix(NamedTuple):
    """The values of one matrix of a call."""

    rows: int
    grids: dict[str, Values]  # the values of each input that is a tensor, or the codes of each field


@dataclass(frozen=True)
class Case:
    """A format, a setup and the values of its inputs."""

    definition: Definition
    setup: Setup
    matrices: tuple[Matrix, ...]
    shared: dict[str, Values]  # numbers passed by value, and the codes of given arrays and indexed inputs
    seed: int = 0

    @property
    def recipe(self) -> Recipe:
        return self.definition.recipe(self.setup.type)

    @property
    def job(self) -> Job:
        """The job on all of the case's rows, in order."""
        return job_of(self.definition, self.setup)

    @property
    def launched(self) -> Job:
        """The job that is run, which may have an index."""
        return launched_job(self.definition, self.setup)

    @property
    def grids(self) -> Mapping[str, Grid]:
        """The grid of each input or field that a matrix holds."""
        if self.setup.verb is Verb.DEQUANTIZE:
            return {field.name: field.codes.grid for field in self.recipe.fields}
        return {name: node.grid for name, node in self.job.inputs.items() if node.type}

    def room(self, matrix: Matrix) -> int:
        """The rows for which a matrix is stored."""
        return matrix.rows if self.setup.stacking is Stacking.OFFSETS else self.setup.rows

    def with_setup(self, **changes: Any) -> "Case":
        return replace(self, setup=replace(self.setup, **changes))


def job_of(definition: Definition, setup: Setup) -> Job:
    return _job(definition.recipe(setup.type), setup.verb, setup.given)


def launched_job(definition: Definition, setup: Setup) -> Job:
    if setup.indexing is Indexing.NONE:
        return job_of(definition, setup)
    index = RowIndex(SLOTS if setup.indexing is Indexing.SLOTS else ROW_INDEX, _TYPES[setup.index_type])
    return _indexed_job(definition.recipe(setup.type), setup.verb, setup.given, index)


def indexed_rows(job: Job, setup: Setup) -> int:
    """The rows that a case's index chooses from: those that it has to decode, or else more than it has."""
    if setup.verb is Verb.DEQUANTIZE:
        return setup.rows
    return round_up(
        setup.rows * (1 if setup.stacking is Stacking.SINGLE else MOST_MATRICES) + 5, job.page_rows
    )


@lru_cache(maxsize=256)
def _job(recipe: Recipe, verb: Verb, kinds: tuple[str, ...]) -> Job:
    assert recipe.x.type
    if verb is Verb.DEQUANTIZE:
        return jobs.dequantize(recipe, recipe.x.type)
    job = jobs.quantize(recipe, _given(recipe, kinds))
    return jobs.dual(job, job) if verb is Verb.DUAL else job


@lru_cache(maxsize=256)
def _indexed_job(recipe: Recipe, verb: Verb, kinds: tuple[str, ...], index: RowIndex) -> Job:
    assert recipe.x.type
    if verb is Verb.DEQUANTIZE:
        return by_index.taking(recipe, recipe.x.type, index)
    if index.name == ROW_INDEX:
        return by_index.gathering(_job(recipe, verb, kinds), index)
    spanning = by_index.spanning_fields(recipe)
    given = {name: type for name, type in _given(recipe, kinds).items() if name not in spanning}
    job = by_index.writing(recipe, given, index, recipe.of_stages)
    if not job.inputs.keys() <= _job(recipe, verb, kinds).inputs.keys():
        raise QdslError("it reads an input that quantizing does not, and a case has values only for those")
    return job


def _given(recipe: Recipe, kinds: tuple[str, ...]) -> jobs.Given:
    needed, tables = givable(recipe), {table.name for table in recipe.tables}
    return {
        name: recipe.x.type if kind == ABSENT else (TYPES if name in tables else _TYPES).get(kind)
        for name, kind in zip(needed, cycle(kinds))
        if needed[name] or kind != ABSENT
    }


def givable(recipe: Recipe) -> dict[str, bool]:
    """The inputs and fields in the order of `Setup.given`, and whether each must be given."""
    inputs = {node.name: node.name not in recipe.defaults for node in recipe.inputs}
    return (
        inputs
        | {field.name: field.must_be_given for field in recipe.fields}
        | {t.name: True for t in recipe.tables}
    )


def periods(job: Job) -> tuple[int, int]:
    """Numbers of rows and columns of which the job takes every multiple."""
    found = [1, 1]
    for frame, axis, multiple, _ in job.multiples:
        parts = prod(step.parts for step in frame.steps if isinstance(step, Split) and axis == COLS)
        pads = (step.block[axis] for step in frame.steps if isinstance(step, Pad))
        period = parts * lcm(multiple, *(side for side in pads if side != WHOLE))
        found[axis ^ frame.flipped] = lcm(found[axis ^ frame.flipped], period)
    return found[ROWS], found[COLS]


def footprint(definition: Definition, setup: Setup) -> footprints.Footprint:
    """The footprint of a case with this setup, at most."""
    matrices = 1 if setup.stacking is Stacking.SINGLE else MOST_MATRICES
    return footprints.of_job(job_of(definition, setup), setup.rows, setup.cols).times(matrices)


def is_legal(job: Job, rows: int, cols: int) -> bool:
    try:
        job.check_shape(rows, cols)
    except QdslError:
        return False
    return True


def nearest_shape(job: Job, rows: int, cols: int) -> tuple[int, int]:
    """The shape itself if the job takes it, or else one close to it that it does."""
    rows, cols = (fixed or size for fixed, size in zip(job.fixed_shape, (rows, cols), strict=True))
    if is_legal(job, rows, cols):
        return rows, cols
    sizes = zip(job.fixed_shape, (rows, cols), periods(job), strict=True)
    rows, cols = (fixed or round_up(size, period) for fixed, size, period in sizes)
    return rows, cols


def fitted(definition: Definition, setup: Setup) -> Setup:
    """The nearest setup that the format accepts."""
    if setup.indexing is not Indexing.NONE:
        return _fitted_with_index(definition, setup) or fitted(
            definition, replace(setup, indexing=Indexing.NONE)
        )
    job = job_of(definition, setup)
    rows, cols = nearest_shape(job, setup.rows, setup.cols)
    if setup.verb is Verb.DUAL and not is_legal(job, rows, cols):  # its fixed width is no multiple of rows
        return fitted(definition, replace(setup, verb=Verb.QUANTIZE))
    ragged = setup.stacking in (Stacking.COUNTS, Stacking.OFFSETS)
    takes_any_rows = not job.fixed_shape[ROWS] and is_legal(job, 1, nearest_shape(job, 1, 1)[COLS])
    return replace(
        setup,
        rows=rows,
        cols=cols,
        stacking=Stacking.BATCH if ragged and not takes_any_rows else setup.stacking,
    )


def _fitted_with_index(definition: Definition, setup: Setup) -> Setup | None:
    plain = fitted(definition, replace(setup, indexing=Indexing.NONE))
    if setup.verb is Verb.DEQUANTIZE:
        apart = by_index.decodes_rows_apart(definition.recipe(setup.type))
        return replace(plain, indexing=Indexing.ROWS, stacking=Stacking.SINGLE) if apart else None
    if setup.verb is Verb.DUAL or "x" not in job_of(definition, setup).inputs:
        return None
    if setup.indexing is Indexing.ROWS:
        return replace(plain, indexing=Indexing.ROWS)
    try:
        job = launched_job(definition, setup)
        setup = replace(
            setup,
            rows=nearest_shape(job, setup.rows, plain.cols)[ROWS],
            cols=plain.cols,
            stacking=Stacking.SINGLE,
        )
        job.check_shape(setup.rows, setup.cols)
        by_index.require_separate_bytes(job, indexed_rows(job, setup), setup.cols)
    except QdslError:
        return None
    return setup
