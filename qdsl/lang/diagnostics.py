"""Places in a spec, and the mistakes found there."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple, NoReturn

from qdsl.errors import QdslError
from qdsl.lang import limits

_EXCERPT_REACH = 100  # characters shown on each side of a caret


class SpecError(QdslError):
    """The error for a spec with mistakes. Its message lists them, each with its place."""


@dataclass(frozen=True, eq=False)
class SpecText:
    name: str
    text: str


class Span(NamedTuple):
    """One token, and where it stands."""

    source: SpecText
    start: int
    text: str

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> tuple[str, str]:
        """The line before this place and from it on, with a character for each column."""
        text = self.source.text
        before = text[max(0, self.start - _EXCERPT_REACH) : self.start].rpartition("\n")[2]
        after = text[self.start : self.start + _EXCERPT_REACH].partition("\n")[0]
        return _printable(before), _printable(after).rstrip()


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


class Problem(Exception):
    """One mistake. It abandons the construct at hand, and checking goes on with the next."""

    def __init__(self, at: Span, message: str, hint: str) -> None:
        self.at, self.message, self.hint = at, message, hint
        self.notes: dict[str, None] = {}  # an ordered set

    def __str__(self) -> str:
        before, after = self.at.excerpt()
        lines = [f"{self.at}: {self.message}", before + after, f"{' ' * len(before)}^ {self.hint}"]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


class OverLimit(Problem):
    """A mistake after which checking stops, because going on could take long."""


class Undecided(Exception):
    """The end of checking a construct that uses something unknown. It is no new mistake."""


class Report:
    """The problems found so far. As a context, it takes note of one and resumes after the block."""

    def __init__(self) -> None:
        self.problems: dict[tuple[Span, str], Problem] = {}
        self.operations = 0  # worked out so far, for all formats together
        self.uses: list[Span] = []  # the calls and links being expanded, outermost first
        self.recent: set[Problem] = set()  # those met, anew or again, since it was cleared

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Problem):
            self.add(error)
        return isinstance(error, Problem | Undecided)

    def add(self, problem: Problem) -> None:
        own = [use for use in self.uses if use.source is self.uses[0].source]
        if own and (own[-1].source is not problem.at.source or own[-1].start > problem.at.start):
            problem.notes[f"'{own[-1].text}' is used at {own[-1]}"] = None
        self.recent.add(self.problems.setdefault((problem.at, problem.message), problem))
        if isinstance(problem, OverLimit):
            self.fail()
        if len(self.problems) >= limits.PROBLEMS:
            self.fail(f"stopped after {limits.PROBLEMS} errors")

    def fail(self, *closing: str) -> NoReturn:
        problems = sorted(self.problems.values(), key=lambda found: (found.at.source.name, found.at.start))
        raise SpecError("\n".join([*map(str, problems), *closing])) from None

    def finish(self) -> None:
        if self.problems:
            self.fail()


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    others = set(choices) - {word}
    close = get_close_matches(word, others, n=1) or get_close_matches(word.lower(), others, n=1)
    return f"did you mean '{close[0]}'?" if close else otherwise


def listing(words: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
