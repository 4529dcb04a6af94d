"""The stored tensors of a format: its fields, as planes and records rearrange them."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from qdsl.lang import limits
from qdsl.lang.diagnostics import Problem, Span, listing, suggest
from qdsl.model.grids import AXES, COLS, TENSOR, WHOLE, Block, Frame, Grid
from qdsl.model.layouts import LINEAR, Layout
from qdsl.model.storage import Member, Plane, Stored


class Tensors:
    """The stored tensors of one format or stage."""

    def __init__(self) -> None:
        self.stored: dict[str, Stored] = {}
        self.is_complete = True  # or else a plane had a mistake, and its bits are missing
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

    def add_record(self, at: Span, grid: Grid, names: list[Span], spans: bool) -> Stored:
        """`spans` says that the block is known to be as wide as the frame."""
        members, block = [self._take(name, at.text, grid.frame) for name in names], grid.block
        if max(map(_depth, members)) >= limits.RECORD_NESTING:
            raise Problem(at, "records are nested too deeply", f"the limit is {limits.RECORD_NESTING} levels")
        widths = {member.width for member in members} - {None}
        needs_rows = widths or any(_needs_whole_rows(member, block) for member in members)
        if needs_rows and not spans and block.cols != WHOLE:
            widths.add(block.cols)
        block = Block(block.rows, WHOLE) if spans or needs_rows else block
        if len(widths) > 1:
            message = (
                f"'{at.text}' and its members span rows of {listing(sorted(filter(None, widths)))} columns"
            )
            raise Problem(at, message, "give them one width")
        for name, member in zip(names, members, strict=True):
            _check_member(name, member, block)
        nesting = tuple(Member(len(member.planes), member.record, member.nesting) for member in members)
        planes = tuple(plane for member in members for plane in member.planes)
        is_nested = any(member.record for member in members)
        self.stored[at.text] = Stored(at.text, planes, block, nesting * is_nested, next(iter(widths), None))
        return self.stored[at.text]

    def has(self, name: str) -> bool:
        return name in self.stored or name in self._fields or name in self._records

    def _take(self, member: Span, record: str, frame: Frame) -> Stored:
        self._check_free(member)
        if member.text in self._sliced:
            raise Problem(member, f"'{member.text}' is stored as planes", "list the planes instead")
        if member.text not in self.stored:
            hint = suggest(member.text, self.stored, "a record lists earlier fields, planes and records")
            raise Problem(member, f"'{member.text}' is not a field, a plane or a record", hint)
        own = self.stored[member.text].grid.frame.steps
        if own[: len(frame.steps)] != frame.steps:
            raise Problem(member, f"'{member.text}' is not of this range", "move the record out of the range")
        if Frame(own[len(frame.steps) :]).pads_rows:
            raise Problem(
                member, f"'{member.text}' is of a range that pads its rows", "pad before the ranges"
            )
        self._records[member.text] = record
        return self.stored.pop(member.text)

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


def _depth(tensor: Stored) -> int:
    return 1 + max(map(_depth, tensor.members)) if tensor.record else 0


def _needs_whole_rows(member: Stored, block: Block) -> bool:
    """Whether a member suits a record of several rows only if that spans their width."""
    is_linear = not member.record and member.planes[0].layout == LINEAR
    is_apart = is_linear and not _keeps_together(LINEAR, block, member.grid.cells(block))
    return block.rows > 1 and (is_apart or member.grid.block.cols == WHOLE)


def _check_member(at: Span, member: Stored, block: Block) -> None:
    """Refuses a record's member unless laying out one block alone is the same as cutting it from all."""
    own, (plane, *_), layout = member.grid.block, member.planes, member.planes[0].layout
    if own.coarsest(block) != block or (block.rows != WHOLE and block.rows % own.rows):
        message = f"'{at.text}' is per {own}, which does not fit in the record's {block} block"
        raise Problem(at, message, "leave it out of the record")
    if member.record:
        return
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
