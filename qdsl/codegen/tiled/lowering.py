"""Lowers a pass's nodes to statements that compute them in registers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.codecs import group_size
from qdsl.codegen.expressions import each_turn, spell
from qdsl.codegen.layout import Bit, LinearLayout, Order, bits_for, log2
from qdsl.codegen.nodes import (
    DecodeMinusZero,
    Gather,
    HalfWord,
    OnePlusExp,
    Ordinal,
    Read,
    Round,
    Total,
    c_type,
    captured,
    is_counted_gather,
    is_crop,
    name_of,
    operands,
)
from qdsl.codegen.text import Text, call
from qdsl.codegen.tiled import division, fast_dequant, fast_encode, halves, loads, reductions
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.tiled.scale_lanes import Registers
from qdsl.codegen.values import Value, Words, arrange, define, pack, run_of
from qdsl.model import graph
from qdsl.model.graph import Node, Op, Reduction
from qdsl.model.grids import ELEMENT, ROW, WHOLE, Grid
from qdsl.model.numbers import BF16, Float, Mode, Table

# An expression longer than this gets a name.
_INLINE_CHARACTERS = 64


class Lowering:
    """Computes some nodes for the elements at a cursor. `reads` are those that may load vectors.

    The `known` nodes have been computed, and some of them lie in `words`. If the work `ends_in_codes`,
    nothing but the nodes sees a value, so one may be inexact where their roundings hide that.
    """

    def __init__(
        self,
        builder: Builder,
        cursor: Cursor,
        nodes: Sequence[Node],
        reads: Mapping[Node, Access],
        known: Mapping[Node, Value] | None = None,
        words: Mapping[Node, Words] | None = None,
        ends_in_codes: bool = False,
    ) -> None:
        self._ends_in_codes = ends_in_codes
        self._builder = builder
        self._nodes = [node for node in nodes if node not in (known or ())]
        self._reads = reads
        dividing = {node.grid for node in nodes if isinstance(node, graph.Apply) and node.op is Op.DIVIDE}
        self.values = Registers(builder, cursor, known, dividing)
        self._words = dict(words or {})
        self._finals: dict[Node, list[Value]] = {}
        self._extremes: dict[Node, dict[Reduction, Value]] = defaultdict(dict)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for arg in operands(node):
                self._users[arg].append(node)

    def run(self, fenced: bool = False) -> Iterator[Node]:
        """Yields each node once it is computed. The loads come first, so that all are in flight together.

        If it is `fenced`, the assembler is held to that order unless other loads rule that out.
        """
        self._builder.emit(ir.BlankLine())
        outside_loops = [node for node in self._nodes if not node.loops]
        first = [node for node in outside_loops if self._is_loaded_first(node)]
        shifts: list[ir.Statement] = []
        for node in first:
            self.values.compute(node, partial(self._value, later=shifts))
            if node in self._words and not shifts and self._is_divided(node):
                loads.fill_past_the_end(self._builder, self.values.cursor, node.grid, self._words[node])
        late = [node for node in self._nodes if _loads(node) and node not in self._words]
        if fenced and all(map(is_counted_gather, late)):
            self._builder.emit(ir.Evaluate(call("keep_loads_early" if late else "keep_loads_together")))
        self._builder.emit(*shifts)
        yield from first
        for node in (node for node in outside_loops if node not in first):
            self.values.compute(node, self._value)
            yield node

    def _is_loaded_first(self, node: Node) -> bool:
        """What all rows share is in the cache. It would only take up registers while a row is reduced."""
        if not isinstance(node, Read):
            return False
        is_shared = node.grid.block == (WHOLE, 1) and not self._builder.unit.variant.small
        return not (
            is_shared and any(isinstance(n, graph.Reduce) and n.grid.block == ROW for n in self._nodes)
        )

    def _is_divided(self, read: Node) -> bool:
        """Whether floats go into a division of each, and nothing relies on zeros beyond their edge."""
        values = [v for n in self._users[read] for v in (self._users[n] if isinstance(n, HalfWord) else [n])]
        are_floats = all(isinstance(each, graph.Decode) and isinstance(each.type, Float) for each in values)
        if not (self._ends_in_codes and are_floats and read.grid.block == ELEMENT):
            return False
        divisions = (n.args for n in self._nodes if isinstance(n, graph.Apply) and n.op is Op.DIVIDE)
        dividends = (a for a, b in divisions if b.grid.block == ELEMENT and not division.is_short(a, b))
        is_plain = all(isinstance(n, graph.Apply | OnePlusExp) for each in values for n in self._users[each])
        return is_plain and read in graph.walk(dividends, operands)

    def _value(self, node: Node, later: list[ir.Statement] | None = None) -> Value:
        builder, cursor = self._builder, self.values.cursor
        if isinstance(node, graph.Loop):
            self._finals[node] = self._repeat(node)
            return Value(Order(), lambda _: Text(""))
        if self._ends_in_codes and (method := division.split_method(node, cursor.fragment, self._users)):
            return self._by_reciprocal(node, method)
        args = [self.values[arg] for arg in operands(node)]
        match node:
            case Read() | Gather() if node in self._reads:
                if loaded := loads.load(builder, cursor, self._reads[node], node.label, *args, later=later):
                    self._words[node] = loaded
                    return loaded.codes
            case graph.Decode() | DecodeMinusZero():
                loaded = self._words.get(node.args[0])
                unpacked = loaded and fast_dequant.unpack(builder, cursor.fragment, node, loaded, *args[1:])
                if unpacked:
                    return unpacked
            case graph.Encode() | Round() if self.values.is_whole and halves.is_operation(
                node, builder, cursor.fragment
            ):
                return self._in_halves(node)
            case Round(mode=Mode.EVEN):
                if rounded := fast_encode.cast(builder, name_of(node), node.type, args[0]):
                    return rounded
            case graph.Encode():
                if codes := fast_encode.by_lanes(builder, node, args[0]):
                    return codes
            case graph.Resize(args=(source,)) if _is_zero_outside(source) or is_crop(node):
                return args[0]
            case graph.Broadcast() | graph.Transpose() | graph.Reinterpret():
                return args[0]
            case graph.Final():
                return self._finals[node.args[0]][node.place]
            case graph.Reduce(args=(source,)):
                reducer = reductions.Reducer(builder, cursor, node)
                value = reducer.reduce(args[0], _is_zero_outside(source), self._pairs_of(source))
                self._extremes[source][node.kind] = value
                return value
            case Total():
                return reductions.total(builder, node)
            case graph.Butterfly():
                return reductions.butterfly(builder, cursor.fragment, node, args[0])
            case graph.Pick():
                return self._named(node, reductions.pick(builder, cursor.fragment, node, *args))
            case graph.Apply(op=Op.DIVIDE, args=(dividend, divisor)):
                flushed = division.ignores_tiny_values(node, self._users)
                sharing = set(args[0].order.bits) - set(args[1].order.bits)
                if 1 << len(sharing) >= heuristics.VALUES_FOR_A_RECIPROCAL:
                    name, bounds = node.label or "ratio", self._bounds(dividend) or args[:1]
                    inverse = self.values.derived(divisor, "reciprocal", division.reciprocal)
                    unsigned = self._ends_in_codes and division.ignores_signs_of_zeros(node, self._users)
                    return division.divide_by_one(
                        builder, cursor.fragment, name, (*args, inverse), bounds, flushed, unsigned
                    )
                if flushed and division.is_short(dividend, divisor):
                    return self._named(node, division.divide_each(cursor.fragment, *args))
        return self._named(node, self._cellwise(node, args))

    def _by_reciprocal(self, node: Node, method: division.Method) -> Value:
        dividend, divisor = node.args
        parts = partial(self.values.derived, divisor)
        pairs = self._pairs_of(dividend) if halves.type_of(dividend) == BF16 else None
        fragment, values = self.values.cursor.fragment, self.values[dividend]
        return self._named(
            node, division.by_reciprocal(self._builder, fragment, method, values, pairs, parts)
        )

    def _pairs_of(self, node: Node) -> Words | None:
        """The words in which a node's values lie as 16-bit floats, if the target can work on those."""
        if isinstance(node, graph.Resize):
            return self._pairs_of(node.args[0]) if _is_zero_outside(node.args[0]) else None
        if not (halves.type_of(node) and self._builder.codecs.has_halves and self.values.is_whole):
            return None
        return self._words.get(node if isinstance(node, Round) else node.args[0])

    def _in_halves(self, node: graph.Encode | Round) -> Value:
        builder, fragment = self._builder, self.values.cursor.fragment

        def operand(arg: Node) -> Words | Value:
            pairs = self._pairs_of(arg)
            if pairs and halves.has_pairs(pairs, fragment.registers_for(node.grid)):
                return pairs
            source = halves.unrounded(arg)
            return self.values[source if self._users[source] and arg.loops == node.loops else arg]

        words = halves.operate(builder, fragment, node, *map(operand, node.args[0].args))
        self._words[node] = words
        if isinstance(node, graph.Encode):
            return words.codes
        values = fast_dequant.natively(builder, name_of(node), node.type, words)
        assert values
        return values

    def _repeat(self, loop: graph.Loop) -> list[Value]:
        """Emits a loop, and returns its variables. What a turn defines is forgotten when it ends."""
        builder, cursor, shared_bytes = self._builder, self.values.cursor, self._builder.shared_bytes
        outer = {node: self.values[node] for node in captured(loop)}
        carried = [
            define(
                builder, name, cursor.fragment.registers_for(node.grid), self.values[node].at, mutable=True
            )
            for name, node in zip(loop.names, loop.initial, strict=True)
        ]
        with each_turn(builder, loop) as turn:
            inner, variables = copy(self), loop.bind(Value(Order(), lambda _: turn), carried)
            inner.values = Registers(builder, cursor, outer | variables)
            inner._extremes = defaultdict(dict, {node: {**self._extremes[node]} for node in outer})
            for node in (node for node in loop.body if node not in variables):
                inner.values.compute(node, inner._value)
            updates = [
                define(builder, f"next_{name}", own.order, inner.values[node].at)
                for name, own, node in zip(loop.names, carried, loop.updates, strict=True)
            ]
            for own, update in zip(carried, updates, strict=True):
                builder.emit(ir.Each(own.order.size, ir.Assign(own.at(own.order), update.at(own.order))))
            if builder.shared_bytes > shared_bytes:  # the next turn writes what slower warps may yet read
                builder.emit(ir.Barrier())
        return carried

    def _bounds(self, node: Node) -> list[Value]:
        """Reductions of the node that are at hand, and that no value exceeds in magnitude."""
        known = self._extremes[node]
        enough = [Reduction.AMAX], [Reduction.PEAK], [Reduction.HIGHEST, Reduction.LOWEST]
        return next(([known[kind] for kind in kinds] for kinds in enough if known.keys() >= set(kinds)), [])

    def _cellwise(self, node: Node, args: Sequence[Value]) -> Value:
        cursor = self.values.cursor
        bits = {bit for arg in args for bit in arg.order.bits}
        if _depends_on_place(node):
            bits.update(cursor.fragment.registers_for(node.grid).bits)

        def at(loop: LinearLayout) -> Text:
            return spell(node, [arg.at(loop) for arg in args], cursor.place(loop), self._builder)

        return Value(cursor.fragment.among(bits), at)

    def _named(self, node: Node, value: Value) -> Value:
        """Gives a value its own array, unless it reads well inside its one user."""
        users = self._users[node]
        if isinstance(node, graph.Constant) or not users:
            return value
        alone = len(users) == 1 and users[0].grid == node.grid and not isinstance(users[0], graph.Transpose)
        if (
            alone
            and _in_one_loop(node, users[0])
            and not node.label
            and len(value.at(value.order).text) <= _INLINE_CHARACTERS
        ):
            return value
        if isinstance(node, graph.Encode) and node.label:
            self._describe(node)
        return define(self._builder, name_of(node), value.order, value.at, c_type(node))

    def pack(
        self, node: Node, packed: Words, padded: Sequence[int], part: Callable[[Text], Text] | None = None
    ) -> None:
        """Packs a node's codes, or a part of each, with code 0 past the grid's edge on the `padded` axes."""
        codes, run = None, 0
        if isinstance(node, graph.Encode) and not self._users[node] and node not in self._words:
            self._describe(node)
            run = min(log2(group_size(node.type)), packed.vector_bits)
            codes = None if part else self._in_runs(node, packed, padded, run)
        if codes is None:
            codes, run = self.values[node].at(packed.order), 0
        place = self.values.cursor.place(packed.order.split(run)[1])
        live = place.inside(node.grid, node.grid.shape(*self._builder.live), padded)
        pack(self._builder, packed, lambda _: part(codes) if part else codes, live, run)

    def _in_runs(self, node: graph.Encode, packed: Words, padded: Sequence[int], run: int) -> Text | None:
        """Run `i` of 2^run codes, if they can be made a word at a time. Short vectors share a word."""
        builder, cursor, grid, order = self._builder, self.values.cursor, node.grid, packed.order
        group, shape = log2(group_size(node.type)), grid.shape(*builder.live)
        together = (bit for bit in order.bits[:run] if bit.axis ^ grid.frame.flipped in padded)
        crosses = not all(bit.never_crosses(grid, shape, cursor.tile.odd) for bit in together)
        fits = packed.bits == node.type.bits and run >= min(group, 2) and len(order.bits) >= group
        if not fits or (crosses and not (cursor.tile.odd == ELEMENT and _is_a_run(order, run, grid))):
            return None
        packing = fast_encode.in_groups(builder, cursor, node, [self.values[arg] for arg in node.args])
        if not packing:
            return None
        name, runs = packed.name.removesuffix("_words"), order.split(run)[1]
        arrays = (arrange(builder, f"{name}_unrounded", v, order, type) for type, v in packing.arrays.items())
        codes = word = call(
            packing.function, *(run_of(array, order.split(group)[1], 1 << group) for array in arrays)
        )
        if run < group:
            whole = Words(builder.fresh(f"{name}_groups"), packed.bits, order, group)
            pack(builder, whole, lambda _: word, group_bits=group)
            codes = whole.extract(runs, run)
        if crosses:
            axis = order.bits[0].axis ^ grid.frame.flipped
            codes = call(
                f"first_codes<{packed.bits}>", codes, shape[axis] - cursor.place(runs).cell(grid)[axis]
            )
        return codes

    def _describe(self, node: graph.Encode) -> None:
        mode = "" if node.mode is Mode.EVEN else f" round {node.mode}"
        block = "" if node.grid.block == (1, 1) else f" per {node.grid.block}"
        self._builder.emit(ir.BlankLine(), ir.Comment(f"{node.label}: {node.type}{mode}{block}"))


