"""The graph of one format while it is built. Equal expressions share one node."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, cast

from qdsl.lang.diagnostics import Problem, Span
from qdsl.lang.values import to_float32
from qdsl.model import graph
from qdsl.model.graph import Constant, Encode, Input, IsGiven, Lookup, Node, Op
from qdsl.model.grids import TENSOR, Block, Frame, Grid
from qdsl.model.numbers import Mode, Table
from qdsl.model.storage import Array

N = TypeVar("N", bound=Node)


def identity(part: object) -> object:
    """A key for a part of a node. It tells -0.0 from 0.0, and does not read all of an array."""
    if isinstance(part, Array | Table):
        return id(part)
    return part.hex() if isinstance(part, float) else part


class Nodes:
    def __init__(self) -> None:
        self.frame = Frame()
        self.turns: list[int] = []  # of the loops that are open, the outermost first
        self.remarks: dict[Span, Problem] = {}  # on what is legal, but cannot be what was meant
        self.labels: dict[Node, str] = {}
        self._shared: dict[tuple[object, ...], Node] = {}
        self._unstored: dict[Node, str | None] = {}
        self._moved: dict[tuple[Node, Frame], Node] = {}

    def __len__(self) -> int:
        return len(self._shared)

    def grid(self, block: Block) -> Grid:
        return Grid(self.frame, block)

    def share(self, node: N) -> N:
        shared = self._shared.setdefault((type(node), *map(identity, vars(node).values())), node)
        if shared is node:
            self._unstored[node] = next(filter(None, map(self.unstored_source, node.args)), None)
        return cast(N, shared)

    def constant(self, value: float) -> Node:
        return self.share(Constant(self.grid(TENSOR), (), to_float32(value)))

    def apply(self, op: Op, *args: Node) -> Node:
        return self.share(graph.apply(op, *args))

    def broadcast(self, node: Node, block: Block) -> Node:
        spread = graph.broadcast(node, self.grid(block))
        return node if spread is node else self.share(spread)

    def here(self, node: Node) -> Node:
        """A parameter's number, which was worked out before any `split` or `pad`, in the current frame."""
        if node.grid.frame == self.frame:
            return node
        if (node, self.frame) not in self._moved:
            (self._moved[node, self.frame],) = graph.rebuild(
                [node], lambda _, new: self.share(replace(new, grid=self.grid(new.grid.block)))
            )
        return self._moved[node, self.frame]

    def unstored_source(self, node: Node) -> str | None:
        """Something of the call's that the node needs, such as an input or the seed. A field hides them."""
        if isinstance(node, Encode) and node.mode is Mode.STOCHASTIC:
            return "seed"
        if isinstance(node, IsGiven):
            return "given"
        if isinstance(node, Lookup) and node.array.is_input:
            return node.array.name
        return node.name if isinstance(node, Input) else self._unstored.get(node)

    def labelled(self, roots: Sequence[Node]) -> list[Node]:
        """The finished graph. Labels come last, so that naming a value does not stop it being shared."""

        def label(old: Node, new: Node) -> Node:
            return replace(new, label=self.labels[old]) if old in self.labels and not old.label else new

        return graph.rebuild(roots, label)
