"""Writes the statements of a pass: its loads, then each node in turn, storing codes as they are ready."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from qdsl.codegen.codecs import group_size
from qdsl.codegen.expressions import Text, bit_slice, spell
from qdsl.codegen.nodes import Gather, Ordinal, Read, Write, c_type, name_of, operands
from qdsl.codegen.tiled import division, exchanges, transfers, words
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.bits import Order, log2
from qdsl.codegen.tiled.builder import Builder, Value
from qdsl.codegen.tiled.words import Words
from qdsl.codegen.tuning import Tuning
from qdsl.model import graph
from qdsl.model.graph import Node, Op, Reduction
from qdsl.model.numbers import Float, Mode

# An expression longer than this gets a name.
_INLINE_CHARACTERS = 64

# Staging costs a barrier, and has to save this share of the traffic.
_WORTH_STAGING = 0.05


class Lowering:
    def __init__(
        self, builder: Builder, nodes: Sequence[Node], accesses: Mapping[object, Access], tuning: Tuning
    ) -> None:
        self._builder = builder
        self._nodes = nodes
        self._accesses = accesses
        self._tuning = tuning
        self._codecs = builder.scope.unit.codecs
        self._values: dict[Node, Value] = {}
        self._words: dict[Node, Words] = {}
        self._bounds: dict[Node, Value] = {}
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for arg in operands(node):
                self._users[arg].append(node)

    def run(self, writes: Sequence[Write]) -> None:
        self._builder.lines.append("")
        for node in sorted(self._nodes, key=lambda node: not isinstance(node, Read)):
            self._values[node] = self._value(node)
            for write in (write for write in writes if write.codes is node):
                self._store(write)

    def _value(self, node: Node) -> Value:
        builder, args = self._builder, [self._values[arg] for arg in operands(node)]
        match node:
            case Read() if loaded := transfers.load(builder, self._accesses[node], node.label):
                self._words[node] = loaded
                return loaded.codes
            case graph.Decode(type=type, args=(codes,)) if codes in self._words:
                unpacker, loaded = self._codecs.unpacker(type), self._words[codes]
                if unpacker and 1 << loaded.vector_bits >= group_size(type):
                    return words.unpack_and_convert(builder, loaded, type, unpacker, name_of(node))
            case graph.Resize(args=(source,)) if _is_zero_outside(source) or _is_cropped(node):
                return args[0]
            case graph.Broadcast() | graph.Transpose():
                return args[0]
            case graph.Reduce(args=(source,)):
                value = exchanges.Reducer(builder, node).reduce(args[0], _is_zero_outside(source))
                if node.kind is Reduction.AMAX:
                    self._bounds[source] = value
                return value
            case graph.Butterfly():
                return exchanges.butterfly(builder, node, args[0])
            case graph.Pick():
                return self._named(node, exchanges.pick(builder, node, *args))
            case graph.Apply(op=Op.DIVIDE, args=(dividend, _)):
                shared = len(set(args[0].order.bits) - set(args[1].order.bits)) >= 2
                if shared and division.ignores_tiny_values(self._users[node]):
                    name, bound = node.label or "ratio", self._bounds.get(dividend, args[0])
                    return division.divide(builder, name, args[0], args[1], bound)
        return self._named(node, self._cellwise(node, args))

    def _cellwise(self, node: Node, args: Sequence[Value]) -> Value:
        builder = self._builder
        bits = {bit for arg in args for bit in arg.order.bits}
        if _depends_on_place(node):
            bits.update(builder.cursor.registers(node.grid).bits)

        def at(loop: Order) -> Text:
            return spell(node, [arg.at(loop) for arg in args], builder.cursor.place(loop), builder.scope)

        return Value(builder.among(bits), at)

    def _named(self, node: Node, value: Value) -> Value:
        """Gives a value its own array, unless it reads well inside its one user."""
        users = self._users[node]
        if isinstance(node, graph.Constant) or not users:
            return value
        alone = len(users) == 1 and users[0].grid == node.grid and not isinstance(users[0], graph.Transpose)
        if alone and not node.label and len(value.at(value.order).text) <= _INLINE_CHARACTERS:
            return value
        if isinstance(node, graph.Encode) and node.label:
            self._describe(node)
        return self._builder.define(name_of(node), value.order, value.at, c_type(node))

    def _describe(self, node: graph.Encode) -> None:
        mode = "" if node.mode is Mode.EVEN else f" round {node.mode}"
        block = "" if node.grid.block == (1, 1) else f" per {node.grid.block}"
        self._builder.comment(f"{node.label}: {node.type}{mode}{block}")

    def _store(self, write: Write) -> None:
        access, staged = self._accesses[write], self._tuning.staged
        if isinstance(write.codes, graph.Encode) and not self._users[write.codes]:
            self._describe(write.codes)
        traffic = sum(access.weight for access in self._accesses.values())
        threshold = _WORTH_STAGING * traffic if staged is None else 0 if staged else float("inf")
        worth_it = transfers.wasted_bits(self._builder, access) > threshold
        transfers.store(self._builder, access, write.name, partial(self._fill, write), worth_it)

    def _fill(self, write: Write, packed: Words) -> None:
        """Padding is filled with code 0."""
        builder, node, grid = self._builder, write.codes, write.at.grid
        shape = grid.shape(*builder.scope.live)
        padded = tuple(
            k for k in (0, 1) if shape[k] != write.at.extent[k] or self._accesses[write].is_clipped
        )

        def live(loop: Order) -> list[str]:
            return builder.cursor.place(loop).inside(grid, shape, padded)

        if (
            isinstance(node, graph.Encode)
            and not self._users[node]
            and (packed.bits, write.low) == (write.width, 0)
        ):
            packer, group = self._codecs.packer(node.type, node.mode), log2(group_size(node.type))
            spans = ((bit.axis ^ grid.frame.flipped, 2 << bit.level) for bit in packed.order.bits[:group])
            alike = all(k not in padded or shape[k].multiple * grid.block[k] % span == 0 for k, span in spans)
            if packer and packed.vector_bits >= group and alike and write.at.bits == write.width:
                words.convert_and_pack(builder, packed, node.type, packer, self._values[node.args[0]], live)
                return
        codes = self._values[node]
        sliced = Value(
            codes.order, lambda loop: bit_slice(codes.at(loop), write.low, write.at.bits, write.width)
        )
        words.pack(builder, packed, sliced, live)


def _depends_on_place(node: Node) -> bool:
    if isinstance(node, graph.Encode):
        return node.mode is Mode.STOCHASTIC
    return isinstance(node, graph.Position | graph.Resize | Read | Ordinal | Gather)


def _is_cropped(node: graph.Resize) -> bool:
    return len(node.grid.frame.steps) < len(node.args[0].grid.frame.steps)


def _is_zero_outside(node: Node) -> bool:
    """Whether cells beyond the node's grid hold +0, as those of an input do."""
    match node:
        case graph.Transpose(args=(source,)):
            return _is_zero_outside(source)
        case graph.Resize():
            return not _is_cropped(node)
        case graph.Decode(type=Float(), args=(Read(at=at),)):
            return at.is_input
    return False
