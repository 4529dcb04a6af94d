"""Ranges of columns, lowered to reads of memory that start at another column.

Every frame counts its columns from 0, so a thread holds the first columns of all the ranges at once. A value
that is needed in another frame is not sent there, but computed there again from shifted reads.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from math import gcd

from qdsl.codegen import addressing
from qdsl.codegen.nodes import Ordinal, Read, Reframed, c_type
from qdsl.model import graph
from qdsl.model.graph import Concat, Constant, Node, Op, Position, Slice, apply
from qdsl.model.grids import COLS, WHOLE, Block, Frame, Grid, Range, ceil_div
from qdsl.model.numbers import Mode

# Gives a node's values as a read of scratch memory, which an earlier pass fills.
Spill = Callable[[Node], Node]

_PERIOD = 1 << 24  # beyond any range's end


def lower_slice(node: Slice, spill: Spill) -> Node:
    columns = node.grid.frame.range
    moved = _Move(node.grid.frame, columns, columns.start, spill).of(node.args[0])
    return graph.broadcast(moved, node.grid)


def lower_concat(node: Concat, spill: Spill) -> Node:
    """A choice, by the column, among the parts as the whole frame sees them."""
    frame = node.grid.frame

    def with_part(later: Node, part: Node) -> Node:
        columns = part.grid.frame.range
        place = Position(
            Grid(frame, Block(WHOLE, gcd(columns.stop, _PERIOD))), (), _PERIOD, label="first_column"
        )
        return apply(
            Op.WHERE,
            apply(Op.LESS, place, graph.constant(node.grid, float(columns.stop))),
            moved(part),
            later,
        )

    def moved(part: Node) -> Node:
        return _Move(frame, part.grid.frame.range, -part.grid.frame.range.start, spill).of(part)

    *earlier, last = node.args
    return graph.broadcast(reduce(with_part, reversed(earlier), moved(last)), node.grid)


class _Move:
    """Nodes of one frame in another, where column c has what column c + `shift` had."""

    def __init__(self, frame: Frame, columns: Range, shift: int, spill: Spill) -> None:
        self._frame, self._columns, self._shift, self._spill = frame, columns, shift, spill
        self._narrows = frame.steps[-1:] == (columns,)

    def of(self, root: Node) -> Node:
        movable: set[Node] = set()
        for node in graph.walk([root], self._moved_args):
            # Values that cannot move go through memory, but codes and truths take their user with them.
            if self._can_move(node) and all(
                a in movable or c_type(a) == "float" for a in self._moved_args(node)
            ):
                movable.add(node)
        moved: dict[Node, Node] = {}
        for node in graph.walk([root], lambda node: self._moved_args(node) if node in movable else ()):
            if node in movable:
                moved[node] = self._moved(node, tuple(moved[arg] for arg in self._moved_args(node)))
            else:
                is_aligned = self._columns.start % node.grid.block.cols == 0
                grid = node.grid if is_aligned else node.grid.per(Block(node.grid.block.rows, 1))
                moved[node] = self.of(self._spill(graph.broadcast(node, grid)))
        return moved[root]

    def _moved_args(self, node: Node) -> tuple[Node, ...]:
        return () if node.grid.block.cols == WHOLE or not self._can_move(node) else node.args

    def _can_move(self, node: Node) -> bool:
        side = node.grid.block.cols
        if side == WHOLE:
            return True
        if self._columns.start % side:
            return False
        match node:
            case Read():
                return self._shifted(node) is not None
            case graph.Reduce() | graph.Count():
                return self._keeps_whole(side)
            case graph.Pick(block=block) | Ordinal(block=block):
                source = node.source if isinstance(node, Ordinal) else node.args[0].grid
                return self._keeps_whole(block.cols) and self._keeps_whole(source.block.cols)
            case graph.Butterfly():
                return self._keeps_whole(2 * node.stride)
            case graph.Encode(mode=Mode.STOCHASTIC):
                return not self._shift
        return not isinstance(node, graph.Resize | graph.Transpose | graph.Final)

    def _keeps_whole(self, side: int) -> bool:
        """Whether blocks of so many columns hold the same elements in both frames."""
        columns = self._columns
        return (
            side != WHOLE
            and not columns.start % side
            and (columns.stop == columns.width or not columns.stop % side)
        )

    def _shifted(self, read: Read) -> addressing.Addressing | None:
        side, grid = read.grid.block.cols, Grid(self._frame, read.grid.block)
        most = ceil_div(self._columns.stop - self._columns.start, side) if self._narrows else None
        return addressing.shifted(read.at, grid, self._shift // side, most)

    def _moved(self, node: Node, args: tuple[Node, ...]) -> Node:
        grid = Grid(self._frame, node.grid.block)
        match node:
            case Constant():
                return replace(node, grid=grid)
            case _ if grid.block[COLS] == WHOLE:
                return Reframed(grid, (node,))
            case Read():
                return replace(node, grid=grid, at=self._shifted(node))  # type: ignore[arg-type]
            case Ordinal():
                return replace(node, grid=grid, args=args, source=Grid(self._frame, node.source.block))
            case Position(period=period) if self._shift % period:
                # Wrapped only after the sum, a long period would take float32 beyond its whole numbers.
                place, steps = replace(node, grid=grid), self._shift % period
                shift, rest = (graph.constant(grid, float(n)) for n in (steps, period - steps))
                wraps = apply(Op.AT_LEAST, place, rest)
                return apply(Op.WHERE, wraps, apply(Op.SUBTRACT, place, rest), apply(Op.ADD, place, shift))
        return replace(node, grid=grid, args=args)
