"""The planner's free choices. None of them changes a bit of the result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """A choice left at None is the planner's. It departs from the others where the format leaves no way."""

    threads: int | None = None  # in a workgroup
    elements: int | None = None  # that a thread holds
    run: int | None = None  # of those, the neighbours in memory
    tile_rows: int | None = None
    staged: bool | None = None  # whether stores that would fill sectors better go through shared memory
    registers: int | None = None  # at most, for a thread on NVIDIA
    general: bool = False

    def resident(self, threads: int, registers: int | None = None) -> int | None:
        """How many workgroups share a multiprocessor's 65536 registers, if they are limited."""
        registers = self.registers or registers
        return registers and min(max(65536 // (threads * registers), 1), 16)
