"""The stored tensors of a format: its fields, as planes and records rearrange them."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from qdsl.lang.diagnostics import Problem, Span, suggest
from qdsl.model.grids import AXES, COLS, TENSOR, WHOLE, Block
from qdsl.model.layouts import LINEAR, Layout
from qdsl.model.storage import Plane, Stored


class Tensors:
    """The stored tensors of one format or stage."""

    def __init__(self) -> None:
        self.stored: dict[str, Stored] = {}
        self._fields: dict[str, Plane] = {}
        self._sliced: dict[str, tuple[Span, set[int]]] = {}
        self._records: dict[str, str] = {}  # the record that each member is in

    def add_field(self, at: Span, whole: Plane) -> None:
        self._fields[at.text] = whole
        self.stored[at.text] = Stored(at.text, (whole,))

    def add_plane(self, at: Span, field: Span, low: int, high: int, layout: Layout) -> Stored:
        whole = self._fields.get(field.text)
        if not whole:
            hint = suggest(field.text, self._fields, "a plane holds bits of an earlier field")
            raise Problem(field, f"'{field.text}' is not a field", hint)
        self._check_free(field)
        _, taken = self._sliced.setdefault(field.text, (at, set()))
        twice = taken.intersection(range(low, high))
        taken.update(range(low, high))
        if twice:
            message = f"bit {min(twice)} of '{field.text}' is already in a plane"
            raise Problem(at, message, "a field's planes hold each of its bits once")
        if whole.layout != LINEAR:
            message = f"'{field.text}' has a layout, but its planes are stored in its place"
            raise Problem(field, message, f"move 'in {whole.layout}' to the planes")
        self.stored.pop(field.text, None)
        self.stored[at.text] = Stored(at.text, (replace(whole, layout=layout, low=low, bits=high - low),))
        return self.stored[at.text]

    def add_record(self, at: Span, block: Block, members: list[Span]) -> Stored:
        planes = tuple(self._take(member, at.text, block) for member in members)
        self.stored[at.text] = Stored(at.text, planes, block)
        return self.stored[at.text]

    def _take(self, member: Span, record: str, block: Block) -> Plane:
        self._check_free(member)
        if member.text in self._sliced:
            raise Problem(member, f"'{member.text}' is stored as planes", "list the planes instead")
        tensor = self.stored.get(member.text)
        if not tensor or tensor.record:
            hint = suggest(member.text, self.stored, "a record lists earlier fields and planes")
            raise Problem(member, f"'{member.text}' is not a field or a plane", hint)
        _check_member(member, tensor.planes[0], block)
        self._records[member.text] = record
        return self.stored.pop(member.text).planes[0]

    def _check_free(self, at: Span) -> None:
        if at.text in self._records:
            message = f"'{at.text}' is already in the record '{self._records[at.text]}'"
            raise Problem(at, message, "each bit is stored once")

    def missing_bits(self) -> Iterator[Problem]:
        for field, (at, taken) in self._sliced.items():
            if missing := set(range(self._fields[field].bits)) - taken:
                message = f"no plane holds bit {min(missing)} of '{field}'"
                yield Problem(at, message, "a field's planes hold each of its bits once")


def check_words(at: Span, layout: Layout, bits: int) -> None:
    """Refuses a layout whose last dimension has a fixed size that is not whole words."""
    sizes = [axis.size or 0 for axis in layout.shown[-1]]
    if layout.word and prod(sizes) * bits % layout.word.bits:
        message = f"the last dimension of '{layout}' holds {prod(sizes) * bits} bits of this field"
        raise Problem(at, message, f"'as {layout.word}' needs a multiple of {layout.word.bits}")


def _check_member(at: Span, plane: Plane, block: Block) -> None:
    """Refuses a record's member unless laying out one block alone is the same as cutting it from all."""
    own, layout = plane.grid.block, plane.layout
    if own.coarsest(block) != block:
        message = f"'{at.text}' is per {own}, which does not fit in the record's {block} block"
        raise Problem(at, message, "leave it out of the record")
    cells = plane.grid.cells(block)
    if not _keeps_together(layout, block, cells):
        message = f"the layout '{layout}' does not keep each {block} block of '{at.text}' together"
        raise Problem(at, message, "a block must be whole tiles, with the axes inside it placed last")
    ends_on_byte = block == TENSOR or (layout.rows_start_on_bytes and block[COLS] == WHOLE)
    bits = plane.bits * prod(layout.tile[axis] if block[axis] == WHOLE else cells[axis] for axis in AXES)
    if bits % 8 and not ends_on_byte:
        message = f"a {block} block of '{at.text}' is not whole bytes"
        raise Problem(at, message, "use a larger block or a wider type")


def _keeps_together(layout: Layout, block: Block, cells: Block) -> bool:
    """Whether every axis that steps from block to block is slower than all that move inside one."""
    stepping, inside = set(), {axis for axis in layout.order if (axis.size or 1) > 1}
    for split, side, count, tile in zip(layout.splits, block, cells, layout.tile, strict=True):
        rest = next(axis for axis in split if axis.size is None)
        if side != WHOLE:
            if count % tile or inside.intersection(split[: split.index(rest)]):
                return False
            stepping.add(rest)
        if count > tile:
            inside.add(rest)
    last_step = max(map(layout.order.index, stepping), default=0)
    return inside.isdisjoint(layout.order[:last_step])
