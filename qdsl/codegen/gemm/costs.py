"""The choice of a GEMM kernel for a call, and of how its work is cut, by a model of their times.

The model knows no shapes. Its constants were fitted on an H200, and every target uses them.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, partial
from math import ceil, erfc, exp, sqrt
from typing import Any, NamedTuple

from qdsl.codegen.gemm.configs import Config, Tiling
from qdsl.codegen.gemm.staging import DEPTH
from qdsl.codegen.gemm.tilings import shared_share
from qdsl.codegen.heuristics import FEW_TOKENS, MOST_SPLITS
from qdsl.codegen.index import Index, greater, lesser
from qdsl.codegen.targets import Target
from qdsl.model.grids import WHOLE, ceil_div
from qdsl.model.symbols import reading

# The numbers of tokens fall into classes that end here. Up to 1024, those of a class make the same tiles.
_CLASSES = (
    *(1, 2, 4, 8),
    *range(16, 1024, 16),
    *range(1024, 4096, 64),
    *(quarters << power for power in range(10, 60) for quarters in (4, 5, 6, 7)),
)
_class_of = partial(bisect_left, _CLASSES)
MOST_COUNTED = 1 << 21  # tiles or stages, since gemm_work.h divides in float32
_L2_BYTES_PER_NS, _MEMORY_BYTES_PER_US = 100, 31_000  # for each multiprocessor
_LAUNCH_US = 1.6
_NEVER = 1 << 20  # a cost of splitting that rules out streaming


class Weights(NamedTuple):
    """The sizes of a GEMM that stay the same from call to call."""

    rows: int
    cols: int
    experts: int  # 0 unless it is grouped


class Model(NamedTuple):
    """What a kernel's time depends on."""

    config: Config
    target: Target
    stage_us: float  # a multiprocessor's time for one thread block's stage
    latency_us: float  # what a stage takes more where the thread block is alone
    weight_bytes: float  # of one weight
    segment_stages: float  # the cost of adding a segment to a whole tile's earlier ones

    @classmethod
    def of(cls, tiling: Tiling, block: int) -> "Model":
        """A tiling's model, for activations with a scale for each `block` of columns."""
        config, decoding = tiling.config, tiling.decoding
        operands = config.rows // 16 * decoding.operand.bits // 8  # of a stage, for each scheduler
        stage_ns = max(_operand_ns(tiling, block) * operands, tiling.stage_bytes(block) / _L2_BYTES_PER_NS)
        through_l2_ns = (not config.keeps_total) * (400 + config.rows * config.tokens / 16)
        latency = max(0.1, 0.01 * decoding.instructions * (config.tokens <= FEW_TOKENS)) * (config.warps < 8)
        weight_bytes = tiling.weight_bytes / config.rows / DEPTH
        return cls(
            config, tiling.target, stage_ns / 1000, latency, weight_bytes, 0.3 + through_l2_ns / stage_ns
        )

    def wave_us(self, crowd: int) -> float:
        """The time for a stage of each of so many thread blocks, which hide each other's latency."""
        return crowd and crowd * self.stage_us + self.latency_us / crowd

    def with_segments(self, stages: int, segment: int) -> float:
        """What so many stages cost, counting the ends of the segments among them."""
        return stages + (ceil_div(stages, segment) - 1) * self.segment_stages

    def joining_us(self, pieces: int, rounds: int = 1, crowd: int = 0) -> float:
        """The time to leave pieces in L2, and for the last thread block to add them."""
        size = self.config.rows * self.config.tokens / 256
        return rounds * (1 + 0.008 * size * (crowd or self.config.resident)) + (0.07 + 0.019 * size) * pieces

    def split_cost(self, pieces: int) -> int:
        """The time to join so many pieces, in stages."""
        return ceil(self.joining_us(pieces) / self.stage_us / self.config.resident)


