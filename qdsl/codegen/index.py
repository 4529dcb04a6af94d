"""Unsigned integer expressions that print as C, evaluate on the host and know what divides them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from math import gcd, prod

from qdsl.model import symbols

Values = Mapping[str, int]


@dataclass(frozen=True)
class _Factor:
    text: str
    multiple: int = field(compare=False)
    evaluate: Callable[[Values], int] = field(compare=False)
    is_quotient: bool = field(default=False, compare=False)


_Product = tuple[_Factor, ...]
_Coefficient = int | Fraction  # a Fraction is many times slower, so only a division makes one


class Index:
    """A sum of terms that is not negative. A coefficient is a fraction only where the term stays whole."""

    def __init__(self, terms: Iterable[tuple[_Product, _Coefficient]]) -> None:
        total: dict[_Product, _Coefficient] = {}
        for factors, coefficient in terms:
            total[factors] = total.get(factors, 0) + coefficient
        self._terms = {
            factors: total[factors] for factors in sorted(total, key=operator.not_) if total[factors]
        }

    @property
    def constant(self) -> int | None:
        return None if any(self._terms) else int(self._terms.get((), 0))

    @cached_property
    def multiple(self) -> int:
        """A number that divides every value; 0 for the constant 0."""
        return gcd(*(_multiple(*term) for term in self._terms.items()))

    def evaluate(self, values: Values) -> int:
        return sum(
            prod(factor.evaluate(values) for factor in factors) * k.numerator // k.denominator
            for factors, k in self._terms.items()
        )

    def given(self, **known: int) -> Index:
        """The value with some symbols fixed, which only the host can evaluate."""
        factor = _Factor(
            f"({self} given {known})", self.multiple, lambda values: self.evaluate({**values, **known})
        )
        return Index([((factor,), 1)])

    def __add__(self, other: Index | int) -> Index:
        return Index([*self._terms.items(), *index(other)._terms.items()])

    def __mul__(self, other: Index | int) -> Index:
        return Index(
            (tuple(sorted(a + b, key=lambda factor: (not factor.is_quotient, factor.text))), j * k)
            for a, j in self._terms.items()
            for b, k in index(other)._terms.items()
        )

    def __floordiv__(self, other: Index | int) -> Index:
        divisor = index(other).constant
        if divisor == 1:
            return self
        if not divisor:
            return _binary(self, "/", index(other), operator.floordiv)
        whole, rest = self._divisible_by(divisor)
        common = gcd(divisor, *(k.numerator for k in rest._terms.values()))
        if rest.constant is not None:
            return whole._scaled(divisor) + rest.constant // divisor
        part = _binary(rest._scaled(common), "/", index(divisor // common), operator.floordiv)
        return whole._scaled(divisor) + part

    def __mod__(self, other: Index | int) -> Index:
        divisor = index(other).constant
        if not divisor:
            return _binary(self, "%", index(other), operator.mod)
        rest = self._divisible_by(divisor)[1]
        if rest.constant is not None:
            return index(rest.constant % divisor)
        return _binary(rest, "%", index(divisor), operator.mod, gcd(rest.multiple, divisor))

    def __sub__(self, other: Index | int) -> Index:
        return self._enclosed("-", index(other), operator.sub)

    def __xor__(self, other: Index | int) -> Index:
        return self._enclosed("^", index(other), operator.xor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index | int) and self._terms == index(other)._terms

    def __hash__(self) -> int:
        return hash(frozenset(self._terms.items()))

    def __str__(self) -> str:
        return " + ".join(_spell(*term) for term in self._terms.items()).replace("+ -", "- ") or "0"

    def _divisible_by(self, divisor: int) -> tuple[Index, Index]:
        whole = {factors: k for factors, k in self._terms.items() if _multiple(factors, k) % divisor == 0}
        rest = Index(term for term in self._terms.items() if term[0] not in whole)
        # C would round the quotient of a negative number the other way.
        borrowed = min(rest._terms.get((), 0) // divisor * divisor, 0)
        return (
            (Index(whole.items()) + borrowed, rest + -borrowed) if borrowed else (Index(whole.items()), rest)
        )

    def _scaled(self, divisor: int) -> Index:
        terms = self._terms.items()
        return Index((factors, Fraction(k, divisor) if k % divisor else k // divisor) for factors, k in terms)

    def _operand(self) -> str:
        return f"({self})" if len(self._terms) > 1 else str(self)

    def _enclosed(self, sign: str, other: Index, compute: Callable[[int, int], int]) -> Index:
        if other == 0:
            return self
        if self.constant is not None and other.constant is not None:
            return index(compute(self.constant, other.constant))
        text = f"({self._operand()} {sign} {other._operand()})"
        return _opaque(text, gcd(self.multiple, other.multiple), compute, self, other)


def index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else _constant(value)


@lru_cache(maxsize=4096)
def _constant(value: int) -> Index:
    return Index([((), value)])


def symbol(name: str, multiple: int = 1) -> Index:
    return Index([((_Factor(name, multiple, operator.itemgetter(name)),), 1)])


def total(parts: Iterable[Index | int]) -> Index:
    return sum(map(index, parts), index(0))


def lesser(a: Index | int, b: Index | int) -> Index:
    return _extreme("lesser", symbols.lesser, index(a), index(b))


def greater(a: Index | int, b: Index | int) -> Index:
    return _extreme("greater", symbols.greater, index(a), index(b))


def weigh(number: Index, weights: Sequence[Index | int], bounded: bool = True) -> Index:
    """The sum of `weights[k]` over the bits k that are set in `number`, which has no others if `bounded`."""
    result, low = index(0), 0
    for high in range(1, len(weights) + 1):
        if high == len(weights) or weights[high] != weights[high - 1] * 2:
            if weights[low] != 0:
                run = number // (1 << low)
                result += (run if bounded and high == len(weights) else run % (1 << high - low)) * weights[
                    low
                ]
            low = high
    return result


def _multiple(factors: _Product, coefficient: _Coefficient) -> int:
    return prod(factor.multiple for factor in factors) * coefficient.numerator // coefficient.denominator


def _spell(factors: _Product, coefficient: _Coefficient) -> str:
    """A term as C. A factor takes the division if it can, as in `cols / 8 * row`, which shows a stride."""
    numerator, denominator = coefficient.as_integer_ratio()
    division = f" / {denominator}" if denominator != 1 else ""
    stride = max(factors, key=lambda factor: factor.multiple, default=None)
    if division and len(factors) > 1 and stride and stride.multiple % denominator == 0:
        others = list(factors)
        others.remove(stride)
        factors, division = (replace(stride, text=stride.text + division), *others), ""
    parts = [f"({f.text})" if f.is_quotient and place else f.text for place, f in enumerate(factors)]
    if numerator != 1 or not parts:
        parts.append(str(numerator))
    return " * ".join(parts) + division


def _opaque(
    text: str,
    multiple: int,
    compute: Callable[[int, int], int],
    a: Index,
    b: Index,
    is_quotient: bool = False,
) -> Index:
    factor = _Factor(
        text, multiple, lambda values: compute(a.evaluate(values), b.evaluate(values)), is_quotient
    )
    return Index([((factor,), 1)])


def _binary(a: Index, sign: str, b: Index, compute: Callable[[int, int], int], multiple: int = 1) -> Index:
    if a == 0:
        return a
    divisor = f"({b})" if " " in str(b) else str(b)
    return _opaque(f"{a._operand()} {sign} {divisor}", multiple, compute, a, b, is_quotient=True)


def _extreme(name: str, choose: Callable[[int, int], int], a: Index, b: Index) -> Index:
    if a.constant is not None and b.constant is not None:
        return index(choose(a.constant, b.constant))
    return a if a == b else _opaque(f"{name}({a}, {b})", gcd(a.multiple, b.multiple), choose, a, b)
