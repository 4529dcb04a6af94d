"""Draws the cases of a run: every kind of call, in sizes that memory and the subject allow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from random import Random
from typing import TypeVar

from hypothesis import strategies as st

from qdsl.lang import Definition
from qdsl.model.calls import Stacking
from qdsl.verify import strategies
from qdsl.verify.cases import Case, Indexing, Memory, Setup, Verb
from qdsl.verify.evidence import conclusive
from qdsl.verify.examples import example
from qdsl.verify.input_limits import Limits
from qdsl.verify.sizing import MOST_REPEATED, ORDINARY, least_footprint, plainest, sized
from qdsl.verify.strategies import (
    ALIGNED,
    BLOCKED,
    EMPTY,
    LARGE,
    LONG,
    ONE_ROW,
    RAGGED,
    TALL,
    TINY,
    VERY_WIDE,
    WIDE,
)
from qdsl.verify.subjects import Subject
from qdsl.verify.textures import Texture

T = TypeVar("T")
Shapes = st.SearchStrategy[tuple[int, int]]

# A setup costs a build, so each is given several inputs.
INPUTS_PER_SETUP = 5
EXAMPLES = 140  # enough to go through all the kinds of shape

# A small budget cannot leave these to chance, so they are dealt like cards.
_SHAPES = (*(RAGGED, BLOCKED, ALIGNED, TALL) * 4, *(TINY, LONG, WIDE) * 3, VERY_WIDE, EMPTY)
_STACKINGS = (*(Stacking.SINGLE,) * 3, *Stacking)
_MEMORIES = (*(Memory.CONTIGUOUS,) * 5, Memory.TRANSPOSED, Memory.RAGGED, *Memory)
_INDEXINGS = (*(Indexing.NONE,) * 3, *Indexing)
_MISALIGNMENTS = (*((False, False),) * 8, (True, False), (False, True))

_ATTEMPTS = 4  # at a shape that the subject can afford, before a tiny one is taken


def cases(definition: Definition, subject: Subject, count: int, seed: int, limits: Limits) -> Iterator[Case]:
    """The `count` cases of a run. Raises `Inconclusive` if the format is too large to run."""
    return islice(_endless(definition, subject, count, seed, limits), count)


def conclusive_cases(
    definition: Definition,
    subject: Subject,
    count: int,
    seed: int,
    limits: Limits,
    each_direction: bool = True,
) -> Iterator[Case]:
    """The same cases, with a guarantee that a run of them is not in vain; see `evidence.conclusive`."""
    return conclusive(
        _endless(definition, subject, count, seed, limits), count, each_direction=each_direction
    )


def _endless(
    definition: Definition, subject: Subject, count: int, seed: int, limits: Limits
) -> Iterator[Case]:
    least_footprint(definition)
    dealer = _Dealer(definition, subject, limits, Random(f"{seed} {definition.export()}"))
    return dealer.endless((*_SHAPES, LARGE) if count >= EXAMPLES // 2 else _SHAPES)


def default_count(definition: Definition, subject: Subject, limits: Limits) -> int:
    """EXAMPLES, or fewer for a format in which even one element costs much, but a setup for each verb."""
    least = least_footprint(definition)
    smallest = sized(definition, Setup(1, 1, dtype=limits.dtypes[0]), limits)
    cost = max(1, least.work / ORDINARY.work, subject.cost(example(definition, smallest, Texture(), limits)))
    return max(len(Verb) * _inputs_per_setup(definition), int(EXAMPLES / cost))


def _inputs_per_setup(definition: Definition) -> int:
    """How many inputs share a build: several, unless padding makes each cost more than the build."""
    return INPUTS_PER_SETUP if least_footprint(definition).largest <= ORDINARY.largest else 1


@dataclass(frozen=True)
class _Dealer:
    """Draws setups from shuffled decks, so that a short run still meets every kind."""

    definition: Definition
    subject: Subject
    limits: Limits
    random: Random

    def endless(self, deck: Sequence[Shapes]) -> Iterator[Case]:
        """Cases, several for each setup, with the verbs in turn.

        A kind of shape that one verb cannot afford is offered to the next. Each verb has its own decks for
        the rest, and a stacking waits for a shape that is small enough to stack.
        """
        cards, passed_on = self._dealt(deck), list[Shapes]()
        stackings, memories = self._by_verb(_STACKINGS), self._by_verb(_MEMORIES)
        misalignments, indexings = self._by_verb(_MISALIGNMENTS), self._by_verb(_INDEXINGS)
        is_ordinary = least_footprint(self.definition).within(ORDINARY)  # or each attempt takes seconds
        waiting: dict[Verb, Stacking] = {}
        for verb, dtype in zip(cycle(self.limits.verbs), self._dealt(self.limits.dtypes)):
            stacking = waiting.pop(verb, None) or next(stackings[verb])
            dealt = Setup(0, 0, verb, dtype, stacking, next(memories[verb]), next(misalignments[verb]))
            dealt = replace(dealt, indexing=next(indexings[verb]))
            offered, passed_on = passed_on[:1], []
            for shapes in islice(chain(offered, cards), len(offered) + _ATTEMPTS if is_ordinary else 1):
                first, rest = self._cases(shapes, dealt)
                if self.subject.cost(first) <= 1:
                    if stacking is not Stacking.SINGLE and first.setup.stacking is Stacking.SINGLE:
                        waiting[verb] = stacking
                    break
                passed_on += [] if shapes in offered else [shapes]
            else:
                first, rest = self._cheap_cases(dealt)
            yield first
            yield from rest

    def _cheap_cases(self, dealt: Setup) -> tuple[Case, Iterator[Case]]:
        """The cases of a tiny setup, which is made plainer and then one row while it costs too much."""
        for shapes, setup in ((TINY, dealt), (TINY, plainest(dealt)), (ONE_ROW, plainest(dealt))):
            first, rest = self._cases(shapes, setup)
            if self.subject.cost(first) <= 1:
                break
        return first, rest

    def _by_verb(self, deck: Sequence[T]) -> dict[Verb, Iterator[T]]:
        return {verb: self._dealt(deck) for verb in self.limits.verbs}

    def _dealt(self, deck: Sequence[T]) -> Iterator[T]:
        while True:
            yield from self.random.sample(deck, len(deck))

    def _cases(self, shapes: Shapes, dealt: Setup) -> tuple[Case, Iterator[Case]]:
        """A setup's first case, and the others, which are made only if they are used."""
        textures = st.tuples(*[strategies.textures] * (INPUTS_PER_SETUP - 1), strategies.revealing)
        draws = st.tuples(shapes, strategies.details, textures)
        (rows, cols), details, inputs = strategies.drawn(draws, self.random.getrandbits(64))
        plain = self.subject.takes_plain_calls_only
        setup = Setup(0, 0, dtype=dealt.dtype) if plain else replace(dealt, **details)
        setup = sized(self.definition, replace(setup, rows=rows, cols=cols), self.limits)
        repeats = _inputs_per_setup(self.definition) if 0 < setup.rows * setup.cols <= MOST_REPEATED else 1
        cases = (example(self.definition, setup, texture, self.limits) for texture in inputs[:repeats])
        return next(cases), cases
