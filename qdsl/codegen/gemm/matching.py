"""Finds the packed decode that a format's weights suit, if there is one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qdsl.codegen.gemm import packed, rewrites
from qdsl.codegen.gemm.coarse import Coarseness
from qdsl.codegen.gemm.decoding import Decoding, stageable
from qdsl.codegen.gemm.packed import Packed
from qdsl.codegen.gemm.pair_tables import Tabulated
from qdsl.codegen.heuristics import COARSE_COLS
from qdsl.codegen.nodes import DecodeMinusZero, Read, is_crop
from qdsl.codegen.tiled.access import Access
from qdsl.model import graph
from qdsl.model.graph import Decode, Node
from qdsl.model.grids import ELEMENT
from qdsl.model.numbers import Float, Number


class Match(NamedTuple):
    """A packed decode of elements, and the coarse scale that is still to multiply them."""

    decode: Packed
    staged: dict[Node, Access]  # the elements' codes, and then the switches'
    scale: Node

    def decoding(self, decode: Packed) -> Decoding:
        """The decoding that takes a form of its decode."""
        handed = [each for each in (decode.zero, decode.factor) if each]
        return Decoding(decode.operand, next(iter(self.staged)), handed, self.staged, decode)


class _Stored(NamedTuple):
    """An element that is a stored code, less a coarse zero point."""

    read: Node
    type: Number
    zero: Node
    has_zero: bool


@dataclass(frozen=True)
class Matcher:
    """Matches decodes, given which of their values the producers compute."""

    coarse: Coarseness

    def factors(self, value: Node) -> tuple[Node, Node]:
        """A value as an element times a coarse scale."""
        value = _uncropped(value)
        if (factors := rewrites.factors_of(value)) and self.coarse.holds(factors[1]):
            return factors
        return value, graph.constant(value.grid, 1.0)

    def in_bytes(self, value: Node, activations: Number) -> Match | None:
        """The match for the tensor cores that take such 8-bit activations."""
        element, scale = self.factors(value)
        if not (stored := self._stored(element)):
            return None
        decode = packed.in_bytes(stored.type, stored.zero, activations, stored.has_zero)
        return _match(decode, [stored.read], scale)

    def in_pairs(self, value: Node, operand: Float) -> Match | None:
        """The match for a 16-bit type. Switches that it cannot take stay in the scale."""
        terms = rewrites.terms_of(_uncropped(value), COARSE_COLS[-1])
        tables = (Tabulated.of(term, self.coarse.holds) for term in terms)
        switches = [table for table in tables if table and table.is_switch]
        others = [term for term in terms if all(term is not switch.node for switch in switches)]
        found = None
        if switches and len(others) in (1, 2):
            scale = others[1] if others[1:] else graph.constant(value.grid, 1.0)
            found = self._paired(others[0], scale, switches, operand) if self.coarse.holds(scale) else None
        return found or self._paired(*self.factors(value), [], operand)

    def _paired(self, element: Node, scale: Node, switches: list[Tabulated], operand: Float) -> Match | None:
        stored = self._stored(element)
        if stored and (decode := packed.in_pairs(stored.type, stored.zero, operand)):
            read = stored.read
        elif table := Tabulated.of(element, self.coarse.holds):
            read, decode = table.read, packed.from_table(table, operand)
        else:
            return None
        return _match(decode and decode.switched(switches), [read, *(each.read for each in switches)], scale)

    def _stored(self, element: Node) -> _Stored | None:
        if not isinstance(element, Decode | DecodeMinusZero):
            return None
        read, zero, *_ = *element.args, graph.constant(element.grid, 0.0)
        suits = isinstance(read, Read) and self.coarse.holds(zero)
        return _Stored(read, element.type, zero, len(element.args) > 1) if suits else None


def _match(decode: Packed | None, reads: Sequence[Node], scale: Node) -> Match | None:
    staged = stageable(reads)
    suits = reads[0].grid.block == ELEMENT and staged.keys() == set(reads)
    return Match(decode, staged, scale) if decode and suits else None


def _uncropped(value: Node) -> Node:
    """The GEMM itself ignores what a crop would."""
    return value.args[0] if is_crop(value) else value
