"""Shares out the arithmetic of scales among the lanes that would otherwise all repeat it.

After a reduction each lane of a block has the results of all the blocks that it has part of. It goes on
with only some of them, and what the elements need in the end is fetched from the lanes that have it.
"""

from functools import cached_property

from qdsl.codegen.expressions import Text, call
from qdsl.codegen.index import weigh
from qdsl.codegen.tiled.bits import LOOP, THREAD, Fragment, Order, log2
from qdsl.codegen.tiled.builder import Builder, Cursor, Value, run_of
from qdsl.model.grids import Grid


class Spread:
    def __init__(self, builder: Builder, grid: Grid) -> None:
        self._builder, self._whole = builder, builder.cursor
        self._wave = builder.scope.unit.target.wave
        idle = [bit for bit in self._whole.fragment.threads.bits[: log2(self._wave)] if not bit.changes(grid)]
        self._lane_of = dict(zip(self._whole.registers(grid).bits, idle, strict=False))
        self._masks = {bit: self._whole.fragment.threads.mask([lane]) for bit, lane in self._lane_of.items()}

    @property
    def pays(self) -> bool:
        """Halving the work would hardly make up for the shuffles."""
        return len(self._lane_of) >= 2

    @cached_property
    def cursor(self) -> Cursor:
        fragment, fresh = self._whole.fragment, self._builder.scope.names.fresh
        taken_over = {lane: bit for bit, lane in self._lane_of.items()}
        threads = Order(tuple(taken_over.get(bit, bit) for bit in fragment.threads.bits))
        registers = fragment.registers.only(lambda bit: bit not in self._lane_of)
        return self._builder.locate(Fragment(registers, threads), (fresh("own_row"), fresh("own_col")))

    def is_alike(self, value: Value) -> bool:
        """Whether a value is the same for all the blocks that are shared out."""
        return self._lane_of.keys().isdisjoint(value.order.bits)

    def own(self, value: Value) -> Value:
        name = value.array or "value"
        kept = value.order.only(lambda bit: bit not in self._lane_of)
        source = self._builder.arrange(value, Order((*self._masks, *kept.bits)), name)
        function = f"own_share<{', '.join(map(str, reversed(self._masks.values())))}>"
        text = call(function, run_of(source, kept, 1 << len(self._masks)))
        return self._builder.define(f"own_{name}", kept, lambda _: text)

    def gathered(self, value: Value, name: str, type: str) -> Value:
        order = self._whole.fragment.registers.only({*value.order.bits, *self._lane_of}.__contains__)
        offset = weigh(LOOP, [self._masks.get(bit, 0) for bit in order.bits])
        lane = f"({THREAD} & {self._wave - 1 - sum(self._masks.values())}) + {offset}"

        def at(loop: Order) -> Text:
            return call("from_lane", value.at(loop), lane)

        return self._builder.define(f"all_{name}", order, at, type)
