"""Makes a mismatch smaller: a plainer call, then fewer rows and columns, then zeros and short numbers.

Hypothesis can only shrink the choices that an array was made from, so this works on the array itself.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from qdsl.emulator.arrays import Values, resize
from qdsl.model.calls import Stacking
from qdsl.model.grids import AXES, ROWS, Grid, round_up
from qdsl.verify.cases import Case, Indexing, Matrix, Memory, Verb, fitted
from qdsl.verify.evidence import Inconclusive
from qdsl.verify.input_limits import Limits
from qdsl.verify.mismatches import Mismatch, WrongCode, WrongPadding, compare
from qdsl.verify.subjects import Subject

SECONDS = 30.0
_MOST_SHORTENED = 64


def shrink(mismatch: Mismatch, subject: Subject, limits: Limits) -> Mismatch:
    """The smallest mismatch of the same kind that is found within SECONDS."""
    shrinker = _Shrinker(mismatch, subject, limits)
    with suppress(TimeoutError, Inconclusive):
        shrinker.run()
    return shrinker.best


class _Shrinker:
    """The best mismatch so far, and the steps that try to reduce it."""

    def __init__(self, mismatch: Mismatch, subject: Subject, limits: Limits) -> None:
        self.best, self.subject, self.limits = mismatch, subject, limits
        self.deadline = time.monotonic() + SECONDS

    def run(self) -> None:
        for _ in range(2):  # zeros make room for another crop
            self._repeat(_plainer)
            self._repeat(self._smaller)
            for index in range(len(self.best.case.matrices)):
                for name in self.best.case.grids:
                    self._clear(index, name)
                    self._shorten(index, name)

    def _take(self, case: Case) -> bool:
        """Whether the case fails in the same kind of way, which makes it the best so far."""
        if time.monotonic() > self.deadline:
            raise TimeoutError
        found = compare(case, self.subject)
        # In a cache, a wrong code shows only as a wrong byte.
        in_cache = self.best.case.setup.indexing is Indexing.SLOTS and isinstance(
            self.best.difference, WrongPadding
        )
        if found and type(found.difference) in (type(self.best.difference), *[WrongCode] * in_cache):
            self.best = found
            return True
        return False

    def _repeat(self, candidates: Callable[[Case], Iterator[Case]]) -> None:
        while any(map(self._take, candidates(self.best.case))):
            pass

    def _smaller(self, case: Case) -> Iterator[Case]:
        """Crops of a case. Cuts at powers of two keep blocks whole, and reuse the kernels that are built."""
        for axis in AXES:
            size = (case.setup.rows, case.setup.cols)[axis]
            powers = [1 << n for n in reversed(range(max(size - 1, 0).bit_length()))]
            windows = [(0, n) for n in powers[:1]] + [(n, size - n) for n in powers[:3]]
            for start, length in dict.fromkeys(windows + [(0, size - n) for n in powers]):
                setup = case.with_setup(**{("rows", "cols")[axis]: length}).setup
                setup = fitted(case.definition, self.limits.shaped(setup))
                if setup != case.setup and setup.rows <= case.setup.rows and setup.cols <= case.setup.cols:
                    yield _cropped(case, (start, 0) if axis == ROWS else (0, start), setup.rows, setup.cols)

    def _clear(self, index: int, name: str) -> None:
        """Zeroes ever shorter runs, and gives up on a length when too many of its runs matter."""
        run = round_up(self._grid(index, name).size or 1, 2)
        while run:
            flat = self._grid(index, name).reshape(-1)
            cleared = self._confined(np.zeros_like(flat))
            starts = np.unique(np.flatnonzero(_bits(flat) != _bits(cleared)) // run) * run
            for start in starts if len(starts) <= _MOST_SHORTENED else ():
                self._write(index, name, slice(start, start + run), cleared[start : start + run])
            run //= 2

    def _shorten(self, index: int, name: str) -> None:
        """Replaces values by 1, or by ones with fewer digits."""
        flat = self._grid(index, name).reshape(-1)
        places = np.flatnonzero(np.isfinite(flat) & (flat != 0) & (flat != 1))
        for place in places if flat.dtype == np.float32 and len(places) <= _MOST_SHORTENED else ():
            fraction, exponent = np.frexp(flat[place])
            shorter = (np.ldexp(np.trunc(fraction * 2**digits), exponent - digits) for digits in (1, 2, 4, 8))
            for value in self._confined(np.array([1, *shorter], np.float32)):
                if value == flat[place] or self._write(index, name, slice(place, place + 1), value):
                    break

    def _confined(self, values: Values) -> Values:
        return self.limits.confined(values, self.best.case.setup.type) if values.dtype.kind == "f" else values

    def _grid(self, index: int, name: str) -> Values:
        return self.best.case.matrices[index].grids[name]

    def _write(self, index: int, name: str, places: slice, values: Values) -> bool:
        case, grid = self.best.case, self._grid(index, name).copy()
        grid.reshape(-1)[places] = values
        matrices = list(case.matrices)
        matrices[index] = Matrix(matrices[index].rows, matrices[index].grids | {name: grid})
        return self._take(replace(case, matrices=tuple(matrices)))


def _bits(values: Values) -> Values:
    return values.view(np.uint32)


def _plainer(case: Case) -> Iterator[Case]:
    """The case with one unusual feature of its call removed, for each that it has."""
    setup = case.setup
    if setup.stacking is not Stacking.SINGLE:
        for matrix in case.matrices:
            yield replace(case.with_setup(stacking=Stacking.SINGLE, rows=matrix.rows), matrices=(matrix,))
    for index in range(len(case.matrices)) if len(case.matrices) > 1 else ():
        yield replace(case, matrices=case.matrices[:index] + case.matrices[index + 1 :])
    plain = {
        "memory": Memory.CONTIGUOUS,
        "misaligned": (False, False),
        "as_if_large": False,
        "indexing": Indexing.NONE,
    }
    for name, value in (plain | {"verb": Verb.QUANTIZE} if setup.verb is Verb.DUAL else plain).items():
        if getattr(setup, name) != value:
            plainer = case.with_setup(**{name: value})
            yield from [plainer] * (fitted(case.definition, plainer.setup) == plainer.setup)
    if case.seed:
        yield replace(case, seed=0)


def _cropped(case: Case, corner: tuple[int, int], rows: int, cols: int) -> Case:
    matrices, left = [], rows
    for matrix in case.matrices:
        height = min(matrix.rows, left)
        left -= height if case.setup.stacking is Stacking.OFFSETS else 0
        grids = {n: _cut(matrix.grids[n], grid, corner, height, cols) for n, grid in case.grids.items()}
        matrices.append(Matrix(height, grids))
    return replace(case.with_setup(rows=rows, cols=cols), matrices=tuple(matrices))


def _cut(values: Values, grid: Grid, corner: tuple[int, int], rows: int, cols: int) -> Values:
    top, left = corner[::-1] if grid.frame.flipped else corner
    return resize(values[top // grid.block.rows :, left // grid.block.cols :], grid.shape(rows, cols), 1)
