"""The GEMM's configurations: the at most eight kernels that serve one format and shape at any batch size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from math import ceil
from typing import NamedTuple

from qdsl.codegen import heuristics
from qdsl.codegen.gemm import staging
from qdsl.codegen.gemm.decoding import Decoding, tile_bits
from qdsl.codegen.gemm.packed import Handed
from qdsl.codegen.gemm.staging import DEPTH, Staged
from qdsl.codegen.layout import Bit, Fragment, Order, ceil_pow2, leading, log2
from qdsl.codegen.nodes import Gather, Read
from qdsl.codegen.targets import Target
from qdsl.model.graph import Constant, Lookup, Node
from qdsl.model.grids import COLS, ROWS, WHOLE, ceil_div, round_up

_JOB_BYTES, _RESERVED_BYTES = 48, 1024  # of gemm_work.h's Job, and what NVIDIA keeps for each thread block


class Config(NamedTuple):
    """The settings of one kernel. gemm_tiles.h says what they mean."""

    tokens: int
    warps: int
    strips: int
    producers: int
    resident: int  # thread blocks on a multiprocessor
    batch: int
    consumer_registers: int
    is_cheap: bool  # whether it takes the cheaper decoding
    segmented: bool
    in_warpgroups: bool
    stages: int = 0
    shared_bytes: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.warps * self.strips


@dataclass(frozen=True, eq=False)
class Tiling:
    """A decoding on a configuration's tile: who holds which weights, and what a stage holds."""

    decoding: Decoding
    config: Config
    target: Target

    @cached_property
    def batch(self) -> Fragment:
        """The weights that the consumers decode at once."""
        operand, config = self.target.operand(self.decoding.operand), self.config
        steps = [bit for bit in tile_bits(1).bits if bit not in operand.registers.bits + operand.threads.bits]
        warps = _rows(log2(16 * config.strips), log2(config.rows))
        registers = Order([*operand.registers.bits, *steps[: log2(config.batch)]])
        return Fragment(registers, Order([*operand.threads.bits, *warps]))

    @cached_property
    def loops(self) -> tuple[Order, Order]:
        """A warp's strips, and a strip's batches."""
        held = self.batch.registers.bits + self.batch.threads.bits
        rest = tile_bits(self.config.rows).only(lambda bit: bit not in held)
        return rest.only(lambda bit: bit.axis == ROWS), rest.only(lambda bit: bit.axis == COLS)

    @cached_property
    def slabs(self) -> Order:
        """The parts of a stage's rows, which the producer takes in turn to spare registers."""
        config, tile = self.config, tile_bits(self.config.rows)

        def cells(node: Node) -> int:
            return tile.only(partial(Bit.changes, grid=node.grid)).size

        reads = (node for node in self.decoding.coarse if isinstance(node, Read | Gather | Lookup))
        # What is gathered takes a register for each value.
        loaded = sum(cells(node) * (node.at.bits if isinstance(node, Read) else 32) for node in reads) / 32
        handed = max((cells(each.node) for each in self.decoding.handed), default=0)
        is_tight = config.consumer_registers or config.resident > 2
        most = heuristics.PRODUCER_WORDS * (1 if is_tight else 2)
        turns = ceil(max(loaded / most, handed / heuristics.PRODUCER_RESULTS) / self.target.wave)
        count = min(ceil_pow2(turns), config.rows // heuristics.GEMM_FEWEST_ROWS)
        return tile.split(len(tile.bits) - log2(count))[1]

    @cached_property
    def producer(self) -> Fragment:
        """A slab in one warp. Each lane has some neighbouring rows.

        What is gathered is found by its column, so there the lanes share out the columns first.
        """
        slab = tile_bits(self.config.rows // self.slabs.size)
        gathers = [node.grid for node in self.decoding.coarse if isinstance(node, Gather)]
        cols = [bit for bit in tile_bits(1).bits if any(map(bit.changes, gathers))]
        lanes = Order([*cols, *slab.bits[len(cols) - self.target.lane_bits :]])
        return Fragment(slab.only(lambda bit: bit not in lanes.bits), lanes)

    @cached_property
    def scales(self) -> Staged | None:
        """The scales of the sums, which come first, where the skeleton reads them."""
        if not self.decoding.period:
            return None
        periods = tile_bits(1).split(log2(self.decoding.period))[1]
        order = Order([*_rows(0, log2(self.config.rows)), *periods.bits])
        return Staged.dense(0, 32, order, leading(order.bits[:2], self.producer.registers.bits.__contains__))

    @cached_property
    def contents(self) -> dict[Node | Handed, Staged]:
        """The rest of a stage's weights."""
        contents: dict[Node | Handed, Staged] = {}
        tile, end = tile_bits(self.config.rows), self.scales.end if self.scales else 0
        lanes = Order(self.batch.threads.bits[: self.target.lane_bits])
        for read, access in self.decoding.staged.items():
            contents[read] = staging.lay_out(end, access, tile, lanes, self.target)
            end = contents[read].end
        for handed in (each for each in self.decoding.handed if not isinstance(each.node, Constant)):
            own = tile.only(lambda bit, grid=handed.node.grid: bit.changes(grid)).bits  # type: ignore[misc]
            held = (bit for bit in self.batch.registers.bits + self.loops[1].bits if bit in own)
            vector = [bit for bit in held if bit in self.producer.registers.bits][:2]
            others = (bit for bit in own if bit not in vector)
            contents[handed] = Staged.spread(
                end, 32, Order(vector), others, lanes, self.producer.threads.bits
            )
            end = contents[handed].end
        return contents

    @property
    def weight_bytes(self) -> int:
        return max((each.end for each in (self.scales, *self.contents.values()) if each), default=0)

    def merged_scales(self, block: int) -> int:
        """The parts of a tile whose rows share a scale, if the producers multiply the tokens' by it, or 0."""
        sharing, rows = self.decoding.rows_of_a_scale, self.config.rows
        suits = block != WHOLE and min(block, DEPTH) == self.decoding.period and sharing >= min(rows, 128)
        return ceil_div(rows, sharing) * suits

    def stage_bytes(self, block: int) -> int:
        """The size of a stage, for activations with a scale for each `block` of columns."""
        scales = 0 if block == WHOLE else max(DEPTH // block, 1) * max(self.merged_scales(block), 1)
        token = DEPTH * self.decoding.operand.bits // 8 + 4 * scales
        return round_up(self.config.tokens * token + self.weight_bytes + 24, 1024)


def _rows(low: int, high: int) -> list[Bit]:
    return [Bit(ROWS, level) for level in range(low, high)]


class Needs(NamedTuple):
    """What a series of kernels must suit, besides the format."""

    block: int  # the columns that share a scale of the activations
    grouped: bool
    segmented: bool
    is_wide: bool  # the weights fill the GPU with tiles of 256 rows
    is_alone: bool  # the segments leave each multiprocessor one thread block at most
    rows: int | None = None  # of a tile, if a tuning asks


def tilings(whole: Decoding, cheap: Decoding | None, target: Target, needs: Needs) -> Iterator[Tiling]:
    """The tilings that fit the target, in the order of their tokens."""
    sets = 1 + bool(whole.period or needs.segmented)  # of sums
    of_warpgroups = heuristics.EXPERT_TOKENS if needs.grouped else heuristics.WARPGROUP_TOKENS
    choices = (of_warpgroups if target.warpgroups else heuristics.WARP_TOKENS)[sets]
    choices = heuristics.TOKENS_WHEN_COPIED if target.tensor_cores.copies > 1 else choices
    for tokens in (tokens for tokens in choices if tokens >= target.tensor_cores.tokens):
        is_cheap = cheap is whole or bool(
            cheap and tokens <= heuristics.MOST_TOKENS_WITH_SCALED_SUMS[cheap.period]
        )
        decoding = cheap if cheap and is_cheap else whole
        configs = _preferred(decoding, target, tokens, is_cheap, needs)
        fitted = (_fitted(Tiling(decoding, config, target), needs.block) for config in configs)
        yield from islice(filter(None, fitted), 1)


def _preferred(
    decoding: Decoding, target: Target, tokens: int, is_cheap: bool, needs: Needs
) -> Iterator[Config]:
    """The configurations for so many tokens, the best first. A later one needs less shared memory."""

    def sums(strips: int) -> int:
        """The registers that a consumer's sums take."""
        return (
            tokens * 16 // target.wave * (strips + 1 if decoding.period else strips * (1 + needs.segmented))
        )

    is_light = decoding.instructions <= heuristics.LIGHT_DECODING and not decoding.is_slow
    # A warpgroup waits for its slowest warp, which is the one that shares a scheduler with a busy producer.
    is_busy = decoding.coarse_instructions > heuristics.BUSY_PRODUCER and decoding.operand.bits == 16
    # It also waits after each period, which shows if those are short, or if few segments leave it alone.
    waits = decoding.period and (decoding.period < DEPTH or needs.segmented)
    is_halting = is_busy or (waits and decoding.operand.bits == 16)
    in_warpgroups = target.warpgroups and not (is_halting and tokens <= heuristics.MOST_TOKENS_BY_WARPS)
    # Several small thread blocks hide that wait, and strided loads, unless there is little of either.
    is_steady = (
        bool(decoding.packed and decoding.operand.bits == 16 and not decoding.packed.has_rest)
        and all(node.grid.block.cols >= DEPTH for node in decoding.coarse)
        and all(staging.is_one_run(each, tile_bits(256)) for each in decoding.staged.values())
    )
    is_wide = needs.is_wide and (needs.grouped or is_steady or not in_warpgroups or decoding.gathers)
    is_wide = needs.rows == 256 if needs.rows else is_wide
    fits_wide = target.warpgroups and tokens <= 96 and sums(2) <= heuristics.MOST_SUMS - 48 * (not is_light)
    most = heuristics.MOST_RESIDENT_WHEN_LIGHT if is_light else heuristics.MOST_RESIDENT_WHEN_LIGHT - 1
    most = heuristics.MOST_RESIDENT_WHEN_ALONE if needs.is_alone else most
    shapes: Sequence[tuple[int, int, int]] = (  # warps, strips and resident thread blocks
        [(8, 2, 1)] * (is_wide and fits_wide)
        + [(4, 1, resident) for resident in range(most, 2, -1) if tokens <= 16 and not decoding.is_slow]
        + [(4, 1, 2)] * (tokens <= 64 and sums(1) <= 32 + 32 * is_light and not decoding.is_slow)
        + [(8, 1, 1)]
        + [(4, 1, 1)] * (tokens <= 64)
    )
    operand = target.operand(decoding.operand)
    step = 1 << sum(bit.axis == COLS for bit in operand.registers.bits + operand.threads.bits)
    for warps, strips, resident in shapes:
        is_crowded = target.warpgroups and warps == 8 and sums(strips) > 64 + 16 * is_light
        columns = 4 * step
        if sums(strips) >= 32 and not is_crowded and decoding.operand.bits == 16:
            # Without warpgroups the activations take registers too.
            columns = step if sums(strips) >= 64 and not target.warpgroups else 2 * step
        batch = min(max(columns, decoding.columns), decoding.period or DEPTH) // step
        producers = 2 if resident > 2 and target.copies_in_background else 4
        producers *= 1 + (target.warpgroups and not in_warpgroups and warps == 8 and decoding.gathers)
        registers = heuristics.CONSUMER_REGISTERS[is_busy] * is_crowded
        yield Config(
            tokens,
            warps,
            strips,
            producers,
            resident,
            batch,
            registers,
            is_cheap,
            needs.segmented,
            in_warpgroups,
        )


def _fitted(tiling: Tiling, block: int) -> Tiling | None:
    """The tiling with as many stages as there is room for, if those are enough."""
    config, stage = tiling.config, tiling.stage_bytes(block) + _JOB_BYTES
    stages = min((shared_share(tiling.target, config.resident) - _JOB_BYTES) // stage, heuristics.MOST_STAGES)
    if stages < (2 if (config.warps, config.resident) == (4, 1) else 3):
        return None
    config = config._replace(stages=stages, shared_bytes=stages * stage + _JOB_BYTES)
    return Tiling(tiling.decoding, config, tiling.target)


def shared_share(target: Target, resident: int) -> int:
    """The most shared memory that each of so many thread blocks on a multiprocessor can have."""
    return (target.shared_bytes + _RESERVED_BYTES) // resident // 1024 * 1024 - _RESERVED_BYTES
