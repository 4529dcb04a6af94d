"""The syntax tree. A `Span` is a name being defined or a keyword; a `Name` is a use of one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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


class Counter(NamedTuple):
    """The head of a loop: `NAME in range(TURNS)`."""

    at: Span
    range: Span
    turns: Expression


class Search(NamedTuple):
    """`argmin(EXPR for COUNTER)`"""

    at: Span
    operands: tuple[Expression]
    counter: Counter


Compound = Negation | Operations | Call | Index | Search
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
    names: tuple[Span, ...]  # several for the results of a fn
    block: Expression | None
    value: Expression


class Assignment(NamedTuple):
    at: Span
    target: Name
    value: Expression


class Loop(NamedTuple):
    at: Span
    counter: Counter
    statements: tuple[Statement, ...]


class Input(NamedTuple):
    at: Span
    block: Expression | None
    default: Expression | None


class IndexedInput(NamedTuple):
    at: Span
    shape: tuple[Expression, ...]  # the name `_` stands for any size


class Columns(NamedTuple):
    at: Span
    start: Expression
    stop: Expression
    statements: tuple[Statement, ...]


class Result(NamedTuple):
    """A format's `decode`, or the `yield` of a stage or a fn. Only a fn's has several values."""

    at: Span
    values: tuple[Expression, ...]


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


Statement = (
    Field
    | Let
    | Assignment
    | Loop
    | Input
    | IndexedInput
    | Columns
    | Result
    | Record
    | Plane
    | GivenArray
    | ConstantArray
    | Split
    | Pad
)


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
    """A fn. `fn f(v) = EXPR` has the one statement `yield EXPR`."""

    at: Span
    arguments: tuple[Span, ...]
    statements: tuple[Statement, ...]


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
    match declaration:
        case Function():
            return _free_in_turn(declaration.statements, {at.text for at in declaration.arguments})
        case Procedure():
            return _free_in_turn(
                (*declaration.parameters, *declaration.statements, *declaration.chain), set()
            )
    return _free(declaration, set())


def defined_by(part: Statement | Binding | Link) -> tuple[Span, ...]:
    """The names that a part of a declaration defines for the parts after it."""
    match part:
        case Split(parts=names) | Let(names=names):
            return names
        case Link() | Loop() | Columns() | Assignment() | Result() | Pad():
            return ()
    return (part.at,)


def _free_in_turn(parts: Iterable[Statement | Binding | Link], own: set[str]) -> Iterator[Name]:
    for part in parts:
        if isinstance(part, Columns):  # its names are unique in the declaration
            yield from _free((part.start, part.stop), own)
            yield from _free_in_turn(part.statements, own)
        else:
            yield from _free(part, own)
        own.update(at.text for at in defined_by(part))


def _free(tree: object, own: set[str]) -> Iterator[Name]:
    stack = [(tree, own)]
    while stack:
        tree, own = stack.pop()
        match tree:
            case Name():
                yield from [tree] * (tree.at.text not in own)
            case Loop(counter=counter):
                yield from _free(counter, own)
                yield from _free_in_turn(tree.statements, own | {counter.at.text})
            case IndexedInput(shape=shape):
                stack.append((shape, own | {"_"}))
            case Search(counter=counter):
                stack += [(counter, own), (tree.operands, own | {counter.at.text})]
            case tuple():
                stack += ((part, own) for part in reversed(tree))
