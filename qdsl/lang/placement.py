"""Where each statement may stand in a format, a stage or a range of their columns."""

from collections.abc import Iterator, Sequence

from qdsl.lang import syntax
from qdsl.lang.diagnostics import Problem, Report

# The statement that may come first, and the one that gives the result.
_OWN_WORDS = {"format": ("pad", "decode"), "stage": ("split", "yield")}


def well_placed(kind: str, part: syntax.Procedure | syntax.Columns, report: Report) -> list[syntax.Statement]:
    """The statements that stand where they may. A misplaced `split` stays, as later ones need its names."""
    wrong = set()
    for problem in _misplaced(kind, part):
        report.add(problem)
        wrong.add(problem.at)
    return [each for each in part.statements if each.at not in wrong or isinstance(each, syntax.Split)]


def _has_a_field(statements: Sequence[syntax.Statement]) -> bool:
    inner = (each.statements for each in statements if isinstance(each, syntax.Columns))
    return any(isinstance(each, syntax.Field) for each in statements) or any(map(_has_a_field, inner))


def _misplaced(kind: str, part: syntax.Procedure | syntax.Columns) -> Iterator[Problem]:
    owner, statements, is_range = part.at, part.statements, isinstance(part, syntax.Columns)
    opener, closer = _OWN_WORDS[kind]
    results = [statement.at for statement in statements if statement.at.text == closer]
    has_ranges = any(isinstance(statement, syntax.Columns) for statement in statements)
    for statement in statements:
        at = statement.at
        if not isinstance(statement, syntax.Split | syntax.Pad | syntax.Result):
            continue
        if at.text not in (opener, closer):
            yield Problem(at, f"a {kind} cannot have '{at.text}'", f"it has '{opener}' and '{closer}'")
        elif at.text == opener and statement is not statements[0]:
            yield Problem(at, f"'{opener}' must come first in a {kind}", "move it up")
        elif at.text == "split" and (has_ranges or is_range):
            yield Problem(at, "'split' does not go with ranges", "split in a stage of its own")
        elif at.text == closer and has_ranges:
            yield Problem(at, f"'{closer}' cannot stand beside ranges", "each range has its own")
        elif at.text == closer and at is not results[0]:
            hint = f"the first is on line {results[0].line}"
            yield Problem(at, f"'{owner.text}' already has a '{closer}'", hint)
        elif at.text == "yield" and statement is not statements[-1] and len(results) == 1:
            yield Problem(at, "'yield' must come last in a stage", "move it down")
    if not has_ranges and not any(isinstance(statement, syntax.Result) for statement in statements):
        example = "decode = data * scale" if kind == "format" else "yield x * 2"
        subject = "this range" if is_range else f"the {kind} '{owner.text}'"
        yield Problem(owner, f"{subject} has no '{closer}'", f"end it with one, as in: {example}")
    if kind == "format" and not is_range and not _has_a_field(statements):
        yield Problem(
            owner, f"the format '{owner.text}' stores nothing", "add a field, as in: data: e4m3 = x"
        )
