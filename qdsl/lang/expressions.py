"""Expressions to graph nodes. Calls are expanded in place."""

import re
from math import inf, prod

from qdsl.lang import builtins, limits, syntax
from qdsl.lang.context import Context
from qdsl.lang.diagnostics import OverLimit, Problem, Report, Span, Undecided
from qdsl.lang.lets import Lets
from qdsl.lang.loops import OpenLoop, count_turns
from qdsl.lang.nodes import Nodes, identity
from qdsl.lang.scopes import Entry, Scope
from qdsl.lang.values import UNKNOWN, BuiltIn, Operand, Value, integer, kind_of
from qdsl.model.graph import CONNECTIVES, Extent, Lookup, Node, Op, finest
from qdsl.model.grids import COLS, ROWS, TENSOR, WHOLE, Block
from qdsl.model.numbers import Float, Number
from qdsl.model.storage import Array

_EXTENTS = {"rows": ROWS, "cols": COLS}


class Evaluator:
    """Works out the expressions of one format. A mistake is reported, and its value is `UNKNOWN`."""

    def __init__(self, report: Report, dtype: Float) -> None:
        self.report, self.dtype = report, dtype
        self.nodes = Nodes()
        self.uses_dtype = False
        self.results: dict[int, Value] = {}  # the latest of each expression, by id, for locating mistakes
        self._calls: dict[tuple[object, ...], Value] = {}
        self._depth = self._operations = self._repeated_operations = 0

    def spend(self, at: Span, operations: int = 1) -> None:
        self._operations += operations
        if self._operations > limits.OPERATIONS:
            hint = f"the limit is {limits.OPERATIONS} operations, once calls are expanded"
            raise OverLimit(at, "the format is too large", hint)
        self._repeated_operations += operations * prod(self.nodes.turns)
        if self._repeated_operations > limits.REPEATED_OPERATIONS:
            hint = f"the limit is {limits.REPEATED_OPERATIONS} operations, once loops are unrolled"
            raise OverLimit(at, "the format's loops take too long", hint)
        self.report.operations += operations
        if self.report.operations > limits.FILE_OPERATIONS:
            hint = f"the limit is {limits.FILE_OPERATIONS} operations in all; spread them over several files"
            raise OverLimit(at, "the file's formats are too large", hint)

    def evaluate(self, expression: syntax.Expression, scope: Scope, context: Context) -> Operand:
        value: Value = UNKNOWN
        self._depth += 1
        with self.report:
            self.spend(expression.at)
            if self._depth > limits.NESTING:
                hint = f"the limit is {limits.NESTING} levels, calls included; name a part with 'let'"
                raise OverLimit(expression.at, "this is nested too deeply", hint)
            value = self._evaluate(expression, scope, context)
        self._depth -= 1
        self.results[id(expression)] = value
        return Operand(expression.at, value, named=isinstance(expression, syntax.Name))

    def _evaluate(self, expression: syntax.Expression, scope: Scope, context: Context) -> Value:
        if isinstance(expression, syntax.Name):
            return self._name(expression, scope)
        if isinstance(expression, syntax.Literal):
            return self.nodes.constant(expression.value)
        if isinstance(expression, syntax.BlockLiteral):
            return _block(expression.at)
        if isinstance(expression, syntax.Search):
            return self._search(expression, scope, context)
        operands = [self.evaluate(operand, scope, context) for operand in expression.operands]
        match expression:
            case syntax.Negation():
                return self.nodes.apply(Op.NEGATE, operands[0].node())
            case syntax.Operations():
                return self._fold(expression.operators, operands)
            case syntax.Index():
                return self._index(self.evaluate(expression.array, scope, context), operands)
            case syntax.Call():
                return self._call(self.evaluate(expression.callee, scope, context), operands, context)

    def _name(self, name: syntax.Name, scope: Scope) -> Value:
        text = name.at.text
        if text == "inf":
            return self.nodes.constant(inf)
        if text in _EXTENTS:
            return self.nodes.share(Extent(self.nodes.grid(TENSOR), (), _EXTENTS[text]))
        if text == "dtype" and scope.entry.kind != "fn":
            self.uses_dtype = True
            return self.dtype
        if re.fullmatch(r"allx\d+", text) and text not in scope.places and not scope.entry.find(name):
            return _block(name.at)
        value = scope.lookup(name)
        return self.nodes.here(value) if isinstance(value, Node) else value

    def _search(self, search: syntax.Search, scope: Scope, context: Context) -> Node:
        if search.at.text != "argmin":
            hint = "to add up turns, give a let a new value in a loop"
            hint = "write argmin(-EXPR for ...)" if search.at.text == "argmax" else hint
            raise Problem(search.at, f"only 'argmin' takes a 'for', and not '{search.at.text}'", hint)
        counter, turns = search.counter, None
        with self.report:
            turns = count_turns(self.nodes, counter, self.evaluate(counter.turns, scope, context))
        loop = OpenLoop(self.nodes, counter, turns or 0)
        with loop.entered(), scope.nested():
            scope.define(counter.at, loop.turn)
            values = self.evaluate(search.operands[0], scope, context).node()
        if turns is None:
            raise Undecided
        return loop.argmin(values)

    def _fold(self, operators: tuple[Span, ...], operands: list[Operand]) -> Value:
        take = Operand.condition if Op(operators[0].text) in CONNECTIVES else Operand.node
        for operand in operands:
            with self.report:
                take(operand)
        left = operands[0]
        for operator, right in zip(operators, operands[1:], strict=True):
            left = Operand(left.at, self.nodes.apply(Op(operator.text), take(left), take(right)))
        return left.value

    def _index(self, indexed: Operand, operands: list[Operand]) -> Node:
        array: Array = indexed.expect("an array")
        if len(operands) != len(array.shape):
            message = (
                f"'{indexed.at.text}' needs an index for each of its dimensions, and has {len(operands)}"
            )
            raise Problem(
                indexed.at, message, f"its shape is [{', '.join(str(size or '_') for size in array.shape)}]"
            )
        indices = tuple(operand.node() for operand in operands)
        return self.nodes.share(Lookup(finest(indices), indices, array))

    def _call(self, callee: Operand, operands: list[Operand], context: Context) -> Value:
        at, target = callee.at, callee.value
        if isinstance(target, BuiltIn):
            _check_count(at, operands, target.usage, *(u.count(",") + 1 for u in target.usage.split(" or ")))
            before = len(self.nodes)
            node = target.build(context, at, *operands)
            self.spend(at, max(0, len(self.nodes) - before - 1))  # `hadamard` makes many
            return node
        if isinstance(target, Number):
            _check_count(at, operands, f"{at.text}(v) or {at.text}(v, MODE)", 1, 2)
            return builtins.cast(target, context, *operands)
        if isinstance(target, Entry) and isinstance(target.declaration, syntax.Function):
            names = [argument.text for argument in target.declaration.arguments]
            _check_count(at, operands, f"{at.text}({', '.join(names)})", len(names))
            return self.expand(target, at, [operand.plain() for operand in operands], context)
        raise Problem(
            at, f"'{at.text}' is {kind_of(target)}, and cannot be called", "is an operator missing?"
        )

    def expand(self, function: Entry, at: Span, arguments: list[Value], context: Context) -> Value:
        declared = function.declaration
        assert isinstance(declared, syntax.Function)
        # A fn with a stochastic cast moves the count on, so its next call is expanded afresh.
        key = (function, context, context.outermost.stochastic_casts, *map(identity, arguments))
        if key not in self._calls:
            scope = Scope(function)
            for name, argument in zip(declared.arguments, arguments, strict=True):
                scope.define(name, argument)
            self.report.uses.append(at)
            self._depth += (body := len(declared.statements) > 1)
            try:
                self._calls[key] = Lets(self, scope, context.blocks, context).call(declared)
            finally:
                self._depth -= body
                self.report.uses.pop()
        return self._calls[key]


def _block(at: Span) -> Block:
    sides = at.text.split("x")
    return Block(
        *(
            WHOLE if n == "all" else integer(at, float(n), "a block's side", 1, limits.BLOCK_SIDE)
            for n in sides
        )
    )


def _check_count(at: Span, operands: list[Operand], usage: str, *counts: int) -> None:
    if len(operands) not in counts:
        wanted = f"{' or '.join(map(str, counts))} argument{'' if counts == (1,) else 's'}"
        raise Problem(at, f"'{at.text}' takes {wanted}, and has {len(operands)}", f"write {usage}")
