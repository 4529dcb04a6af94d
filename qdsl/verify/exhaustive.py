"""Every 16-bit value, under every scale that matters.

A scale follows from the largest value of a block. So each matrix has one such anchor in all its blocks, and
beside it every value that is no larger.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qdsl import emulator
from qdsl.emulator.arrays import Values
from qdsl.lang import Definition
from qdsl.model.calls import Stacking
from qdsl.model.graph import Reduce
from qdsl.model.grids import COLUMN, WHOLE, ceil_div
from qdsl.model.numbers import Float
from qdsl.verify import footprints
from qdsl.verify.cases import Case, Matrix, Setup, fitted, footprint, job_of
from qdsl.verify.evidence import Inconclusive
from qdsl.verify.examples import example
from qdsl.verify.footprints import Footprint
from qdsl.verify.input_limits import Limits
from qdsl.verify.textures import Texture, rounded

_CODES, _COLS = 1 << 16, 1024
_LONGEST_RUN = 16  # from one anchor to the next
_MATRICES = 32  # in a call
_BINADES_BELOW = 20  # that a block's scale may lie under the tensor's
_MOST_FOR_A_MATRIX, _MOST_WORK_IN_A_CALL = Footprint(1 << 19, 1 << 25), 1 << 27


class Sweep:
    """The cases for one dtype. Raises `Inconclusive` for a format that has none."""

    def __init__(self, definition: Definition, dtype: str, limits: Limits, stacked: bool) -> None:
        self.definition, self.limits, self.stacked = definition, limits, stacked
        self.setup = Setup(0, _COLS, dtype=dtype, stacking=Stacking.BATCH if stacked else Stacking.SINGLE)
        self.type = self.setup.type
        job = job_of(definition, self.setup)
        if "x" not in job.inputs:
            raise Inconclusive("it computes nothing from x, so there are no values to go through")
        blocks = {node.grid.block for node in job.nodes if isinstance(node, Reduce)}
        self.run = max(2, min([_LONGEST_RUN, *(block.cols for block in blocks if block.cols > 1)]))
        rows = 2 + ceil_div(_CODES * self.run, (self.run - 1) * _COLS)
        least = fitted(definition, Setup(rows, _COLS, dtype=dtype))
        if not (size := footprint(definition, least)).within(_MOST_FOR_A_MATRIX):
            raise Inconclusive(f"it is too large for thousands of runs: {size.excess(_MOST_FOR_A_MATRIX)}")
        self.setup = fitted(definition, limits.shaped(replace(self.setup, rows=rows)))
        pairs = [(anchor, anchor) for anchor in np.unique(limits.confined(anchors(self.type), self.type))]
        if len(blocks) > 1 and any(block.rows == WHOLE for block in blocks - {COLUMN}):
            pairs += _under_a_ceiling(self.type)
        work = footprints.of_job(job, self.setup.rows, self.setup.cols).work
        step = max(1, min(_MATRICES, _MOST_WORK_IN_A_CALL // work)) if stacked else 1
        self.calls = [pairs[start : start + step] for start in range(0, len(pairs), step)]

    def __len__(self) -> int:
        return len(self.calls)

    def __iter__(self) -> Iterator[Case]:
        """The cases, with ordinary values for the other inputs. Both sizes of kernel take their turn."""
        every = emulator.decode(self.type, np.arange(_CODES))
        for number, pairs in enumerate(self.calls):
            case = example(self.definition, self.setup, Texture(seed=number), self.limits)
            matrices = tuple(self._matrix(case, every, *pair) for pair in pairs)
            yield replace(case.with_setup(as_if_large=self.stacked and number % 2 == 1), matrices=matrices)

    def _matrix(self, case: Case, every: Values, anchor: float, ceiling: float) -> Matrix:
        """Every value up to the anchor, with the anchor in each block. A given scale follows it too."""
        x = np.full((case.setup.rows, case.setup.cols), anchor, np.float32)
        free = np.zeros(x.shape, bool)
        free[1:-1, np.arange(case.setup.cols) % self.run > 0] = True
        x[free] = np.resize(every if np.isnan(anchor) else every[np.abs(every) <= anchor], free.sum())
        x[-1, -1] = ceiling
        grids, scale = case.matrices[0].grids, rounded(self.type, np.array(anchor / 64))
        given = {name: np.full_like(grid, scale) for name, grid in grids.items() if name.endswith(".given")}
        return Matrix(len(x), grids | given | {"x": self.limits.confined(x, self.type)})


def anchors(type: Float) -> Values:
    """The blocks' maxima: all of one binade, and of each other its ends and those near 1.5 and 1.75."""
    ones = 1 << type.man
    steps = [0, 1, ones // 2, ones // 2 + 1, ones * 3 // 4, ones * 3 // 4 + 1, ones - 1]
    marks = (np.arange(1 << type.exp)[:, None] * ones + steps).reshape(-1)
    subnormals = 1 << np.arange(type.man)
    codes = np.unique(np.concatenate([marks, subnormals, type.bias * ones + np.arange(ones)]))
    return emulator.decode(type, codes[codes <= type.largest_code + 2])


def _under_a_ceiling(type: Float) -> list[tuple[float, float]]:
    """Pairs of a block's maximum and the tensor's, for formats in which a scale follows their ratio."""
    below = [(1 + step / 16) * 2.0**-binade for binade in range(_BINADES_BELOW) for step in range(16)]
    return [(2048 * anchor, 4032) for anchor in below]
