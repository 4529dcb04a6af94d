"""Tiles, and where in the matrix the elements of a thread's registers lie."""

from dataclasses import dataclass, replace
from math import gcd

from qdsl.codegen import ir
from qdsl.codegen.addressing import Shape
from qdsl.codegen.builder import Builder
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.layout import LOOP, THREAD, Fragment, LinearLayout, Order, bits_for, ceil_pow2
from qdsl.codegen.text import Text
from qdsl.codegen.values import Value, define
from qdsl.model.grids import AXES, COLS, ELEMENT, ROWS, Block

TILE_ROW, TILE_COL = symbol("tile_row"), symbol("tile_col")


@dataclass(frozen=True)
class Tile:
    """The elements that a thread block holds at once, and their layout."""

    shape: Block
    fragment: Fragment
    skipped: Order  # bits of its rows that are left to other thread blocks
    odd: Block = ELEMENT  # sides that are not powers of two, each run of which the fragment pads to one
    live_cols: int | None = None  # if it holds whole rows, the most columns that they have, padding included
    idle_threads: int = 0  # the last ones, which lie beyond those and are not launched

    @property
    def live_threads(self) -> int:
        return self.fragment.threads.size - self.idle_threads

    def __str__(self) -> str:
        share = f"{self.shape.rows // self.skipped.size} rows from " if self.skipped.bits else ""
        threads, registers = self.live_threads, self.fragment.registers.size
        shape = Block(self.shape.rows, min(self.live_cols or self.shape.cols, self.shape.cols))
        runs = " and ".join(f"{side} as {ceil_pow2(side)}" for side in self.odd if side > 1)
        tiles = f"{share}tiles of {shape}{runs and f' that hold each {runs}'}"
        return f"{tiles}, {threads} threads of {registers} values"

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
    in_run: Shape = (index(0), index(0))  # the part of `origin` that lies in a run of an odd side

    @classmethod
    def locate(cls, builder: Builder, tile: Tile, corner: Shape, bounds: Shape) -> "Cursor":
        """A cursor for the tile's own fragment. It defines the thread's `row` and `col`."""
        return cls(tile, corner, bounds, tile.fragment, corner).moved(builder, tile.fragment, "row", "col")

    def moved(self, builder: Builder, fragment: Fragment, *names: str) -> "Cursor":
        """A cursor for another fragment of the tile. It defines the thread's row and column under `names`."""

        def named(name: str, value: Index, period: int) -> Index:
            if value == 0:
                return value
            builder.emit(ir.let("u64", name, value))
            return symbol(name, gcd(value.multiple, period))

        origin, in_run = [], []
        for axis, (name, odd) in enumerate(zip(names, self.tile.odd, strict=True)):
            runs, place = self._split(fragment.threads, axis, THREAD)
            of_runs, of_place = (
                (name, "") if odd == 1 else map(builder.fresh, (f"{name}_run", f"{name}_in_run"))
            )
            runs = named(of_runs, self.corner[axis] // odd + runs, self.tile.shape[axis] // odd)
            in_run.append(named(of_place, place, ceil_pow2(odd)))
            origin.append(runs * odd + in_run[axis])
        cursor = replace(
            self, fragment=fragment, origin=(origin[0], origin[1]), slots=None, in_run=(in_run[0], in_run[1])
        )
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
        odd, steps = self.tile.odd, [self._split(loop, axis, index(number)) for axis in AXES]
        row, col = (self.origin[axis] + runs * odd[axis] + place for axis, (runs, place) in enumerate(steps))
        in_run = self.in_run[ROWS] + steps[ROWS][1], self.in_run[COLS] + steps[COLS][1]
        slot = symbol(self.slots.at(loop).text) if self.slots and number == LOOP else None
        return Coordinates(
            (row, col), self.bounds, slot, self.slot_count, odd, in_run, self._live(loop, index(number))
        )

    def _live(self, loop: LinearLayout, number: Index) -> tuple[str, ...]:
        """A condition that rules out the registers beyond every row. Unrolled, it is a constant."""
        last, most = sum(1 << bit.level for bit in loop.bits if bit.axis == COLS), self.tile.live_cols
        reaches = most is not None and self.tile.odd.cols == 1 and last >= most
        return (f"{loop.coordinate(COLS, number)} < {most}",) if reaches else ()

    def _split(self, layout: LinearLayout, axis: int, number: Index) -> tuple[Index, Index]:
        """What an entry adds to the number of a run of the odd side, and to the place in that run."""
        low = bits_for(self.tile.odd[axis])
        return layout.coordinate(axis, number, range(low, 64)), layout.coordinate(axis, number, range(low))
