"""A GEMM kernel's configuration, and how a decoding lies on its tile."""

from dataclasses import dataclass
from functools import cached_property, partial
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
    keeps_total: bool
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
        shares = max(loaded / heuristics.PRODUCER_WORDS, handed / heuristics.PRODUCER_RESULTS)
        turns = ceil(shares / self.target.wave / (1 if is_tight else 2))
        count = min(ceil_pow2(turns), config.rows // self.target.wave)
        return tile.split(len(tile.bits) - log2(count))[1]

    @cached_property
    def producer(self) -> Fragment:
        """A slab in one warp. Each lane has some neighbouring rows.

        What is gathered is found by its column, so there the lanes share out the columns first.
        """
        slab = tile_bits(self.config.rows // self.slabs.size)
        gathers = [node.grid for node in self.decoding.coarse if isinstance(node, Gather)]
        cols = [bit for bit in tile_bits(1).bits if any(map(bit.changes, gathers))]
        lanes = Order([*cols, *slab.bits[len(slab.bits) + len(cols) - self.target.lane_bits :]])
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
        return ceil_div(rows, sharing) * (suits and not self.decoding.period_shift)

    def stage_bytes(self, block: int) -> int:
        """The size of a stage, for activations with a scale for each `block` of columns."""
        scales = 0 if block == WHOLE else max(DEPTH // block, 1) * max(self.merged_scales(block), 1)
        token = DEPTH * self.decoding.operand.bits // 8 + 4 * scales
        return round_up(self.config.tokens * token + self.weight_bytes + 24, 1024)


def _rows(low: int, high: int) -> list[Bit]:
    return [Bit(ROWS, level) for level in range(low, high)]
