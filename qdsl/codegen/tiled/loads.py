"""Loads of a thread's codes from global memory, as vectors."""

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.index import symbol
from qdsl.codegen.layout import Order
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.values import Value, Words
from qdsl.model.grids import AXES, ROWS


def load(
    builder: Builder, cursor: Cursor, access: Access, name: str, columns: Value | None = None
) -> Words | None:
    """The loaded words, or None if a thread's codes do not make whole bytes. A gather has `columns`."""
    at, (order, vector_bits) = access.at, access.held(cursor.fragment.registers)
    if not access.piece(vector_bits) or (columns and order.flipped):
        return None
    order = Order(order.bits + columns.order.bits) if columns else order
    words = Words(builder.fresh(f"{name}_words"), at.bits, order, vector_bits)
    place = cursor.place(words.vectors)
    if access.gathered and columns:
        cell = place.cell(at.grid)[ROWS], symbol(columns.at(words.vectors).text)
        offset = access.gathered.offset(cell) // 8
    else:
        offset = access.byte_offset(cursor, words)

    piece, pointer = access.piece(vector_bits), builder.pointer(at.buffer)
    statement: ir.Statement
    if wide := _wide_piece(words.nbytes, piece, builder.unit.buffers.grain(at.buffer)):
        aligned = f"{pointer} + {offset // wide * wide}"
        statement = ir.LoadAround(words.vector, aligned, offset % wide, words.nbytes, piece, wide)
    else:
        statement = ir.Load(ir.Space.GLOBAL, words.vector, f"{pointer} + {offset}", words.nbytes, piece)
    conditions = place.in_memory(at, [ROWS] if columns else AXES)
    builder.emit(words.declaration, ir.Each(words.vectors.size, statement, conditions))
    return words


def _wide_piece(nbytes: int, piece: int, grain: int) -> int | None:
    """The size of the aligned pieces that are read around a vector, if it is too badly aligned for words."""
    wide = min(grain, 16 if nbytes >= 16 else 8 if nbytes > 8 else 4)
    return wide if piece < 4 <= wide and nbytes > 2 * piece else None
