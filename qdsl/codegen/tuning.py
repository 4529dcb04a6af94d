"""The planner's free choices. None changes a bit of the result, but for the order of a GEMM's sums."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Choices that override the heuristics, as far as the format allows. None leaves one to them."""

    threads: int | None = None  # in a thread block
    elements: int | None = None  # that a thread holds
    run: int | None = None  # of those, the neighbours in memory
    tile_rows: int | None = None
    staged: bool | None = None  # whether stores that would fill sectors better go through shared memory
    registers: int | None = None  # at most, for a thread on NVIDIA
    tokens: int | None = None  # in a GEMM's tile
    splits: int | None = None  # of its K
    general: bool = False
