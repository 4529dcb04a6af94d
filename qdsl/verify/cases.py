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
from qdsl.model.calls import Stacking
from qdsl.model.grids import COLS, ROWS, WHOLE, Grid, Pad, Split, round_up
from qdsl.model.jobs import Job
from qdsl.model.numbers import DTYPES, TYPES, Float
from qdsl.model.recipe import Recipe
from qdsl.verify import footprints

ABSENT, NUMBER = "absent", "number"
MOST_MATRICES = 4  # in a stack that is drawn


class Verb(StrEnum):
    """The call that a case tests."""

    QUANTIZE = auto()
    DUAL = auto()
    DEQUANTIZE = auto()


class Memory(StrEnum):
    """The strides of a case's inputs."""

    CONTIGUOUS = auto()
    TRANSPOSED = auto()
    SLICED = auto()  # out of wider rows, which stay aligned
    RAGGED = auto()  # out of rows that are one element wider
    STEPPED = auto()  # every other column
    REPEATED = auto()  # `x` is contiguous, and the other inputs have one row for all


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
    shared: dict[str, Values]  # numbers passed by value, and the codes of given arrays
    seed: int = 0

    @property
    def recipe(self) -> Recipe:
        return self.definition.recipe(self.setup.type)

    @property
    def job(self) -> Job:
        return job_of(self.definition, self.setup)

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


@lru_cache(maxsize=256)
def _job(recipe: Recipe, verb: Verb, kinds: tuple[str, ...]) -> Job:
    assert recipe.x.type
    if verb is Verb.DEQUANTIZE:
        return jobs.dequantize(recipe, recipe.x.type)
    needed = givable(recipe)
    given = {
        name: recipe.x.type if kind == ABSENT else TYPES.get(kind)
        for name, kind in zip(needed, cycle(kinds))
        if needed[name] or kind != ABSENT
    }
    job = jobs.quantize(recipe, given)
    return jobs.dual(job, job) if verb is Verb.DUAL else job


def givable(recipe: Recipe) -> dict[str, bool]:
    """The inputs and fields in the order of `Setup.given`, and whether each must be given."""
    inputs = {node.name: node.name not in recipe.defaults for node in recipe.inputs}
    return inputs | {field.name: field.must_be_given for field in recipe.fields}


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


def fitted(definition: Definition, setup: Setup) -> Setup:
    """The nearest setup that the format accepts."""
    job = job_of(definition, setup)
    down, across = periods(job)
    rows, cols = setup.rows, setup.cols
    if not is_legal(job, rows, cols):
        rows, cols = round_up(rows, down), round_up(cols, across)
    ragged = setup.stacking in (Stacking.COUNTS, Stacking.OFFSETS)
    stacking = Stacking.BATCH if ragged and not is_legal(job, 1, across) else setup.stacking
    return replace(setup, rows=rows, cols=cols, stacking=stacking)
