"""Scalar C expressions, which the IR holds as text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qdsl.codegen.index import Index

# C's precedence, from the loosest.
CHOICE, EITHER, BOTH, BITWISE, COMPARISON, SUM, PRODUCT, ATOM = range(8)


class Text(NamedTuple):
    """A C expression, and how tightly it binds."""

    text: str
    rank: int = ATOM

    def __str__(self) -> str:
        return self.text

    def within(self, rank: int) -> str:
        """The expression as an operand of an operator of this rank."""
        return self.text if self.rank >= rank else f"({self.text})"


Expression = Text | Index | str | int


def literal(value: float) -> str:
    """A float32 as C."""
    if not np.isfinite(value):
        return "-INFINITE" if value < 0 else "INFINITE"
    if value and not 1e-4 <= abs(value) < 1e8 and abs(np.frexp(value)[0]) == 0.5:
        return f"{'-' * (value < 0)}0x1p{np.frexp(value)[1] - 1}f"
    return f"{np.float32(value)!s}f"


def call(function: str, *args: Expression) -> Text:
    return Text(f"{function}({', '.join(map(str, args))})")


def subscript(array: str, *indices: Expression) -> Text:
    return Text(array + "".join(f"[{each}]" for each in indices))


def address(pointer: str, offset: Index) -> str:
    return pointer if offset == 0 else f"{pointer} + {offset}"


def guarded(conditions: Sequence[str], value: Text, otherwise: str) -> Text:
    """The value if all the conditions hold."""
    if not conditions:
        return value
    return Text(f"{' && '.join(conditions)} ? {value.within(EITHER)} : {otherwise}", CHOICE)


def bit_slice(codes: Text, low: int, bits: int, width: int) -> Text:
    """Bits `low` and up, `bits` of them, of codes that are `width` wide."""
    if low >= width:
        return Text("0u")
    shifted = Text(f"{codes.within(ATOM)} >> {low}", BITWISE) if low else codes
    if low + bits >= width:
        return shifted
    return Text(f"{shifted.within(BITWISE)} & {(1 << bits) - 1:#x}", BITWISE)