def _operand_ns(tiling: Tiling, block: int) -> float:
    """A scheduler's time for one operand, which is bound by the tensor cores or by issuing instructions."""
    config, decoding = tiling.config, tiling.decoding
    x_bytes, periods = decoding.operand.bits // 8, decoding.period and DEPTH // decoding.period
    scaling = periods * (0.1 + 0.1 * (block != WHOLE) / config.strips) / x_bytes
    issuing = max(8.9, 5.5 + 0.85 * decoding.instructions) + config.tokens * (
        0.15 + 4 / config.rows + scaling
    )
    multiplying = 0.3 * (config.tokens + decoding.instructions)
    # With 8-bit operands, loads from shared memory wait for the other warpgroup's wgmmas.
    return max(multiplying, issuing) * (1.15 if x_bytes == 1 and config.warps == 8 else 1)


class Cut(NamedTuple):
    """How a kernel is launched for a class of calls."""

    microseconds: float
    segment: int  # its stages, for batch invariance
    splits: int
    split_cost: int
    blocks: int
    shared_bytes: int
    slots: int  # the most tiles of partial sums


def plain_cut(model: Model, cols: Index) -> dict[str, Index | int]:
    """A cut for any call, for hosts that lack the model. The kernel splits where it finds room."""
    config, blocks = model.config, model.target.multiprocessors * model.config.resident
    return {
        "segment": 0,
        "splits": lesser(MOST_SPLITS, greater(cols // (8 * DEPTH), 1)),
        "split_cost": model.split_cost(2),
        "blocks": blocks,
        "shared_bytes": config.shared_bytes,
        "slots": 2 * blocks,
    }


class Chooser:
    """The kernel and the cut for each number of tokens, which may be symbolic."""

    def __init__(self, models: Sequence[Model], weights: Weights, cuts: int = 0) -> None:
        """`cuts` fixes the number of segments for batch invariance, or else that of the splits."""
        self._models, self._weights, self._depth = models, weights, ceil_div(weights.cols, DEPTH)
        self._segment = ceil_div(self._depth, cuts) if models[0].config.segmented else 0
        self._splits = 0 if self._segment else cuts
        self._best = cache(self._find_best)
        self._cuts = {model.config: cache(partial(self._find_cut, model)) for model in models}

    @property
    def _segments(self) -> int:
        return ceil_div(self._depth, self._segment)

    def config(self, tokens: int) -> Config:
        return self._models[int(reading(self._best, reading(_class_of, tokens)))].config

    def cut(self, config: Config, tokens: int) -> Any:
        return reading(self._cuts[config], reading(_class_of, tokens))

    def microseconds(self, tokens: int) -> float:
        return float(self.cut(self.config(tokens), tokens).microseconds)

    def _find_best(self, number: int) -> int:
        enough = next((m.config.tokens for m in self._models if m.config.tokens >= _CLASSES[number]), 1 << 30)
        configs = [model.config for model in self._models if model.config.tokens <= enough]
        return configs.index(min(configs, key=lambda config: self._cuts[config](number).microseconds))

    def _find_cut(self, model: Model, number: int) -> Cut:
        config, tokens, (rows, _, experts) = model.config, _CLASSES[number], self._weights
        dense = ceil_div(tokens, config.tokens)
        expected = _expected_tiles(tokens, experts, config.tokens) if experts else dense
        row_tiles, sms = ceil_div(rows, config.rows), model.target.multiprocessors
        microseconds, busy, splits, cost = min(
            (*self._estimate(model, expected, splits, cost), splits, cost)
            for splits, cost in self._policies(model, expected * row_tiles)
        )
        # Thread blocks that start early crowd together, unless each asks for more shared memory.
        resident = config.resident if experts else min(config.resident, ceil_div(busy, sms))
        shared = config.shared_bytes if resident == config.resident else shared_share(model.target, resident)
        blocks, tiles = sms * resident, dense * row_tiles * max(experts, 1)
        odd = min(tiles, blocks)
        if self._segment:
            slots = blocks + odd * self._segments
        else:
            slots = (odd + min(odd * splits, blocks)) * (splits > 1)
        return Cut(microseconds, self._segment, splits, cost, blocks, shared, slots)

    def _policies(self, model: Model, tiles: int) -> Iterator[tuple[int, int]]:
        """Each number of splits and cost of one that is worth estimating."""
        depth, resident, cost = self._depth, model.config.resident, model.split_cost(2)
        counts, blocks = range(1, most_splits(self._weights) + 1), model.target.multiprocessors * resident
        if self._splits:
            yield self._splits, cost
        elif self._segment and self._weights.experts:  # the device chooses between all segments and none
            yield self._segments, model.split_cost(self._segments)
        elif self._segment:
            yield from ((splits, 0) for splits in range(1, self._segments + 1))
        elif self._weights.experts:  # only the device knows the tiles

            def alone(splits: int) -> float:
                return depth / splits * model.stage_us * resident + model.joining_us(splits) * (splits > 1)

            yield min(counts, key=alone), 2 * cost
        else:
            yield from ((splits, _NEVER) for splits in counts[: blocks // (tiles % blocks or blocks)])
            yield counts[-1], 0

    def _estimate(self, model: Model, token_tiles: int, splits: int, cost: int) -> tuple[float, int]:
        """The time, and the thread blocks that have work."""
        config, sms, (rows, cols, experts) = model.config, model.target.multiprocessors, self._weights
        depth, blocks, tiles = self._depth, sms * config.resident, token_tiles * ceil_div(rows, config.rows)
        odd, parts, share, pitch = cut_work(tiles, depth, blocks, splits, cost, self._segment)
        segment = self._segment or depth

        def waves_us(count: int) -> float:
            """The busiest multiprocessor's time for one stage of each of so many jobs."""
            last = ceil_div(count % blocks, sms)
            # Thread blocks that start early lie anywhere, so those with a second part may share one.
            last = config.resident if last and count > blocks and config.segmented else last
            return count // blocks * model.wave_us(config.resident) + model.wave_us(last)

        streams = not config.segmented and pitch % share
        work = waves_us(tiles - odd) * model.with_segments(depth, segment)
        work += waves_us(parts) * model.with_segments(share, segment) * (1.08 if streams else 1)
        memory = (
            min(experts or 1, token_tiles) * rows * cols * model.weight_bytes / _MEMORY_BYTES_PER_US / sms
        )
        rounds, crowd = 2 if streams else ceil_div(parts, blocks), min(config.resident, ceil_div(parts, sms))
        joining = model.joining_us(1 + ceil_div(depth - share, min(share, segment)), rounds, crowd)
        total = _LAUNCH_US + (work**4 + memory**4) ** 0.25 + joining * (parts > odd)
        return total, parts + tiles - odd


def most_splits(weights: Weights) -> int:
    return max(1, min(MOST_SPLITS, ceil_div(weights.cols, DEPTH) // 2))


def steadiest(choosers: Sequence[Chooser], free: Chooser, weights: Weights) -> int:
    """The number of the chooser whose worst loss to the `free` one, over all batch sizes, is least."""
    sizes = [1 << power for power in range(3, 13 + weights.experts.bit_length())]
    losses = [max(own.microseconds(n) / free.microseconds(n) for n in sizes) for own in choosers]
    return losses.index(min(losses))


def cut_work(tiles: int, depth: int, blocks: int, splits: int, cost: int, segment: int) -> tuple[int, ...]:
    """The cut that gemm_work.h makes."""
    odd = tiles % blocks
    room = blocks // odd if odd else 1
    share = ceil_div(depth, splits * segment) * segment if segment else ceil_div(depth, min(room, splits))
    pieces, stream = ceil_div(depth, share), ceil_div(odd * depth, blocks)
    if segment and ceil_div(odd * pieces, blocks) * (share + cost) >= depth:
        return 0, 0, share, depth
    if not segment and odd and room < splits and stream + cost < share:
        return odd, ceil_div(odd * depth, stream), stream, depth
    return odd, odd * pieces, share, pieces * share


def _expected_tiles(tokens: int, experts: int, height: int) -> int:
    """The tiles of tokens, for groups that are a little less even than chance would make them."""
    mean = tokens / experts
    if mean < 2:
        return ceil(experts * (1 - exp(-mean)))
    if mean > 16 * height:
        return ceil(experts * (mean / height + 0.5))
    spread = sqrt(2 * (mean + (0.03 * mean) ** 2))
    ends = range(0, int(mean + 3 * spread) + 1, height)
    return ceil(experts * sum(erfc((end + 0.5 - mean) / spread) / 2 for end in ends))
