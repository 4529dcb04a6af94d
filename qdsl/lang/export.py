"""A format as self-contained spec text: a line for each declaration that it needs, and itself last."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import count

from qdsl.lang import limits, syntax
from qdsl.lang.diagnostics import Span
from qdsl.lang.scopes import Entry

_NEEDLESS_SPACE = re.compile(r"(?<=[(\[]) | (?=[)\],:\[])|(?<=\w) (?=\()")

References = dict[Entry, dict[Span, Entry]]


def export(
    root: Entry, bodies: Mapping[Entry, str] | None = None, edits: Mapping[Span, str] | None = None
) -> str:
    """The text of a format, with other `bodies` for some of its links, and `edits` to some tokens."""
    references = find_references(root)
    # The library comes first and a user's file keeps its order, so every name still finds what it found.
    shared = [entry for entry in references if entry.file.in_library]
    own = [entry for entry in references if not entry.file.in_library]
    order = shared + sorted(own, key=lambda entry: (entry is root, entry.declaration.at.start))
    names = distinct_names(order)
    lines = {entry: line(entry, references[entry], names, edits) for entry in order}
    lines |= {
        entry: f"{lines[entry].partition('{')[0]}{{ {body} }}\n" for entry, body in (bodies or {}).items()
    }
    return "".join(lines.values())


def find_references(root: Entry, enters: Callable[[Entry], bool] = lambda _: True) -> References:
    """What the names in each declaration refer to. A declaration comes after those that it uses."""
    entered: References = {}
    finished: References = {}
    stack = [root]
    while stack:
        entry = stack[-1]
        if entry in entered:
            finished.setdefault(stack.pop(), entered[entry])
            continue
        found = ((name.at, entry.find(name)) for name in syntax.outer_names(entry.declaration))
        entered[entry] = {at: target for at, target in found if target and enters(entry)}
        stack.extend(target for target in reversed(entered[entry].values()) if target not in entered)
    return finished


def distinct_names(order: list[Entry]) -> dict[Entry, str]:
    """A name of its own for each declaration. Of two with one name, the later keeps it."""
    words = {token.text for entry in order for token in entry.tokens}
    keepers = {entry.name: entry for entry in order}
    names = {}
    for entry in order:
        stem = entry.name[: limits.NAME_CHARACTERS - 10]
        fresh = (name for number in count(2) if (name := f"{stem}_{number}") not in words)
        names[entry] = entry.name if keepers[entry.name] is entry else next(fresh)
        words.add(names[entry])
    return names


def line(
    entry: Entry,
    references: dict[Span, Entry],
    names: dict[Entry, str],
    edits: Mapping[Span, str] | None = None,
) -> str:
    """A declaration. An edit has {} where it keeps its token."""
    meant = references | {entry.declaration.at: entry}
    words = (names[meant[token]] if token in meant else token.text for token in entry.tokens)
    edited = (
        (edits or {}).get(token, "{}").format(word) for token, word in zip(entry.tokens, words, strict=True)
    )
    return spell(filter(None, edited)) + "\n"


def spell(tokens: Iterable[str]) -> str:
    """The tokens as one line, spaced in a fixed way."""
    return _NEEDLESS_SPACE.sub("", " ".join(tokens))
