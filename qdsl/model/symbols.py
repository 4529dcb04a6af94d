"""Symbolic integers, with which one plan serves every number of rows.

Planning runs once, on symbols that know their value in the call at hand. Arithmetic builds an expression,
which the plan evaluates at each later call. A comparison gives its present answer and records a guard: the
plan serves only calls that answer alike. `int`, `hash` and whatever needs a true integer pin the value with
such a guard, so code that knows nothing of symbols is still right.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

Operation = Callable[..., Any]


class Guard(NamedTuple):
    """A comparison that held."""

    left: Any
    sign: str
    right: Any


_guards: ContextVar[list[Guard]] = ContextVar("guards")


def _overlap(distance: int, size: int, other_size: int) -> bool:
    return -other_size < distance < size


# The operations of arithmetic, as Python.
SPELLINGS: dict[Operation, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    min: "{0} if {0} < {1} else {1}",
    max: "{0} if {0} > {1} else {1}",
    _overlap: "{0} < {1} and -{2} < {0}",
}


def _operator(operation: Operation, reflected: bool = False) -> Operation:
    return lambda a, b: compute(operation, *((b, a) if reflected else (a, b)))


def _comparison(operation: Operation, sign: str, otherwise: str) -> Operation:
    def compare(a: Symbol, b: object) -> Any:
        if not isinstance(b, Symbol | int):
            return NotImplemented
        holds = operation(a.value, value_of(b))
        _guards.get().append(Guard(a, sign if holds else otherwise, b))
        return holds

    return compare


class Symbol:
    """A value that a plan works out at each call: `operation(*args)`, or Python text with a {} for each.

    One whose present `value` is not known is a call with effects, and no guard may depend on it.
    """

    def __init__(self, operation: Operation | str, args: tuple[Any, ...] = (), value: Any = None) -> None:
        self.operation, self.args, self.value = operation, args, value

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, reflected=True)
    __eq__, __ne__ = _comparison(operator.eq, "==", "!="), _comparison(operator.ne, "!=", "==")
    __lt__, __ge__ = _comparison(operator.lt, "<", ">="), _comparison(operator.ge, ">=", "<")
    __gt__, __le__ = _comparison(operator.gt, ">", "<="), _comparison(operator.le, "<=", ">")

    def __neg__(self) -> Any:
        return compute(operator.mul, self, -1)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        _guards.get().append(Guard(self, "==", self.value))
        return int(self.value)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.value)


@contextmanager
def recording() -> Iterator[list[Guard]]:
    """The guards of the comparisons that are made meanwhile."""
    guards: list[Guard] = []
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


def value_of(value: Any) -> Any:
    """The value in the call at hand, with no guard."""
    return value.value if isinstance(value, Symbol) else value


def compute(operation: Operation, *args: Any) -> Any:
    """An operation of arithmetic, with constants folded as far as `scale * base + offset` can hold them."""
    if not any(isinstance(arg, Symbol) for arg in args):
        return operation(*args)
    if operation in (operator.add, operator.mul) and not isinstance(args[0], Symbol):
        args = args[::-1]
    if len(args) == 2 and not isinstance(n := args[1], Symbol):
        base, scale, offset = as_linear(args[0])
        if operation in (operator.add, operator.sub):
            return _linear(base, scale, operation(offset, n))
        if operation is operator.mul or (operation is operator.floordiv and scale % n == 0):
            return _linear(base, operation(scale, n), operation(offset, n))
        if operation is operator.mod and scale % n == 0:
            return offset % n
    return _unfolded(operation, *args)


def as_linear(value: Symbol) -> tuple[Symbol, int, int]:
    """The base, the scale and the offset of a symbol."""
    constants = []
    for operation, neutral in (operator.add, 0), (operator.mul, 1):
        if value.operation is operation and not isinstance(value.args[1], Symbol):
            value, neutral = value.args
        constants.append(neutral)
    return value, constants[1], constants[0]


def reading(function: Callable[[Any], Any], value: Any) -> Any:
    """A pure function of a value, with no guard."""
    return Symbol(function, (value,), function(value.value)) if isinstance(value, Symbol) else function(value)


def part_of(values: Any, number: int) -> Any:
    """An entry of a tuple, which may be a reading."""
    return (
        Symbol(f"{{}}[{number}]", (values,), values.value[number])
        if isinstance(values, Symbol)
        else values[number]
    )


def lesser(a: int, b: int) -> int:
    """`min`, with no guard."""
    return compute(min, a, b)  # type: ignore[no-any-return]


def greater(a: int, b: int) -> int:
    """`max`, with no guard."""
    return compute(max, a, b)  # type: ignore[no-any-return]


def overlap(start: int, size: int, other: int, other_size: int) -> bool:
    """Whether two runs of bytes share one. Its one guard does not say which comes first."""
    return bool(compute(_overlap, other - start, size, other_size))


def _linear(base: Symbol, scale: int, offset: int) -> Any:
    if not scale:
        return offset
    scaled = base if scale == 1 else _unfolded(operator.mul, base, scale)
    return _unfolded(operator.add, scaled, offset) if offset else scaled


def _unfolded(operation: Operation, *args: Any) -> Symbol:
    return Symbol(operation, args, operation(*map(value_of, args)))
