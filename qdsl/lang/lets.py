"""The statements that store nothing: lets, and the loops that change them. A fn's body has only these."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from qdsl.lang import syntax
from qdsl.lang.context import Blocks, Context
from qdsl.lang.diagnostics import Problem, Span, suggest
from qdsl.lang.loops import OpenLoop, count_turns
from qdsl.lang.scopes import Scope
from qdsl.lang.values import UNKNOWN, Operand, Results, Unknown, Value
from qdsl.model.graph import Node
from qdsl.model.grids import Block

if TYPE_CHECKING:
    from qdsl.lang.expressions import Evaluator


class Lets:
    """The statements of one use of a fn, which has a `caller`, or those of a format that a fn could have."""

    def __init__(
        self, evaluator: Evaluator, scope: Scope, blocks: Blocks, caller: Context | None = None
    ) -> None:
        self.evaluator, self.scope, self.blocks, self.caller = evaluator, scope, blocks, caller
        self.nodes, self.report = evaluator.nodes, evaluator.report
        self._per: dict[Span, Block | Unknown | None] = {}  # the block of each let, by the place of its name

    def call(self, function: syntax.Function) -> Value:
        """What a fn yields. A reduction there gathers over the block of the statement that calls it."""
        assert self.caller
        *statements, last = function.statements or [None]
        if not isinstance(last, syntax.Result) or last.at.text == "decode":
            message = f"the fn '{function.at.text}' does not end with 'yield'"
            raise Problem(function.at, message, "end it with its values, as in: yield scale, offset")
        self.run_locally(statements, "a fn")
        values = [self.evaluator.evaluate(value, self.scope, self.caller) for value in last.values]
        return values[0].plain() if len(values) == 1 else Results(tuple(each.plain() for each in values))

    def run_locally(self, statements: Sequence[syntax.Statement | None], owner: str) -> None:
        for statement in filter(None, statements):
            with self.report:
                self.evaluator.spend(statement.at)
                if not self.run_if_local(statement):
                    for at in syntax.defined_by(statement):
                        self.scope.define(at, UNKNOWN)
                    message = f"'{statement.at.text}' cannot stand inside {owner}"
                    raise Problem(statement.at, message, "that holds lets, loops and new values for lets")

    def run_if_local(self, statement: syntax.Statement) -> bool:
        """Runs a let, a loop or an assignment, and says whether the statement was one."""
        match statement:
            case syntax.Let():
                self._let(statement)
            case syntax.Assignment():
                self._assign(statement)
            case syntax.Loop():
                self._loop(statement)
            case _:
                return False
        return True

    def operand(self, expression: syntax.Expression) -> Operand:
        """A part of a statement other than its value."""
        return self.evaluator.evaluate(expression, self.scope, Context(self.nodes, self.blocks, "", UNKNOWN))

    def context(self, at: Span, per: syntax.Expression | None) -> Context:
        context = Context(self.nodes, self.blocks, at.text, UNKNOWN if per else None, self.caller)
        if per:
            with self.report:
                context.block = self.blocks.add(self.operand(per))
        return context

    def value(self, expression: syntax.Expression, context: Context) -> Node:
        """A statement's value, which must not vary inside its block."""
        node, block = self.evaluator.evaluate(expression, self.scope, context).node(), context.known_block()
        at = self.culprit(expression, lambda node: node.grid.block.finest(block) != block)
        if at:
            hint = f"reduce it, as in amax({at.text if at.text in self.scope.values else '...'})"
            raise Problem(at, f"'{at.text}' varies inside the {block} block of '{context.name}'", hint)
        return node

    def culprit(self, expression: syntax.Expression, is_wrong: Callable[[Node], object]) -> Span | None:
        """The first innermost part of an evaluated expression that makes it wrong."""
        at, parts = None, [expression]
        while parts:
            part = parts.pop(0)
            value = self.evaluator.results.get(id(part))
            if isinstance(value, Node) and is_wrong(value):
                at, parts = part.at, list(part.operands) if isinstance(part, syntax.Compound) else []
        return at

    def _let(self, statement: syntax.Let) -> None:
        context, names = self.context(statement.at, statement.block), statement.names
        nodes: list[Node] = []
        with self.report:
            nodes = (
                self._several(statement, context) if names[1:] else [self._on_grid(statement.value, context)]
            )
        for place, at in enumerate(names):
            self.scope.define(at, nodes[place] if nodes else UNKNOWN)
            self._per[at] = nodes[place].grid.block if nodes and names[1:] else context.block
        for at, node in zip(names, nodes, strict=False):
            self.nodes.labels.setdefault(node, at.text)

    def _on_grid(self, expression: syntax.Expression, context: Context) -> Node:
        return self.nodes.broadcast(self.value(expression, context), context.known_block())

    def _several(self, statement: syntax.Let, context: Context) -> list[Node]:
        """The values of a let with several names. Each keeps the grid that it has in the fn."""
        if statement.block:
            hint = "each keeps the block that it has in the fn"
            raise Problem(statement.block.at, "a let with several names takes no block", hint)
        found = self.evaluator.evaluate(statement.value, self.scope, context)
        values = found.value.values if isinstance(found.value, Results) else [found.node()]
        if len(values) != len(statement.names):
            message = f"the let names {len(statement.names)} values, and this gives {len(values)}"
            raise Problem(found.at, message, "a let has a name for each value that its fn yields")
        return [Operand(found.at, value).node() for value in values]

    def _assign(self, statement: syntax.Assignment) -> None:
        name = statement.at.text
        if not self._is_a_let(name):
            lets = filter(self._is_a_let, self.scope.values)
            hint = suggest(name, lets, "only a let takes a new value; define one before the loop")
            raise Problem(statement.at, f"'{name}' is not an earlier let", hint)
        context = Context(self.nodes, self.blocks, name, self._per[self.scope.places[name]], self.caller)
        self.scope.values[name] = self._on_grid(statement.value, context)

    def _is_a_let(self, name: str) -> bool:
        return self.scope.places.get(name) in self._per

    def _loop(self, statement: syntax.Loop) -> None:
        turns, values = None, self.scope.values
        with self.report:
            turns = count_turns(self.nodes, statement.counter, self.operand(statement.counter.turns))
        loop = OpenLoop(self.nodes, statement.counter, 1 if turns is None else turns)
        changed = [name for name in dict.fromkeys(_assigned(statement)) if self._is_a_let(name)]
        carried = {n: loop.carry(n, node) for n in changed if isinstance(node := values[n], Node)}
        values.update(carried)
        with loop.entered(), self.scope.nested():
            with self.report:
                self.scope.define(statement.counter.at, loop.turn)
            self.run_locally(statement.statements, "a loop")
        updates = [node for name in carried if isinstance(node := values[name], Node)]
        values.update(dict.fromkeys(changed, UNKNOWN))
        if turns is not None and len(updates) == len(carried) == len(changed):
            values.update(zip(carried, loop.close(updates), strict=True))


def _assigned(loop: syntax.Loop) -> Iterator[str]:
    for statement in loop.statements:
        if isinstance(statement, syntax.Assignment):
            yield statement.at.text
        elif isinstance(statement, syntax.Loop):
            yield from _assigned(statement)
