"""How many digits a node's values have, which tells when a product of them is exact."""

from collections.abc import Callable
from functools import lru_cache
from math import floor, inf
from typing import NamedTuple

from qdsl.codegen.nodes import DecodeMinusZero, Gather, MultiplyAdd, Round
from qdsl.model.graph import Apply, Broadcast, Constant, Decode, Node, Op
from qdsl.model.numbers import F32, Exponent, Float, Integer, Table


class Digits(NamedTuple):
    """Bounds that hold for all the finite values of a node."""

    bits: int  # that are significant
    grain: float  # a power of two that divides them
    largest: float

    @classmethod
    def of_type(cls, type: Float) -> "Digits":
        return cls(type.man + 1, type.smallest, type.largest)

    @classmethod
    def counted(cls, grain: float, largest: float) -> "Digits":
        """The digits of the multiples of a grain. A power of two has one."""
        return cls(max(int(min(largest / grain, 2.0**64)) - 1, 1).bit_length(), grain, largest)

    def times(self, other: "Digits") -> "Digits":
        """The digits of the exact product. A power of two adds no digit."""
        bits = self.bits + other.bits - (1 in (self.bits, other.bits))
        return Digits(bits, self.grain * other.grain, self.largest * other.largest)

    def plus(self, other: "Digits") -> "Digits":
        """The digits of the exact sum."""
        return Digits.counted(min(self.grain, other.grain), self.largest + other.largest)

    def either(self, other: "Digits") -> "Digits":
        return Digits(
            max(self.bits, other.bits), min(self.grain, other.grain), max(self.largest, other.largest)
        )

    def fit(self, type: Float) -> bool:
        """Whether a type holds every value."""
        return self.bits <= type.man + 1 and self.grain >= type.smallest and self.largest <= type.largest

    @property
    def fit_float32(self) -> bool:
        """Whether float32 holds every value, short of overflowing."""
        return self.bits <= F32.man + 1 and self.grain >= F32.smallest


_ANY = Digits.of_type(F32)


@lru_cache(maxsize=4096)
def digits(node: Node) -> Digits:
    match node:
        case Constant(value=value):
            return _of_values((value,))
        case Decode(type=Table(values=values)):
            return _of_values(values)
        case Decode(type=Float() as type) | Round(type=Float() as type):
            return Digits.of_type(type)
        case Decode(type=Exponent()):
            return Digits(1, Exponent.smallest, Exponent.largest)
        case Gather(args=(_, source)) | Broadcast(args=(source,)):
            return digits(source)
    if bounds := integer_range(node):
        largest = max(map(abs, bounds))
        return Digits.counted(1.0, largest)
    exact = _unrounded(node)
    if not exact.fit_float32:
        return _ANY
    return Digits(exact.bits, min(exact.grain, Exponent.largest), min(exact.largest, F32.largest))


def _unrounded(node: Node) -> Digits:
    match node:
        case Apply(op=Op.MULTIPLY, args=(a, b)):
            return digits(a).times(digits(b))
        case Apply(op=Op.ADD | Op.SUBTRACT, args=(a, b)):
            return digits(a).plus(digits(b))
        case MultiplyAdd(args=(a, b, c)):
            return digits(a).times(digits(b)).plus(digits(c))
        case Apply(op=Op.WHERE, args=(_, a, b)):
            return digits(a).either(digits(b))
        case Apply(op=Op.ABS | Op.NEGATE, args=(a,)):
            return digits(a)
    return _ANY


def _of_values(values: tuple[float, ...]) -> Digits:
    sizes = [abs(value) for value in values if 0 < abs(value) < inf]
    ratios = [size.as_integer_ratio() for size in sizes]
    counts = ((top // (top & -top)).bit_length() for top, _ in ratios)
    grains = ((top & -top) / bottom for top, bottom in ratios)
    return Digits(max(counts, default=1), min(grains, default=1.0), max(sizes, default=0.0))


@lru_cache(maxsize=4096)
def integer_range(node: Node) -> tuple[int, int] | None:
    """The least and the greatest value, if all are integers that float32 counts exactly."""
    found = _integer_range(node)
    return found if found and max(map(abs, found)) <= 1 << F32.man else None


def _integer_range(node: Node) -> tuple[int, int] | None:
    match node:
        case Constant(value=value) if value.is_integer():
            return int(value), int(value)
        case Decode(type=Integer() as type):
            return type.lowest, type.largest
        case DecodeMinusZero(type=type, args=(_, zero)):
            return (taken := integer_range(zero)) and (type.lowest - taken[1], type.largest - taken[0])
        case Gather(args=(_, source)) | Broadcast(args=(source,)):
            return integer_range(source)
        case Apply(op=Op.FLOOR) if quotient := _quotient(node):
            (low, high), divisor = quotient[1:]
            return low // divisor, high // divisor
        case Apply(
            op=Op.SUBTRACT, args=(whole, Apply(op=Op.MULTIPLY, args=(Constant(value=n), floored)))
        ) if (quotient := _quotient(floored)) and (quotient[0], quotient[2]) == (whole, n):
            return 0, int(n) - 1  # a remainder
        case Apply(op=Op.ADD | Op.SUBTRACT | Op.MULTIPLY | Op.WHERE as op):
            first, second = map(integer_range, node.args[-2:])
            if first and second:
                ends = [_ENDS[op](a, b) for a in first for b in second]
                return min(map(min, ends)), max(map(max, ends))
    return None


_ENDS: dict[Op, Callable[[int, int], tuple[int, ...]]] = {
    Op.ADD: lambda a, b: (a + b,),
    Op.SUBTRACT: lambda a, b: (a - b,),
    Op.MULTIPLY: lambda a, b: (a * b,),
    Op.WHERE: lambda a, b: (a, b),
}


def _quotient(node: Node) -> tuple[Node, tuple[int, int], int] | None:
    """The dividend, its range and the divisor, if the node floors an integer over a power of two."""
    match node:
        case Apply(op=Op.FLOOR, args=(Apply(op=Op.MULTIPLY, args=(whole, Constant(value=factor) as over)),)):
            if 0 < factor <= 1 and digits(over).bits == 1 and (bounds := integer_range(whole)):
                return whole, bounds, floor(1 / factor)
    return None
