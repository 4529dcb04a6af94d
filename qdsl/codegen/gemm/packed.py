"""Decodes that go from words of codes straight to the tensor cores' operands, several values at a time.

They take weights that are a small integer less a zero point, a small float or a table's value, times a scale.
The scale multiplies either the operands, which rounds them as `decode` does, or the sums. gemm_codes.h has
the steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from qdsl.codegen import ir
from qdsl.codegen.gemm.digits import Digits, digits, integer_range
from qdsl.codegen.gemm.pair_tables import PairTables, Tabulated
from qdsl.codegen.gemm.staging import Window
from qdsl.codegen.index import index
from qdsl.codegen.layout import LOOP, Order, log2
from qdsl.codegen.text import Text, call, subscript
from qdsl.codegen.values import Value
from qdsl.model.graph import Decode, Node
from qdsl.model.numbers import BF16, F32, TYPES, Exponent, Float, Integer, Number, Specials

_E4M3, _I8 = (TYPES["e4m3"], TYPES["e4m3fnuz"]), TYPES["i8"]
_HALF_DIGITS = 11  # of f16, and of two bf16 where the second's product with a code must be exact
_MOST_DIGITS = 5  # of an element, for that product
PRODUCT, _SWITCH = 4, 5  # the instructions that multiply one operand, and that do so if bits are set


class Handed(NamedTuple):
    """A value that the producer computes for the consumers. The form makes a word of it."""

    node: Node
    form: str = "as_bits({})"
    check: str = ""  # what in gemm_codes.h marks the stage, if the word may be unusual

    @property
    def name(self) -> str:
        return self.node.label or "factor"


@dataclass(frozen=True)
class Packed:
    """A decode whose operands are the values of the codes, less the zero point, over 2^shift."""

    element: Number | Tabulated
    operand: Number
    shift: int
    instructions: int  # for one operand of NVIDIA's
    zero: Handed | None = None  # or which half of a table's entries counts
    factor: Handed | None = None  # unless the sums are scaled
    kind: str = ""  # of the factor, in gemm_codes.h
    factor_instructions: int = 0  # to make one
    raising: int = 0  # the shift that has been made up for
    has_rest: bool = False  # whether it takes two products
    switches: tuple[Tabulated, ...] = ()  # that multiply the elements, exactly

    def switched(self, switches: Sequence[Tabulated]) -> "Packed | None":
        """The decode whose elements include those, if they stay exact both with the shift and without."""
        assert isinstance(self.operand, Float)
        factors, lowered = [digits(each.node) for each in switches], Digits(1, 0.5**self.shift, 1)
        products = accumulate(factors, Digits.times, initial=self._digits.times(lowered))
        if switches and not all(each.fit(self.operand) for each in (*factors, *products)):
            return None
        instructions = self.instructions + _SWITCH * len(switches)
        return replace(self, instructions=instructions, switches=tuple(switches))

    def scaled(self, scale: Node) -> "Packed | None":
        """The decode that also multiplies by a scale, if that has few enough digits."""
        known, own = digits(scale), self._digits
        has_rest = self.operand == BF16 and known.bits > BF16.man + 1
        # An unusual factor takes the scale's last bit as its mark.
        if known.bits > _HALF_DIGITS or known.grain < 2.0**-148:
            return None
        if self.operand == BF16 and known.grain * 2.0**self.shift < BF16.smallest:
            return None
        if has_rest and (own.bits > _MOST_DIGITS or own.grain * known.grain < BF16.smallest):
            return None
        fits = self.operand == BF16 and known.largest * 2.0**self.shift <= BF16.largest
        kind = f"Gemm::Factors<{self._arithmetic}, {self.shift}, {int(has_rest)}, {int(fits)}>"
        making = 1 + 4 * has_rest + 3 * (not fits)
        if (
            self.operand == BF16
            and self.shift
            and isinstance(scale, Decode)
            and isinstance(scale.type, Exponent)
        ):
            kind, scale, making = f"Gemm::Exponents<{self.shift}>", scale.args[0], 2
        return replace(
            self,
            instructions=self.instructions + PRODUCT * (1 + has_rest),
            factor=Handed(scale, f"{kind}::of({{}})", "" if fits else kind),
            kind=kind,
            factor_instructions=making,
            has_rest=has_rest,
        )

    @property
    def has_marks(self) -> bool:
        """Whether a factor may be unusual."""
        return bool(self.factor and self.factor.check)

    def is_costly_to_mark(self, scale: Node) -> bool:
        """Whether the producers spend more on the shift than the consumers would."""
        return (self.factor_instructions + 1) * 8 / scale.grid.block.cols > PRODUCT

    def raised(self) -> "Packed":
        """The decode that makes up for the shift at once."""
        return (
            replace(self, shift=0, raising=self.shift, instructions=self.instructions + PRODUCT)
            if self.shift
            else self
        )

    def summable(self) -> "Packed":
        """The decode whose sums a scale may multiply. A float's shift would underflow in the tensor cores."""
        return self.raised() if isinstance(self.element, Float) else self

    def may_underflow(self, scale: Node) -> bool:
        """Whether the shift may cost an operand's product with a scale its last digits."""
        return bool(self.shift) and self._digits.grain * digits(scale).grain / 2**self.shift < F32.smallest

    @property
    def _digits(self) -> Digits:
        """The digits of the elements, switches included."""
        if isinstance(self.element, Tabulated):
            own = digits(self.element.node)
        elif isinstance(self.element, Float):
            own = Digits.of_type(self.element)
        else:
            assert isinstance(self.element, Integer) and self.zero
            own = Digits.counted(1.0, _steps(self.element, self.zero.node)[2])
        return reduce(Digits.times, (digits(each.node) for each in self.switches), own)

    @property
    def _arithmetic(self) -> str:
        return f"Gemm::{self.operand.name.capitalize()}"

    def emit(self, tables: PairTables, codes: Window, order: Order, words: Mapping[Handed, Value]) -> str:
        """Emits a batch's operands, in that order, and returns their name."""
        builder, arithmetic = tables.builder, self._arithmetic
        name, loop = builder.fresh("operands"), order.split(log2(32 // self.operand.bits))[1]
        own = subscript(name, LOOP)
        builder.emit(ir.DefineArray("u32", name, (loop.size,)))
        zero = words[self.zero].at(loop) if self.zero else None
        if isinstance(self.element, Tabulated):
            elements = tables.elements(self.element, arithmetic, order, zero)
        else:
            elements = self._elements(codes, order, zero)
        if self.raising:
            elements = call(f"Gemm::raised<{arithmetic}, {self.raising}>", elements)
        builder.emit(ir.Each(loop.size, ir.Assign(own, elements)))
        for switch in self.switches:
            builder.emit(ir.Each(loop.size, ir.Assign(own, tables.switched(own, switch, arithmetic, loop))))
        if self.factor:
            products = (
                call(f"{self.kind}::{f}", own, words[self.factor].at(loop)) for f in ("times", "times_any")
            )
            usual, other = (ir.Each(loop.size, ir.Assign(own, product)) for product in products)
            builder.emit(ir.If(["is_usual"], [usual], [other]) if self.has_marks else usual)
        return name

    def _elements(self, codes: Window, order: Order, zero: Text | None) -> Text:
        element, is_pair = self.element, self.operand.bits == 16
        flipped = -element.lowest if isinstance(element, Integer) and zero else 0
        # A small float's fields move up to those of the wider one.
        highest = (
            self.operand.man - element.man
            if isinstance(element, Float) and isinstance(self.operand, Float)
            else 0
        )
        found = gathered(codes, order, self.operand.bits, flipped, highest)
        if zero:
            kind = f"<{self._arithmetic}>" if is_pair else "_i8" if self.operand == _I8 else "_e4m3"
            return call(f"Gemm::integers_as{kind}", found, zero)
        if element == self.operand:
            return found
        assert isinstance(element, Float)
        if is_pair:
            return call(f"Gemm::floats_as<{self._arithmetic}, {element.exp}, {element.man}>", found)
        return call(f"Gemm::floats_as_e4m3<{element.exp}, {element.man}>", found)


def gathered(codes: Window, order: Order, width: int, flipped: int = 0, highest: int = 0) -> Text:
    """Word `i` of codes in that order, each in a field that is `width` wide."""
    together, loop = order.split(log2(32 // width))
    places = (codes.place((together, index(k)), (loop, LOOP)) for k in range(together.size))
    settings = f"{codes.bits}, {flipped}"
    function = f"pair_at<{settings}, {highest}>" if width == 16 else f"quad_at<{settings}>"
    return call(f"Gemm::{function}", codes.name, codes.own or "Gemm::Nothing()", *places)


def in_pairs(element: Number, zero: Node, operand: Number) -> Packed | None:
    """The decode to a 16-bit type, if that holds every value."""
    assert isinstance(operand, Float)
    if isinstance(element, Integer) and element.bits <= 8:
        if max(_steps(element, zero)[2], *map(abs, _steps(element, zero)[3:])) > 2 << BF16.man:
            return None
        form = f"Gemm::offset_of<Gemm::{operand.name.capitalize()}>({_unsigned(element)})"
        return Packed(element, operand, operand.man - 1, 9, Handed(zero, form))
    if _is_small_float(element, operand) and isinstance(element, Float):
        return Packed(element, operand, operand.bias - element.bias, 13)
    return None


def from_table(table: Tabulated, operand: Float) -> Packed | None:
    """The decode by a table, if the 16-bit type holds every value."""
    half = Handed(table.condition, "{} ? 0x7632 : 0x5410") if table.condition else None
    return Packed(table, operand, 0, 21, half) if digits(table.node).fit(operand) else None


def in_bytes(element: Number, zero: Node, activations: Number, has_zero: bool) -> Packed | None:
    """The decode to a type that the tensor cores multiply by 8-bit activations, if that holds every value."""
    if (
        element.bits == 8
        and isinstance(element, type(activations))
        and not has_zero
        and element != TYPES["u8"]
    ):
        return Packed(element, element, 0, 1)
    e4m3 = _E4M3[isinstance(activations, Float) and activations.specials is Specials.FNUZ]
    assert isinstance(e4m3, Float)
    if isinstance(element, Integer) and element.bits <= 8:
        low, high, _, least, greatest = _steps(element, zero)
        if activations == _I8 and low >= -128 and high <= 127:
            return Packed(
                element,
                _I8,
                0,
                14,
                Handed(zero, f"u32(128 - nearest_int({_unsigned(element)})) * 0x01010101"),
            )
        if activations != _I8 and low >= -16 and high <= 16 and 0 <= least <= greatest <= 16:
            form = f"nearest_int({_unsigned(element)}) * 0x01010101"
            return Packed(element, e4m3, e4m3.bias + e4m3.man - 1, 18, Handed(zero, form))
    # The other flavour of e4m3 has no -0.
    elif (
        activations != _I8
        and e4m3 == _E4M3[0]
        and _is_small_float(element, e4m3)
        and isinstance(element, Float)
    ):
        return Packed(element, e4m3, e4m3.bias - element.bias, 18)
    return None


def _is_small_float(element: Number, wider: Float) -> bool:
    """Whether every code is a number, and its fields fit the wider type's."""
    return (
        isinstance(element, Float)
        and element.signed
        and element.specials is Specials.NONE
        and element.bits <= 8
        and element.exp < wider.exp
        and element.man <= wider.man
        and 0 <= element.bias <= wider.bias
    )


def _steps(element: Integer, zero: Node) -> tuple[int, int, int, int, int]:
    """The range of a value less the zero point, its largest magnitude, and the zero point's codes."""
    least, greatest = integer_range(zero) or (-1 << 30, 1 << 30)
    low, high = element.lowest - greatest, element.largest - least
    return low, high, max(-low, high), least - element.lowest, greatest - element.lowest


def _unsigned(element: Integer) -> str:
    """The form of a zero point for codes whose sign bit is flipped."""
    return f"{{}} + {-element.lowest}" if element.signed else "{}"
