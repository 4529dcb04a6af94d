"""A case as the call and the bytes that the emulator and the kernels take."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.random import Generator

from qdsl import emulator
from qdsl.emulator.arrays import Values, resize
from qdsl.emulator.storage import pack, to_stream
from qdsl.model.calls import COUNTS, OFFSETS, SEED, VECTOR_BYTES, Call, OuterRows, Stacking, Strides
from qdsl.model.graph import Input
from qdsl.model.grids import round_up
from qdsl.model.numbers import Integer, Number
from qdsl.model.storage import Stored
from qdsl.verify.cases import Case, Indexing, Matrix, Memory, indexed_rows

Buffers = dict[str, Any]

# Outputs start out as this byte, so that what a kernel leaves unwritten shows.
POISON = 0xA5
# What no kernel may use is huge as a number, so that it wins a maximum if it is read.
_UNUSED = 0x7B


def lay_out(case: Case) -> tuple[Call, Buffers]:
    """The case's call and its buffers, with the outputs poisoned."""
    job, setup, random = case.launched, case.setup, np.random.default_rng(case.seed)
    strides: dict[str, Strides] = {}
    alignment: dict[str, int] = {}
    call = Call(
        setup.rows, setup.cols, strides, alignment, setup.stacking, len(case.matrices), setup.seed_by_value
    )
    call = replace(call, tables={name: case.shared[name].shape for name in job.tables})
    buffers: Buffers = {}

    def place(name: str, data: Values, word: int, misaligned: bool) -> None:
        if misaligned and data.size:
            alignment[name] = word
        buffers[name] = at_address(data, alignment.get(name, 0))

    reads, writes = setup.misaligned
    if job.index:
        call = replace(call, indexed_rows=indexed_rows(job, setup))
        entries, size = _entries(call, job.index.type, random), job.index.type.bits // 8
        place(job.index.name, entries.view(np.uint8), size, reads)
    for name, node in job.inputs.items():
        if node.type:
            values = _stacked(case, node)
            values = _scattered(values, entries, call) if node.indexed else values
            data, strides[name] = _strided(case, node, codes_of(node.type, values))
            place(name, data, node.type.bits // 8, reads)
        else:
            buffers[name] = float(case.shared[name])
    for name, tensor in job.sources.items():
        is_cache = setup.indexing is Indexing.SLOTS
        parts = (
            [_cache(tensor, call, random)] if is_cache else [_packed(case, tensor, m) for m in case.matrices]
        )
        place(name, resize(np.concatenate(parts), (call.nbytes(tensor),), _UNUSED), 1, reads)
    for name, array in job.arrays.items():
        place(name, to_stream(case.shared[name].reshape(1, -1), array.type.bits)[0], 1, reads)
    for name, table in job.tables.items():
        place(
            name, to_stream(case.shared[name].reshape(1, -1), table.type.bits)[0], table.type.bits // 8, reads
        )
    for tensor in (output.tensor for output in job.outputs if output.tensor.name not in job.sources):
        place(tensor.name, np.full(call.nbytes(tensor), POISON, np.uint8), 1, writes)
    if job.needs_seed:
        buffers[SEED] = case.seed if setup.seed_by_value else np.array([case.seed], np.uint64).view(np.uint8)
    return call, buffers | _group_sizes(case)


def at_address(data: Values, remainder: int) -> Values:
    """A copy of bytes whose address leaves this remainder by VECTOR_BYTES."""
    room = np.empty(data.size + VECTOR_BYTES, np.uint8)
    placed = room[(remainder - room.ctypes.data) % VECTOR_BYTES :][: data.size]
    placed[:] = data
    return placed


def codes_of(type: Number, values: Values) -> Values:
    """The bits of an input's values. Unlike a stored field, an input keeps the sign of a NaN."""
    codes = emulator.encode(type, values)
    if isinstance(type, Integer):
        return codes
    signed: Values = codes | np.signbit(values).astype(codes.dtype) << type.bits - 1
    return signed


def _entries(call: Call, type: Number, random: Generator) -> Values:
    """An index that names no row twice. About one entry in eight is out of range."""
    top = 2 ** (type.bits - 1) - 1
    beyond = random.choice([-1, -1, call.indexed_rows, -top, top, min(top, 2**32)], call.all_rows)
    entries = np.where(
        random.random(call.all_rows) < 1 / 8, beyond, random.permutation(call.indexed_rows)[: call.all_rows]
    )
    return entries.astype(f"i{type.bits // 8}")


def _scattered(values: Values, entries: Values, call: Call) -> Values:
    """One matrix that has each row of the matrices where its entry says, and huge values in the others."""
    whole, exists = (
        np.full((call.indexed_rows, call.cols), 6e4, np.float32),
        (entries >= 0) & (entries < call.indexed_rows),
    )
    whole[entries[exists]] = values.reshape(len(entries), call.cols)[exists]
    return whole[None]


def _cache(tensor: Stored, call: Call, random: Generator) -> Values:
    """A tensor that a write reads, with moderate values in all of its fields."""
    shapes = (plane.grid.shape(call.indexed_rows, call.cols) for plane in tensor.planes)
    codes = [
        emulator.encode(p.type, 2 ** random.uniform(-3, 3, n))
        for p, n in zip(tensor.planes, shapes, strict=True)
    ]
    return pack(tensor, codes, call.indexed_rows, call.cols)


def _stacked(case: Case, node: Input) -> Values:
    """An input's grids, one behind another, with huge values in the rows that no matrix has."""
    setup, axis = case.setup, node.grid.frame.row_axis
    grids = [matrix.grids[node.name] for matrix in case.matrices]
    shape = list(node.grid.shape(setup.rows, setup.cols))
    if _joins_rows(case, node):
        # Padding rows of the last matrix may reach past the end of `x`.
        shape[axis] += node.grid.shape(1, setup.cols)[axis] - 1
        ends = zip(grids, case.matrices, strict=True)
        grids = [np.concatenate([grid.take(range(matrix.rows), axis) for grid, matrix in ends], axis)]
    return np.stack([resize(grid, tuple(shape), 6e4) for grid in grids])


def _joins_rows(case: Case, node: Input) -> bool:
    return case.setup.stacking is Stacking.OFFSETS and node.grid.block[node.grid.frame.row_axis] == 1


def _strided(case: Case, node: Input, codes: Values) -> tuple[Values, Strides]:
    _, rows, cols = codes.shape
    has_rows = rows > 1 and cols and not node.grid.frame.flipped
    if case.setup.memory is Memory.UNFOLDED and case.setup.stacking is Stacking.SINGLE and has_rows:
        return _unfolded(codes[0], levels=1 + case.seed % 2)
    repeated = case.setup.memory is Memory.REPEATED and node.name != "x"
    row, col = {
        Memory.TRANSPOSED: (1, rows),
        Memory.SLICED: (round_up(cols + 1, VECTOR_BYTES), 1),
        Memory.RAGGED: (cols + 1, 1),
        Memory.STEPPED: (2 * cols, 2),
    }.get(case.setup.memory, (0 if repeated else cols, 1))
    apart = case.setup.stacking is not Stacking.SINGLE and not (_joins_rows(case, node) or node.indexed)
    # As in a call from torch, an axis of one value has stride 0.
    strides = Strides(max(rows * row, cols * col) * apart, row * (rows != 1), col * (cols != 1))
    last = sum((size - 1) * stride for size, stride in zip(codes.shape, strides[:3], strict=True))
    data = np.full((last + 1) * codes.itemsize if codes.size else 0, _UNUSED, np.uint8)
    if codes.size:
        np.ndarray(codes.shape, codes.dtype, data, 0, [s * codes.itemsize for s in strides[:3]])[:] = codes
    return data, strides


def _unfolded(codes: Values, levels: int) -> tuple[Values, Strides]:
    """Rows in runs of three with a gap after each, and perhaps those in pairs with another."""
    rows, cols = codes.shape
    outer = OuterRows(3, 4 * cols), OuterRows(2, 9 * cols)
    strides = Strides(0, cols, int(cols != 1), outer[:levels])
    places = strides.of_row(np.arange(rows))[:, None] + np.arange(cols)
    data = np.full((places.max() + 1) * codes.itemsize, _UNUSED, np.uint8)
    data.view(codes.dtype)[places] = codes
    return data, strides


def _packed(case: Case, tensor: Stored, matrix: Matrix) -> Values:
    """A stored tensor's bytes, with rubbish in the padding, as in tensors from elsewhere."""
    codes = [matrix.grids[plane.field].astype(np.uint32) for plane in tensor.planes]
    ones = [np.full_like(grid, 0xFFFFFFFF) for grid in codes]
    data, live = (pack(tensor, grids, case.room(matrix), case.setup.cols) for grids in (codes, ones))
    rubbish: Values = data | _UNUSED & ~live
    return rubbish


def _group_sizes(case: Case) -> Buffers:
    """The counts or offsets. With an odd seed, those at an end of their range pass it, to be clamped."""
    stacking, rows = case.setup.stacking, [matrix.rows for matrix in case.matrices]
    if stacking not in (Stacking.COUNTS, Stacking.OFFSETS):
        return {}
    sizes = np.array(rows if stacking is Stacking.COUNTS else list(accumulate(rows)), np.int32)
    beyond = np.sign((sizes == case.setup.rows) * 1 - (np.array(rows) == 0)) * (case.seed % 2) * 7
    name = COUNTS if stacking is Stacking.COUNTS else OFFSETS
    return {name: (sizes + beyond).astype(np.int32).view(np.uint8)}
