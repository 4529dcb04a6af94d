"""Graphs evaluated on seeded random values, to ask what they compute, however it is written."""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from qdsl.model import graph
from qdsl.model.calls import SEED
from qdsl.model.graph import Butterfly, Input, Lookup, Node, Pick, Position, Resize
from qdsl.model.grids import WHOLE, Frame, Grid, Pad, Range, Split, ceil_div

Values = NDArray[np.float64]

# Enough for a correlation to tell related values from unrelated ones.
_ELEMENTS = 2048
_WIDEST = 1 << 22


def width_for(nodes: Sequence[Node]) -> int:
    """A width of `x` in which every split, transform and pattern of places is whole, or that ranges fix."""
    width = 32
    for node in graph.walk(nodes):
        parts = 1
        for step in node.grid.frame.steps:
            if isinstance(step, Range):
                return parts * step.width
            if isinstance(step, Split):
                parts *= step.parts
                width = lcm(width, parts * (step.run or 1))
        width = lcm(width, parts * _own_period(node))
    return min(width, _WIDEST)


def sample(nodes: Sequence[Node], cols: int, draw: str = "") -> list[Values]:
    """The nodes' grids for an `x` of this width. Another `draw` has another `x`, and the same inputs.

    A value per element is normal, about a mean of its row's own. Coarser ones, which are mostly factors, are
    positive and near 1. Each is drawn by its name, so two graphs that name the same input agree on it.
    """
    from qdsl import emulator  # a first call on a GPU seldom needs it

    nodes, rows = graph.rebuild(nodes, _unpadded), max(ceil_div(_ELEMENTS, cols), 2)
    given: dict[str, Any] = {SEED: 0}
    for node in graph.walk(nodes):
        if isinstance(node, Input):
            random, shape = _generator(node.name + draw * (node.name == "x")), node.grid.shape(rows, cols)
            normal = 2 * random.normal(random.normal(0, 0.5, (shape[0], 1)), 1, shape)
            given[node.name] = normal if node.grid.block == (1, 1) else random.uniform(0.5, 1.5, shape)
        elif isinstance(node, Lookup) and node.array.values is None:
            given[node.array.name] = _generator(node.array.name).normal(
                0, 2, [n or 2 for n in node.array.shape]
            )
    return [values.astype(np.float64) for values in emulator.evaluate(nodes, rows, cols, given)]


def agree(found: Values, wanted: Values) -> bool:
    """Whether two results are equal but for the error of float32 arithmetic."""
    return found.shape == wanted.shape and bool(np.abs(found - wanted).max() <= 1e-3 * np.abs(wanted).max())


def _own_period(node: Node) -> int:
    match node:
        case Butterfly():
            return 2 * node.stride
        case Position():
            return node.period
        case Pick() if node.block.cols != WHOLE:
            return node.block.cols
    return 1


def _unpadded(_: Node, node: Node) -> Node:
    """The node without padding, which may be far larger than a probe and adds nothing to it."""
    if isinstance(node, Resize):
        return node.args[0]
    frame = Frame(tuple(step for step in node.grid.frame.steps if not isinstance(step, Pad)))
    return node if frame == node.grid.frame else replace(node, grid=Grid(frame, node.grid.block))


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(crc32(name.encode()))
