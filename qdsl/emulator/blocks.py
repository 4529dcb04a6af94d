"""The operations that move values between places: repetition, reduction, exchange and selection."""

from collections.abc import Callable

import numpy as np

from qdsl.emulator.arithmetic import maximum, minimum
from qdsl.emulator.arrays import Values, resize
from qdsl.model.graph import Reduction
from qdsl.model.grids import AXES, COLS, ROWS, WHOLE, Block, Grid, Split, count_blocks, round_up

Combine = Callable[[Values, Values], Values]


def spread(values: Values, cells: Block, shape: tuple[int, int]) -> Values:
    """Repeats each value over so many cells of a grid of this shape."""
    for axis in (COLS, ROWS):
        if cells[axis] > 1 and values.shape[axis] > 1:
            values = values.repeat(cells[axis], axis)
    return np.broadcast_to(values[: shape[ROWS], : shape[COLS]], shape)


def _first_peak(a: Values, b: Values) -> Values:
    return np.where((np.abs(b) > np.abs(a)) | np.isnan(b), b, a)


# How two neighbours combine, and the right-hand neighbour that changes nothing.
_FOLDS: dict[Reduction, tuple[Combine, float]] = {
    Reduction.AMAX: (np.maximum, 0.0),
    Reduction.HIGHEST: (maximum, -np.inf),
    Reduction.LOWEST: (minimum, np.inf),
    Reduction.PEAK: (_first_peak, 0.0),
    Reduction.SUM: (np.add, -0.0),
}


def reduce(kind: Reduction, values: Values, cells: Block) -> Values:
    """One value from each block of so many cells: along each of its rows, then down the results."""
    if not values.size:
        return np.zeros([count_blocks(values.shape[axis], cells[axis]) for axis in AXES], np.float32)
    if kind is Reduction.SUM_IN_ORDER:
        return _sums_in_order(values, cells)
    if kind is Reduction.AMAX:
        values = np.abs(values)
    across = _fold_runs(values, cells.cols, *_FOLDS[kind])
    return _fold_runs(across.T, cells.rows, *_FOLDS[kind]).T


def _sums_in_order(values: Values, cells: Block) -> Values:
    height, width = map(min, cells, values.shape)
    down, across = count_blocks(len(values), height), count_blocks(values.shape[1], width)
    whole = resize(values, (down * height, across * width)).reshape(down, height, across, width)
    terms = whole.swapaxes(1, 2).reshape(down, across, height * width)
    # Unlike np.sum, an accumulation adds one term at a time. Starting from +0 only turns a -0 into +0.
    return np.add.accumulate(terms, axis=2)[..., -1] + np.float32(0)


def count(elements: tuple[int, int], cell: Block, block: Block) -> Values:
    """For each block of a matrix, the number of cells that it holds."""
    counts = []
    for axis in AXES:
        cells = count_blocks(elements[axis], cell[axis])
        most = cells if block[axis] == WHOLE else block[axis] // cell[axis]
        counts.append(np.minimum(most, cells - most * np.arange(count_blocks(elements[axis], block[axis]))))
    return np.multiply.outer(*counts).astype(np.float32)


def _fold_runs(values: Values, run: int, combine: Combine, identity: float) -> Values:
    """Combines neighbours, level by level, until one value is left of each run of columns."""
    rows, cols = values.shape
    run = min(run, cols)
    level = resize(values, (rows, round_up(cols, run)), identity).reshape(rows, -1, run)
    while (width := level.shape[2]) > 1:
        level = resize(level, (*level.shape[:2], round_up(width, 2)), identity)
        level = combine(level[..., 0::2], level[..., 1::2])
    return level[..., 0]


def butterfly(values: Values, stride: int) -> Values:
    """One level of `hadamard`. A partner past the edge, as in a matrix sized on the device, is +0."""
    rows, cols = values.shape
    width = round_up(cols, 2 * stride)
    pairs = resize(values, (rows, width)).reshape(-1, 2, stride)
    a, b = pairs[:, 0], pairs[:, 1]
    return np.stack([a + b, a - b], axis=1).reshape(rows, width)[:, :cols]


def part(values: Values, split: Split, index: int) -> Values:
    """The columns that a split deals to one of its parts."""
    rows, cols = values.shape
    width = cols // split.parts
    run = split.run or max(width, 1)
    turns = count_blocks(width, run)
    dealt = resize(values, (rows, turns * split.parts * run)).reshape(rows, turns, split.parts, run)
    return dealt[:, :, index].reshape(rows, turns * run)[:, :width]


def whole_index(index: Values, count: Values | int) -> Values:
    """Values as indices: truncated and clamped below `count`, with 0 for NaN."""
    return np.clip(np.nan_to_num(index).astype(np.float64), 0, count - 1).astype(np.intp)


def pick(values: Values, source: Grid, index: Values, target: Grid, block: Block) -> Values:
    """For each cell of `target`, the one that `index` numbers of the values in the block around it."""
    if not values.size:
        return np.zeros(index.shape, np.float32)
    spans = []
    for axis, cell in enumerate(np.ix_(*map(np.arange, index.shape))):
        first = cell * target.block[axis] // block[axis] * block[axis] // source.block[axis]
        spans.append((first, np.minimum(source.cells(block)[axis], values.shape[axis] - first)))
    (top, height), (left, width) = spans
    down, across = np.divmod(whole_index(index, height * width), width)
    return values[top + down, left + across]
