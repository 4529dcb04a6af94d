"""Tables that give two 16-bit values at a time: of elements, and of switches.

A *switch* is a factor that one bit chooses for two columns or more, such as a shared microexponent.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.gemm.lane_tables import LANE_BITS, is_arithmetic, tabulate
from qdsl.codegen.gemm.staging import Window
from qdsl.codegen.heuristics import COARSE_COLS
from qdsl.codegen.index import index
from qdsl.codegen.layout import LOOP, THREAD, Order
from qdsl.codegen.nodes import Read, c_type, operands
from qdsl.codegen.text import Text, call, literal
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
        entry = self._kept(arithmetic, value(False), value(True) if table.condition else "0")
        places = (window.place((together, index(k)), (loop, LOOP)) for k in range(2))
        return call(f"Gemm::looked_up<{window.bits}>", entry, window.name, *places, selector or "0x5410")

    def switch(self, switch: Tabulated, arithmetic: str, order: Order, shift: int) -> Text:
        """The factor of pair `i`, times 2^shift."""
        values = (f"{literal(2.0**shift)} * ({self._value(switch, Text(code))})" for code in ("0u", "1u"))
        window, entries = self.windows[switch.read], [self._kept(arithmetic, each, each) for each in values]
        return call("Gemm::switched", window.name, window.place((order.split(1)[1], LOOP)), *entries)

    def _value(self, table: Tabulated, code: Text, holds: bool = False) -> Text:
        condition = {table.condition: Text(str(holds).lower())} if table.condition else {}
        return tabulate(self.builder, table.node, {table.read: code, **condition}, self.constants)

    def _kept(self, arithmetic: str, low: Text | str, high: Text | str) -> str:
        name = self.builder.fresh("entry")
        self.constants.append(ir.let("u32", name, call(f"{arithmetic}::pack", low, high)))
        return name
