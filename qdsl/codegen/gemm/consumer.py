"""The format's part of the GEMM's consumers: from a stage to the tensor cores' operands."""

from collections.abc import Iterator
from contextlib import ExitStack

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder, UntiledError
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.expressions import spell
from qdsl.codegen.gemm.configs import Tiling
from qdsl.codegen.gemm.packed import Handed, gathered
from qdsl.codegen.gemm.staging import Reader, Window
from qdsl.codegen.index import index, symbol
from qdsl.codegen.layout import LOOP, THREAD, Order
from qdsl.codegen.nodes import DecodeMinusZero, MultiplyAdd, OnePlusExp, Round, c_type, name_of, operands
from qdsl.codegen.text import Text, call, literal
from qdsl.codegen.tiled.access import reads_of
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.codegen.values import Value, Words, define, pack
from qdsl.model.graph import Apply, Constant, Decode, Encode, Lookup, Node, Reinterpret
from qdsl.model.grids import AXES
from qdsl.model.numbers import Integer, Mode

_STRIP, _BATCH = symbol("strip"), symbol("batch")


class Consumer:
    """Emits the body of `decode`. `constants` then holds what the kernel must define before it."""

    def __init__(self, builder: Builder, tiling: Tiling) -> None:
        self._builder, self._tiling, self._decoding = builder, tiling, tiling.decoding
        self._counters = tuple(zip(tiling.loops, (_STRIP, _BATCH), strict=True))
        self._reader = Reader(builder, tiling.batch, self._counters)
        self.constants = self._reader.constants
        self._windows: dict[Node | Handed, Window] = {}

    def emit(self, cursor: Cursor) -> None:
        """Emits a stage's decode. A field of few words is loaded at once, so that all are in flight."""
        builder, contents = self._builder, self._tiling.contents
        few = heuristics.WORDS_LOADED_AHEAD * self._tiling.config.strips
        self._load([key for key, staged in contents.items() if self._reader.count_words(staged) <= few], True)
        with ExitStack() as loops:
            for order, n in self._counters:
                loops.enter_context(
                    builder.inside(ir.For("int", str(n), 0, [f"{n} < {order.size}"], unroll=True))
                )
            self._load([key for key in contents if key not in self._windows], False)
            handed = {each: self._handed(each) for each in self._decoding.handed}
            if packed := self._decoding.packed:
                name = packed.emit(
                    builder, self._windows[self._decoding.root], self._tiling.batch.registers, handed
                )
            else:
                name = self._value_by_value(cursor, handed)
            builder.emit(ir.Evaluate(call("take", name, _STRIP, _BATCH)))

    def _load(self, keys: list[Node | Handed], whole_stage: bool) -> None:
        for key in keys:
            staged, name = self._tiling.contents[key], key.name if isinstance(key, Handed) else key.label
            by_bytes = bool(self._decoding.packed) or self._is_gathered(key)
            self._windows[key] = self._reader.load(staged, name, whole_stage, by_bytes)

    def _is_gathered(self, key: Node | Handed) -> bool:
        """Whether the codes are bytes, which are put side by side so that they convert together."""
        staged, held = self._tiling.contents[key], self._tiling.batch.registers.bits
        return staged.bits == 8 and sum(bit in held for bit in staged.order.bits) >= 2

    def _handed(self, handed: Handed) -> Value:
        """The words in which the producer handed a value over."""
        if isinstance(handed.node, Constant):
            name = self._builder.fresh("constant")
            self.constants.append(ir.let("u32", name, handed.form.format(literal(handed.node.value))))
            return Value(Order(), lambda _: Text(name))
        return Value(self._windows[handed].order, self._windows[handed].word)

    def _value_by_value(self, cursor: Cursor, handed: dict[Handed, Value]) -> str:
        builder, decoding, batch = self._builder, self._decoding, self._tiling.batch
        words = {read: self._words(read) for read in decoding.staged}
        known = {read: loaded.codes for read, loaded in words.items()}
        known |= {each.node: _typed(each.node, value) for each, value in handed.items()}
        known |= dict(self._from_lanes())
        down, across = (
            sum((order.coordinate(axis, n) for order, n in self._counters), cursor.corner[axis])
            for axis in AXES
        )
        cursor = Cursor(cursor.tile, (down, across), cursor.bounds, batch, (down, across))
        nodes = [node for node in decoding.nodes if node in known or node not in self._functions_of_codes()]
        reads = reads_of(node for node in nodes if node not in known)
        lowering = Lowering(builder, cursor.moved(builder, batch, "row", "col"), nodes, reads, known, words)
        for _ in lowering.run():
            pass
        if builder.shared_bytes:
            raise UntiledError("its decoding combines values of several warps")
        result = Words(builder.fresh("operands"), 16, batch.registers, len(batch.registers.bits))
        lowering.pack(decoding.root, result, padded=())
        return str(result.vector)

    def _words(self, read: Node) -> Words:
        window = self._windows[read]
        if not self._is_gathered(read):
            return window
        order = self._tiling.batch.among(window.order.bits)
        dense = Words(self._builder.fresh(f"{read.label}_bytes"), 8, order, len(order.bits))
        pack(self._builder, dense, lambda _: gathered(window, order, 8), group_bits=2)
        return dense

    def _functions_of_codes(self) -> dict[Node, Node]:
        """The nodes that depend on nothing but one narrow code, each with its read."""
        narrow = (read for read, access in self._decoding.staged.items() if access.at.bits <= 5)
        found = {read: read for read in narrow}
        for node in self._decoding.nodes:
            reads = {found.get(arg) for arg in operands(node) if not isinstance(arg, Constant)}
            if (
                len(reads) == 1
                and (read := reads.pop())
                and _is_arithmetic(node)
                and node is not self._decoding.root
            ):
                found[node] = read
        return {node: read for node, read in found.items() if node is not read}

    def _from_lanes(self) -> Iterator[tuple[Node, Value]]:
        """Functions of a narrow code as tables, of which each lane holds one entry."""
        functions, builder = self._functions_of_codes(), self._builder
        used = {arg for node in self._decoding.nodes if node not in functions for arg in operands(node)}
        entries: dict[Node, Text] = {}
        for node, read in functions.items():
            window = self._windows[read]
            entries[read] = Text(f"({THREAD % (1 << window.bits)})")
            args = [Text(literal(a.value)) if isinstance(a, Constant) else entries[a] for a in operands(node)]
            entry = spell(node, args, Coordinates((index(0), index(0))), builder)
            entries[node] = Text(builder.fresh(f"{name_of(node)}_entry"))
            self.constants.append(ir.let(c_type(node), str(entries[node]), entry))
            if node in used:
                yield node, self._looked_up(node, window, entries[node])

    def _looked_up(self, node: Node, window: Window, entry: Text) -> Value:
        """The node's values, by shuffles from the lanes' table. A plain integer needs no table.

        A shuffle ignores the bits of a lane's number that a code does not have.
        """
        if isinstance(node, Decode) and isinstance(node.type, Integer) and node.args[0] in self._windows:
            value = call(
                f"extract_integer<{window.bits}, {node.type.lowest}>", *window.slot(window.order), "0.0f"
            )
        else:
            code = call(f"Gemm::bits_from<{window.bits}>", window.name, window.place((window.order, LOOP)))
            value = call("from_lane", entry, code)
        return define(self._builder, name_of(node), window.order, lambda _: value, c_type(node))


def _typed(node: Node, words: Value) -> Value:
    if isinstance(node, Constant):
        return Value(Order(), lambda _: Text(literal(node.value)))
    return Value(
        words.order, lambda loop: call({"float": "as_float"}.get(c_type(node), c_type(node)), words.at(loop))
    )


def _is_arithmetic(node: Node) -> bool:
    """Whether the node's value follows from its operands', wherever it lies."""
    if isinstance(node, Encode | Lookup):
        return node.mode is not Mode.STOCHASTIC if isinstance(node, Encode) else node.array.values is not None
    return (
        isinstance(node, Apply | Decode | DecodeMinusZero | MultiplyAdd | OnePlusExp | Reinterpret | Round)
        and not node.loops
    )
