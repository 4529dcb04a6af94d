"""Grids of codes to bytes and back: bit streams, layouts, planes and records."""

from collections.abc import Sequence
from math import prod

import numpy as np

from qdsl.emulator.arrays import Values, resize, unsigned
from qdsl.model.grids import ceil_div
from qdsl.model.layouts import Layout
from qdsl.model.storage import Plane, Stored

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

    def pack(self, grids: Values, bits: int) -> Values:
        """The grids' bytes, a row for each."""
        count = len(grids)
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


def _records(tensor: Stored, rows: int, cols: int) -> Shape:
    """How many records lie down and across. A tensor that is not made of records is like one of them."""
    return tensor.grid.shape(rows, cols) if tensor.record else (1, 1)


def pack(tensor: Stored, fields: Sequence[Values], rows: int, cols: int) -> Values:
    """A tensor's bytes, from the codes of each plane's field. Cells that the codes lack are padding."""
    down, across = _records(tensor, rows, cols)
    parts = []
    for plane, codes in zip(tensor.planes, fields, strict=True):
        height, width = extent = tensor.extent(plane, rows, cols)
        cut = resize(codes, (down * height, across * width)).reshape(down, height, across, width)
        grids = cut.swapaxes(1, 2).reshape(down * across, height, width)
        parts.append(_Arrangement(plane.layout, extent).pack(grids >> plane.low, plane.bits))
    return np.concatenate(parts, axis=1).reshape(-1)


def unpack(tensor: Stored, data: Values, rows: int, cols: int) -> list[tuple[Plane, Values]]:
    """Each plane's grid, with its bits where they lie in its field's codes."""
    down, across = _records(tensor, rows, cols)
    sizes = tensor.plane_bytes(rows, cols)
    parts = np.split(data.reshape(down * across, sum(sizes)), np.cumsum(sizes)[:-1], axis=1)
    planes = []
    for plane, part in zip(tensor.planes, parts, strict=True):
        height, width = extent = tensor.extent(plane, rows, cols)
        grids = _Arrangement(plane.layout, extent).unpack(part, plane.bits)
        joined = grids.reshape(down, across, height, width).swapaxes(1, 2)
        codes = joined.reshape(down * height, across * width).astype(unsigned(plane.type.bits))
        planes.append((plane, codes << plane.low & (1 << plane.type.bits) - 1))
    return planes
