"""The format's part of the GEMM's consumers: from a stage to the tensor cores' operands."""

from contextlib import ExitStack
from functools import partial

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder, UntiledError
from qdsl.codegen.gemm.configs import Tiling
from qdsl.codegen.gemm.lane_tables import LaneTables
from qdsl.codegen.gemm.packed import Handed, gathered
from qdsl.codegen.gemm.pair_tables import PairTables
from qdsl.codegen.gemm.staging import Reader, Window
from qdsl.codegen.index import symbol
from qdsl.codegen.layout import LOOP, Order
from qdsl.codegen.nodes import c_type, operands
from qdsl.codegen.text import Text, call, literal, subscript
from qdsl.codegen.tiled.access import reads_of
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.codegen.values import Value, Words, pack
from qdsl.model.graph import Constant, Node, walk
from qdsl.model.grids import AXES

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
                windows = {read: self._windows[read] for read in self._decoding.staged}
                tables, order = PairTables(builder, windows, self.constants), self._tiling.batch.registers
                name = packed.emit(tables, windows[self._decoding.root], order, handed)
            else:
                name = self._value_by_value(cursor, handed)
            builder.emit(ir.Evaluate(call("take", name, _STRIP, _BATCH)))

    def _load(self, keys: list[Node | Handed], whole_stage: bool) -> None:
        for key in keys:
            staged, name = self._tiling.contents[key], key.name if isinstance(key, Handed) else key.label
            by_bytes = key is self._decoding.picked_by_bytes or self._is_gathered(key)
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
        known = {each.node: _typed(each.node, value) for each, value in handed.items()}
        tables = LaneTables(builder, batch, {read: self._windows[read] for read in words}, self.constants)
        known |= dict(tables.values([*filter(None, (decoding.root, decoding.unusual_root))], known))
        known |= {read: loaded.codes for read, loaded in words.items()}
        down, across = (
            sum((order.coordinate(axis, n) for order, n in self._counters), cursor.corner[axis])
            for axis in AXES
        )
        cursor = Cursor(cursor.tile, (down, across), cursor.bounds, batch, (down, across))
        lowered = partial(self._lowered, cursor.moved(builder, batch, "row", "col"), known, words)
        if not decoding.unusual_root:
            return str(lowered(decoding.root).vector)
        name, size = builder.fresh("either"), batch.registers.size // 2
        builder.emit(ir.DefineArray("u32", name, (size,)))
        branches = builder.inside(ir.If(["is_usual"])), builder.otherwise()
        for branch, root in zip(branches, (decoding.root, decoding.unusual_root), strict=True):
            with branch:
                own = subscript(str(lowered(root).vector), LOOP)
                builder.emit(ir.Each(size, ir.Assign(subscript(name, LOOP), own)))
        return name

    def _lowered(
        self, cursor: Cursor, known: dict[Node, Value], words: dict[Node, Words], root: Node
    ) -> Words:
        """Emits a batch's operands."""
        builder, registers = self._builder, cursor.fragment.registers
        nodes = walk([root], lambda node: () if node in known else operands(node))
        reads = reads_of(node for node in nodes if node not in known)
        lowering = Lowering(builder, cursor, nodes, reads, known, words)
        for _ in lowering.run():
            pass
        if builder.shared_bytes:
            raise UntiledError("its decoding combines values of several warps")
        result = Words(builder.fresh("operands"), 16, registers, len(registers.bits))
        lowering.pack(root, result, padded=())
        return result

    def _words(self, read: Node) -> Words:
        window = self._windows[read]
        if not self._is_gathered(read):
            return window
        order = self._tiling.batch.among(window.order.bits)
        dense = Words(self._builder.fresh(f"{read.label}_bytes"), 8, order, len(order.bits))
        pack(self._builder, dense, lambda _: gathered(window, order, 8), group_bits=2)
        return dense


def _typed(node: Node, words: Value) -> Value:
    if isinstance(node, Constant):
        return Value(Order(), lambda _: Text(literal(node.value)))
    return Value(
        words.order, lambda loop: call({"float": "as_float"}.get(c_type(node), c_type(node)), words.at(loop))
    )
