"""Tables that give two 16-bit values at a time: of elements, and of switches.

A *switch* is a factor that one bit chooses for two columns or more, such as a shared microexponent.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.gemm.lane_tables import LANE_BITS, hoisted, is_arithmetic, tabulate
from qdsl.codegen.gemm.staging import Window
from qdsl.codegen.heuristics import COARSE_COLS
from qdsl.codegen.index import index
from qdsl.codegen.layout import LOOP, THREAD, Order
from qdsl.codegen.nodes import Read, c_type, operands
from qdsl.codegen.text import Text, call
from qdsl.model.graph import Constant, Node, walk


class Tabulated(NamedTuple):
    """A function of one narrow code, and perhaps of a coarse condition."""

    node: Node
    read: Read
    condition: Node | None

    @classmethod
    def of(cls, node: Node, is_coarse: Callable[[Node], bool]) -> "Tabulated | None":
        def is_argument(each: Node) -> bool:
            return not is_arithmetic(each) or (c_type(each) == "bool" and is_coarse(each))

        steps = walk([node], lambda each: () if is_argument(each) else operands(each))
        arguments = (each for each in steps if is_argument(each) and not isinstance(each, Constant))
        match sorted(arguments, key=lambda each: c_type(each) == "bool"):
            case [Read() as read, *rest] if read.at.bits <= LANE_BITS:
                if [c_type(each) for each in rest] in ([], ["bool"]):
                    return cls(node, read, next(iter(rest), None))
        return None

    @property
    def is_switch(self) -> bool:
        return (
            self.read.at.bits == 1 and 1 < self.read.grid.block.cols < COARSE_COLS[-1] and not self.condition
        )


@dataclass(frozen=True)
class PairTables:
    """The lookups in a batch. `constants` gets the entries, which the kernel defines at its start."""

    builder: Builder
    windows: Mapping[Node, Window]
    constants: list[ir.Statement]

    def elements(self, table: Tabulated, arithmetic: str, order: Order, selector: Text | None) -> Text:
        """Pair `i` of a table's values. An entry's upper half has the value for where the condition holds."""
        window, (together, loop) = self.windows[table.read], order.split(1)
        value = partial(self._value, table, Text(f"({THREAD % (1 << window.bits)})"))
        halves = value(False), value(True) if table.condition else "0.0f"
        entry = hoisted(self.builder, self.constants, "u32", "entry", call(f"{arithmetic}::pack", *halves))
        places = (window.place((together, index(k)), (loop, LOOP)) for k in range(2))
        return call(f"Gemm::looked_up<{window.bits}>", entry, window.name, *places, selector or "0x5410")

    def switched(self, pair: Text, switch: Tabulated, arithmetic: str, pairs: Order) -> Text:
        """Pair `i` times its switch."""
        kind, window = f"Gemm::Switch<{arithmetic}>", self.windows[switch.read]
        values = (self._value(switch, Text(code)) for code in ("0u", "1u"))
        name = hoisted(
            self.builder, self.constants, kind, f"{switch.read.label}_switch", call(f"{kind}::of", *values)
        )
        return call(f"{name}.times", pair, window.name, window.place((pairs, LOOP)))

    def _value(self, table: Tabulated, code: Text, holds: bool = False) -> Text:
        condition = {table.condition: Text(str(holds).lower())} if table.condition else {}
        return tabulate(self.builder, table.node, {table.read: code, **condition}, self.constants)
