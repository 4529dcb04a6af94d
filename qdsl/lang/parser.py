"""Text to syntax trees, with every syntax error located and explained."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from qdsl.lang import limits, syntax
from qdsl.lang.diagnostics import OverLimit, Problem, Report, Span, SpecText, listing, suggest
from qdsl.lang.trees import Actions

_DECLARATION = re.compile(rf"^(?P<file>(?:{'|'.join(syntax.DEFINITION_WORDS)})\b)", re.MULTILINE)
_RESUMPTION = re.compile(
    rf"{_DECLARATION.pattern}"
    rf"|^[ \t]+(?P<remainder>(?:{'|'.join(syntax.STATEMENT_WORDS)})\b|\w+[ \t]*:)",
    re.MULTILINE,
)
_DESCRIPTIONS = {
    "NAME": "a name",
    "NUMBER": "a number",
    "BLOCK": "a block such as 1x32",
    "STRING": "a reason in double quotes",
    "FOR": "'for'",
    "$END": "the end",
}
_OPERATORS = {"PLUS", "MINUS", "STAR", "SLASH", "COMPARISON", "AND", "OR", "LPAR", "LSQB", "FOR"}
# Where a group's first terminal is expected, its description stands for the whole group.
_GROUPS = (
    ("STAR", "an operator", _OPERATORS),
    ("LET", "a statement", {"NAME", "FOR", "COLUMNS", *map(str.upper, syntax.STATEMENT_WORDS)}),
    ("FORMAT", "a definition", {"$END", *map(str.upper, syntax.DEFINITION_WORDS)}),
)
_CHARACTER_HINTS = {
    ";": "statements need nothing between them",
    "^": "there is no power operator; multiply",
    "%": "write v - n * floor(v / n)",
    "&": "write 'and'",
    "\N{MULTIPLICATION SIGN}": "write a block as 1x32, and a product with '*'",
    "\N{MINUS SIGN}": "write '-'",
}


class Parsed(NamedTuple):
    declaration: syntax.Declaration
    tokens: list[Span]  # without its deprecation


def parse_file(source: SpecText) -> list[Parsed]:
    declarations, tokens = _parse_or_fail(source, "file")
    starts = [token.start for token in tokens]
    keywords = [bisect_left(starts, declaration.at.start) - 1 for declaration in declarations]
    ends = [*keywords[1:], len(tokens)]
    return [Parsed(found, tokens[a:b]) for found, a, b in zip(declarations, keywords, ends, strict=False)]


def parse_chain(source: SpecText) -> tuple[tuple[syntax.Link, ...], list[Span]]:
    return _parse_or_fail(source, "request")


class _WholeWords(PostLex):
    """A lexer setting: names are looked for everywhere, so that `perrow` is not read as `per row`."""

    always_accept = ("NAME",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


@cache
def _grammar() -> Lark:
    options = {"start": ["file", "request", "remainder"], "transformer": Actions(), "postlex": _WholeWords()}
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", **options)


def _parse_or_fail(source: SpecText, rule: str) -> tuple[Any, list[Span]]:
    """The tree and the tokens. After an error, parsing resumes at the next definition or statement."""
    report, offset = Report(), 0
    while True:
        try:
            result = _parse(source, offset, rule)
        except Problem as problem:
            report.add(problem)
            found = _resumption(source.text, max(problem.at.start, offset + 1))
            if not found or rule == "request":
                report.fail()
            rule = str(found.lastgroup)
            offset = found.start(rule)
        else:
            report.finish()
            return result


def _resumption(text: str, start: int) -> re.Match[str] | None:
    openings = _RESUMPTION.finditer(text, text.rfind("\n", 0, start) + 1)
    later = (found for found in openings if found.start(str(found.lastgroup)) >= start)
    return next((found for found in later if found["file"] or not _is_nested(text, found.start())), None)


def _is_nested(text: str, place: int) -> bool:
    """Whether a place lies in braces inside those of its declaration."""
    start = max((found.start() for found in _DECLARATION.finditer(text, 0, place)), default=0)
    code = re.sub(r"#.*", "", text[start:place])
    return code.count("{") - code.count("}") > 1


def _parse(source: SpecText, offset: int, rule: str) -> tuple[Any, list[Span]]:
    parser: Any = _grammar().parse_interactive(source.text[offset:], rule)
    tokens: list[Span] = []
    depth = 0
    try:
        for token in parser.iter_parse():
            token.value = at = Span(source, offset + token.start_pos, str(token))
            if token.type == "NAME":
                _check_name(at, tokens)
            if token.type not in ("DEPRECATED", "STRING"):
                tokens.append(at)
            depth += (token.type == "LBRACE") - (token.type == "RBRACE")
            if depth > limits.BRACES:
                raise OverLimit(
                    at, "this is nested too deeply", f"the limit is {limits.BRACES} levels of braces"
                )
        return parser.feed_eof(), tokens
    except UnexpectedCharacters as error:
        at = Span(source, offset + (error.pos_in_stream or 0), error.char)
        hint = _CHARACTER_HINTS.get(at.text, "outside a comment, it has no meaning")
        raise Problem(at, f"unexpected character {at.text!r}", hint) from None
    except UnexpectedToken as error:
        if error.token.type == "$END":
            at = Span(source, tokens[-1].start + len(tokens[-1].text) if tokens else offset, "")
        else:
            at = Span(source, offset + error.token.start_pos, str(error.token))
        raise _guessed(at, tokens) or _unexpected(at, parser.accepts()) from None


def _check_name(at: Span, before: list[Span]) -> None:
    """Refuses a long name, and a keyword that the lexer took for one, but for `specials = fn`."""
    is_setting = at.text == "fn" and before and before[-1].text == "="
    if at.text in syntax.OPENING_WORDS and not is_setting:
        raise Problem(at, f"unexpected '{at.text}'", "it is a reserved word; is something missing before it?")
    if len(at.text) > limits.NAME_CHARACTERS:
        raise OverLimit(at, "this name is too long", f"the limit is {limits.NAME_CHARACTERS} characters")


def _guessed(at: Span, tokens: list[Span]) -> Problem | None:
    """The mistake of someone who wrote what another language has."""
    text, before = at.source.text, [token for token in tokens[-3:] if token.start < at.start][-2:]
    for place in (*before[-1:], at):
        if text.startswith(("//", "/*"), place.start):
            mark = text[place.start : place.start + 2]
            hint = "a comment starts with '#'" + ", and floor(a / b) divides and rounds down" * (mark == "//")
            return Problem(place._replace(text=mark), f"unexpected '{mark}'", hint)
    if (before and before[-1].text == "for") or at.text == "for":
        return Problem(at, f"unexpected '{at.text}'", "a loop is written: for i in range(8) { ... }")
    return None


def _unexpected(at: Span, expected: set[str]) -> Problem:
    spelling = {terminal.name: terminal.pattern.value for terminal in _grammar().terminals}
    keywords = [spelling[name] for name in expected if spelling.get(name, "").isalpha()]
    phrases = []
    if {"NAME", "NUMBER", "LPAR"} <= expected:
        phrases.append("an expression")
        expected = expected - {"NAME", "NUMBER", "BLOCK", "LPAR", "MINUS"}
    for mark, description, members in _GROUPS:
        if mark in expected:
            phrases.append(description)
            expected = expected - members
    phrases[:0] = sorted(_DESCRIPTIONS.get(name) or f"'{spelling[name]}'" for name in expected)
    if at.text == "=" and phrases == ["':'"]:
        phrases = ["':' and a type for a field, or 'let' before the name; only a loop changes a value"]
    message = f"unexpected '{at.text[: limits.NAME_CHARACTERS]}'" if at.text else "unexpected end"
    return Problem(at, message, suggest(at.text, keywords, f"expected {listing(phrases, 'or')}"))
