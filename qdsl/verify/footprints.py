"""What running a job costs, worked out before anything is allocated.

A legal spec can pad one element to a trillion, so every check asks here first.
"""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import NamedTuple

from qdsl.model.graph import Lookup, Loop, Node
from qdsl.model.grids import Grid
from qdsl.model.jobs import Job

_NODE_OVERHEAD = 1 << 11  # NumPy's cost for a call, in values


class Footprint(NamedTuple):
    """The memory and the time that a job takes, both as counts of values, padding included."""

    largest: int  # of one grid, which decides the temporary memory
    work: int  # of all the grids, which decides the time, and bounds the memory that is live

    def within(self, most: "Footprint") -> bool:
        return self.largest <= most.largest and self.work <= most.work

    def excess(self, most: "Footprint") -> str:
        """In words, how this footprint of a format's smallest input exceeds a bound."""
        if self.largest > most.largest:
            found, limit = f"has {self.largest:,} elements once padded", most.largest
        else:
            found, limit = f"takes {self.work:,} operations", most.work
        return f"its smallest input {found}, and the limit is {limit:,}"

    def times(self, count: int) -> "Footprint":
        return Footprint(self.largest * count, self.work * count)


def of_nodes(nodes: Iterable[Node], rows: int, cols: int) -> Footprint:
    """The footprint of evaluating these nodes when `x` is `rows` by `cols`."""
    return _footprint(*_census(nodes), rows, cols)


def of_job(job: Job, rows: int, cols: int) -> Footprint:
    """The footprint of one matrix, with its stored tensors, whose layouts may pad further, and its arrays."""
    largest, work = _footprint(*_census_of_job(job), rows, cols)
    tensors = [*job.sources.values(), *(output.tensor for output in job.outputs)]
    stored = [8 * t.nbytes(rows, cols) // sum(plane.bits for plane in t.planes) for t in tensors]
    arrays = [prod(array.shape) for array in job.arrays.values()]
    return Footprint(max(largest, *stored), work + sum(stored) + sum(arrays))


def _footprint(grids: Counter[Grid], overhead: int, rows: int, cols: int) -> Footprint:
    sizes = {grid: prod(grid.shape(rows, cols)) for grid in grids}
    work = overhead + sum(sizes[grid] * count for grid, count in grids.items())
    return Footprint(max(rows * cols, *sizes.values()), work)


def _census(nodes: Iterable[Node]) -> tuple[Counter[Grid], int]:
    """How often a node is computed on each grid, and their cost on an empty matrix."""
    grids, overhead = Counter[Grid](), 0
    stack = [(node, 1) for node in nodes if not node.loops]
    while stack:
        node, times = stack.pop()
        grids[node.grid] += times
        overhead += times * (_NODE_OVERHEAD + len((isinstance(node, Lookup) and node.array.values) or ()))
        if isinstance(node, Loop):
            stack += ((inner, times * node.turns) for inner in node.body)
    return grids, overhead


@lru_cache(maxsize=256)
def _census_of_job(job: Job) -> tuple[Counter[Grid], int]:
    return _census(job.nodes)
