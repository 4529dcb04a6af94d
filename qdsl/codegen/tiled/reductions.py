"""The operations that combine values of different cells: reductions, butterflies and picks."""

from functools import partial
from itertools import takewhile

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder, UntiledError
from qdsl.codegen.conversion import convert
from qdsl.codegen.expressions import across_32_lanes, read_partial
from qdsl.codegen.index import Index, symbol, weigh
from qdsl.codegen.layout import (
    LOOP,
    ORIGIN,
    THREAD,
    Bit,
    Fragment,
    LinearLayout,
    Order,
    bits_for,
    leading,
    log2,
)
from qdsl.codegen.nodes import Exchange, Read, Total
from qdsl.codegen.rewrites import ORDERED
from qdsl.codegen.text import Text, address, call, guarded
from qdsl.codegen.tiled import halves
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.values import Value, Words, arrange, array, define, run_of
from qdsl.model.graph import Butterfly, Pick, Reduce, Reduction
from qdsl.model.grids import COLS


class Reducer:
    """Folds a reduction's bits away in registers and between lanes, after converting those of warps."""

    def __init__(self, builder: Builder, cursor: Cursor, node: Reduce) -> None:
        self._builder, self._cursor, self._node = builder, cursor, node
        self._source = node.args[0].grid
        self._kind = node.kind.name
        self._name = node.label or "_".join(filter(None, (node.kind, node.args[0].label)))
        self._threads = cursor.fragment.threads
        self._lanes = dict(enumerate(self._threads.bits[: builder.target.lane_bits]))
        self._left = sorted(filter(self._is_reduced, cursor.fragment.registers.bits + self._threads.bits))

    def reduce(self, value: Value, is_zero_outside: bool, pairs: Words | None = None) -> Value:
        """The result. `pairs` holds the same values as 16-bit floats."""
        registers = self._cursor.fragment.registers_for(self._source)
        if set(value.order.bits) != set(registers.bits):
            value = Value(registers, value.at)
        if self._node.kind is Reduction.SUM_IN_ORDER:
            return self._in_order(self._mask_edges(value))
        if not self._left and self._node.kind is Reduction.AMAX:
            value = self._define(value.order, call("magnitude", value.at(value.order)))
        ignores_edges = is_zero_outside and self._node.kind in (Reduction.AMAX, Reduction.PEAK)
        if (
            pairs
            and pairs.vector_bits
            and pairs.order.size == registers.size
            and self._node.kind not in ORDERED
        ):
            value = self._in_halves(pairs, ignores_edges) or value
        if not ignores_edges:
            value = self._mask_edges(value)
        while self._left:
            if self._node.kind not in ORDERED:
                self._left.sort(
                    key=lambda bit: (bit not in value.order.bits, bit not in self._lanes.values())
                )
            if self._left[0] in value.order.bits:
                value = self._in_registers(value, list(takewhile(value.order.bits.__contains__, self._left)))
            elif self._left[0] in self._lanes.values():
                value = self._between_lanes(value)
            else:
                value = self._out_of_warps(value)
        return value

    def _is_reduced(self, bit: Bit) -> bool:
        return bit.changes(self._source) and not self._is_kept(bit)

    def _is_kept(self, bit: Bit) -> bool:
        return bit.changes(self._node.grid)

    def _define(self, order: Order, text: Text) -> Value:
        name = f"{self._name}_part" if self._left else self._name
        return define(self._builder, name, order, lambda _: text)

    def _in_halves(self, pairs: Words, ignores_edges: bool) -> Value | None:
        """The value after folding those of a thread's registers that need no mask, two at a time."""
        builder, type = self._builder, halves.type_of(self._node.args[0])
        bits = [
            bit for bit in pairs.order.bits if bit in self._left and (ignores_edges or self._is_safe(bit))
        ]
        if not type or len(bits) < 3 or bits[0] != pairs.order.bits[0]:
            return None
        kept, count = Order(bit for bit in pairs.order.bits if bit not in bits), 1 << len(bits) - 1
        terms = Order((*bits[1:], *kept.bits))
        words = arrange(
            builder, f"{self._name}_pairs", Value(terms, partial(pairs.extract, group_bits=1)), terms, "u32"
        )
        combine = f"{self._node.kind.name.lower()}_halves<{halves.flag(type)}>"
        folded = call(f"fold_halves<{combine}, {count}>", run_of(words, kept, count))
        both = builder.fresh(f"{self._name}_halves")
        builder.emit(
            ir.DefineArray("float", both, (2 * kept.size,)),
            ir.Each(kept.size, ir.Evaluate(call(f"unpack_{type}", folded, run_of(both, kept, 2)))),
        )
        self._left = [bit for bit in self._left if bit not in bits]
        return self._define(kept, call(f"fold<{self._kind}, 2>", run_of(both, kept, 2)))

    def _is_safe(self, bit: Bit) -> bool:
        return bit.never_crosses(self._source, self._source.shape(*self._builder.live), self._cursor.tile.odd)

    def _mask_edges(self, value: Value) -> Value:
        """The value with the identity for cells past the edge. Cells that never cross it are folded first."""
        grid, shape, cursor = self._source, self._source.shape(*self._builder.live), self._cursor
        axes = tuple({bit.axis ^ grid.frame.flipped for bit in self._left if not self._is_safe(bit)})
        if not cursor.place(value.order).inside(grid, shape, axes):
            return value
        select = takewhile if self._node.kind in ORDERED else filter
        safe = list(select(lambda bit: bit in value.order.bits and self._is_safe(bit), self._left))
        is_tree = self._node.kind is not Reduction.SUM_IN_ORDER
        folded = self._in_registers(value, safe) if safe and is_tree else value

        def masked(loop: LinearLayout) -> Text:
            inside = cursor.place(loop).inside(grid, shape, axes)
            return guarded(inside, folded.at(loop), f"identity<{self._kind}>()")

        return Value(folded.order, masked)

    def _in_registers(self, value: Value, bits: list[Bit]) -> Value:
        kept = value.order.only(lambda bit: bit not in bits)
        terms = Order((*bits, *kept.bits), value.order.flipped - set(bits))
        source = arrange(self._builder, f"{self._name}_terms", value, terms)
        self._left = [bit for bit in self._left if bit not in bits]
        count = 1 << len(bits)
        return self._define(kept, call(f"fold<{self._kind}, {count}>", run_of(source, kept, count)))

    def _in_order(self, value: Value) -> Value:
        """A running sum. Every lane adds its next run of registers, and that of the lane in turn counts."""
        builder, across = self._builder, COLS ^ self._source.frame.flipped
        bits = sorted(self._left, key=lambda bit: (bit.axis != across, bit.level))
        run, runs = Order(bits).split(leading(bits, value.order.bits.__contains__))
        kept = value.order.only(lambda bit: bit not in bits)
        later = runs.only(value.order.bits.__contains__)
        flipped = value.order.flipped - set(bits)
        layout, steps = Order(later.bits + kept.bits, flipped), Order(runs.bits + kept.bits, flipped)
        terms = arrange(builder, f"{self._name}_terms", value, Order(run.bits + layout.bits, flipped))
        first = address(terms, steps.within(layout) * run.size) if run.bits or layout.bits else f"&{terms}"
        add = partial(call, f"add_in_order<{run.size}>")
        kept = Order(kept.bits, flipped)
        if not runs.bits:
            return define(builder, self._name, kept, lambda _: add("0.0f", first))
        sums = define(builder, self._name, kept, lambda _: Text("0.0f"), mutable=True)
        lane = _lane_of(builder, self._threads, [*steps.bits[: len(runs.bits)]], LOOP % runs.size, later)
        step = call("from_lane", add(sums.at(steps), first), lane)
        builder.emit(ir.Each(steps.size, ir.Assign(sums.at(steps), step)))
        return sums

    def _between_lanes(self, value: Value) -> Value:
        masks = {bit: 1 << lane for lane, bit in self._lanes.items()}
        bits = list(takewhile(masks.__contains__, self._left))
        self._left = self._left[len(bits) :]
        function = f"across<{self._kind}, {', '.join(str(masks[bit]) for bit in bits)}>"
        return self._define(value.order, call(function, value.at(value.order)))

    def _out_of_warps(self, value: Value) -> Value:
        """The value with the bits that are left in registers, or if they are many in lanes that are done."""
        left, kept_threads = self._left, self._threads.keeping(self._is_kept)
        kept = [bit for bit in value.order.bits if bit not in left]
        idle = [lane for lane, bit in self._lanes.items() if not self._is_kept(bit)]
        are_many = 1 << len(left) > heuristics.MOST_PARTIALS_IN_A_THREAD
        self._lanes = dict(zip(idle, left, strict=False)) if are_many else {}

        bases = list(kept_threads.bases)
        for lane, bit in self._lanes.items():
            bases[lane] = frozenset([bit])
        target = Fragment(Order((*left[len(self._lanes) :], *kept)), LinearLayout(tuple(bases)))
        image = Order((*left, *kept_threads.bits, *kept))
        threads = self._threads.keeping(image.bits.__contains__)
        return self._of_live_warps(convert(self._builder, self._name, value, threads, target, image), target)

    def _of_live_warps(self, parts: Value, fragment: Fragment) -> Value:
        """The partial results, with the identity for those of warps that may not have been launched."""
        tile, warps = self._cursor.tile, self._threads.bits[self._builder.target.lane_bits :]
        if not tile.idle_threads:
            return parts
        own = fragment.threads.keeping(warps.__contains__).coordinate(COLS, THREAD)

        def masked(loop: LinearLayout) -> Text:
            first = own + loop.keeping(warps.__contains__).coordinate(COLS)
            return guarded([f"{first} < {tile.live_cols}"], parts.at(loop), f"identity<{self._kind}>()")

        return Value(parts.order, masked)


