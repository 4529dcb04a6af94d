"""A format with its fields in other layouts, as spec text."""

from collections.abc import Iterator, Mapping
from itertools import count

from qdsl.lang import limits, syntax
from qdsl.lang.chains import procedure
from qdsl.lang.diagnostics import Span
from qdsl.lang.export import export, find_references
from qdsl.lang.scopes import Entry


def relaid(root: Entry, last: Entry, layouts: Mapping[str, str], suffix: str) -> str:
    """The text of a format whose final link is `last`, with each field whole in a tensor of its own.

    `layouts` has what follows the `=` of a layout, for the fields that are not to be linear.
    """
    words = {token.text for entry in find_references(root) for token in entry.tokens}

    def fresh(stem: str) -> str:
        stem = stem[-(limits.NAME_CHARACTERS - 10) :]
        name = next(name for n in count(1) if (name := stem + f"_{n}" * (n > 1)) not in words)
        words.add(name)
        return name

    names = {field: fresh(f"_{field}{suffix}") for field in layouts}
    edits = dict(edit for statement in procedure(last).statements for edit in _edits(last, statement, names))
    declarations = "".join(f"layout {names[field]} = {layout}\n" for field, layout in layouts.items())
    return f"{declarations}{export(root, edits=edits)}format {fresh(root.name + suffix)} = {root.name}\n"


def _edits(entry: Entry, statement: syntax.Statement, names: Mapping[str, str]) -> Iterator[tuple[Span, str]]:
    """The tokens of a statement that change, each with its new text."""
    tokens = entry.tokens

    def dropped(first: Span, last: Span) -> Iterator[tuple[Span, str]]:
        """The edits that delete the tokens from the keyword before `first` up to `last`."""
        return ((token, "") for token in tokens[tokens.index(first) - 1 : tokens.index(last) + 1])

    match statement:
        case syntax.Record(at, _, members):
            yield from dropped(at, members[-1].at)
        case syntax.Plane(at, field, _, _, layout):
            yield from dropped(
                at, layout.at if layout else _closing_bracket(tokens[tokens.index(field.at) + 1 :])
            )
        case syntax.Field(at, type, mode, block, layout):
            yield from dropped(layout.at, layout.at) if layout else ()
            if at.text in names:
                before = (block or mode or type).at
                yield before, f"{{}} in {names[at.text]}"


def _closing_bracket(tokens: list[Span]) -> Span:
    depth = 0
    for token in tokens:
        depth += (token.text == "[") - (token.text == "]")
        if not depth:
            break
    return token
