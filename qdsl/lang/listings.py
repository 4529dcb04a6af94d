"""What the library offers: its formats and stages, less the deprecated ones."""

from itertools import takewhile
from typing import NamedTuple

from qdsl.lang import syntax
from qdsl.lang.export import spell
from qdsl.lang.scopes import Entry, library


class Listing(NamedTuple):
    kind: str  # "format" or "stage"
    name: str
    signature: str  # the name, then its parameters with their defaults, or what it is an alias for
    summary: str  # the first line of the comment above it


def formats() -> list[str]:
    """The names of the library's formats."""
    return [listing.name for listing in catalogue() if listing.kind == "format"]


def catalogue() -> list[Listing]:
    return sorted(
        Listing(entry.kind, entry.name, _signature(entry), _summary(entry))
        for entry in library().entries()
        if isinstance(entry.declaration, syntax.Procedure) and entry.declaration.deprecation is None
    )


def _signature(entry: Entry) -> str:
    return spell(takewhile(lambda word: word != "{", (token.text for token in entry.tokens[1:])))


def _summary(entry: Entry) -> str:
    keyword = entry.tokens[0]
    above = keyword.source.text[: keyword.start].split("\n")[:-1]
    comment = list(takewhile(lambda line: line.startswith("#"), reversed(above)))
    return comment[-1].lstrip("# ").rstrip() if comment else ""
