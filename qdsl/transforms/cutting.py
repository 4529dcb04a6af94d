"""Cutting and joining: which codes a matrix keeps when it is made of other matrices' rows or columns.

No layout plays a part. One job unpacks each field to a row-major grid, the cells that are named here are
gathered from those grids, and another job packs them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qdsl.errors import QdslError
from qdsl.model import graph, jobs
from qdsl.model.graph import Butterfly, Codes, Extent, Node, Pick, Position, Reduce
from qdsl.model.grids import COLS, WHOLE, Frame, Pad
from qdsl.model.jobs import Job, Output
from qdsl.model.layouts import LINEAR
from qdsl.model.recipe import Field, Recipe
from qdsl.model.storage import Plane, Stored

LINES = "rows", "columns"


class Origins(NamedTuple):
    """Where each row, or each column, of a new matrix comes from."""

    axis: int
    sizes: Sequence[int]  # of the parts along the axis
    parts: np.ndarray
    places: np.ndarray  # in its part

    @staticmethod
    def of(axis: int, sizes: Sequence[int], picks: np.ndarray) -> "Origins":
        """The origins of `picks`, which count through the parts one after another."""
        ends = np.cumsum(sizes)
        parts = np.searchsorted(ends, picks, side="right")
        return Origins(axis, sizes, parts, picks - (ends - sizes)[parts])


class Cells(NamedTuple):
    """What a field keeps of the parts' grids, whose cells are counted through them one after another."""

    taken: np.ndarray
    twins: np.ndarray  # [2, n]: cells of different parts that become one, and so must hold the same codes


def unpacking(recipe: Recipe) -> Job:
    outputs = (Output(unpacked(field), (jobs.stored_codes(recipe, field),)) for field in recipe.fields)
    return Job(f"unpack_{recipe.name}", tuple(outputs))


def packing(recipe: Recipe) -> Job:
    grids = {field.name: unpacked(field) for field in recipe.fields}
    codes = {name: Codes(grid.grid, (), grid.name, (grid,), label=name) for name, grid in grids.items()}
    outputs = (Output(each, tuple(codes[plane.field] for plane in each.planes)) for each in recipe.tensors)
    return Job(f"pack_{recipe.name}", tuple(outputs))


def unpacked(field: Field) -> Stored:
    """The field's codes in row-major order, each in a word of 8, 16 or 32 bits."""
    name, codes = f"{field.name}.codes", field.codes
    bits = next(bits for bits in (8, 16, 32) if bits >= codes.type.bits)
    return Stored(name, (Plane(name, codes.type, codes.grid, LINEAR, 0, bits),))


def cells(recipe: Recipe, field: Field, origins: Origins, counts: Sequence[int]) -> Cells:
    """The cells that the new matrix has of a field. `counts` are those of the parts' grids along the axis."""
    axis, _, parts, places = origins
    grid = field.codes.grid
    if axis == COLS and _unpadded(grid.frame) != _unpadded(recipe.frame):
        raise QdslError(f"'{field.name}' does not lie on the columns that are decoded")
    side = grid.block[axis]
    wanted = (np.cumsum(counts) - counts)[parts] + places // side
    if not len(wanted):
        return Cells(np.zeros(int(side == WHOLE), np.int64), np.empty((2, 0), np.int64))
    # Two neighbours that come from different cells, and meet in one.
    seams = np.flatnonzero((np.diff(wanted) != 0) & (np.arange(1, len(wanted)) % side != 0))
    if (parts[seams] == parts[seams + 1]).any():
        raise QdslError(f"that cuts through the {grid.block} blocks of '{field.name}'")
    return Cells(wanted[:: min(side, len(wanted))], np.stack([wanted[seams], wanted[seams + 1]]))


def check_decode(recipe: Recipe, origins: Origins) -> None:
    """Refuses origins under which `decode` would give the same codes other values."""
    axis, sizes, parts, places = origins
    if not len(places):
        return
    stored: dict[Node, Node] = {field.codes: jobs.stored_codes(recipe, field) for field in recipe.fields}
    (decode,) = graph.substitute([recipe.decode], stored)
    starts = np.flatnonzero((np.diff(places) != 1) | (np.diff(parts) != 0)) + 1
    is_padded = any(isinstance(step, Pad) and step.block[axis] > 1 for step in decode.grid.frame.steps)
    # A last run may be short, if it was so before and no padding completed it.
    ends_as_before = places[-1] + 1 == sizes[parts[-1]] and not is_padded
    shifts = places - np.arange(len(places))
    for node in graph.walk([decode]):
        if isinstance(node, Position) and axis == COLS and (shifts % node.period).any():
            raise QdslError(f"that cuts through the runs that pos({node.period}) counts")
        for side, what in _runs(node, axis):
            bounds = np.array([places[0], *starts, *places[starts], 0 if ends_as_before else len(places)])
            if (bounds % side).any():
                raise QdslError(f"that cuts through {what}")


def _runs(node: Node, axis: int) -> Iterator[tuple[int, str]]:
    """The length of the runs along the axis whose values depend on each other, and what they are."""
    match node:
        case Pick(block=block) if block[axis] > node.args[0].grid.block[axis]:
            yield block[axis], f"the {block} blocks from which `decode` picks"
        case Reduce(grid=grid) if grid.block[axis] > node.args[0].grid.block[axis]:
            yield grid.block[axis], f"the {grid.block} blocks that `decode` reduces"
        case Butterfly(stride=stride) if axis == COLS:
            yield 2 * stride, "the elements that hadamard mixes"
        case Extent() if node.axis == axis:
            yield WHOLE, f"the {LINES[axis]}, which `decode` counts"


def _unpadded(frame: Frame) -> Frame:
    return Frame(tuple(step for step in frame.steps if not isinstance(step, Pad)))
