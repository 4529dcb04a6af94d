"""Which of a format's GEMM kernels a call takes."""

from dataclasses import dataclass
from functools import lru_cache

from qdsl.codegen import heuristics
from qdsl.codegen.builder import KernelBody, Unit, UntiledError
from qdsl.codegen.gemm import costs
from qdsl.codegen.gemm.configs import Config, Tiling
from qdsl.codegen.gemm.costs import Chooser, Cut, Model, Weights
from qdsl.codegen.gemm.decoding import Decoding
from qdsl.codegen.gemm.kernel import kernel
from qdsl.codegen.gemm.sharing import decodings
from qdsl.codegen.gemm.staging import DEPTH
from qdsl.codegen.gemm.tilings import Needs, tilings
from qdsl.codegen.schedule import schedule
from qdsl.codegen.targets import Target
from qdsl.codegen.tiled.tile_limits import tile_limits
from qdsl.codegen.tuning import Tuning
from qdsl.codegen.variant import Variant, activations
from qdsl.model.calls import VECTOR_BYTES, Call
from qdsl.model.grids import COLS, ceil_div
from qdsl.model.jobs import Job


@dataclass(frozen=True)
class _Series:
    """The kernels that serve a product at every number of tokens."""

    job: Job
    variant: Variant
    target: Target
    is_wide: bool
    segments: int  # of K, which are fixed for batch invariance, or 0
    rows: int | None = None  # of a tile, if a tuning sets them
    is_cheap: bool = False  # for batch invariance, all of its kernels take the cheaper decoding, or none
    crowd: int = 0  # as for Needs


@dataclass(frozen=True)
class Chosen:
    """One kernel of a series."""

    series: _Series
    config: Config
    splits: int | None  # if a tuning sets them

    def kernel(self, scheduled: Job, unit: Unit) -> KernelBody:
        whole, cheap = decodings(scheduled, unit)
        decoding = cheap if cheap and self.config.is_cheap else whole
        is_low = _models(self.series)[-1].config.tokens < heuristics.WARPGROUP_TOKENS[1][-1]
        return kernel(scheduled, unit, Tiling(decoding, self.config, unit.target), self._cut, is_low)

    def _cut(self, call: Call) -> Cut:
        chooser = _chooser(self.series, _weights(self.series.job, call), self.splits)
        return chooser.cut(self.config, call.tokens)  # type: ignore[no-any-return]


def choose(job: Job, call: Call, variant: Variant, target: Target, tuning: Tuning) -> Chosen:
    """The kernel for a call. Raises UntiledError if the tensor cores cannot take the job."""
    assert job.product
    weights, x, spacing = _weights(job, call), activations(job), dict(variant.spacings)["x"]
    assert x.type
    if spacing.dense_axis != COLS or spacing.multiple * x.type.bits < 8 * VECTOR_BYTES:
        raise UntiledError(f"the rows of the activations are not multiples of {VECTOR_BYTES} bytes")
    blocks = target.multiprocessors * max(heuristics.RESIDENT.values())
    if blocks * (ceil_div(weights.cols, DEPTH) + heuristics.MOST_SPLITS) >= costs.MOST_COUNTED:
        raise UntiledError("K is too large for the kernel to count its stages")
    is_wide = weights.rows * max(weights.experts, 1) >= heuristics.WIDE_ROWS * target.multiprocessors
    if job.product.invariant:  # a tuning for one batch size would change the bits
        series, tuning = _steadiest(job, variant, target, is_wide, weights), Tuning()
    elif job.product.column_groups:  # which are not cut further
        series, tuning = _Series(job, variant, target, is_wide, 1), Tuning()
    else:
        series = _Series(job, variant, target, is_wide, 0, tuning.tile_rows)
    config = _chooser(series, weights, None).config(call.tokens)
    # A tuning keeps the kind of decoding, on which the error bound depends.
    alike = (model.config for model in _models(series) if model.config.is_cheap == config.is_cheap)
    config = next((other for other in alike if other.tokens == tuning.tokens), config)
    tiles = (call.tokens // config.tokens + weights.experts + 1) * ceil_div(weights.rows, config.rows)
    if tiles >= costs.MOST_COUNTED:
        raise UntiledError("the result is too large for the kernel to count its tiles")
    return Chosen(series, config, tuning.splits)


def _weights(job: Job, call: Call) -> Weights:
    rows, cols = activations(job).grid.shape(call.rows, call.cols)
    if groups := int(call.column_groups):  # they take as long as one product with all of their rows
        return Weights(int(rows) * groups, ceil_div(int(cols), groups), 0)
    return Weights(int(rows), int(cols), int(call.matrices) if job.product and job.product.grouped else 0)


@lru_cache(maxsize=256)
def _decodings(job: Job, variant: Variant, target: Target) -> tuple[Decoding, Decoding | None]:
    unit = Unit(target, variant)
    return decodings(schedule(job, unit.buffers, next(tile_limits(job, variant)))[1], unit)


@lru_cache(maxsize=256)
def _models(series: _Series) -> list[Model]:
    job, target = series.job, series.target
    assert job.product
    block = job.product.block
    needs = Needs(block, job.product.grouped, series.segments > 1, series.is_wide, series.crowd, series.rows)
    whole, cheap = _decodings(job, series.variant, target)
    if job.product.invariant and series.segments:
        whole, cheap = (cheap, cheap) if cheap and series.is_cheap else (whole, None)
    found = tilings(whole, cheap, target, needs)
    if models := [Model.of(tiling, block) for tiling in found]:
        return models
    raise UntiledError("two stages of its weights do not fit shared memory")


@lru_cache(maxsize=1024)
def _chooser(series: _Series, weights: Weights, splits: int | None) -> Chooser:
    return Chooser(_models(series), weights, series.segments or splits or 0)


@lru_cache(maxsize=256)
def _steadiest(job: Job, variant: Variant, target: Target, is_wide: bool, weights: Weights) -> _Series:
    """The series with the decoding and the number of segments that suit all batch sizes best."""
    cheap = _decodings(job, variant, target)[1]
    kinds = (False, True) if cheap and cheap.period == DEPTH else (False,)
    counts = range(1, costs.most_splits(weights) + 1)
    tiles = ceil_div(weights.rows, heuristics.GEMM_FEWEST_ROWS) * max(weights.experts, 1)
    crowds = {count: ceil_div(tiles * count, target.multiprocessors) for count in counts}
    options = [
        _Series(job, variant, target, is_wide, count, None, is_cheap, crowds[count] * is_cheap)
        for is_cheap in kinds
        for count in counts
    ]
    free = _chooser(_Series(job, variant, target, is_wide, 0), weights, None)
    return options[costs.steadiest([_chooser(series, weights, None) for series in options], free, weights)]
