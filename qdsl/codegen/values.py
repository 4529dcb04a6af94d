"""What a thread holds in registers: values one to a register, or codes packed into words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.layout import LOOP, LinearLayout, Order
from qdsl.codegen.text import Text, call, guarded, subscript
from qdsl.model.grids import ceil_div

# Gives the expression for entry `i` of a loop that has the given layout.
Entries = Callable[[LinearLayout], Text]


@dataclass(frozen=True)
class Value:
    """A value for each setting of the register bits in `order`. It costs nothing until it is spelled."""

    order: Order
    at: Entries
    array: str | None = None  # if they are an array, in that order


def array(name: str, order: Order) -> Value:
    """The values of a variable, which is an array unless the order has no bits."""
    if not order.bits:
        return Value(order, lambda _: Text(name))
    return Value(order, lambda loop: subscript(name, loop.within(order)), name)


def define(
    builder: Builder, name: str, order: Order, at: Entries, type: str = "float", mutable: bool = False
) -> Value:
    """Computes values into a new variable."""
    return array(_variable(builder, name, order, at, type, mutable), order)


def arrange(builder: Builder, name: str, value: Value, layout: LinearLayout, type: str = "float") -> str:
    """The name of an array of the values in a given layout. A move between registers compiles to nothing."""
    if value.array and value.order.bases == layout.bases and layout.within(value.order) == LOOP:
        return value.array
    return _variable(builder, name, layout, value.at, type)


def _variable(
    builder: Builder, name: str, layout: LinearLayout, at: Entries, type: str, mutable: bool = False
) -> str:
    name = builder.fresh(name)
    if layout.size == 1:
        builder.emit(ir.Define(type, {name: at(layout)}, mutable))
    else:
        fill = ir.Each(layout.size, ir.Assign(subscript(name, LOOP), at(layout)))
        builder.emit(ir.DefineArray(type, name, (layout.size,)), fill)
    return name


def run_of(name: str, loop: Order, length: int) -> str:
    """A pointer to run `i` of an array's runs of `length`."""
    return f"{name} + {LOOP * length}" if loop.bits else name


@dataclass(frozen=True)
class Words:
    """An array of vectors, as loads and stores move them. Each is a bit stream of codes."""

    name: str
    bits: int  # of a code
    order: Order
    vector_bits: int  # the leading bits of the order, which stay inside a vector

    @property
    def vectors(self) -> Order:
        return self.order.split(self.vector_bits)[1]

    @property
    def nbytes(self) -> int:
        """The size of one vector."""
        return (self.bits << self.vector_bits) // 8

    @property
    def vector(self) -> Text:
        """The words of vector `i`."""
        return subscript(self.name, LOOP if self.vectors.bits else 0)

    @property
    def declaration(self) -> ir.DefineArray:
        return ir.DefineArray("u32", self.name, (self.vectors.size, ceil_div(self.nbytes, 4)), zeroed=True)

    @property
    def codes(self) -> Value:
        return Value(self.order, self.extract)

    def extract(self, loop: LinearLayout, group_bits: int = 0) -> Text:
        """The code of entry `i`, or its group of 2^group_bits codes."""
        return call(f"extract<{self.bits << group_bits}>", *self.slot(loop, group_bits))

    def slot(self, loop: LinearLayout, group_bits: int = 0) -> tuple[Text, str]:
        """The vector of entry `i`, and its place there, counted in groups of codes."""
        groups = Order(self.order.bits[group_bits : self.vector_bits], self.order.flipped)
        return subscript(self.name, loop.within(self.vectors)), str(loop.within(groups))


def pack(
    builder: Builder, words: Words, codes: Entries, live: Sequence[str] = (), group_bits: int = 0
) -> None:
    """Declares the words, and fills them with codes, or groups of 2^group_bits. Those not `live` are 0."""
    loop = words.order.split(group_bits)[1]
    value = guarded(live, codes(loop), "0u")
    deposit = call(f"deposit<{words.bits << group_bits}>", *words.slot(loop, group_bits), value)
    builder.emit(words.declaration, ir.Each(loop.size, ir.Evaluate(deposit)))