def total(builder: Builder, node: Total) -> Value:
    """A reduction of an earlier pass's partial results, which every 32 lanes compute for themselves."""
    (read,) = node.args[0].args
    assert isinstance(read, Read)
    (rows, cols), name, kind = read.at.extent, builder.fresh(node.label), node.kind.name
    step = ir.Assign(name, call(f"combine<{kind}>", name, read_partial(builder, read.at)))
    builder.emit(
        ir.variable("float", name, call(f"identity<{kind}>")),
        ir.For("u32", "n", "thread % 32", [f"n < {rows * cols}"], 32, heuristics.REDUCTION_UNROLL, step),
        ir.Assign(name, across_32_lanes(node.kind, name)),
    )
    return array(name, Order())


def butterfly(builder: Builder, fragment: Fragment, node: Butterfly, value: Value) -> Value:
    """One level of `hadamard`, or an exchange, whose partner is in another register or another lane."""
    bit, order = Bit(COLS ^ node.grid.frame.flipped, log2(node.stride)), fragment.registers_for(node.grid)
    source = arrange(builder, "paired" if isinstance(node, Exchange) else "hadamard_input", value, order)
    lane, register = fragment.threads.mask([bit]), order.mask([bit])
    partner = f"from_partner<{lane}>({source}[i])" if lane else f"{source}[i ^ {register}]"
    if isinstance(node, Exchange):
        return define(builder, node.label or "partner", order, lambda _: Text(partner))
    text = call("butterfly", f"{source}[i]", partner, f"thread & {lane}" if lane else f"i & {register}")
    return define(builder, node.label or f"hadamard{2 * node.stride}", order, lambda _: text)


