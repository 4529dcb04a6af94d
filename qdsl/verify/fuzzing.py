"""Spends a budget of examples on a format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from random import Random
from typing import TypeVar

from hypothesis import strategies as st

from qdsl.lang import Definition
from qdsl.model.calls import Stacking
from qdsl.verify import strategies
from qdsl.verify.cases import Case, Memory, Setup, Verb, fitted
from qdsl.verify.examples import example
from qdsl.verify.input_limits import Limits
from qdsl.verify.strategies import ALIGNED, BLOCKED, EMPTY, LARGE, LONG, RAGGED, TALL, TINY, VERY_WIDE, WIDE
from qdsl.verify.subjects import Subject

T = TypeVar("T")
Shapes = st.SearchStrategy[tuple[int, int]]

# A setup costs a build, so each is given several inputs.
INPUTS_PER_SETUP = 5
EXAMPLES = 140  # enough to go through all the kinds of shape

# A small budget cannot leave these to chance, so they are dealt like cards.
_SHAPES = (*(RAGGED, BLOCKED, ALIGNED, TALL) * 4, *(TINY, LONG, WIDE) * 3, VERY_WIDE, EMPTY)
_STACKINGS = (*(Stacking.SINGLE,) * 3, *Stacking)
_MEMORIES = (*(Memory.CONTIGUOUS,) * 5, Memory.TRANSPOSED, Memory.RAGGED, *Memory)
_MISALIGNMENTS = (*((False, False),) * 8, (True, False), (False, True))

# In elements of one matrix.
_MOST_STACKED = 1 << 15
_MOST_REPEATED = 1 << 18  # a larger setup gets one input

_ATTEMPTS = 4  # at a shape that the subject can afford, before a tiny one is taken


def cases(definition: Definition, subject: Subject, count: int, seed: int, limits: Limits) -> Iterator[Case]:
    dealer = _Dealer(definition, subject, limits, Random(f"{seed} {definition.export()}"))
    return islice(dealer.endless((*_SHAPES, LARGE) if count >= EXAMPLES // 2 else _SHAPES), count)


@dataclass(frozen=True)
class _Dealer:
    definition: Definition
    subject: Subject
    limits: Limits
    random: Random

    def endless(self, deck: Sequence[Shapes]) -> Iterator[Case]:
        """A kind of shape that one verb cannot afford is offered to the next.

        Each verb has its own decks for the rest. A stacking waits for a shape that is small enough to stack.
        """
        cards, passed_on = self._dealt(deck), list[Shapes]()
        stackings, memories = self._by_verb(_STACKINGS), self._by_verb(_MEMORIES)
        misalignments = self._by_verb(_MISALIGNMENTS)
        waiting: dict[Verb, Stacking] = {}
        for verb, dtype in zip(cycle(self.limits.verbs), self._dealt(self.limits.dtypes)):
            stacking = waiting.pop(verb, None) or next(stackings[verb])
            dealt = Setup(0, 0, verb, dtype, stacking, next(memories[verb]), next(misalignments[verb]))
            offered, passed_on = passed_on[:1], []
            for shapes in chain(offered, islice(cards, _ATTEMPTS)):
                cases = self._cases(shapes, dealt)
                if self.subject.affords(cases[0]):
                    if stacking is not Stacking.SINGLE and cases[0].setup.stacking is Stacking.SINGLE:
                        waiting[verb] = stacking
                    break
                passed_on += [] if shapes in offered else [shapes]
            else:
                cases = self._cheapest(dealt)
            yield from cases

    def _cheapest(self, dealt: Setup) -> list[Case]:
        """Even a tiny dual or stack can cost too much, since each multiplies the padding that tiles cover."""
        cases = self._cases(TINY, dealt)
        if self.subject.affords(cases[0]):
            return cases
        verb = Verb.QUANTIZE if dealt.verb is Verb.DUAL else dealt.verb
        return self._cases(TINY, Setup(0, 0, verb, dealt.dtype))

    def _by_verb(self, deck: Sequence[T]) -> dict[Verb, Iterator[T]]:
        return {verb: self._dealt(deck) for verb in self.limits.verbs}

    def _dealt(self, deck: Sequence[T]) -> Iterator[T]:
        while True:
            yield from self.random.sample(deck, len(deck))

    def _cases(self, shapes: Shapes, dealt: Setup) -> list[Case]:
        textures = st.tuples(*[strategies.textures] * (INPUTS_PER_SETUP - 1), strategies.revealing)
        draws = st.tuples(shapes, strategies.details, textures)
        (rows, cols), details, inputs = strategies.drawn(draws, self.random.getrandbits(64))
        plain = self.subject.takes_plain_calls_only
        setup = self._fitted(
            Setup(0, 0, dtype=dealt.dtype) if plain else replace(dealt, **details), rows, cols
        )
        repeats = INPUTS_PER_SETUP if 0 < setup.rows * setup.cols <= _MOST_REPEATED else 1
        return [example(self.definition, setup, texture, self.limits) for texture in inputs[:repeats]]

    def _fitted(self, setup: Setup, rows: int, cols: int) -> Setup:
        """Rounding a long, thin shape up to a format's multiples can make it huge."""
        setup = fitted(self.definition, self.limits.shaped(replace(setup, rows=rows, cols=cols)))
        size = setup.rows * setup.cols
        if size > max(_MOST_REPEATED, 4 * rows * cols) and max(rows, cols) > 1:
            return self._fitted(setup, *((rows // 2, cols) if rows > cols else (rows, cols // 2)))
        return replace(setup, stacking=Stacking.SINGLE) if size > _MOST_STACKED else setup
