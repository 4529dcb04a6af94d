"""Moves `x` until what a format rounds lies on a boundary of that rounding, or a step to either side.

The boundaries come after the format's own scaling, so they are found by secant steps through the emulator.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from qdsl import emulator
from qdsl.emulator.arrays import Values, resize
from qdsl.emulator.blocks import spread
from qdsl.model.graph import Apply, Encode, Input, Node, Op, walk
from qdsl.model.grids import ELEMENT, Block, Grid, Range, Split, ceil_div
from qdsl.model.jobs import Job
from qdsl.model.numbers import F32, I32, TYPES, Float, Mode, Number, Table
from qdsl.verify.textures import rounded

_ROUNDS_TO = {
    **dict.fromkeys((Op.RINT, Op.FLOOR, Op.CEIL, Op.TRUNC), I32),
    **dict.fromkeys((Op.POW2_FLOOR, Op.POW2_CEIL), TYPES["e8m0"]),
}
_PROBE = 1 - 2.0**-5
_RUN = 16


@np.errstate(all="ignore")
def aimed(job: Job, values: Mapping[str, Any], type: Float, count: int, random: Generator) -> Values:
    """`x`, aimed at `count` of the job's roundings. Scales come first, since the elements follow them."""
    roundings = _roundings(job)
    chosen = [roundings[i] for i in random.permutation(len(roundings))[:count]]
    x: Values = values["x"]
    for node, to in sorted(chosen, key=lambda rounding: rounding[0].grid.block == ELEMENT):
        x = _aim(node, to, {**values, "x": x}, type, random)
    return x


def _roundings(job: Job) -> list[tuple[Node, Number]]:
    """What depends on `x` and is rounded, with the type that it is rounded to."""
    found = []
    for node in job.nodes:
        to = node.type if isinstance(node, Encode) else isinstance(node, Apply) and _ROUNDS_TO.get(node.op)
        if (
            to
            and to != F32
            and not node.loops
            and any(isinstance(n, Input) and n.name == "x" for n in walk(node.args))
        ):
            found.append((node.args[0], to))
    return found


def _aim(node: Node, to: Number, values: Mapping[str, Any], type: Float, random: Generator) -> Values:
    x: Values = values["x"]
    rows, cols = x.shape
    movable = _leaves_scales_alone(x, node.grid) if node.grid.block == ELEMENT else True

    def scaled(factors: Values) -> Values:
        return np.where(movable, x * _on_elements(factors, node.grid, (rows, cols)), x)

    def result(factors: Values) -> Values:
        (grid,) = emulator.evaluate([node], rows, cols, {**values, "x": scaled(factors).astype(np.float32)})
        return grid.astype(np.float64)

    factors = np.ones(node.grid.shape(*x.shape))
    start = result(factors)
    slope = (start - result(factors * _PROBE)) / (1 - _PROBE)
    target = _boundary(to, start, random)
    factors += (target - start) / slope
    factors += (target - result(factors)) / slope
    factors *= 1 + random.choice([0, 0, 0, -1, 1], factors.shape) * 2.0**-type.man * 0.75
    return rounded(type, scaled(np.where((factors >= 0) & (factors < 4), factors, 1)))


def _boundary(type: Number, values: Values, random: Generator) -> Values:
    """A rounding boundary near each value: mostly a midpoint, else a value of the type."""
    if isinstance(type, Table):
        entries = np.sort(type.values)
        above = np.clip(np.searchsorted(entries, values), 1, len(entries) - 1)
        low, high = entries[above - 1], entries[above]
    else:
        low, high = (emulator.decode(type, emulator.encode(type, values, m)) for m in (Mode.DOWN, Mode.UP))
    share = random.choice([0.5, 0.5, 0.5, 0, 1], values.shape)
    boundaries: Values = low * (1 - share) + high * share
    return boundaries


def _leaves_scales_alone(x: Values, grid: Grid) -> Values:
    """Which elements are neither the highest nor the lowest of their neighbours along the row."""
    rows = x.T if grid.frame.flipped else x
    runs = resize(rows, (len(rows), ceil_div(rows.shape[1], _RUN) * _RUN)).reshape(len(rows), -1, _RUN)
    high, low = (spread(ends, Block(1, _RUN), rows.shape) for ends in (runs.max(2), runs.min(2)))
    inside: Values = (low < rows) & (rows < high)
    return inside.T if grid.frame.flipped else inside


def _on_elements(factors: Values, grid: Grid, shape: tuple[int, int]) -> Values:
    """A grid's factors, spread over the elements of `x`. Of a split, only the last part gets them."""
    elements = spread(factors, grid.block, grid.frame.shape(*shape))
    rows, cols = shape[::-1] if grid.frame.flipped else shape
    if any(isinstance(step, Split) for step in grid.frame.steps):
        elements = np.pad(elements, ((0, 0), (max(cols - elements.shape[1], 0), 0)), constant_values=1)
    for step in (step for step in grid.frame.steps if isinstance(step, Range)):
        elements = np.pad(elements, ((0, 0), (step.start, 0)), constant_values=1)
    elements = resize(elements, (rows, cols), 1)
    return elements.T if grid.frame.flipped else elements
