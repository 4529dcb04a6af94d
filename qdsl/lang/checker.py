"""Whole declarations: formats become recipes, and the rest of a file is checked as far as it can be."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from qdsl.lang import syntax
from qdsl.lang.chains import Resolver, procedure
from qdsl.lang.context import Blocks, Context
from qdsl.lang.diagnostics import Problem, Report, listing
from qdsl.lang.expressions import Evaluator
from qdsl.lang.scopes import Entry, File, check_new
from qdsl.lang.statements import Body, Interface
from qdsl.lang.values import UNKNOWN, Unknown
from qdsl.model.graph import Encode, Input, Node
from qdsl.model.grids import Frame, Grid
from qdsl.model.numbers import DTYPES, Float
from qdsl.model.recipe import Recipe

# The statement that may come first, and the one that gives the result.
_OWN_WORDS = {"format": ("pad", "decode"), "stage": ("split", "yield")}


class Elaboration(NamedTuple):
    recipe: Recipe | None  # None after a mistake
    used: list[Entry]  # the formats and stages that it names, directly or not
    uses_dtype: bool
    remarks: list[Problem]


def check_file(file: File, report: Report) -> None:
    for entry in file.entries:
        first = file.names[entry.name]
        with report:
            check_new(entry.declaration.at, None if first is entry else first.declaration.at)
        with report:
            check_entry(entry, report)


def check_entry(entry: Entry, report: Report) -> None:
    match entry.declaration:
        case syntax.Procedure():
            _check_for_each_dtype(entry, report)
        case syntax.Function(at=at, arguments=arguments):
            evaluator = Evaluator(report, DTYPES[0])
            context = Context(evaluator.nodes, Blocks(), at.text, UNKNOWN)
            evaluator.expand(entry, at, [UNKNOWN] * len(arguments), context)
        case _:
            _ = entry.value


def _check_for_each_dtype(entry: Entry, report: Report) -> None:
    """Checks a format for each type of `x`. A mistake that only some bring out says which."""
    failing: dict[Problem, list[Float]] = {}
    for dtype in DTYPES:
        report.recent.clear()
        if not elaborate(entry, dtype, report).uses_dtype:
            return
        for problem in report.recent:
            failing.setdefault(problem, []).append(dtype)
    for problem, dtypes in failing.items():
        if len(dtypes) < len(DTYPES):
            problem.notes[f"when x is {listing(dtypes, 'or')}"] = None


def elaborate(entry: Entry, dtype: Float, report: Report) -> Elaboration:
    evaluator, interface = Evaluator(report, dtype), Interface()
    resolver = Resolver(evaluator)
    resolver.resolve(entry, {})
    x = Input(Grid(Frame()), (), "x", dtype, label="x")
    results: list[Node | Unknown] = []
    frame = Frame()
    for scope, uses in resolver.steps:
        report.uses = uses
        declared, frame = procedure(scope.entry), evaluator.nodes.frame
        statements = _well_placed(declared, report)
        scope.values["x"] = results[-1] if results else x
        results.append(Body(evaluator, interface, scope).run(statements))
    report.uses = []
    recipe = None
    if results and UNKNOWN not in results and not report.problems:
        roots = evaluator.nodes.labelled([*cast(list[Node], results), *(f.codes for f in interface.fields)])
        (*yields, decode), codes = roots[: len(results)], roots[len(results) :]
        fields = (
            replace(field, codes=cast(Encode, new))
            for field, new in zip(interface.fields, codes, strict=True)
        )
        recipe = Recipe(
            name=entry.name,
            x=x,
            inputs=tuple(interface.inputs),
            defaults=interface.defaults,
            arrays=tuple(interface.arrays),
            fields=tuple(fields),
            tensors=tuple(interface.tensors),
            decode=decode,
            frame=frame,
            yields=tuple(yields),
        )
    return Elaboration(recipe, resolver.used, evaluator.uses_dtype, list(evaluator.nodes.remarks.values()))


def _well_placed(declared: syntax.Procedure, report: Report) -> tuple[syntax.Statement, ...]:
    """The statements that stand where they may. A misplaced `split` stays, as later ones need its names."""
    wrong = set()
    for problem in _misplaced(declared):
        report.add(problem)
        wrong.add(problem.at)
    return tuple(
        each for each in declared.statements if each.at not in wrong or isinstance(each, syntax.Split)
    )


def _misplaced(declared: syntax.Procedure) -> Iterator[Problem]:
    kind, name, statements = declared.kind, declared.at.text, declared.statements
    opener, closer = _OWN_WORDS[kind]
    results = [statement.at for statement in statements if statement.at.text == closer]
    for statement in statements:
        at = statement.at
        if not isinstance(statement, syntax.Split | syntax.Pad | syntax.Result):
            continue
        if at.text not in (opener, closer):
            yield Problem(at, f"a {kind} cannot have '{at.text}'", f"it has '{opener}' and '{closer}'")
        elif at.text == opener and statement is not statements[0]:
            yield Problem(at, f"'{opener}' must come first in a {kind}", "move it up")
        elif at.text == closer and at is not results[0]:
            yield Problem(at, f"'{name}' already has a '{closer}'", f"the first is on line {results[0].line}")
        elif at.text == "yield" and statement is not statements[-1] and len(results) == 1:
            yield Problem(at, "'yield' must come last in a stage", "move it down")
    if not any(isinstance(statement, syntax.Result) for statement in statements):
        example = "decode = data * scale" if kind == "format" else "yield x * 2"
        yield Problem(
            declared.at, f"the {kind} '{name}' has no '{closer}'", f"end it with one, as in: {example}"
        )
    if kind == "format" and not any(isinstance(statement, syntax.Field) for statement in statements):
        yield Problem(
            declared.at, f"the format '{name}' stores nothing", "add a field, as in: data: e4m3 = x"
        )
