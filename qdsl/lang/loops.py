"""Loops while their bodies are evaluated, and the nodes that they become."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf, prod

from qdsl.lang import limits, syntax
from qdsl.lang.diagnostics import OverLimit, Problem
from qdsl.lang.nodes import Nodes
from qdsl.lang.values import Operand
from qdsl.model import graph
from qdsl.model.graph import Carried, Final, Loop, Node, Op, Turn
from qdsl.model.grids import TENSOR


def count_turns(nodes: Nodes, counter: syntax.Counter, turns: Operand) -> int:
    """The N of `range(N)`, if the loops around it leave room for so many."""
    if counter.range.text != "range":
        raise Problem(counter.range, f"a loop cannot go through '{counter.range.text}'", "write range(N)")
    count, outer = turns.integer("the number of turns", 0, limits.TURNS), prod(nodes.turns)
    if count * outer > limits.TURNS:
        hint = f"the limit is {limits.TURNS}, and the loops around it have {outer}"
        raise Problem(turns.at, f"this loop would take {count * outer} turns in all", hint)
    return count


class OpenLoop:
    """A loop whose body is being evaluated. Each value that it changes has a slot."""

    def __init__(self, nodes: Nodes, counter: syntax.Counter, turns: int) -> None:
        self._nodes, self._level, self._turns = nodes, len(nodes.turns), turns
        if self._level >= limits.LOOPS:
            raise OverLimit(counter.at, "loops are nested too deeply", f"the limit is {limits.LOOPS} levels")
        self.turn = nodes.share(Turn(nodes.grid(TENSOR), (), self._level, label=counter.at.text))
        self._names: list[str] = []
        self._initial: list[Node] = []

    @contextmanager
    def entered(self) -> Iterator[None]:
        self._nodes.turns.append(max(self._turns, 1))
        try:
            yield
        finally:
            self._nodes.turns.pop()

    def carry(self, name: str, initial: Node) -> Node:
        """A new slot's value when a turn begins."""
        self._names.append(name)
        self._initial.append(initial)
        return self._nodes.share(Carried(initial.grid, (), self._level, len(self._names) - 1, label=name))

    def close(self, updates: Sequence[Node]) -> list[Node]:
        """The slots' values after the last turn, given those at the end of any turn."""
        if not self._turns:
            return self._initial
        nodes, reads = self._nodes, [self._slots_read_by(update) for update in updates]
        read = set().union(*reads)
        initial = [
            node if slot in read else nodes.broadcast(nodes.constant(0), node.grid.block)
            for slot, node in enumerate(self._initial)
        ]
        # The slots that follow from stored fields alone get a loop of their own, which `decode` may use.
        slots = range(len(updates))
        stored = {k for k in slots if not any(map(nodes.unstored_source, (initial[k], updates[k])))}
        while lost := {slot for slot in stored if not reads[slot] <= stored}:
            stored -= lost
        finals: dict[int, Node] = {}
        for own in filter(None, (tuple(slots), tuple(sorted(stored)))):
            args = (*(initial[slot] for slot in own), *(updates[slot] for slot in own))
            names = tuple(self._names[slot] for slot in own)
            loop = nodes.share(Loop(graph.finest(args), args, self._level, self._turns, own, names))
            for place, slot in enumerate(own):
                finals[slot] = nodes.share(Final(initial[slot].grid, (loop,), place))
        return [finals[slot] for slot in slots]

    def argmin(self, values: Node) -> Node:
        """The first turn in which the values are least. NaN and +Inf are never less than the initial +Inf."""
        nodes, block = self._nodes, values.grid.block
        best = self.carry("best", nodes.broadcast(nodes.constant(0), block))
        least = self.carry("least", nodes.broadcast(nodes.constant(inf), block))
        wins = nodes.apply(Op.LESS, values, least)
        updates = nodes.apply(Op.WHERE, wins, self.turn, best), nodes.apply(Op.WHERE, wins, values, least)
        return self.close(updates)[0]

    def _slots_read_by(self, update: Node) -> set[int]:
        inside = graph.walk(
            [update], lambda node: graph.outer_args(node) if node.loops >> self._level else ()
        )
        return {node.slot for node in inside if isinstance(node, Carried) and node.level == self._level}
