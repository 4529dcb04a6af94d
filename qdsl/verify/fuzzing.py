"""Spends a budget of examples on a format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from typing import TypeVar

from hypothesis import strategies as st

from qdsl.lang import Definition
from qdsl.model.calls import Stacking
from qdsl.verify import strategies
from qdsl.verify.cases import Case, Setup, Verb, fitted
from qdsl.verify.examples import example
from qdsl.verify.limits import Limits
from qdsl.verify.mismatches import Mismatch, compare
from qdsl.verify.shrinking import shrink
from qdsl.verify.strategies import ALIGNED, BLOCKED, EMPTY, LARGE, LONG, RAGGED, TALL, TINY, VERY_WIDE, WIDE
from qdsl.verify.subjects import Crash, Subject

T = TypeVar("T")

# A setup costs a build, so each is given several inputs.
INPUTS_PER_SETUP = 5
EXAMPLES = 140  # enough to go through all the kinds of shape

# A small budget cannot leave these to chance, so they are dealt like cards.
_SHAPES = (
    *(RAGGED, BLOCKED, ALIGNED, TALL) * 4,
    *(TINY, LONG) * 3,
    *(WIDE,) * 3,
    VERY_WIDE,
    EMPTY,
)
_VERBS = (Verb.QUANTIZE, Verb.DEQUANTIZE, Verb.DUAL, Verb.QUANTIZE)

_MOST_STACKED = 1 << 16  # elements in one matrix of several
_MOST_REPEATED = 1 << 18  # elements in a setup that gets more than one input


def cases(
    definition: Definition, count: int, seed: int, limits: Limits, plain: bool = False
) -> Iterator[Case]:
    """`plain` keeps to what any quantizer can be asked: to quantize one contiguous matrix."""
    random = Random(f"{seed} {definition.export()}")
    deck = (*_SHAPES, LARGE) if count >= EXAMPLES else _SHAPES
    return islice(_endless(definition, deck, random, limits, plain), count)


def _endless(
    definition: Definition,
    deck: Sequence[st.SearchStrategy[tuple[int, int]]],
    random: Random,
    limits: Limits,
    plain: bool,
) -> Iterator[Case]:
    textures = st.lists(strategies.textures, min_size=INPUTS_PER_SETUP, max_size=INPUTS_PER_SETUP)
    for shapes, verb, dtype in zip(_dealt(deck, random), cycle(_VERBS), _dealt(limits.dtypes, random)):
        draws = st.tuples(shapes, strategies.setups, textures)
        (rows, cols), setup, inputs = strategies.drawn(draws, random.getrandbits(64))
        setup = Setup(rows, cols) if plain else replace(setup, rows=rows, cols=cols, verb=verb)
        setup = fitted(definition, limits.shaped(replace(setup, dtype=dtype)))
        size = setup.rows * setup.cols
        if size > _MOST_STACKED:
            setup = replace(setup, stacking=Stacking.SINGLE)
        for texture in inputs if 0 < size <= _MOST_REPEATED else inputs[:1]:
            yield example(definition, setup, texture, limits)


def first_mismatch(cases: Iterable[Case], subject: Subject, limits: Limits) -> Mismatch | None:
    """Shrunk."""
    found = next(filter(None, (compare(case, subject) for case in cases)), None)
    return found if not found or isinstance(found.difference, Crash) else shrink(found, subject, limits)


def _dealt(deck: Sequence[T], random: Random) -> Iterator[T]:
    while True:
        yield from random.sample(deck, len(deck))
