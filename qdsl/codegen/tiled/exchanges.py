"""The operations that combine values of different cells: reductions, butterflies and picks."""

from itertools import takewhile

from qdsl.codegen.expressions import Text, call, guarded, read_code
from qdsl.codegen.index import symbol, weigh
from qdsl.codegen.nodes import Read, Total
from qdsl.codegen.rewrites import ORDERED
from qdsl.codegen.tiled.bits import THREAD, Bit, Order, log2
from qdsl.codegen.tiled.builder import Builder, Value, array, run_of
from qdsl.model.graph import Butterfly, Pick, Reduce, Reduction
from qdsl.model.grids import COLS


class Reducer:
    """Folds a reduction's bits away: in registers, between lanes, and for waves through shared memory."""

    def __init__(self, builder: Builder, node: Reduce) -> None:
        self._builder = builder
        self._node = node
        self._source = node.args[0].grid
        self._kind = node.kind.name
        self._name = node.label or "_".join(filter(None, (node.kind, node.args[0].label)))
        self._threads = builder.cursor.fragment.threads
        self._lanes = dict(enumerate(self._threads.bits[: log2(builder.scope.unit.target.wave)]))
        self._left = sorted(
            filter(self._is_reduced, builder.cursor.fragment.registers.bits + self._threads.bits)
        )

    def reduce(self, value: Value, is_zero_outside: bool) -> Value:
        registers = self._builder.cursor.registers(self._source)
        if set(value.order.bits) != set(registers.bits):
            value = Value(registers, value.at)
        if not self._left and self._node.kind is Reduction.AMAX:
            value = self._define(value.order, call("magnitude", value.at(value.order)))
        if not (is_zero_outside and self._node.kind in (Reduction.AMAX, Reduction.PEAK)):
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
                value = self._between_waves(value)
        return value

    def _is_reduced(self, bit: Bit) -> bool:
        return bit.changes(self._source) and not bit.changes(self._node.grid)

    def _define(self, order: Order, text: Text) -> Value:
        name = f"{self._name}_part" if self._left else self._name
        return self._builder.define(name, order, lambda _: text)

    def _mask_edges(self, value: Value) -> Value:
        """Cells beyond the edge become the identity, once those that share their fate are folded."""
        grid, shape = self._source, self._source.shape(*self._builder.scope.live)

        def is_safe(bit: Bit) -> bool:
            return bit.never_crosses(grid, shape)

        axes = tuple({bit.axis ^ grid.frame.flipped for bit in self._left if not is_safe(bit)})
        cursor = self._builder.cursor
        if not cursor.place(value.order).inside(grid, shape, axes):
            return value
        select = takewhile if self._node.kind in ORDERED else filter
        safe = list(select(lambda bit: bit in value.order.bits and is_safe(bit), self._left))
        folded = self._in_registers(value, safe) if safe else value

        def masked(loop: Order) -> Text:
            inside = cursor.place(loop).inside(grid, shape, axes)
            return guarded(inside, folded.at(loop), f"identity<{self._kind}>()")

        return Value(folded.order, masked)

    def _in_registers(self, value: Value, bits: list[Bit]) -> Value:
        kept = value.order.only(lambda bit: bit not in bits)
        flipped = value.order.flipped - set(bits)
        source = self._builder.arrange(value, Order((*bits, *kept.bits), flipped), f"{self._name}_terms")
        self._left = [bit for bit in self._left if bit not in bits]
        count = 1 << len(bits)
        return self._define(kept, call(f"fold<{self._kind}, {count}>", run_of(source, kept, count)))

    def _between_lanes(self, value: Value) -> Value:
        masks = {bit: 1 << lane for lane, bit in self._lanes.items()}
        bits = list(takewhile(masks.__contains__, self._left))
        self._left = self._left[len(bits) :]
        function = f"across<{self._kind}, {', '.join(str(masks[bit]) for bit in bits)}>"
        return self._define(value.order, call(function, value.at(value.order)))

    def _between_waves(self, value: Value) -> Value:
        """Moves the bits that are left into registers, or if they are many into lanes that are done."""
        builder, threads = self._builder, self._threads
        kept_threads = [bit for bit in threads.bits if bit.changes(self._node.grid)]
        kept = Order(tuple(bit for bit in value.order.bits if bit not in self._left))
        image = Order((*self._left, *kept_threads, *kept.bits))
        idle = [lane for lane, bit in self._lanes.items() if bit not in kept_threads]
        self._lanes = dict(zip(idle, self._left, strict=False)) if len(self._left) > 3 else {}
        order = Order((*self._left[len(self._lanes) :], *kept.bits))
        sources = [
            self._lanes.get(k) or (bit if bit in kept_threads else None) for k, bit in enumerate(threads.bits)
        ]
        mine = weigh(THREAD, [image.mask([bit]) if bit else 0 for bit in sources])
        shared = builder.share(f"{self._name}_shared", 4 * image.size)
        builder.emit(
            "publish",
            shared=shared,
            shared_size=image.size,
            repeats=threads.mask(bit for bit in threads.bits if bit not in image.bits),
            size=value.order.size,
            place=threads.within(image, THREAD) + value.order.within(image),
            value=value.at(value.order),
        )
        return Value(order, lambda loop: Text(f"{shared}[{mine + loop.within(image)}]"))


def total(builder: Builder, node: Total) -> Value:
    (read,) = node.args[0].args
    assert isinstance(read, Read)
    rows, cols = read.at.extent
    name, pointer = builder.scope.names.fresh(node.label), builder.scope.pointer(read.at.buffer)
    value = call("as_float", read_code(pointer, 32, 32, symbol("n") * 32))
    builder.emit("total", name=name, kind=node.kind.name, count=rows * cols, value=value)
    return array(name, Order(()))


def butterfly(builder: Builder, node: Butterfly, value: Value) -> Value:
    fragment, bit = builder.cursor.fragment, Bit(COLS ^ node.grid.frame.flipped, log2(node.stride))
    order = builder.cursor.registers(node.grid)
    source = builder.arrange(value, order, "hadamard_input")
    lane, register = fragment.threads.mask([bit]), order.mask([bit])
    partner = f"from_partner<{lane}>({source}[i])" if lane else f"{source}[i ^ {register}]"
    text = call("butterfly", f"{source}[i]", partner, f"thread & {lane}" if lane else f"i & {register}")
    return builder.define(node.label or f"hadamard{2 * node.stride}", order, lambda _: text)


def pick(builder: Builder, node: Pick, choices: Value, number: Value) -> Value:
    """Between values of one row that a thread holds."""
    source = node.args[0].grid
    outer = builder.cursor.registers(source).only(lambda bit: bit.changes(source.per(node.block)))
    inner = Order(tuple(sorted(set(builder.cursor.registers(source).bits) - set(outer.bits))))
    name = builder.arrange(choices, Order(inner.bits + outer.bits), "choices")

    def chosen(loop: Order) -> Text:
        return call(f"choose<{inner.size}>", f"{name} + {loop.within(outer) * inner.size}", number.at(loop))

    return Value(builder.among({*outer.bits, *number.order.bits}), chosen)
