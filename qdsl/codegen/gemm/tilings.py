"""The at most eight tilings that serve one format and shape at any batch size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from qdsl.codegen import heuristics
from qdsl.codegen.gemm import staging
from qdsl.codegen.gemm.configs import Config, Tiling
from qdsl.codegen.gemm.decoding import Decoding, tile_bits
from qdsl.codegen.gemm.staging import DEPTH
from qdsl.codegen.targets import Target
from qdsl.model.grids import COLS

_JOB_BYTES, _RESERVED_BYTES = 48, 1024  # of gemm_work.h's Job, and what NVIDIA keeps for each thread block
WIDE = 256  # the rows of the widest tile


class Needs(NamedTuple):
    """What a series of kernels must suit, besides the format."""

    block: int  # the columns that share a scale of the activations
    grouped: bool
    segmented: bool
    is_wide: bool  # the weights fill the GPU with the widest tiles
    crowd: int  # the thread blocks on a multiprocessor, if they scale the sums of fixed segments, or 0
    rows: int | None = None  # of a tile, if a tuning asks


def tilings(whole: Decoding, cheap: Decoding | None, target: Target, needs: Needs) -> Iterator[Tiling]:
    """The tilings that fit the target, in the order of their tokens."""
    most_when_cheap = heuristics.MOST_TOKENS_WITH_SCALED_SUMS[cheap.period] if cheap else 0
    if cheap and not target.warpgroups:
        most_when_cheap = min(most_when_cheap, heuristics.WARP_TOKENS[2][-1])
    for tokens in _heights(whole, target, needs):
        is_cheap = cheap is whole or tokens <= most_when_cheap
        decoding = cheap if cheap and is_cheap else whole
        configs = _Preference(decoding, target, needs, tokens, is_cheap).configs()
        fitted = (_fitted(Tiling(decoding, config, target), needs.block) for config in configs)
        yield from islice(filter(None, fitted), 1)


def _heights(decoding: Decoding, target: Target, needs: Needs) -> list[int]:
    """The tokens of the tiles whose sums fit the registers."""
    sets = 1 + bool(decoding.period)  # of sums
    of_warpgroups = heuristics.EXPERT_TOKENS if needs.grouped else heuristics.WARPGROUP_TOKENS
    choices: Sequence[int] = (of_warpgroups if target.warpgroups else heuristics.WARP_TOKENS)[sets]
    choices = heuristics.TOKENS_WHEN_COPIED[decoding.is_slow] if target.tensor_cores.copies > 1 else choices
    is_tight = needs.block < DEPTH or (needs.grouped and (needs.segmented or not decoding.is_plain))
    limits = [heuristics.MOST_TOKENS_WHEN_TIGHT[sets] if is_tight else choices[-1]]
    if decoding.is_heavy:
        limits.append(heuristics.MOST_TOKENS_WHEN_HEAVY[decoding.is_slow])
    if needs.grouped and decoding.is_slow and not target.warpgroups:
        limits.append(heuristics.MOST_TOKENS_OF_SLOW_EXPERTS)
    return [tokens for tokens in choices if target.tensor_cores.tokens <= tokens <= min(limits)]


@dataclass(frozen=True)
class _Preference:
    """The configurations that suit a decoding at so many tokens."""

    decoding: Decoding
    target: Target
    needs: Needs
    tokens: int
    is_cheap: bool

    def configs(self) -> Iterator[Config]:
        """The best comes first. A later one needs less shared memory."""
        is_light, is_slow = self.decoding.is_light, self.decoding.is_slow
        is_low = self.tokens <= heuristics.LOW_TOKENS
        if self._wants_wide and self._fits_wide:
            yield self._config(warps=8, strips=2)
        # With so few tokens on a multiprocessor, the two producers of a small thread block fall behind.
        is_quick = 0 < self.needs.crowd * self.tokens <= heuristics.FEW_TOKENS
        # So they do if they have much to compute, and no TMA copies for them.
        is_laden = (
            not self.target.warpgroups and self.decoding.coarse_instructions > heuristics.LADEN_PRODUCER
        )
        most = 2 if is_quick or is_laden else heuristics.RESIDENT[is_light]
        if self.tokens <= heuristics.FEW_TOKENS and not self.decoding.is_heavy:
            yield from (self._config(warps=4, resident=resident) for resident in range(most, 2, -1))
        in_half = heuristics.SUMS_IN_HALF[is_light if self.target.warpgroups else self.decoding.is_plain]
        if is_low and self._sums(1) <= in_half and not is_slow:
            yield self._config(warps=4, resident=2)
        # A slow decode needs the registers that only Hopper's producers can give up.
        if self.target.warpgroups or not is_slow or self.tokens <= heuristics.FEW_TOKENS:
            yield self._config(warps=8)
        if is_low:
            yield self._config(warps=4)

    def _config(self, warps: int, strips: int = 1, resident: int = 1) -> Config:
        target, sums = self.target, self._sums(strips)
        needs_more = sums > heuristics.SUMS_IN_OWN_SHARE[self.decoding.is_light] or self.decoding.is_slow
        is_crowded = target.warpgroups and warps == 8 and needs_more
        producers = 2 if resident > 2 and target.copies_in_background else 4
        if (
            self.decoding.gathers
            and warps == 8
            and target.warpgroups
            and not (self._in_warpgroups or is_crowded)
        ):
            producers *= 2
        has_room = self.decoding.is_light if self._keeps_total else not self.decoding.is_heavy
        return Config(
            self.tokens,
            warps,
            strips,
            producers,
            resident,
            self._batch(0 if is_crowded and has_room else sums),
            heuristics.CONSUMER_REGISTERS[self._is_busy] * is_crowded,
            self.is_cheap,
            self.needs.segmented,
            self._keeps_total,
            self._in_warpgroups,
        )

    def _batch(self, sums: int) -> int:
        """The steps that are decoded at once, beside so many sums. mma.sync holds the activations too."""
        decoding, operand = self.decoding, self.target.operand(self.decoding.operand)
        step = 1 << sum(bit.axis == COLS for bit in operand.registers.bits + operand.threads.bits)
        steps = 4
        if decoding.operand.bits == 16 and sums >= heuristics.SUMS_BESIDE_A_BATCH:
            steps = 1 if sums >= 2 * heuristics.SUMS_BESIDE_A_BATCH and not self.target.warpgroups else 2
        return min(max(steps * step, decoding.columns), decoding.period or DEPTH) // step

    def _sums(self, strips: int) -> int:
        """The registers that a consumer's sums take."""
        sets = strips + 1 if self.decoding.period else strips * (1 + self._keeps_total)
        return self.tokens * 16 // self.target.wave * sets

    @cached_property
    def _keeps_total(self) -> bool:
        """Whether there are registers for the total of the earlier segments. Else it grows in L2."""
        target, most = self.target, heuristics.MOST_TOKENS_WITH_TOTAL[self.decoding.is_heavy]
        fits = self.tokens <= (most if target.warpgroups else most // 2) and target.tensor_cores.copies == 1
        return self.needs.segmented and not self.decoding.period and fits

    @cached_property
    def _is_busy(self) -> bool:
        """Whether the producers take much of their schedulers' time."""
        return (
            self.decoding.coarse_instructions > heuristics.BUSY_PRODUCER and self.decoding.operand.bits == 16
        )

    @cached_property
    def _in_warpgroups(self) -> bool:
        """Whether it takes wgmma, which waits for the slowest warp of four and at the end of each period.

        That shows beside a busy producer, where periods are short, and where few segments leave it alone.
        """
        period = self.decoding.period if self.decoding.operand.bits == 16 else 0
        halts = self._is_busy or (period and (period < DEPTH or self.needs.segmented))
        return self.target.warpgroups and not (halts and self.tokens <= heuristics.FEW_TOKENS)

    @property
    def _wants_wide(self) -> bool:
        """Whether there are few of those waits and of strided loads, which small thread blocks would hide."""
        decoding, needs, packed = self.decoding, self.needs, self.decoding.packed
        if needs.rows:
            return needs.rows == WIDE
        is_steady = (
            bool(packed and packed.operand.bits == 16 and not packed.has_rest)
            and all(node.grid.block.cols >= DEPTH for node in decoding.coarse)
            and all(staging.is_one_run(each, tile_bits(WIDE)) for each in decoding.staged.values())
        )
        return needs.is_wide and (needs.grouped or is_steady or not self._in_warpgroups or decoding.gathers)

    @property
    def _fits_wide(self) -> bool:
        most = heuristics.LOW_TOKENS if self.decoding.is_heavy else heuristics.MOST_WIDE_TOKENS
        fits = self.tokens <= most and self._sums(2) <= heuristics.MOST_SUMS[self.decoding.is_light]
        return self.target.warpgroups and fits and not self.decoding.is_slow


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
