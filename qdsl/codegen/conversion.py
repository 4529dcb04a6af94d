"""The layout conversion: the one way in which a tile's values move between threads.

It works out which thread and register hold each element that the target wants, and takes the cheapest route:
a choice among the thread's own registers, a shuffle, or shared memory.
"""

from typing import TypeVar, cast

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.index import symbol
from qdsl.codegen.layout import LOOP, THREAD, Fragment, LinearLayout, Order, leading, xor_sum
from qdsl.codegen.shared import SharedCodes, SharedValues, without_conflicts
from qdsl.codegen.text import call
from qdsl.codegen.values import Value, Words, arrange, array, define, run_of
from qdsl.model.calls import VECTOR_BYTES

Held = TypeVar("Held", bound=Value | Words)


def convert(
    builder: Builder,
    name: str,
    held: Held,
    threads: LinearLayout,
    target: Fragment,
    image: Order | None = None,
    type: str = "float",
) -> Held:
    """What `threads` hold, in the layout of `target`. Every thread of the block must get here.

    `threads` has copies where the values do not depend on a thread. If they pass through shared memory, they
    lie there in the order of `image`. Packed codes always do, and need an image of which the vectors of both
    layouts are runs.
    """
    if isinstance(held, Value):
        image = image or Order(dict.fromkeys(threads.bits + held.order.bits))
        return cast(Held, _Route(builder, name, held, threads, target, type).take(image))
    assert image
    return cast(Held, _codes_through_shared(builder, name, held, threads, target, image))


def first_copies(threads: LinearLayout) -> list[str]:
    """The condition that picks one of the threads that hold the same elements."""
    return [f"({THREAD} & {threads.copies}) == 0"] if threads.copies else []


def takes_part(threads: LinearLayout, block: LinearLayout) -> list[str]:
    """The condition that a thread of the block is one of `threads`, which may be fewer."""
    return [f"{THREAD} < {threads.size}"] if threads.size < block.size else []


class _Route:
    """For each bit of the target's threads and registers: the thread and the register that it changes."""

    def __init__(
        self, builder: Builder, name: str, value: Value, threads: LinearLayout, target: Fragment, type: str
    ) -> None:
        if value.order.mask(value.order.flipped):
            value = define(builder, name, Order(value.order.bits), value.at, type)
        self._builder, self._name, self._type = builder, name, type
        self._value, self._threads, self._target = value, threads, target
        self._order = Order(target.registers.bits)

        source = LinearLayout(value.order.bases + threads.bases)
        by_thread, by_register = (
            [divmod(source.number(basis), value.order.size) for basis in part.bases]
            for part in (target.threads, target.registers)
        )
        # The bits of a thread's number that its source does not share, and what they change there.
        own = [1 << k & ~threads.copies for k in range(len(by_thread))]
        self._moved = {k: thread for k, (thread, _) in enumerate(by_thread) if thread != own[k]}
        self._fetched = [thread for thread, _ in by_register]
        self._choosers = {k: value.order.element(n) for k, (_, n) in enumerate(by_thread) if n}
        self._wanted = LinearLayout(tuple(value.order.element(n) for _, n in by_register))

    def take(self, image: Order) -> Value:
        crossed = [*(1 << k for k in self._moved), *self._moved.values(), *self._fetched]
        if not any(crossed):
            return self._choose()
        if not self._choosers and max(crossed) < self._builder.target.wave:
            return self._shuffle()
        return self._through_shared(image)

    def _choose(self) -> Value:
        """The conversion within a thread, which selects a register that may depend on its number."""
        builder, order, choosers = self._builder, self._order, self._choosers
        layout = LinearLayout((*choosers.values(), *self._wanted.bases))
        choices = arrange(builder, self._name, self._value, layout, self._type)
        if not choosers:
            return array(choices, order)
        function = f"own_share<{', '.join(str(1 << k) for k in reversed(choosers))}>"
        chosen = call(function, run_of(choices, order, 1 << len(choosers)))
        return define(builder, f"own_{self._name}", order, lambda _: chosen, self._type)

    def _shuffle(self) -> Value:
        """The conversion by shuffles, where all lanes want the same register of some other lane."""
        kept = self._builder.target.wave - 1 - sum(1 << k for k in self._moved)
        by_thread = [self._moved.get(k, 0) for k in range(len(self._threads.bases))]
        own, other = symbol(f"({THREAD} & {kept})"), xor_sum((THREAD, by_thread), (LOOP, self._fetched))
        overlaps = any(kept & lanes for lanes in (*by_thread, *self._fetched))
        fetched = call("from_lane", self._value.at(self._wanted), own ^ other if overlaps else own + other)
        return define(self._builder, f"all_{self._name}", self._order, lambda _: fetched, self._type)

    def _through_shared(self, image: Order) -> Value:
        builder = self._builder
        shared = SharedValues(builder.fresh(f"{self._name}_shared"), (image,))
        shared.declare(builder, self._type)
        shared.write(builder, self._value, [(self._threads, THREAD)], first_copies(self._threads))
        builder.emit(ir.Barrier())
        return shared.read(self._order, [(self._target.threads, THREAD)])


def _codes_through_shared(
    builder: Builder, name: str, codes: Words, threads: LinearLayout, target: Fragment, image: Order
) -> Words:
    vector_bits = leading(image.bits, target.registers.bits.__contains__)
    result = Words(builder.fresh(f"{name}_staged"), codes.bits, target.registers, vector_bits)
    layout = without_conflicts(image, threads, codes, unbroken=max(VECTOR_BYTES, result.nbytes))
    shared = SharedCodes.declare(builder, name, layout, codes.bits)
    shared.write(builder, codes, threads, first_copies(threads))
    builder.emit(ir.Barrier())
    shared.read(builder, result, target.threads, takes_part(target.threads, threads))
    return result
