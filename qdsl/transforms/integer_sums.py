"""Sums of integer fields and constants, which float32 computes exactly in any order."""

from __future__ import annotations

from typing import NamedTuple, TypeGuard

from qdsl.model import graph
from qdsl.model.graph import Apply, Broadcast, Codes, Constant, Decode, Node, Op
from qdsl.model.grids import TENSOR, Grid
from qdsl.model.numbers import Integer

# The widest term. Hundreds of them would still sum to less than 2^24.
EXACT_BITS = 16


class Sum(NamedTuple):
    terms: tuple[tuple[int, Decode], ...]  # a sign and a field, the finest field first
    constant: int = 0

    @staticmethod
    def of(field: Decode, constant: int = 0) -> Sum:
        return Sum(((1, field),), constant)

    @property
    def range(self) -> tuple[int, int]:
        low = high = self.constant
        for sign, field in self.terms:
            assert isinstance(field.type, Integer)
            ends = sign * field.type.lowest, sign * field.type.largest
            low, high = low + min(ends), high + max(ends)
        return low, high

    def times(self, factor: int) -> Sum:
        return Sum(tuple((factor * sign, field) for sign, field in self.terms), factor * self.constant)

    def on(self, grid: Grid) -> Node:
        """The sum's values on a grid. A lone field is left as it is, so it may be of any type."""
        if [sign for sign, _ in self.terms] == [1] and not self.constant:
            return graph.broadcast(self.terms[0][1], grid)
        node: Node = Constant(grid.per(TENSOR), (), float(self.constant))
        for sign, field in self.terms:
            node = graph.apply(Op.ADD if sign > 0 else Op.SUBTRACT, node, field)
        return graph.broadcast(node, grid)


def as_sum(node: Node) -> Sum | None:
    match unbroadcast(node):
        case Constant(value=value) if abs(value) <= 1 << EXACT_BITS and value == int(value):
            return Sum((), int(value))
        case Decode(type=Integer(bits=bits)) as field if bits <= EXACT_BITS and is_field(field):
            return Sum.of(field)
        case Apply(op=Op.ADD | Op.SUBTRACT as op, args=(a, b)):
            if (left := as_sum(a)) and (right := as_sum(b)):
                right = right.times(1 if op is Op.ADD else -1)
                terms = sorted(left.terms + right.terms, key=lambda term: block_size(term[1]))
                return Sum(tuple(terms), left.constant + right.constant)
    return None


def is_field(node: Node) -> TypeGuard[Decode]:
    return isinstance(node, Decode) and isinstance(node.args[0], Codes)


def unbroadcast(node: Node) -> Node:
    return unbroadcast(node.args[0]) if isinstance(node, Broadcast) else node


def block_size(node: Node) -> int:
    return node.grid.block.rows * node.grid.block.cols
