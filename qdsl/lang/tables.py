"""The grammar's parser. Building its tables would be much of a first call, so they come ready made.

After a change to the grammar, `make tables` saves them again.
"""

import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import lark
from lark import Lark, Token
from lark.lark import PostLex

from qdsl.lang.trees import Actions

GRAMMAR = Path(__file__).with_name("grammar.lark")


class _WholeWords(PostLex):
    """Looking for names everywhere keeps `perrow` from being read as `per row`."""

    always_accept = ("NAME",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


@cache
def grammar_parser() -> Lark:
    if not (path := saved_path()).exists():
        return build()
    with path.open("rb") as file:
        return Lark.load(file)


def saved_path() -> Path:
    """Tables serve one grammar and one version of lark, so their name says both."""
    return GRAMMAR.with_name(f"{zlib.crc32(GRAMMAR.read_bytes()):08x}-{lark.__version__}.tables")


def build() -> Lark:
    grammar, starts = GRAMMAR.read_text(encoding="utf-8"), ["file", "request", "remainder"]
    return Lark(grammar, parser="lalr", start=starts, transformer=Actions(), postlex=_WholeWords())


def save() -> None:
    for old in GRAMMAR.parent.glob("*.tables"):
        old.unlink()
    with saved_path().open("wb") as file:
        build().save(file)
