"""Number types and rounding modes. A type describes its codes; it does not convert."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from math import ldexp


class Mode(StrEnum):
    EVEN = auto()
    AWAY = auto()
    TOWARD = auto()
    ZERO = auto()
    DOWN = auto()
    UP = auto()
    STOCHASTIC = auto()


class Specials(StrEnum):
    NONE = auto()
    FN = auto()
    FNUZ = auto()
    IEEE = auto()


@dataclass(frozen=True)
class _Named:
    """A type with a name, which plays no part in equality."""

    name: str = field(compare=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Float(_Named):
    """A float of sign, exponent and mantissa, with subnormals."""

    exp: int
    man: int
    bias: int
    specials: Specials = Specials.NONE
    signed: bool = True
    saturates: bool = True

    @property
    def bits(self) -> int:
        return self.signed + self.exp + self.man

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.exp + self.man) - 1

    @property
    def largest_code(self) -> int:
        reserved = {Specials.FN: 1, Specials.IEEE: 1 << self.man}
        return self.magnitude_mask - reserved.get(self.specials, 0)

    @property
    def nan_code(self) -> int:
        """The code that NaN is stored as."""
        codes = {Specials.NONE: 0, Specials.FNUZ: self.magnitude_mask + 1}
        return codes.get(self.specials, self.magnitude_mask)

    @property
    def largest(self) -> float:
        exponent, mantissa = divmod(self.largest_code, 1 << self.man)
        return ldexp(mantissa + (bool(exponent) << self.man), max(exponent, 1) - self.bias - self.man)

    @property
    def smallest(self) -> float:
        """The least positive value."""
        return ldexp(1, 1 - self.bias - self.man)


@dataclass(frozen=True)
class Exponent(_Named):
    """The type e8m0: code c is 2^(c - 127), and code 255 is NaN. It has no zero and no sign."""

    bits = 8
    largest = 2.0**127
    smallest = 2.0**-127


@dataclass(frozen=True)
class Integer(_Named):
    bits: int
    signed: bool

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def largest(self) -> int:
        return (1 << self.bits - self.signed) - 1


@dataclass(frozen=True)
class Table(_Named):
    """A type whose code is an index into float32 `values`. One past the end means the last."""

    values: tuple[float, ...]

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def largest(self) -> float:
        return max(self.values)


Number = Float | Exponent | Integer | Table

F32 = Float("f32", 8, 23, 127, Specials.IEEE, saturates=False)
F16 = Float("f16", 5, 10, 15, Specials.IEEE, saturates=False)
BF16 = Float("bf16", 8, 7, 127, Specials.IEEE, saturates=False)
I32 = Integer("i32", 32, signed=True)
I64 = Integer("i64", 64, signed=True)  # only of a caller's tensors, such as positions

DTYPES = (BF16, F16, F32)

_BUILT_IN: tuple[Number, ...] = (
    *DTYPES,
    Float("e4m3", 4, 3, 7, Specials.FN),
    Float("e5m2", 5, 2, 15, Specials.IEEE),
    Float("e4m3fnuz", 4, 3, 8, Specials.FNUZ),
    Float("e5m2fnuz", 5, 2, 16, Specials.FNUZ),
    Float("e3m2", 3, 2, 3),
    Float("e2m3", 2, 3, 1),
    Float("e2m1", 2, 1, 1),
    Exponent("e8m0"),
    *(Integer(f"i{bits}", bits, signed=True) for bits in (*range(1, 9), 16)),
    I32,
    *(Integer(f"u{bits}", bits, signed=False) for bits in (*range(1, 9), 16)),
)
TYPES = {number.name: number for number in _BUILT_IN}
