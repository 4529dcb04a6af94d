"""What a caller asks for, in strings and flags that an op's schema can carry, and the job that does it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from qdsl import lang
from qdsl.errors import QdslError
from qdsl.model import graph, jobs
from qdsl.model.calls import OFFSETS
from qdsl.model.grids import Flip, Frame
from qdsl.model.jobs import Job, Output, RowIndex
from qdsl.model.layouts import LINEAR, Layout
from qdsl.model.numbers import DTYPES, TYPES, Number
from qdsl.model.recipe import Recipe
from qdsl.model.storage import plain
from qdsl.transforms import rows
from qdsl.transforms.cutting import packing, unpacking
from qdsl.transforms.given_fields import require_followed
from qdsl.transforms.gradients import Backward, backward
from qdsl.transforms.repacking import Repacking, reframed, repacking
from qdsl.transforms.sharding import shard

QUANTIZE, DEQUANTIZE, VALUES, REPACK, PROVE_REPACK = "quantize", "dequantize", "values", "repack", "prove"
UNPACK, PACK = "unpack", "pack"  # to and from a row-major grid of codes for each field
WRITE = "write"  # a quantization into some rows of stored tensors
BACKWARD = "backward"  # the gradients of the operands of a quantization, from that of its decoded values

_COLUMN_MAJOR = Layout("column_major", LINEAR.splits, LINEAR.dimensions[::-1])


class Request(NamedTuple):
    """A verb and its formats. Methods pass a bare tuple in this order, which is cheaper to make."""

    verb: str
    format: str  # as exported
    # The column half's format, the result's type, the field, the format to repack to, the buffers whose
    # gradients are wanted, or the tensors of stages that a write stores.
    detail: str
    dtype: str  # of `x`; empty when `x` is an operand
    batched: bool
    grouped_columns: bool  # the tensor is the column half of a dual quantization with counts or offsets
    backend: Any  # a BackendName
    stage: str  # of a quantization in shards, or empty

    @property
    def recipe(self) -> Recipe:
        return recipe_of(self.format, self.dtype, self.grouped_columns)

    @property
    def repacking(self) -> Repacking:
        return repacking(self.recipe, self._replace(format=self.detail).recipe)


def stage_name(step: int, axes: Iterable[int]) -> str:
    """The detail of a request on an `x` that is cut along `axes`: a partial reduction, or last the rest."""
    return " ".join(map(str, (step, *sorted(axes))))


def step_name(wanted: str, step: int) -> str:
    """The detail of a request for one step of a backward pass."""
    return f"{wanted}:{step}"


@lru_cache(maxsize=256)
def recipe_of(text: str, dtype: str, flipped: bool = False) -> Recipe:
    recipe = _definition(text).recipe({type.name: type for type in DTYPES}[dtype])
    return reframed(recipe, lambda frame: Frame((Flip(), *frame.steps))) if flipped else recipe


def job_for(request: Request, types: Mapping[str, Number | None]) -> Job:
    """A request's job, for these types of the given buffers. Equal requests share it, and its kernels."""
    return _job(request._replace(batched=False, backend=None), frozenset(types.items()))


@lru_cache(maxsize=1024)
def indexed_job(request: Request, types: frozenset[tuple[str, Number | None]], index: RowIndex) -> Job:
    """The job of a request whose rows an index chooses. `types` has that of `x` too, for a write."""
    if request.verb == DEQUANTIZE:
        return rows.taking(request.recipe, TYPES[request.detail], index)
    if request.verb == QUANTIZE:
        return rows.gathering(job_for(request, dict(types)), index)
    given = {**_given(dict(types), "")}
    own, recipe = given.pop("x"), request.recipe
    assert own
    # What `quantize` would store for this `x`, unless that is not what the tensors hold.
    fitting = recipe_of(request.format, own.name)
    if fitting.by_row == recipe.by_row and _shared(fitting) == _shared(recipe):
        recipe = fitting
    job = rows.writing(recipe, given, index, request.detail.split())
    return job.with_roots(graph.substitute(job.roots, {recipe.x: replace(recipe.x, type=own)}))


def _shared(recipe: Recipe) -> list[object]:
    spanning = rows.spanning_fields(recipe)
    return [*recipe.arrays, *(field.codes.type for field in recipe.fields if field.name in spanning)]


def backward_for(request: Request, types: Mapping[str, Number | None]) -> Backward:
    """All the steps of a backward pass. `types` has OFFSETS too, if the call has."""
    return _backward(request.recipe, request.detail.partition(":")[0], frozenset(types.items()))


@lru_cache(maxsize=256)
def _backward(recipe: Recipe, wanted: str, types: frozenset[tuple[str, Number | None]]) -> Backward:
    return backward(recipe, _given(dict(types), ""), wanted.split(), grouped=OFFSETS in dict(types))


@lru_cache(maxsize=256)
def _definition(text: str) -> lang.Definition:
    return lang.restore(text)


@lru_cache(maxsize=1024)
def _job(request: Request, types: frozenset[tuple[str, Number | None]]) -> Job:
    recipe, detail = request.recipe, request.detail
    if request.stage:
        step, *axes = map(int, request.stage.split())
        sharded = shard(_job(request._replace(stage=""), types), frozenset(axes))
        return sharded.partials[step].job if step < len(sharded.partials) else sharded.last
    if request.verb == QUANTIZE:
        job = _quantize(recipe, _given(dict(types), ""))
        if detail:
            job = jobs.dual(job, _quantize(recipe_of(detail, request.dtype), _given(dict(types), ".T")))
        return job
    if request.verb == BACKWARD:
        return backward_for(request, dict(types)).steps[int(detail.partition(":")[2])].job
    if request.verb == DEQUANTIZE:
        return _dequantize(recipe, TYPES[detail])
    if request.verb in (UNPACK, PACK):
        return unpacking(recipe) if request.verb == UNPACK else packing(recipe)
    if request.verb == VALUES:
        return _values(recipe, detail)
    return request.repacking.job if request.verb == REPACK else request.repacking.proof


def _given(types: Mapping[str, Number | None], suffix: str) -> jobs.Given:
    half = (name for name in types if name.endswith(".T") == bool(suffix))
    return {name.removesuffix(suffix).removesuffix(".given"): types[name] for name in half}


def _quantize(recipe: Recipe, given: jobs.Given) -> Job:
    if any(field.name in given and not field.must_be_given for field in recipe.fields):
        require_followed(recipe, given)
    return jobs.quantize(recipe, given)


def _dequantize(recipe: Recipe, type: Number) -> Job:
    job = jobs.dequantize(recipe, type)
    if not recipe.frame.flipped:
        return job
    # Groups of columns join into one matrix only when each is stored column by column.
    (output,) = job.outputs
    return Job(job.name, (Output(plain("out", type, output.tensor.grid, _COLUMN_MAJOR), output.codes),))


def _values(recipe: Recipe, name: str) -> Job:
    fields = {field.name: field for field in recipe.fields}
    if name not in fields:
        raise QdslError(f"{recipe.name} has no field '{name}'; its fields are {', '.join(fields)}")
    return jobs.values(recipe, fields[name])
