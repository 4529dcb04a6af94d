"""Loads of a thread's codes, as vectors."""

from functools import partial

from qdsl.codegen.index import symbol
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.bits import Order
from qdsl.codegen.tiled.builder import Builder, Value
from qdsl.codegen.tiled.words import Words, byte_offset, held
from qdsl.model.grids import AXES, ROWS


def load(builder: Builder, access: Access, name: str, columns: Value | None = None) -> Words | None:
    """None where a thread's codes do not make whole bytes. A gather takes its vectors from `columns`."""
    at, cursor = access.at, builder.cursor
    order, vector_bits = held(access, cursor)
    if not access.piece(vector_bits) or (columns and order.flipped):
        return None
    order = Order(order.bits + columns.order.bits) if columns else order
    words = Words(builder.scope.names.fresh(f"{name}_words"), at.bits, order, vector_bits)
    place = cursor.place(words.vectors)
    if access.gathered and columns:
        offset = (
            access.gathered.offset((place.cell(at.grid)[ROWS], symbol(columns.at(words.vectors).text))) // 8
        )
    else:
        offset = byte_offset(access, cursor, words)
    piece, pointer = access.piece(vector_bits), builder.scope.pointer(at.buffer)
    conditions = place.inside(at.grid, at.extent, [ROWS] if columns else AXES)
    emit = partial(builder.emit, words=words, piece=piece, conditions=conditions)
    if wide := _wide_piece(words.nbytes, piece, builder.scope.unit.memory.grain(at.buffer)):
        emit("load_around", wide=wide, aligned=f"{pointer} + {offset // wide * wide}", skew=offset % wide)
    else:
        emit("load", address=f"{pointer} + {offset}")
    return words


def _wide_piece(nbytes: int, piece: int, grain: int) -> int | None:
    """For a vector that words cannot move, the size of the aligned pieces around it that are read instead."""
    wide = min(grain, 16 if nbytes >= 16 else 8 if nbytes > 8 else 4)
    return wide if piece < 4 <= wide and nbytes > 2 * piece else None
