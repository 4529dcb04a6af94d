"""Stores of records and of odd widths, whose vectors are not aligned.

Such a vector takes many narrow stores, each of which touches every sector. But a tile's part of the tensor
is a few lines of consecutive bytes: it is put together in shared memory, and copied out in aligned pieces.
Lines that may begin at any byte are shifted on the way, as lines.h describes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import gcd

from qdsl.codegen import heuristics, ir
from qdsl.codegen.addressing import Addressing, Digit
from qdsl.codegen.builder import Builder
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.index import Index, index, lesser, symbol
from qdsl.codegen.layout import LOOP, THREAD, Order
from qdsl.codegen.shared import SharedCodes
from qdsl.codegen.text import address, call
from qdsl.codegen.tiled.access import Access, digit_bits
from qdsl.codegen.tiled.cursor import Cursor, Tile
from qdsl.codegen.values import Words
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.grids import ELEMENT, ROWS, WHOLE, ceil_div


@dataclass(frozen=True)
class RecordBuffer:
    """A tile's part of a tensor, in shared memory."""

    name: str
    at: Addressing  # of any of its planes; the first digit numbers the lines, and the second runs along one
    lines: int
    line_bytes: int
    piece: int

    def put(
        self, builder: Builder, cursor: Cursor, access: Access, words: Words, conditions: list[str]
    ) -> None:
        """Writes one plane's codes."""
        at = access.at
        orders = (Order(digit_bits(at, digit), access.order.flipped) for digit in at.digits)
        strides = 8 * self.line_bytes, *(digit.stride.evaluate({}) for digit in at.digits[1:])
        start = index(at.start).evaluate({}) // 8
        plane = SharedCodes(self.name, tuple(zip(orders, strides, strict=True)), start)
        plane.write(builder, words, cursor.fragment.threads, conditions)

    def copy_out(self, builder: Builder, cursor: Cursor) -> None:
        """Stores the lines, once every plane is in them."""
        builder.emit(ir.BlankLine(), ir.Barrier())
        if self.piece >= 4:
            with self._each(builder, cursor, self.line_bytes, self.piece) as (start, shared, room, n):
                copy = ir.CopyToGlobal(f"{start} + {n}", f"{shared} + {n}", self.piece)
                builder.emit(ir.Each(1, copy, [f"{n} < {room}"]))
            return
        for part, span, step in (("middle", self.line_bytes, VECTOR_BYTES), ("ends", 2 * VECTOR_BYTES, 1)):
            with self._each(builder, cursor, span, step) as (start, shared, room, n):
                length = lesser(room, self.line_bytes)
                builder.emit(ir.Evaluate(call(f"forward_{part}", start, shared, length, n)))

    @contextmanager
    def _each(
        self, builder: Builder, cursor: Cursor, span: int, step: int
    ) -> Iterator[tuple[str, str, Index, Index]]:
        """A loop in which the threads share out the multiples of `step` below `span`, for each line.

        It gives the line's start in global and in shared memory, its bytes from there on, and the multiple.
        """
        outer, inner = self.at.digits[:2]
        cell, n = Coordinates(cursor.corner).cell(self.at.grid), symbol("n", step)
        own, number = (n // span, n % span) if self.lines > 1 else (index(0), n)
        line = outer.of(cell[outer.axis]) + own
        mapped = builder.with_slot(Coordinates((line, index(0)))).slot if self.at.mapped else None
        line = symbol(builder.fresh("line")) if mapped else line
        before, length = inner.of(cell[inner.axis]) * inner.stride // 8, outer.stride // 8
        start = f"{builder.pointer(self.at.buffer, written=True)} + {line * outer.stride // 8 + before}"
        count, stride = self.lines * span, cursor.tile.live_threads * step
        inside = [f"n < {count}", f"{line} < {cursor.slot_count if mapped else outer.size}"]
        with builder.inside(ir.unrolled(ceil_div(count, stride))):
            builder.emit(ir.let("u32", "n", THREAD * step + LOOP * stride))
            builder.emit(*([ir.let("u64", str(line), mapped)] if mapped else []))
            with builder.inside(ir.If(inside + [f"{before} < {length}"] * (before != 0))):
                yield start, address(self.name, own * self.line_bytes), length - before, number


def buffer_for(
    builder: Builder, tile: Tile, planes: Sequence[Access], staged: bool | None
) -> RecordBuffer | None:
    """A new buffer for a tensor with lines, if it is a record or a vector would take many stores."""
    main = max(planes, key=lambda access: access.weight)
    at, vector_bits = main.at, main.held(tile.fragment.registers)[1]
    stores = (at.bits << vector_bits) // 8 // max(main.piece(vector_bits), 1)
    tensor = builder.unit.buffers.tensors[at.buffer]
    is_whole = len(planes) == len(tensor.planes) and WHOLE not in (tensor.record or ())
    is_needed = tensor.record or main.overhangs or stores >= heuristics.STORES_FOR_A_RECORD_BUFFER
    pays = is_needed if staged is None else staged
    if not (pays and is_whole and all(map(_has_lines, planes))) or tile.skipped.bits or tile.odd != ELEMENT:
        return None
    outer, inner = at.digits[:2]
    lines, line_bits = _count(tile, at, outer), _count(tile, at, inner) * (inner.stride.constant or 0)
    piece = gcd(8 * at.buffer.alignment, outer.stride.multiple, line_bits) // 8
    nbytes, spare = lines * line_bits // 8, heuristics.LINE_BUFFER_BYTES - builder.shared_bytes
    has_pieces = piece >= 4 or line_bits % (8 * VECTOR_BYTES) == 0
    room = spare if main.overhangs else heuristics.RECORD_BUFFER_BYTES
    if not (has_pieces and 0 < nbytes <= room):
        return None
    name = builder.shared(builder.fresh(f"{at.buffer.key}_strip"), "u8", nbytes)
    return RecordBuffer(name, at, lines, line_bits // 8, piece)


def _has_lines(access: Access) -> bool:
    open_ended = [k for k, digit in enumerate(access.at.digits) if digit.leading]
    outer = access.at.digits[0]
    is_a_row = outer.axis == ROWS and outer.step == 1 and not outer.backwards
    has_whole_bytes = access.overhangs or not access.is_clipped
    return open_ended == [0, 1] and has_whole_bytes and (is_a_row or not access.at.mapped)


def _count(tile: Tile, at: Addressing, digit: Digit) -> int:
    """The values that a digit takes in a tile; 0 if the tile holds only part of one."""
    side = at.grid.block[digit.axis] * (digit.step.constant or 0)
    return side and tile.shape[digit.axis ^ at.grid.frame.flipped] // side
