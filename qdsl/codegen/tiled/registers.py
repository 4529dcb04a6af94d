"""The values that a kernel has computed: whole, or with their blocks spread over lanes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from qdsl.codegen.nodes import Invert, Less, Round, c_type, name_of
from qdsl.codegen.tiled.builder import Builder, Value
from qdsl.codegen.tiled.spreading import Spread
from qdsl.model.graph import Apply, Decode, Encode, Lookup, Node, Reduce
from qdsl.model.grids import Grid

_CELLWISE = Apply | Encode | Decode | Lookup | Invert | Less | Round


class Registers:
    """A node's value is looked up in the form that suits the builder's cursor, and converted if need be."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._cursor = builder, builder.cursor
        self._whole: dict[Node, Value] = {}
        self._own: dict[Node, Value] = {}
        self._spreads: dict[Grid, Spread] = {}
        self._current: Spread | None = None

    def __getitem__(self, node: Node) -> Value:
        if self._current is None:
            if node not in self._whole:
                spread = self._spreads[node.grid]
                self._whole[node] = spread.gathered(self._own[node], name_of(node), c_type(node))
        elif node in self._own or not self._current.is_alike(self._whole[node]):
            if node not in self._own:
                self._own[node] = self._current.own(self._whole[node])
            return self._own[node]
        return self._whole[node]

    def compute(self, node: Node, value_of: Callable[[Node], Value]) -> None:
        if isinstance(node, Reduce) and node.grid not in self._spreads:
            self._spreads[node.grid] = Spread(self._builder, node.grid)
        spread = self._spread_for(node)
        with self._within(spread):
            (self._own if spread else self._whole)[node] = value_of(node)

    @contextmanager
    def storing(self, node: Node, bits: int) -> Iterator[None]:
        """Whole bytes are stored by the lane that computed them."""
        with self._within(self._spreads[node.grid] if node in self._own and bits % 8 == 0 else None):
            yield

    def _spread_for(self, node: Node) -> Spread | None:
        spread = self._spreads.get(node.grid)
        if not (spread and spread.pays and isinstance(node, _CELLWISE)):
            return None
        varying = [arg for arg in node.args if arg in self._own or not spread.is_alike(self._whole[arg])]
        follows = (arg.grid == node.grid and (arg in self._own or isinstance(arg, Reduce)) for arg in varying)
        return spread if varying and all(follows) else None

    @contextmanager
    def _within(self, spread: Spread | None) -> Iterator[None]:
        self._current, self._builder.cursor = spread, spread.cursor if spread else self._cursor
        yield
        self._current, self._builder.cursor = None, self._cursor
