"""Runs a job on buffers of bytes, as a kernel does: finds the matrices, reads them and stores the results."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from qdsl.emulator import rows
from qdsl.emulator.arrays import Values, resize, unsigned
from qdsl.emulator.nodes import evaluate
from qdsl.emulator.numbers import decode
from qdsl.emulator.rounding import seed_of_matrix
from qdsl.emulator.storage import from_stream, pack, unpack
from qdsl.model.calls import COUNTS, OFFSETS, ROW_INDEX, SEED, Call, Stacking
from qdsl.model.graph import Input
from qdsl.model.grids import WHOLE, Block
from qdsl.model.jobs import Job, fitted
from qdsl.model.storage import Array

# Flat uint8 arrays, and numbers for what is passed by value.
Buffers = Mapping[str, Any]


class _Matrix(NamedTuple):
    """One matrix of a batch, or one group of rows."""

    number: int
    rows: int
    room: int  # the rows that its storage is laid out for
    first_row: int = 0
    chosen: Values | None = None  # for each of its rows, that of the indexed buffers


def run(job: Job, call: Call, buffers: Buffers) -> None:
    """Runs a job. The outputs are written after all is read, so they may overlap the inputs."""
    job = fitted(job, call)
    shared = {name: _read_array(array, buffers[name]) for name, array in job.arrays.items()}
    shared |= {name: _read_table(table, call, buffers[name]) for name, table in job.tables.items()}
    seed = _read_seed(call, buffers[SEED]) if job.needs_seed else 0
    unread = {name: buffers[name] for name in job.sources}
    written = {output.tensor: [np.empty(0, np.uint8)] for output in job.outputs if not output.tensor.indexed}
    in_caches = []
    chosen = rows.chosen_rows(job.index, call, buffers[job.index.name]) if job.index else None
    for matrix in _matrices(call, buffers):
        if chosen is not None:
            first = matrix.first_row if call.stacking is Stacking.OFFSETS else matrix.number * call.rows
            matrix = matrix._replace(chosen=chosen[first : first + matrix.rows])
            shared[ROW_INDEX] = chosen[first : first + matrix.rows] != rows.NO_ROW
        inputs = {name: _read_input(node, call, matrix, buffers[name]) for name, node in job.inputs.items()}
        inputs[SEED] = seed_of_matrix(seed, matrix.number)
        fields = _read_fields(job, call, matrix, unread)
        roots = iter(evaluate(job.roots, matrix.rows, call.cols, shared | inputs | fields))
        for output in job.outputs:
            codes = [next(roots) for _ in output.codes]
            if output.tensor.indexed:
                in_caches.append((output, [np.array(grid) for grid in codes]))
            else:
                written[output.tensor].append(pack(output.tensor, codes, matrix.room, call.cols))
    for output, codes in in_caches:
        assert chosen is not None
        rows.write(output, codes, buffers[output.tensor.name], chosen, call)
    for tensor, parts in written.items():
        size = call.nbytes(tensor)
        buffers[tensor.name][:size] = resize(np.concatenate(parts), (size,))


def _matrices(call: Call, buffers: Buffers) -> Iterator[_Matrix]:
    def integers(name: str) -> list[int]:
        return list(map(int, buffers[name][: 4 * call.matrices].view(np.int32)))

    match call.stacking:
        case Stacking.SINGLE | Stacking.BATCH:
            yield from (_Matrix(number, call.rows, call.rows) for number in range(call.matrices))
        case Stacking.COUNTS:
            for number, count in enumerate(integers(COUNTS)):
                yield _Matrix(number, min(max(count, 0), call.rows), call.rows)
        case Stacking.OFFSETS:
            start = 0
            for number, offset in enumerate(integers(OFFSETS)):
                height = min(max(offset, start), call.rows) - start
                yield _Matrix(number, height, height, start)
                start += height


def _read_seed(call: Call, buffer: Any) -> int:
    return int(buffer if call.seed_by_value else buffer[:8].view(np.int64)[0])


def _read_input(node: Input, call: Call, matrix: _Matrix, buffer: Any) -> Any:
    if node.type is None:
        return buffer
    shape = node.grid.shape(matrix.rows, call.cols)
    if not prod(shape):
        return np.zeros(shape, np.float32)
    if node.indexed and matrix.chosen is not None:
        whole = _Matrix(0, call.indexed_rows, call.indexed_rows)
        codes = (
            _strided(node, call, whole, buffer) if call.indexed_rows else np.zeros((0, shape[1]), np.uint32)
        )
        return decode(
            node.type, rows.taken(np.broadcast_to(codes, (call.indexed_rows, shape[1])), matrix.chosen)
        )
    return decode(node.type, _strided(node, call, matrix, buffer))


def _strided(node: Input, call: Call, matrix: _Matrix, buffer: Values) -> Values:
    """An input's codes. An axis of stride 0 has one."""
    assert node.type
    shape, own = node.grid.shape(matrix.rows, call.cols), call.strides[node.name]
    start, strides = matrix.number * own.matrix, (own.row, own.col)
    axis = node.grid.frame.row_axis
    if node.grid.block[axis] == 1:
        start += matrix.first_row * strides[axis]
    word = unsigned(node.type.bits)
    if own.outer:
        places = own.of_row(np.arange(shape[0]))[:, None] + np.arange(shape[1]) * own.col
        return np.take(np.ndarray(places.max() + 1, word, buffer), places)
    stored = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    codes: Values = np.ndarray(
        stored, word, buffer, start * word.itemsize, [stride * word.itemsize for stride in strides]
    )
    return codes


def _read_array(array: Array, buffer: Values) -> Values:
    return decode(array.type, from_stream(buffer[None], array.type.bits, prod(array.shape)))


def _read_table(table: Array, call: Call, buffer: Values) -> Values:
    shape = call.tables[table.name]
    return _read_array(replace(table, shape=shape), buffer).reshape(shape)


def _read_fields(job: Job, call: Call, matrix: _Matrix, unread: dict[str, Values]) -> dict[str, Values]:
    """The codes of the stored fields, from the bytes at the front of `unread`, which are then dropped."""
    fields: dict[str, Values] = {}
    for name, tensor in job.sources.items():
        if tensor.indexed and matrix.chosen is not None:
            planes = rows.read(tensor, unread[name], matrix.chosen, call)
        else:
            data, unread[name] = np.split(unread[name], [tensor.nbytes(matrix.room, call.cols)])
            planes = unpack(tensor, data, matrix.room, call.cols)
        for plane, codes in planes:
            block = plane.grid.block
            by_row = tensor.indexed and block.rows != WHOLE
            own = resize(
                codes, plane.grid.per(Block(1, block.cols) if by_row else block).shape(matrix.rows, call.cols)
            )
            fields[plane.field] = own | fields.get(plane.field, 0)
    return fields
