"""Spends a budget of examples on a format."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from typing import TypeVar

from hypothesis import strategies as st

from qdsl.lang import Definition
from qdsl.model.calls import Stacking
from qdsl.model.grids import ceil_div
from qdsl.verify import strategies
from qdsl.verify.cases import Case, Setup, Verb, fitted
from qdsl.verify.examples import example
from qdsl.verify.limits import Limits
from qdsl.verify.mismatches import Mismatch, compare
from qdsl.verify.shrinking import shrink
from qdsl.verify.strategies import ALIGNED, BLOCKED, EMPTY, LARGE, LONG, RAGGED, TALL, TINY, VERY_WIDE, WIDE
from qdsl.verify.subjects import Subject

T = TypeVar("T")

# A setup costs a build, so each is given several inputs.
INPUTS_PER_SETUP = 5

# A small budget cannot leave these to chance, so they are dealt like cards.
_SHAPES = (
    *(RAGGED, BLOCKED, ALIGNED, TALL) * 4,
    *(TINY, LONG) * 3,
    *(WIDE,) * 3,
    VERY_WIDE,
    EMPTY,
    LARGE,
)
_VERBS = (Verb.QUANTIZE, Verb.DEQUANTIZE, Verb.QUANTIZE, Verb.DUAL)

_MOST_STACKED = 1 << 16  # elements in one matrix of several


def cases(
    definition: Definition, count: int, seed: int, limits: Limits, plain: bool = False
) -> Iterator[Case]:
    """`plain` keeps to what any quantizer can be asked: to quantize one contiguous matrix."""
    seed = zlib.crc32(f"{seed} {definition.export()}".encode())
    textures = st.lists(strategies.textures, min_size=INPUTS_PER_SETUP, max_size=INPUTS_PER_SETUP)
    draws = st.tuples(strategies.setups, st.tuples(*dict.fromkeys(_SHAPES)), textures)
    random = Random(seed)
    kinds = _dealt(range(len(_SHAPES)), random)
    verbs, dtypes = cycle(_VERBS), _dealt(limits.dtypes, random)

    def each() -> Iterator[Case]:
        for setup, shapes, inputs in strategies.sample(draws, ceil_div(count, INPUTS_PER_SETUP), seed):
            kind = _SHAPES[next(kinds)]
            rows, cols = dict(zip(dict.fromkeys(_SHAPES), shapes, strict=True))[kind]
            setup = Setup(rows, cols) if plain else replace(setup, rows=rows, cols=cols, verb=next(verbs))
            if rows * cols > _MOST_STACKED:
                setup = replace(setup, stacking=Stacking.SINGLE)
            setup = fitted(definition, limits.shaped(replace(setup, dtype=next(dtypes))))
            for texture in inputs[: 1 if kind in (LARGE, EMPTY) else None]:
                yield example(definition, setup, texture, limits)

    return islice(each(), count)


def first_mismatch(cases: Iterable[Case], subject: Subject, limits: Limits) -> Mismatch | None:
    """Shrunk."""
    found = next(filter(None, (compare(case, subject) for case in cases)), None)
    return found and shrink(found, subject, limits)


def _dealt(deck: Sequence[T], random: Random) -> Iterator[T]:
    while True:
        yield from random.sample(deck, len(deck))
