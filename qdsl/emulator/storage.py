"""Grids of codes to bytes and back: bit streams, layouts, planes and records."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import prod

import numpy as np

from qdsl.emulator.arrays import Values, resize, unsigned
from qdsl.model.grids import Block, ceil_div
from qdsl.model.layouts import Layout
from qdsl.model.storage import Plane, Stored, extent

Shape = tuple[int, int]


def to_stream(codes: Values, bits: int) -> Values:
    """The low bits of each row of codes, as a little-endian stream padded to a whole byte."""
    if bits == 8 * unsigned(bits).itemsize:
        return np.ascontiguousarray(codes, unsigned(bits)).view(np.uint8)
    digits = np.stack([(codes >> bit & 1).astype(np.uint8) for bit in range(bits)], axis=-1)
    return np.packbits(digits.reshape(len(codes), codes.shape[1] * bits), axis=1, bitorder="little")


def from_stream(data: Values, bits: int, count: int) -> Values:
    """The first `count` codes of each row of bytes."""
    holder = unsigned(bits)
    if bits == 8 * holder.itemsize:
        return np.ascontiguousarray(data[:, : count * holder.itemsize]).view(holder)
    digits = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
    codes = np.zeros((len(data), count), holder)
    for bit in range(bits):
        codes |= digits[:, bit::bits].astype(holder) << bit
    return codes


class _Arrangement:
    """A layout's axes, sized for one shape of grid. Arrays have one more axis in front, for many grids."""

    def __init__(self, layout: Layout, shape: Shape) -> None:
        sizes = {
            axis.name: axis.size or ceil_div(size, tile)
            for split, size, tile in zip(layout.splits, shape, layout.tile, strict=True)
            for axis in split
        }
        self.shape = shape
        self.padded = [prod(sizes[axis.name] for axis in split) for split in layout.splits]
        self.split = list(sizes.values())
        self.in_memory = [sizes[axis.name] for axis in layout.order]
        self.order = [0, *(1 + list(sizes).index(axis.name) for axis in layout.order)]
        self.backwards = tuple(1 + i for i, axis in enumerate(layout.order) if axis.backwards)
        self.streams, self.length = shape if layout.rows_start_on_bytes else (1, prod(self.padded))

    def pack(self, grids: Values, bits: int, fills_rows: bool) -> Values:
        """The grids' bytes, a row for each."""
        count = len(grids)
        if fills_rows and grids.size:
            grids = np.pad(grids, ((0, 0), (0, 0), (0, self.padded[1] - grids.shape[2])), "edge")
        split = resize(grids, (count, *self.padded)).reshape(count, *self.split)
        ordered = np.flip(split.transpose(self.order), self.backwards)
        data = to_stream(ordered.reshape(count * self.streams, self.length), bits)
        return data.reshape(count, self.streams * data.shape[1])

    def unpack(self, data: Values, bits: int) -> Values:
        count = len(data)
        streams = data.reshape(count * self.streams, ceil_div(self.length * bits, 8))
        ordered = from_stream(streams, bits, self.length).reshape(count, *self.in_memory)
        split = np.flip(ordered, self.backwards).transpose(np.argsort(self.order))
        return resize(split.reshape(count, *self.padded), (count, *self.shape))


def pack(tensor: Stored, fields: Sequence[Values], rows: int, cols: int, fills_rows: bool = False) -> Values:
    """A tensor's bytes, from the codes of each plane's field. Cells that the codes lack are padding.

    With `fills_rows`, the padding after each row repeats its last code.
    """
    grids = (
        resize(codes, plane.grid.shape(rows, cols))[None]
        for plane, codes in zip(tensor.planes, fields, strict=True)
    )
    return _pack(tensor, list(grids), None, (rows, cols), fills_rows)[0]


def _pack(
    tensor: Stored, fields: Sequence[Values], within: Block | None, size: Shape, fills_rows: bool
) -> Values:
    """A row of bytes for each block of the record around a tensor, from each plane's grid in each block."""
    count, (down, across) = len(fields[0]), extent(tensor.grid, within, *size)
    if not tensor.record:
        (plane,), (codes,) = tensor.planes, fields
        return _Arrangement(plane.layout, (down, across)).pack(codes >> plane.low, plane.bits, fills_rows)

    def by_block(plane: Plane, codes: Values) -> Values:
        height, width = extent(plane.grid, tensor.record, *size)
        cut = resize(codes, (count, down * height, across * width)).reshape(
            count, down, height, across, width
        )
        return cut.swapaxes(2, 3).reshape(count * down * across, height, width)

    blocks = map(by_block, tensor.planes, fields)
    parts = [
        _pack(m, list(islice(blocks, len(m.planes))), tensor.record, size, fills_rows) for m in tensor.members
    ]
    return np.concatenate(parts, axis=1).reshape(count, tensor.nbytes(*size, within))


def unpack(tensor: Stored, data: Values, rows: int, cols: int) -> list[tuple[Plane, Values]]:
    """Each plane's grid, with its bits where they lie in its field's codes."""
    return [
        (plane, grid.astype(unsigned(plane.type.bits)) << plane.low & (1 << plane.type.bits) - 1)
        for plane, (grid,) in zip(tensor.planes, _unpack(tensor, data[None], None, (rows, cols)), strict=True)
    ]


def _unpack(tensor: Stored, data: Values, within: Block | None, size: Shape) -> Iterator[Values]:
    """The inverse of `_pack`."""
    count, (down, across) = len(data), extent(tensor.grid, within, *size)
    if not tensor.record:
        yield _Arrangement(tensor.planes[0].layout, (down, across)).unpack(data, tensor.planes[0].bits)
        return
    sizes = tensor.member_bytes(*size)
    parts = np.split(data.reshape(count * down * across, sum(sizes)), np.cumsum(sizes)[:-1], axis=1)
    for member, part in zip(tensor.members, parts, strict=True):
        for blocks in _unpack(member, part, tensor.record, size):
            _, height, width = blocks.shape
            joined = blocks.reshape(count, down, across, height, width).swapaxes(2, 3)
            yield joined.reshape(count, down * height, across * width)
