"""Loads of a thread's codes, as vectors."""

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
    builder.emit(
        "load",
        words=words,
        piece=access.piece(vector_bits),
        conditions=place.inside(at.grid, at.extent, [ROWS] if columns else AXES),
        address=f"{builder.scope.pointer(at.buffer)} + {offset}",
    )
    return words