def pick(builder: Builder, fragment: Fragment, node: Pick, choices: Value, number: Value) -> Value:
    """A `pick` among values of one row that a thread holds, or else the lanes of a warp."""
    source = node.args[0].grid
    outer = fragment.registers_for(source.per(node.block))
    inner = Order(sorted(set(fragment.registers_for(source).bits) - set(outer.bits)))
    order = fragment.among({*outer.bits, *number.order.bits})
    if inner.size < source.cells(node.block).cols:
        return _pick_from_lanes(
            builder, fragment.threads, node, Value(inner, choices.at), Value(order, number.at)
        )
    name = arrange(builder, "choices", choices, Order(inner.bits + outer.bits))

    def chosen(loop: LinearLayout) -> Text:
        return call(f"choose<{inner.size}>", f"{name} + {loop.within(outer) * inner.size}", number.at(loop))

    return Value(order, chosen)


def _pick_from_lanes(
    builder: Builder, threads: LinearLayout, node: Pick, choices: Value, number: Value
) -> Value:
    """A shuffle for each register in the order of `choices` that may hold the pick, and a choice of one."""
    source, inner, order = node.args[0].grid, choices.order, number.order
    levels = range(bits_for(source.block.cols), bits_for(node.block.cols))
    bits = [Bit(COLS ^ source.frame.flipped, level) for level in levels]
    which = define(
        builder, "which", order, lambda n: call("clamp_index", number.at(n), 1 << len(bits)), "u32"
    )

    own = LinearLayout((ORIGIN,) * len(inner.bits) + order.bases)
    held = LinearLayout(inner.bases + order.keeping(lambda bit: bit not in bits).bases)
    lane = _lane_of(builder, threads, bits, symbol(which.at(own).text), inner)
    fetched = arrange(
        builder, "fetched", Value(Order(), lambda _: call("from_lane", choices.at(held), lane)), own
    )
    if not inner.bits:
        return array(fetched, order)

    def chosen(loop: LinearLayout) -> Text:
        register = Order(bits).within(inner, symbol(which.at(loop).text))
        return call(f"choose<{inner.size}>", f"{fetched} + {loop.within(order) * inner.size}", register)

    return Value(order, chosen)


def _lane_of(builder: Builder, threads: LinearLayout, bits: list[Bit], number: Index, held: Order) -> Index:
    """The lane that differs from this one only in `bits`, and has those of `number`. Registers hold some."""
    masks = [threads.mask([bit]) for bit in bits]
    if any(
        not 0 < mask < builder.target.wave
        for mask, bit in zip(masks, bits, strict=True)
        if bit not in held.bits
    ):
        raise UntiledError("it takes values one at a time from more than a warp holds")
    return symbol(f"({THREAD} & {builder.target.wave - 1 - sum(masks)})") + weigh(number, masks)
