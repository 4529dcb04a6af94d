"""What a name or an expression can stand for, and the checks that turn one into what a construct needs."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from qdsl.lang.diagnostics import Problem, Span, Undecided
from qdsl.model.graph import Constant, Node, is_truth
from qdsl.model.grids import Block
from qdsl.model.layouts import Layout
from qdsl.model.numbers import Mode, Number
from qdsl.model.storage import Array, Stored


@dataclass(frozen=True)
class BuiltIn:
    usage: str  # such as "clamp(v, lo, hi)"
    build: Callable[..., Node]


class Unknown:
    """The value of a mistake, and of an argument while a `fn` is checked on its own."""


UNKNOWN = Unknown()


class Declared(ABC):
    """A declaration that stands for itself until it is used: a fn, a stage or a format."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """Its keyword."""


@dataclass(frozen=True)
class Results:
    """The values of a fn that yields several."""

    values: tuple["Value", ...]


Value = Results | Node | Number | Mode | Block | Layout | Array | Stored | BuiltIn | Declared | Unknown

_KINDS: tuple[tuple[Any, str], ...] = (
    (Node, "a number"),
    (Number, "a type"),
    (Mode, "a rounding mode"),
    (Block, "a block"),
    (Layout, "a layout"),
    (Array, "an array"),
    (Stored, "a stored tensor"),
    (BuiltIn, "a fn"),
    (Results, "several values"),
)
_HINTS = {
    "a number": "a field, a let or a literal is one",
    "a type": "write one such as e4m3, i8 or f32",
    "a rounding mode": f"the modes are {', '.join(Mode)}",
    "a block": "write one such as 1x32, row, column or tensor",
    "a layout": "write linear, or the name of a layout",
    "an array": "define one with: array NAME = [1, 2, 3]",
    "a comparison": "compare two values, as in v > 0",
    "a fn": "name a fn, without arguments",
}


def kind_of(value: Value) -> str:
    if value is UNKNOWN:
        raise Undecided
    if isinstance(value, Node) and is_truth(value):
        return "a comparison"
    if isinstance(value, Declared):
        return f"a {value.kind}"
    return next(kind for cls, kind in _KINDS if isinstance(value, cls))


@dataclass(frozen=True)
class Operand:
    """A value and the place where it is written."""

    at: Span
    value: Value
    named: bool = False

    def expect(self, kind: str) -> Any:
        found = kind_of(self.value)
        if found == kind:
            return self.value
        if kind != "a comparison":
            self.plain()
        if isinstance(self.value, Results):
            hint = f"name each, as in: let a, b = {self.at.text}(...)"
            raise Problem(self.at, f"'{self.at.text}' yields {len(self.value.values)} values", hint)
        subject = f"'{self.at.text}'" if self.named else "this"
        raise Problem(
            self.at, f"{subject} is {found}, but {kind} is needed", _HINTS.get(kind, f"name {kind}")
        )

    def plain(self) -> Value:
        """The value, which must not be a comparison."""
        if self.value is not UNKNOWN and kind_of(self.value) == "a comparison":
            hint = "write where(comparison, 1, 0)"
            raise Problem(self.at, "a comparison can only be the condition of 'where'", hint)
        return self.value

    def node(self) -> Node:
        return cast(Node, self.expect("a number"))

    def condition(self) -> Node:
        return cast(Node, self.expect("a comparison"))

    def type(self) -> Number:
        return cast(Number, self.expect("a type"))

    def layout(self) -> Layout:
        return cast(Layout, self.expect("a layout"))

    def constant(self, what: str) -> float:
        node = self.node()
        if not isinstance(node, Constant):
            raise Problem(
                self.at, f"{what} must be a plain number", "write a literal, or a parameter that is one"
            )
        return node.value

    def integer(self, what: str, lowest: int, highest: int) -> int:
        return integer(self.at, self.constant(what), what, lowest, highest)


def integer(at: Span, value: float, what: str, lowest: int, highest: int) -> int:
    if not (lowest <= value <= highest and value.is_integer()):
        raise Problem(at, f"{what} cannot be {value:.10g}", f"use a whole number from {lowest} to {highest}")
    return int(value)


def to_float32(value: float) -> float:
    return array("f", [value])[0]