def _loads(node: Node) -> bool:
    has_table = isinstance(node, graph.Encode | graph.Decode) and isinstance(node.type, Table)
    return has_table or isinstance(node, Read | Gather | graph.Lookup | Total)


def _is_a_run(order: Order, count: int, grid: Grid) -> bool:
    """Whether so many leading bits number a grid's neighbouring cells along one axis, in order."""
    axis = order.bits[0].axis
    low = bits_for(grid.block[axis ^ grid.frame.flipped])
    return not order.flipped and order.bits[:count] == tuple(Bit(axis, low + k) for k in range(count))


def _in_one_loop(node: Node, user: Node) -> bool:
    """Whether the user is computed no more often than the node."""
    if isinstance(user, graph.Loop):
        return user.changes(node)
    return user.loops.bit_length() == node.loops.bit_length()


def _depends_on_place(node: Node) -> bool:
    if isinstance(node, graph.Encode):
        return node.mode is Mode.STOCHASTIC
    return isinstance(
        node, graph.Position | graph.Count | graph.HasRow | graph.Resize | Read | Ordinal | Gather
    )


def _is_zero_outside(node: Node) -> bool:
    """Whether cells beyond the node's grid hold +0, as those of an input do."""
    match node:
        case graph.Transpose(args=(source,)):
            return _is_zero_outside(source)
        case graph.Resize():
            return not is_crop(node)
        case graph.Decode(type=Float(), args=(Read(at=at),)):
            return at.is_input
    return False
