"""Functions of a narrow code as tables, of which each lane holds one entry."""

from collections.abc import Iterator, Mapping, Sequence

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.expressions import spell
from qdsl.codegen.gemm.staging import Window
from qdsl.codegen.index import index
from qdsl.codegen.layout import LOOP, THREAD, Fragment, LinearLayout
from qdsl.codegen.nodes import DecodeMinusZero, MultiplyAdd, OnePlusExp, Round, c_type, name_of, operands
from qdsl.codegen.text import ATOM, Text, call, guarded, literal
from qdsl.codegen.values import Value, define
from qdsl.model.graph import Apply, Broadcast, Constant, Decode, Encode, Lookup, Node, Op, Reinterpret, walk
from qdsl.model.numbers import Integer, Mode

LANE_BITS = 5  # of a lane's number, on every target


class LaneTables:
    """The tables of a decode. `constants` gets their entries, which the kernel defines at its start."""

    def __init__(
        self, builder: Builder, batch: Fragment, windows: Mapping[Node, Window], constants: list[ir.Statement]
    ) -> None:
        self._builder, self._batch, self._windows, self._constants = builder, batch, windows, constants
        self._reads = {read: read for read, window in windows.items() if window.bits <= LANE_BITS}
        self._entries = {read: Text(f"({THREAD % (1 << windows[read].bits)})") for read in self._reads}

    def values(self, roots: Sequence[Node], handed: Mapping[Node, Value]) -> Iterator[tuple[Node, Value]]:
        """The values that tables give, and that other nodes use on the way to the roots."""
        nodes = [n for n in walk(roots, lambda n: () if n in handed else operands(n)) if n not in handed]
        for node in nodes:
            if (read := self._only_read(operands(node))) and is_arithmetic(node) and node not in roots:
                self._reads[node] = read
        choices = [node for node in nodes if self._is_a_choice(node, handed)]
        others = (node for node in nodes if node not in self._reads and node not in choices)
        for node in dict.fromkeys(arg for other in others for arg in operands(other)):
            if self._reads.get(node, node) is not node:
                yield node, self._looked_up(node)
        for node in choices:
            yield node, self._chosen(node, handed[node.args[0]])

    def _only_read(self, nodes: Sequence[Node]) -> Node | None:
        """The narrow codes on which alone the nodes depend, if there are such."""
        reads = {self._reads.get(node) for node in nodes if not isinstance(node, Constant)}
        return reads.pop() if len(reads) == 1 else None

    def _entry(self, node: Node) -> Text:
        return tabulate(self._builder, node, self._entries, self._constants)

    def _looked_up(self, node: Node) -> Value:
        """A function's values. An integer needs no table, and a shuffle ignores the bits above a code."""
        window = self._windows[self._reads[node]]

        def at(loop: LinearLayout) -> Text:
            if isinstance(node, Decode) and isinstance(node.type, Integer) and node.args[0] in self._windows:
                return call(f"extract_integer<{window.bits}, {node.type.lowest}>", *window.slot(loop), "0.0f")
            return call("from_lane", self._entry(node), _code(window, loop))

        return define(self._builder, name_of(node), window.order, at, c_type(node))

    def _is_a_choice(self, node: Node, handed: Mapping[Node, Value]) -> bool:
        """Whether a coarse value chooses between two functions of a code, whose tables fit the lanes."""
        if not (isinstance(node, Apply) and node.op is Op.WHERE and node.args[0] in handed):
            return False
        read = self._only_read(node.args[1:])
        return read is not None and self._windows[read].bits < LANE_BITS

    def _chosen(self, node: Node, condition: Value) -> Value:
        """A choice's values. The upper half of the lanes has the table for where the condition holds."""
        read, half = self._only_read(node.args[1:]), 1 << LANE_BITS - 1
        assert read
        window, (first, second) = self._windows[read], map(self._entry, node.args[1:])
        entry = guarded([f"{THREAD} & {half}"], first, second.text)
        entry = hoisted(self._builder, self._constants, c_type(node), f"{name_of(node)}_entry", entry)

        def at(loop: LinearLayout) -> Text:
            upper = f"{half} * {condition.at(loop).within(ATOM)}"
            return call("from_lane", entry, call("and_xor", _code(window, loop), half - 1, upper))

        order = self._batch.among({*window.order.bits, *condition.order.bits})
        return define(self._builder, name_of(node), order, at, c_type(node))


def tabulate(builder: Builder, node: Node, known: dict[Node, Text], constants: list[ir.Statement]) -> Text:
    """A function's value where its arguments are `known`. Its steps join those, and the `constants`."""
    if isinstance(node, Constant):
        return Text(literal(node.value))
    if node not in known:
        args = [tabulate(builder, arg, known, constants) for arg in operands(node)]
        value = spell(node, args, Coordinates((index(0), index(0))), builder)
        known[node] = hoisted(builder, constants, c_type(node), f"{name_of(node)}_entry", value)
    return known[node]


def hoisted(builder: Builder, constants: list[ir.Statement], type: str, name: str, value: Text) -> Text:
    """The name of a value that joins the `constants`."""
    name = builder.fresh(name)
    constants.append(ir.let(type, name, value))
    return Text(name)


def _code(window: Window, loop: LinearLayout) -> Text:
    return call(f"Gemm::bits_from<{window.bits}>", window.name, window.place((loop, LOOP)))


def is_arithmetic(node: Node) -> bool:
    """Whether the node's value follows from its operands', wherever it lies."""
    if isinstance(node, Encode | Lookup):
        return node.mode is not Mode.STOCHASTIC if isinstance(node, Encode) else node.array.values is not None
    return (
        isinstance(
            node,
            Apply | Broadcast | Decode | DecodeMinusZero | MultiplyAdd | OnePlusExp | Reinterpret | Round,
        )
        and not node.loops
    )
