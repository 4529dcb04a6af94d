"""Hypothesis strategies. They draw a few small choices, from which NumPy makes the arrays."""

from typing import Any, TypeVar

import hypothesis
from hypothesis import strategies as st

from qdsl.verify.cases import ABSENT, NUMBER
from qdsl.verify.textures import Texture

T = TypeVar("T")


def weighted(*choices: tuple[T, int]) -> st.SearchStrategy[T]:
    """A choice among values, each with its weight. It shrinks toward the first."""
    return st.sampled_from([value for value, weight in choices for _ in range(weight)])


def drawn(strategy: st.SearchStrategy[T], seed: int) -> T:
    """One random example.

    A run of Hypothesis begins with the simplest example and later varies its earlier ones, which a budget
    of a few builds has no room for. So each draw is the second example of a run of its own.
    """
    examples: list[T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=2,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def keep(example: T) -> None:
        examples.append(example)

    keep()
    return examples[-1]


def _shapes(rows: list[int], cols: list[int]) -> st.SearchStrategy[tuple[int, int]]:
    return st.tuples(st.sampled_from(rows), st.sampled_from(cols))


TINY = _shapes([1, 2, 3, 4, 5, 8, 9], [1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 48, 64])
ONE_ROW = _shapes([1], [7, 16, 33, 64])
EMPTY = st.sampled_from([(0, 128), (0, 33), (3, 0), (0, 0)])
ALIGNED = _shapes([16, 32, 64, 128, 256], [64, 128, 256, 384, 512])
RAGGED = _shapes([3, 7, 17, 31, 33, 65], [33, 97, 100, 127, 129, 130, 200, 257, 264, 515, 1000, 1027])
BLOCKED = _shapes([1, 5, 19, 48, 67], [48, 96, 160, 224, 288, 640, 1056, 1536])
TALL = _shapes([129, 130, 144, 200, 257, 272, 300, 384, 515], [8, 31, 32, 40, 64, 96, 130, 160])
LONG = _shapes([1, 2, 3, 5, 9], [1024, 2048, 2050, 3072, 4096, 4099, 5120, 7168, 8192])
WIDE = _shapes([1, 2, 3], [8193, 8200, 8320, 12288, 14336, 16384, 16411])
VERY_WIDE = _shapes([1, 2], [32768, 32771, 32896, 40000, 65536 + 256])
LARGE = st.sampled_from([(257, 8192), (1025, 2048), (2064, 1024), (515, 4100), (16400, 128), (2049, 1027)])

shapes = st.one_of(TINY, RAGGED, BLOCKED, ALIGNED, TALL, LONG, EMPTY)

_kinds = weighted((ABSENT, 4), ("f32", 3), (NUMBER, 2), ("bf16", 1), ("f16", 1), ("i32", 1), ("i64", 1))

# The fields of a setup that the fuzzer does not deal.
details: st.SearchStrategy[dict[str, Any]] = st.builds(
    dict,
    given=weighted((False, 4), (True, 1)).flatmap(
        lambda gives: st.tuples(_kinds, _kinds, _kinds) if gives else st.just((ABSENT,))
    ),
    seed_by_value=st.booleans(),
    as_if_large=st.booleans(),
    index_type=st.sampled_from(["i64", "i32"]),
)

textures = st.builds(
    Texture,
    seed=st.binary(min_size=4, max_size=4).map(int.from_bytes),
    patch=st.sampled_from([(1, 32), (1, 16), (1, 128), (32, 32), (1, 1 << 16)]),
    binades=weighted((None, 6), ((0.3, 0.7), 2), ((0, 1), 2), ((0, 0.12), 2), ((0.9, 1), 1), ((0.1, 0.3), 1)),
    spread=st.sampled_from([0, 0, 4, 12, 40]),
    digits=st.sampled_from([24, 24, 24, 6, 4, 2]),
    negative=weighted((0.5, 6), (0.0, 1), (1.0, 1)),
    zeros=weighted((0.0, 4), (0.1, 2), (0.6, 1)),
    specials=weighted((0.0, 5), (1e-9, 1), (0.004, 2), (0.1, 1)),
    edge=weighted((None, 4), (0, 1), (-1, 1)),
    aims=st.sampled_from([0, 1, 2, 4]),
)

# The last input of a setup that gets several. No NaN hides a block, products meet ties, and the maxima come
# last, since a maximum shows that a value was lost only if it was the largest.
revealing = textures.map(lambda texture: Texture(texture.seed, digits=None, edge=-1))
