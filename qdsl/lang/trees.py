"""The grammar's actions: a method for each rule, which builds its part of the syntax tree."""

from math import inf
from typing import Any

from lark import Token

from qdsl.lang import syntax
from qdsl.lang.diagnostics import Span


def _plain(children: list[Any]) -> tuple[Any, ...]:
    """A rule's children, with each token replaced by the span that the parser put in its value."""
    return tuple(child.value if isinstance(child, Token) else child for child in children)


def _node(kind: Any, skip: int = 0) -> Any:
    return staticmethod(lambda children: kind(*_plain(children)[skip:]))


def _literal(minus: Span | None, digits: Span) -> syntax.Literal:
    return syntax.Literal(minus or digits, -float(digits.text) if minus else float(digits.text))


def _operations(first: syntax.Expression, *rest: Any) -> syntax.Expression:
    return syntax.Operations(first.at, (first, *rest[1::2]), rest[::2]) if rest else first


def _negation(minus: Span, operand: syntax.Expression) -> syntax.Expression:
    if isinstance(operand, syntax.Name) and operand.at.text == "inf":
        return syntax.Literal(minus, -inf)
    if isinstance(operand, syntax.Literal):
        return syntax.Literal(minus, -operand.value)
    return syntax.Negation(minus, (operand,))


def _layout(
    at: Span, rows: Any, cols: Any, order: Any, reshaped: Any, view: Any, other: Any
) -> syntax.Layout:
    transposed, word = view or (None, None)
    return syntax.Layout(at, (rows, cols), order, reshaped or (), transposed, word, other)


def _function(at: Span, arguments: Any, statements: Any) -> syntax.Function:
    return syntax.Function(at, arguments or (), statements)


def _procedure(part: str) -> Any:
    def build(deprecation: Any, kind: Span, at: Span, parameters: Any, contents: Any) -> syntax.Procedure:
        reason = deprecation and deprecation[1].text.strip('"')
        return syntax.Procedure(at, kind.text, parameters or (), deprecation=reason, **{part: contents})

    return _node(build)


class Actions:
    items = file = remainder = staticmethod(_plain)
    request = _node(lambda chain: chain)

    float_type = _node(syntax.FloatType, skip=1)
    table_type = _node(syntax.TableType, skip=1)
    constant_array = _node(syntax.ConstantArray, skip=1)
    layout = _node(_layout, skip=1)
    alternative = _node(syntax.Alternative, skip=1)
    word_view = _node(lambda word: (None, word))
    function = _node(lambda at, names, value: _function(at, names, (syntax.Result(at, (value,)),)), skip=1)
    function_with_body = _node(_function, skip=1)
    procedure = _procedure("statements")
    alias = _procedure("chain")
    bindings = _node(lambda bindings: bindings)
    binding = _node(syntax.Binding)
    link = _node(lambda target, arguments: syntax.Link(target, arguments or ()))

    field = _node(syntax.Field)
    let = _node(lambda names, block, value: syntax.Let(names[0], names, block, value))
    loop = _node(syntax.Loop)
    counter = _node(syntax.Counter)
    assignment = _node(lambda target, value: syntax.Assignment(target.at, target, value))
    input = _node(syntax.Input)
    indexed_input = _node(syntax.IndexedInput)
    columns = _node(syntax.Columns)
    result = _node(lambda at, *values: syntax.Result(at, values))
    record = _node(lambda at, block, *members: syntax.Record(at, block, members))
    plane = _node(syntax.Plane)
    given_array = _node(syntax.GivenArray, skip=1)
    split = _node(syntax.Split)
    pad = _node(syntax.Pad)

    operations = _node(_operations)
    negation = _node(_negation)
    call = _node(lambda at, operands: syntax.Call(at, operands or (), syntax.Name(at, called=True)))
    search = _node(lambda at, value, _, counter: syntax.Search(at, (value,), counter))
    index = _node(lambda array, operands: syntax.Index(array.at, operands, array))
    name = _node(syntax.Name)
    signed = _node(_literal)
    number = _node(lambda digits: _literal(None, digits))
    block = _node(syntax.BlockLiteral)
