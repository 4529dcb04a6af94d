"""Shares out the arithmetic of scales among the lanes that would otherwise all repeat it.

After a reduction each lane of a block has the results of all the blocks that it has part of. It goes on
with only some of them, and what the elements need in the end is fetched from the lanes that have it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Builder
from qdsl.codegen.conversion import convert
from qdsl.codegen.layout import Fragment, Order
from qdsl.codegen.nodes import DecodeMinusZero, Invert, OnePlusExp, Round, c_type, name_of
from qdsl.codegen.text import Text
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.values import Value, define
from qdsl.model.graph import Apply, Decode, Encode, Lookup, Node, Reduce, Reinterpret
from qdsl.model.grids import Grid

_CELLWISE = Apply | Encode | Decode | Reinterpret | Lookup | Invert | DecodeMinusZero | OnePlusExp | Round


class ScaleLanes:
    """A second fragment for a grid of scales, in which lanes that held copies replace some registers."""

    def __init__(self, builder: Builder, cursor: Cursor, grid: Grid) -> None:
        self._builder, self._whole = builder, cursor
        threads = cursor.fragment.threads
        idle = [bit for bit in threads.bits[: builder.target.lane_bits] if not bit.changes(grid)]
        replacing = dict(zip(idle, cursor.fragment.registers_for(grid).bits, strict=False))
        self._moved = set(replacing.values())
        self._threads = Order(replacing.get(bit, bit) for bit in threads.bits)
        # The threads of both fragments, as far as the grid's values depend on them.
        self._before = threads.keeping(lambda bit: bit.changes(grid))
        self._after = self._threads.keeping(lambda bit: bit.changes(grid))

    def pays(self, divides: bool) -> bool:
        least = heuristics.LANES_TO_SHARE_A_DIVISION if divides else heuristics.LANES_TO_SHARE_SCALES
        return 1 << len(self._moved) >= least

    @cached_property
    def cursor(self) -> Cursor:
        fragment = Fragment(self._unmoved(self._whole.fragment.registers), self._threads)
        return self._whole.moved(self._builder, fragment, *map(self._builder.fresh, ("own_row", "own_col")))

    def is_alike(self, value: Value) -> bool:
        """Whether a value is the same for all the blocks that are shared out."""
        return self._moved.isdisjoint(value.order.bits)

    def own(self, value: Value) -> Value:
        """A value of the tile's fragment, in this one."""
        target = Fragment(self._unmoved(value.order), self._after)
        return convert(self._builder, value.array or "value", value, self._before, target)

    def gathered(self, value: Value, name: str, type: str) -> Value:
        """A value of this fragment, in the tile's."""
        target = Fragment(self._whole.fragment.among({*value.order.bits, *self._moved}), self._before)
        return convert(self._builder, name, value, self._after, target, type=type)

    def _unmoved(self, registers: Order) -> Order:
        return registers.only(lambda bit: bit not in self._moved)


class Registers:
    """The values of the nodes so far. A lookup converts one to the fragment of `cursor` if need be."""

    def __init__(
        self,
        builder: Builder,
        cursor: Cursor,
        known: Mapping[Node, Value] | None = None,
        dividing: Collection[Grid] = (),
    ) -> None:
        self._dividing = dividing  # the grids whose arithmetic has a division
        self._builder, self._cursor = builder, cursor
        self.cursor = cursor
        self._whole = dict(known or {})
        self._own: dict[Node, Value] = {}
        self._lanes: dict[Grid, ScaleLanes] = {}
        self._current: ScaleLanes | None = None

    def __getitem__(self, node: Node) -> Value:
        if self._current is None:
            if node not in self._whole:
                lanes = self._lanes[node.grid]
                self._whole[node] = lanes.gathered(self._own[node], name_of(node), c_type(node))
        elif node in self._own or not self._current.is_alike(self._whole[node]):
            if node not in self._own:
                self._own[node] = self._current.own(self._whole[node])
            return self._own[node]
        return self._whole[node]

    @property
    def is_whole(self) -> bool:
        """Whether the cursor is that of the tile's own fragment."""
        return self._current is None

    def derived(self, node: Node, name: str, spell: Callable[[Text], Text]) -> Value:
        """A function of a node's values. Where lanes have shared those out, they share this too."""
        lanes = self._lanes[node.grid] if self.is_whole and node in self._own else None
        source = self._own[node] if lanes else self[node]
        value = define(self._builder, name, source.order, lambda loop: spell(source.at(loop)))
        return lanes.gathered(value, name, "float") if lanes else value

    def compute(self, node: Node, value_of: Callable[[Node], Value]) -> None:
        """Notes a node's value, which is computed in the fragment that suits it."""
        if isinstance(node, Reduce) and node.grid not in self._lanes:
            self._lanes[node.grid] = ScaleLanes(self._builder, self._cursor, node.grid)
        lanes = self._lanes_for(node)
        with self._within(lanes):
            (self._own if lanes else self._whole)[node] = value_of(node)

    @contextmanager
    def storing(self, node: Node, bits: int) -> Iterator[Cursor]:
        """The cursor from which a node's codes are stored. Whole bytes leave from the lane that has them."""
        with self._within(self._lanes[node.grid] if node in self._own and bits % 8 == 0 else None):
            yield self.cursor

    def _lanes_for(self, node: Node) -> ScaleLanes | None:
        lanes = self._lanes.get(node.grid)
        if not (lanes and lanes.pays(node.grid in self._dividing) and isinstance(node, _CELLWISE)):
            return None
        varying = [arg for arg in node.args if arg in self._own or not lanes.is_alike(self._whole[arg])]
        follows = (arg.grid == node.grid and (arg in self._own or isinstance(arg, Reduce)) for arg in varying)
        return lanes if varying and all(follows) else None

    @contextmanager
    def _within(self, lanes: ScaleLanes | None) -> Iterator[None]:
        self._current, self.cursor = lanes, lanes.cursor if lanes else self._cursor
        yield
        self._current, self.cursor = None, self._cursor
