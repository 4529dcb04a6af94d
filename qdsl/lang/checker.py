"""Whole declarations: formats become recipes, and the rest of a file is checked as far as it can be."""

from dataclasses import replace
from typing import NamedTuple, cast

from qdsl.lang import ranges, syntax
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
    frame, of_stages = Frame(), frozenset[str]()
    for scope, uses in resolver.steps:
        report.uses = uses
        declared, frame = procedure(scope.entry), evaluator.nodes.frame
        scope.values["x"] = results[-1] if results else x
        of_stages = frozenset(interface.places)
        results.append(Body(evaluator, interface, scope).run(declared))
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
            tables=tuple(interface.tables),
            of_stages=of_stages,
        )
        statements = (each for scope, _ in resolver.steps for each in procedure(scope.entry).statements)
        has_ranges = any(isinstance(each, syntax.Columns) for each in statements)
        if has_ranges or any(tensor.width for tensor in recipe.tensors):
            with report:
                ranges.check_width(recipe, entry.declaration.at)
            if report.problems:
                return Elaboration(None, resolver.used, False, [])
    return Elaboration(
        recipe,
        resolver.used,
        evaluator.uses_dtype,
        list(evaluator.nodes.remarks.values()),
    )
