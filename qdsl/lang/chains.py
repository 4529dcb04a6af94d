"""Aliases and chains, resolved to the stages and the format that they run, with their parameters bound."""

from typing import NamedTuple

from qdsl.lang import limits, syntax
from qdsl.lang.context import Blocks, Context, keyword_first
from qdsl.lang.diagnostics import OverLimit, Problem, Span, listing, suggest
from qdsl.lang.expressions import Evaluator
from qdsl.lang.scopes import Entry, Scope
from qdsl.lang.values import UNKNOWN, Operand, kind_of
from qdsl.model.graph import Node
from qdsl.model.grids import TENSOR

Arguments = dict[str, Operand]


class Step(NamedTuple):
    scope: Scope  # of a stage or a format that has statements
    uses: list[Span]  # the links that led to it


def procedure(entry: Entry) -> syntax.Procedure:
    assert isinstance(entry.declaration, syntax.Procedure)
    return entry.declaration


class Resolver:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.report = evaluator, evaluator.report
        self.steps: list[Step] = []
        self.used: list[Entry] = []
        self._parameters: dict[Entry, dict[str, bool]] = {}

    def resolve(self, entry: Entry, arguments: Arguments) -> None:
        self.used.append(entry)
        declared, scope = procedure(entry), Scope(entry)
        for parameter in declared.parameters:
            self._bind(scope, parameter, arguments.get(parameter.at.text))
        if not declared.chain:
            self.steps.append(Step(scope, self.report.uses.copy()))
        inherited = {name: argument for name, argument in arguments.items() if name not in scope.values}
        for link in declared.chain:
            with self.report:
                self._link(scope, link, inherited)

    def _link(self, scope: Scope, link: syntax.Link, inherited: Arguments) -> None:
        at = link.target.at
        if len(self.steps) >= limits.LINKS:
            raise OverLimit(at, "the chain is too long", f"the limit is {limits.LINKS} links")
        target = self._target(scope, link)
        accepted = self.parameters(target, len(self.report.uses))
        arguments: Arguments = {}
        for binding in link.arguments:
            with self.report:
                _check_argument(binding.at, target, accepted, arguments)
                arguments[binding.at.text] = self._evaluate(binding, scope)
        self.report.uses.append(at)
        try:
            self.resolve(
                target, arguments | {name: inherited[name] for name in inherited if name in accepted}
            )
        finally:
            self.report.uses.pop()

    def _target(self, scope: Scope, link: syntax.Link) -> Entry:
        declared, at = procedure(scope.entry), link.target.at
        self.evaluator.spend(at)
        target = scope.lookup(link.target)
        wanted = declared.kind if link is declared.chain[-1] else "stage"
        if not isinstance(target, Entry) or target.kind != wanted:
            hint = "a chain is any stages, then one format: STAGE | FORMAT"
            raise Problem(at, f"'{at.text}' is {kind_of(target)}, but a {wanted} is needed", hint)
        if at.text in scope.values:
            raise Problem(at, f"the parameter '{at.text}' cannot be a link", f"name a {wanted}")
        return target

    def parameters(self, entry: Entry, depth: int = 0) -> dict[str, bool]:
        """A declaration's parameters and those of its links. One that several links have maps to False."""
        declared = procedure(entry)
        if depth >= limits.NESTING:
            raise OverLimit(
                declared.at, "aliases are nested too deeply", f"the limit is {limits.NESTING} levels"
            )
        if entry not in self._parameters:
            kept: dict[str, bool] = {}
            for link in declared.chain:
                target = entry.find(link.target)
                if not target or not isinstance(target.declaration, syntax.Procedure):
                    continue
                for name, single in self.parameters(target, depth + 1).items():
                    self.evaluator.spend(link.target.at)
                    kept[name] = single and name not in kept
            self._parameters[entry] = kept | {parameter.at.text: True for parameter in declared.parameters}
        return self._parameters[entry]

    def _bind(self, scope: Scope, parameter: syntax.Binding, argument: Operand | None) -> None:
        """Defines a parameter as its argument, or else its default, which decides its kind."""
        value = self._evaluate(parameter, scope).value
        if argument:
            default, value = value, UNKNOWN
            with self.report:
                value = keyword_first(argument, kind_of(default)).expect(kind_of(default))
        with self.report:
            scope.define(parameter.at, value)

    def _evaluate(self, binding: syntax.Binding, scope: Scope) -> Operand:
        context = Context(self.evaluator.nodes, Blocks(), binding.at.text, None)
        operand = self.evaluator.evaluate(binding.value, scope, context)
        with self.report:
            value = operand.plain()
            if isinstance(value, Node) and value.grid.block != TENSOR:
                raise Problem(operand.at, "a parameter cannot vary from place to place", "use a let or a fn")
            return operand
        return Operand(operand.at, UNKNOWN)


def _check_argument(at: Span, target: Entry, accepted: dict[str, bool], earlier: Arguments) -> None:
    if at.text not in accepted:
        hint = suggest(at.text, accepted, f"it has {listing(accepted or ['none'])}")
        raise Problem(at, f"'{target.name}' has no parameter '{at.text}'", hint)
    if not accepted[at.text]:
        message = f"several links of '{target.name}' have a parameter '{at.text}'"
        raise Problem(at, message, "write the chain out, and set it on one of them")
    if at.text in earlier:
        raise Problem(at, f"'{at.text}' is set twice", "remove one")
