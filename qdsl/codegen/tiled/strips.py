"""Stores of records and of odd widths, whose vectors are not aligned.

Such a vector takes many narrow stores, each of which touches every sector. But a tile's part of the tensor
is a few lines of consecutive bytes: it is put together in shared memory, and copied out in aligned pieces.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

from qdsl.codegen.addressing import Addressing, Digit
from qdsl.codegen.index import index, symbol
from qdsl.codegen.places import Place
from qdsl.codegen.tiled.access import Access, analyse
from qdsl.codegen.tiled.bits import THREAD
from qdsl.codegen.tiled.builder import SHARED_BYTES, Builder, Cursor
from qdsl.codegen.tiled.words import Words, byte_offset, held
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.grids import AXES, WHOLE, ceil_div

_MANY_STORES = 3


@dataclass(frozen=True)
class Strip:
    name: str
    at: Addressing  # of any of its planes; the first digit numbers the lines, and the second runs along one
    lines: int
    line_bytes: int
    piece: int

    def put(
        self, builder: Builder, access: Access, cursor: Cursor, words: Words, conditions: list[str]
    ) -> None:
        (outer, *rest), buffer = access.at.digits, replace(self.at.buffer, alignment=VECTOR_BYTES)
        digits = replace(outer, stride=index(8 * self.line_bytes)), *rest
        local = analyse(replace(access.at, buffer=buffer, digits=digits), written=True)
        row, col = (cursor.fragment.threads.coordinate(axis, THREAD) for axis in AXES)
        offset = byte_offset(local, replace(cursor, origin=(row, col)), words)
        piece = local.piece(words.vector_bits)
        builder.emit(
            "put", words=words, piece=piece, conditions=conditions, address=f"{self.name} + {offset}"
        )

    def copy_out(self, builder: Builder) -> None:
        outer, inner = self.at.digits[:2]
        cell, n = Place(builder.corner).cell(self.at.grid), symbol("n", self.piece)
        line = outer.of(cell[outer.axis]) + (n // self.line_bytes if self.lines > 1 else 0)
        byte = inner.of(cell[inner.axis]) * inner.stride // 8 + (n % self.line_bytes if self.lines > 1 else n)
        nbytes, stride = self.lines * self.line_bytes, builder.tile.fragment.threads.size * self.piece
        pointer = builder.scope.pointer(self.at.buffer, written=True)
        builder.emit(
            "copy_strip",
            strip=self,
            turns=ceil_div(nbytes, stride),
            stride=stride,
            conditions=[f"n < {nbytes}", f"{line} < {outer.size}", f"{byte} < {outer.stride // 8}"],
            address=f"{pointer} + {line * outer.stride // 8 + byte}",
        )


def begin(builder: Builder, planes: Sequence[Access], staged: bool | None) -> Strip | None:
    """A strip for a tensor with lines, if it is a record or a vector would take many stores."""
    main = max(planes, key=lambda access: access.weight)
    at, vector_bits = main.at, held(main, builder.cursor)[1]
    stores = (at.bits << vector_bits) // 8 // max(main.piece(vector_bits), 1)
    tensor = builder.scope.unit.memory.tensors[at.buffer]
    is_whole = len(planes) == len(tensor.planes) and WHOLE not in (tensor.record or ())
    pays = (tensor.record or stores >= _MANY_STORES) if staged is None else staged
    if not (pays and is_whole and all(map(_has_lines, planes))) or builder.tile.skipped.bits:
        return None
    outer, inner = at.digits[:2]
    lines, line_bits = _count(builder, at, outer), _count(builder, at, inner) * (inner.stride.constant or 0)
    piece = gcd(8 * at.buffer.alignment, outer.stride.multiple, line_bits) // 8
    nbytes = lines * line_bits // 8
    if piece < 4 or not 0 < nbytes <= SHARED_BYTES // 2:
        return None
    strip = Strip(builder.share(f"{at.buffer.key}_strip", nbytes), at, lines, line_bits // 8, piece)
    builder.emit("strip", name=strip.name, nbytes=nbytes)
    return strip


def _has_lines(access: Access) -> bool:
    open_ended = [k for k, digit in enumerate(access.at.digits) if digit.leading]
    return open_ended == [0, 1] and not access.is_clipped


def _count(builder: Builder, at: Addressing, digit: Digit) -> int:
    """The values that a digit takes in a tile; 0 if the tile holds only part of one."""
    side = at.grid.block[digit.axis] * (digit.step.constant or 0)
    return side and builder.tile.shape[digit.axis ^ at.grid.frame.flipped] // side
