"""Tiles, and where in the matrix the elements of a thread's registers lie."""

from dataclasses import dataclass, replace
from math import gcd

from qdsl.codegen import ir
from qdsl.codegen.addressing import Shape
from qdsl.codegen.builder import Builder
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.layout import LOOP, THREAD, Fragment, LinearLayout, Order
from qdsl.codegen.text import Text
from qdsl.codegen.values import Value, define
from qdsl.model.grids import AXES, ROWS, Block

TILE_ROW, TILE_COL = symbol("tile_row"), symbol("tile_col")


@dataclass(frozen=True)
class Tile:
    """The elements that a thread block holds at once, and their layout."""

    shape: Block
    fragment: Fragment
    skipped: Order  # bits of its rows that are left to other thread blocks

    def __str__(self) -> str:
        share = f"{self.shape.rows // self.skipped.size} rows from " if self.skipped.bits else ""
        threads, registers = self.fragment.threads.size, self.fragment.registers.size
        return f"{share}tiles of {self.shape}, {threads} threads of {registers} values"

    def corner(self, down: Index, across: Index | int) -> Shape:
        """The first element of the tile with these numbers."""
        parts = self.skipped.size
        row = down // parts * self.shape.rows + self.skipped.coordinate(ROWS, down % parts)
        return row, index(across) * self.shape.cols


@dataclass(frozen=True)
class Cursor:
    """A fragment of a tile at a place in the matrix."""

    tile: Tile
    corner: Shape
    bounds: Shape  # what every element's row and column are less than
    fragment: Fragment  # the tile's own, unless a conversion has changed it
    origin: Shape  # the element of the thread's first register
    slots: Value | None = None  # in a job with a row map, what it gives for each of the thread's rows
    slot_count: Index | None = None

    @classmethod
    def locate(cls, builder: Builder, tile: Tile, corner: Shape, bounds: Shape) -> "Cursor":
        """A cursor for the tile's own fragment. It defines the thread's `row` and `col`."""
        return cls(tile, corner, bounds, tile.fragment, corner).moved(builder, tile.fragment, "row", "col")

    def moved(self, builder: Builder, fragment: Fragment, *names: str) -> "Cursor":
        """A cursor for another fragment of the tile. It defines the thread's row and column under `names`."""
        origin = [self.corner[axis] + fragment.threads.coordinate(axis, THREAD) for axis in AXES]
        for axis, (name, value) in enumerate(zip(names, origin, strict=True)):
            if value != 0:
                builder.emit(ir.let("u64", name, value))
                origin[axis] = symbol(name, gcd(value.multiple, self.tile.shape[axis]))
        cursor = replace(self, fragment=fragment, origin=(origin[0], origin[1]), slots=None)
        if not (row_map := builder.unit.buffers.row_map):
            return cursor
        # The index is read before anything is stored, so that its latency hides behind that of the loads.
        rows = fragment.registers.only(lambda bit: bit.axis == ROWS)
        slots = define(
            builder, "slot", rows, lambda loop: Text(str(builder.with_slot(cursor.place(loop)).slot)), "u64"
        )
        return replace(cursor, slots=slots, slot_count=row_map.count)

    def place(self, loop: LinearLayout, number: Index | int = LOOP) -> Coordinates:
        """The element of an entry of a loop over registers."""
        row, col = (self.origin[axis] + loop.coordinate(axis, index(number)) for axis in AXES)
        slot = symbol(self.slots.at(loop).text) if self.slots and number == LOOP else None
        return Coordinates((row, col), self.bounds, slot, self.slot_count)
