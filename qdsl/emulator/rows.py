"""The rows that an index chooses, of inputs and of stored tensors."""

from collections.abc import Sequence

import numpy as np

from qdsl.emulator.arrays import Values
from qdsl.emulator.storage import pack, unpack
from qdsl.model.calls import Call
from qdsl.model.grids import ROWS, WHOLE
from qdsl.model.jobs import Output, RowIndex
from qdsl.model.storage import Plane, Stored

NO_ROW = -1


def chosen_rows(index: RowIndex, call: Call, buffer: Values) -> Values:
    """For each row of the call, its row of the indexed buffers, or NO_ROW."""
    if not call.all_rows:
        return np.zeros(0, np.int64)
    size = index.type.bits // 8
    entries = buffer[: call.all_rows // call.run * size].view(f"i{size}").astype(np.int64)[:, None]
    exists = (entries >= 0) & (entries < call.indexed_rows // call.run)
    return np.where(exists, entries * call.run + np.arange(call.run), NO_ROW).reshape(-1)


def taken(values: Values, rows: Values, side: int = 1) -> Values:
    """The rows of a grid whose blocks have so many rows, with zeros for NO_ROW."""
    found = np.zeros((len(rows), values.shape[1]), values.dtype)
    found[rows != NO_ROW] = values[rows[rows != NO_ROW] // side]
    return found


def read(tensor: Stored, data: Values, rows: Values, call: Call) -> list[tuple[Plane, Values]]:
    """As `unpack`, with a row of codes for each chosen row, unless one row of them serves all."""
    bands = _Bands(tensor, data, rows, call)
    return [
        (plane, codes if plane.grid.block.rows == WHOLE else taken(codes, bands.rows, plane.grid.block.rows))
        for plane, codes in unpack(tensor, bands.data, bands.height, call.cols)
    ]


def write(output: Output, fields: Sequence[Values], data: Values, rows: Values, call: Call) -> None:
    """Stores each row of the fields' codes in its chosen row, with the padding at its end."""
    tensor, exists = output.tensor, np.flatnonzero(rows != NO_ROW)
    bands = _Bands(tensor, data, rows[exists], call)
    grids, marks = [], []
    for plane, codes in zip(tensor.planes, fields, strict=True):
        grids.append(np.zeros(plane.grid.shape(bands.height, call.cols), np.uint32))
        marks.append(np.zeros_like(grids[-1]))
        if output.writes(plane):
            grids[-1][bands.rows], marks[-1][bands.rows] = codes[exists], 0xFFFFFFFF
    is_own = pack(tensor, marks, bands.height, call.cols, fills_rows=True) != 0
    bands.replace(np.where(is_own, pack(tensor, grids, bands.height, call.cols), bands.data))


class _Bands:
    """The runs of rows of a tensor that hold some chosen rows, as a smaller tensor. A cache may be large."""

    def __init__(self, tensor: Stored, data: Values, rows: Values, call: Call) -> None:
        period, data = _period(tensor, call.cols), data[: call.nbytes(tensor)]
        if period and data.size:
            self._all = data.reshape(-1, tensor.nbytes(period, call.cols))
            self._own = np.unique(rows[rows != NO_ROW] // period)
            moved = np.searchsorted(self._own, rows // period) * period + rows % period
            self.rows, self.height = np.where(rows == NO_ROW, NO_ROW, moved), len(self._own) * period
        else:
            self._all, self._own = data[None], np.zeros(1, np.intp)
            self.rows, self.height = rows, call.indexed_rows
        self.data = self._all[self._own].reshape(-1)

    def replace(self, data: Values) -> None:
        self._all[self._own] = data.reshape(len(self._own), self._all.shape[1])


def _period(tensor: Stored, cols: int) -> int | None:
    """The fewest rows that lie together in memory, if such runs follow each other in order."""
    grid, layout = tensor.grid, tensor.planes[0].layout
    if grid.block.rows == WHOLE or grid.frame.pads_rows:
        return None
    if tensor.record:
        return grid.block.rows
    rows = grid.block.rows * layout.tile[ROWS]
    slowest = layout.order[0]
    leads = slowest == layout.splits[ROWS][0] and slowest.size is None and not slowest.backwards
    return rows if leads and tensor.nbytes(8 * rows, cols) == 8 * tensor.nbytes(rows, cols) else None
