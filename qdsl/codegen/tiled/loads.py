"""Loads of a thread's codes from global memory, as vectors."""

from collections.abc import Iterable
from dataclasses import replace
from math import gcd

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.index import symbol
from qdsl.codegen.layout import LOOP, Order
from qdsl.codegen.text import call, subscript
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.values import Value, Words
from qdsl.codegen.variant import is_per_element
from qdsl.model.grids import AXES, COLS, ROWS, Grid, round_up


def load(
    builder: Builder,
    cursor: Cursor,
    access: Access,
    name: str,
    columns: Value | None = None,
    *,
    later: list[ir.Statement] | None = None,
) -> Words | None:
    """The loaded words, or None if a thread's codes do not make whole bytes. A gather has `columns`.

    Shifting words into place waits for memory. So that other loads go first, it can be left for `later`.
    """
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
    conditions = place.in_memory(at, [ROWS] if columns else AXES)
    fetch: tuple[str, *tuple[object, ...]]
    wide: int | None
    if access.overhangs and vector_bits:
        unit = gcd(at.bits // 8 if at.bits % 8 == 0 else 1, piece, 4)
        wide = max(_widest(words.nbytes), piece)
        fetch = f"fetch_from_line<{unit}>", f"{pointer} + {offset}", *access.in_line(place)
    elif wide := _wide_piece(words.nbytes, piece, builder.unit.buffers.grain(at.buffer)):
        fetch = "fetch_pieces", f"{pointer} + {offset // wide * wide}", offset % wide
    else:
        statement = ir.Load(ir.Space.GLOBAL, words.vector, f"{pointer} + {offset}", words.nbytes, piece)
        builder.emit(words.declaration, ir.Each(words.vectors.size, statement, conditions))
        return words

    count, around = words.vectors.size, builder.fresh(f"{name}_around")
    own = subscript(around, LOOP if count > 1 else 0)
    builder.emit(
        ir.DefineArray(f"Around<{words.nbytes}, {piece}, {wide}>", around, (count,), zeroed=True),
        ir.Each(count, ir.Evaluate(call(fetch[0], own, *fetch[1:])), conditions),
    )
    shifts = words.declaration, ir.Each(count, ir.Evaluate(call("take_vector", words.vector, own)))
    if later is None:
        builder.emit(*shifts)
    else:
        later += shifts
    return words


def fill_past_the_end(builder: Builder, cursor: Cursor, grid: Grid, words: Words) -> None:
    """Replaces the vectors of zeros beyond a row's end, for which their whole warp would divide slowly."""
    inside = cursor.place(words.vectors).inside(grid, grid.shape(*builder.live), [COLS ^ grid.frame.flipped])
    if inside and not words.order.flipped:
        fill = ir.Evaluate(call("fill_with_floats", words.vector))
        builder.emit(ir.Each(words.vectors.size, fill, [f"!({' && '.join(inside)})"]))


def prefetch(builder: Builder, cursor: Cursor, reads: Iterable[Access]) -> None:
    """Asks the L2 cache for what the thread would load in a tile further down."""
    variant, (row, col) = builder.unit.variant, cursor.origin
    heavy = [a for a in reads if is_per_element(a.at.grid) and not (a.gathered or a.at.has_rows_apart)]
    if not heavy:
        return
    row_bytes = sum(variant.reach_of(a.at.grid.frame) * a.weight / 8 for a in heavy)
    rows = round_up(int(builder.target.prefetch_bytes / row_bytes) + 1, cursor.tile.shape.rows)
    ahead = replace(
        cursor, origin=(row + rows, col), bounds=(cursor.bounds[ROWS] + rows, cursor.bounds[COLS])
    )
    for access in heavy:
        words = Words("", access.at.bits, *access.held(cursor.fragment.registers))
        address = f"{builder.pointer(access.at.buffer)} + {access.byte_offset(ahead, words)}"
        conditions = ahead.place(words.vectors).in_memory(access.at)
        builder.emit(ir.Each(words.vectors.size, ir.Evaluate(call("prefetch", address)), conditions))


def _wide_piece(nbytes: int, piece: int, grain: int) -> int | None:
    """The size of the aligned pieces that are read around a vector, if it is too badly aligned for words."""
    wide = min(grain, _widest(nbytes))
    return wide if piece < 4 <= wide and nbytes > 2 * piece else None


def _widest(nbytes: int) -> int:
    return 16 if nbytes >= 16 else 8 if nbytes > 8 else 4
