"""The syntax tree. A `Span` is a name being defined or a keyword; a `Name` is a use of one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from qdsl.lang.diagnostics import Span

DEFINITION_WORDS = ("type", "layout", "fn", "format", "stage", "array", "deprecated")
STATEMENT_WORDS = ("let", "decode", "record", "input", "split", "pad", "plane", "array", "yield")
OPENING_WORDS = frozenset({*DEFINITION_WORDS, *STATEMENT_WORDS})
RESERVED = frozenset({*OPENING_WORDS, "x", "rows", "cols", "dtype", "inf"})


class Name(NamedTuple):
    at: Span
    called: bool = False


class Literal(NamedTuple):
    at: Span
    value: float  # a float64


class BlockLiteral(NamedTuple):
    at: Span


class Negation(NamedTuple):
    at: Span
    operands: tuple[Expression]


class Operations(NamedTuple):
    """Operators of one precedence, left to right. The tree is flat, so a long sum is not a deep one."""

    at: Span
    operands: tuple[Expression, ...]
    operators: tuple[Span, ...]


class Call(NamedTuple):
    at: Span
    operands: tuple[Expression, ...]
    callee: Name


class Index(NamedTuple):
    at: Span
    operands: tuple[Expression, ...]
    array: Name


Compound = Negation | Operations | Call | Index
Expression = Name | Literal | BlockLiteral | Compound


class Field(NamedTuple):
    at: Span
    type: Name
    mode: Name | None
    block: Expression | None
    layout: Name | None
    value: Expression | None


class Let(NamedTuple):
    at: Span
    block: Expression | None
    value: Expression


class Input(NamedTuple):
    at: Span
    block: Expression | None
    default: Expression | None


class Result(NamedTuple):
    """A format's `decode` or a stage's `yield`."""

    at: Span
    value: Expression


class Record(NamedTuple):
    at: Span
    block: Expression
    members: tuple[Name, ...]


class Plane(NamedTuple):
    at: Span
    field: Name
    low: Expression
    high: Expression
    layout: Name | None


class GivenArray(NamedTuple):
    at: Span
    type: Name
    shape: tuple[Expression, ...]


class ConstantArray(NamedTuple):
    at: Span
    values: tuple[Literal, ...]


class Split(NamedTuple):
    at: Span
    parts: tuple[Span, ...]
    whole: Name
    run: Expression | None


class Pad(NamedTuple):
    at: Span
    block: Expression


Statement = Field | Let | Input | Result | Record | Plane | GivenArray | ConstantArray | Split | Pad


class FloatType(NamedTuple):
    at: Span
    settings: tuple[tuple[Span, Literal | Span], ...]


class TableType(NamedTuple):
    at: Span
    values: tuple[Literal, ...]


Dimensions = tuple[tuple[tuple[Span | None, Span], ...], ...]  # (minus sign, axis)


class Alternative(NamedTuple):
    """The end of a layout: `or LAYOUT if AXIS SIGN SIZE`."""

    layout: Name
    axis: Span
    sign: Span
    size: Literal


class Layout(NamedTuple):
    at: Span
    splits: tuple[tuple[tuple[Span, Literal | None], ...], ...]  # (axis, size) of the rows and of the columns
    dimensions: Dimensions
    reshaped: Dimensions
    transposed: Span | None
    word: Name | None
    alternative: Alternative | None


class Function(NamedTuple):
    at: Span
    arguments: tuple[Span, ...]
    value: Expression


class Binding(NamedTuple):
    """A parameter with its default, or with an argument."""

    at: Span
    value: Expression


class Link(NamedTuple):
    target: Name
    arguments: tuple[Binding, ...]


class Procedure(NamedTuple):
    """A format or a stage. It has statements, or it is an alias for a chain of others."""

    at: Span
    kind: str
    parameters: tuple[Binding, ...]
    statements: tuple[Statement, ...] = ()
    chain: tuple[Link, ...] = ()
    deprecation: str | None = None


Declaration = FloatType | TableType | Layout | Function | ConstantArray | Procedure


def outer_names(declaration: Declaration) -> Iterator[Name]:
    """The uses of names that the declaration does not define itself."""
    own: set[str] = set()
    parts: tuple[Declaration | Binding | Statement | Link, ...] = (declaration,)
    if isinstance(declaration, Function):
        own = {argument.text for argument in declaration.arguments}
    if isinstance(declaration, Procedure):
        parts = (*declaration.parameters, *declaration.statements, *declaration.chain)
    for part in parts:
        yield from (name for name in _names(part) if name.at.text not in own)
        if not isinstance(part, Link):
            own.update(at.text for at in (part.parts if isinstance(part, Split) else [part.at]))


def _names(tree: object) -> Iterator[Name]:
    stack = [tree]
    while stack:
        tree = stack.pop()
        if isinstance(tree, Name):
            yield tree
        elif isinstance(tree, tuple):
            stack.extend(reversed(tree))
