"""Looks for finite input that a format decodes to NaN or Inf."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from qdsl import emulator
from qdsl.emulator.arrays import Values
from qdsl.lang import Definition
from qdsl.model.calls import SEED
from qdsl.model.graph import walk
from qdsl.model.grids import WHOLE
from qdsl.model.numbers import DTYPES, Float
from qdsl.model.recipe import Recipe
from qdsl.verify import footprints
from qdsl.verify.cases import Setup, fitted
from qdsl.verify.evidence import Inconclusive
from qdsl.verify.textures import rounded

_MOST_COLS = 1024
_MOST = footprints.Footprint(1 << 18, 1 << 22)  # the search runs the emulator hundreds of times

# The first element and all the others, for a value `v`.
_PATTERNS: tuple[Callable[[float], tuple[float, float]], ...] = (
    lambda v: (v, v),
    lambda v: (v, 0),
    lambda v: (-v, v),
    lambda v: (v, 1),
    lambda v: (-v, -v),
)


class Witness(NamedTuple):
    """An input that decodes badly: `rest` everywhere but in its first element, with other inputs of 1."""

    dtype: Float
    shape: tuple[int, int]
    first: np.float32
    rest: np.float32
    result: str  # "NaN" or "Inf"

    def __str__(self) -> str:
        first = "" if self.first == self.rest else f", with x[0, 0] = {self.first!s},"
        return f"{self.dtype} {list(self.shape)} filled with {self.rest!s}{first} decodes to {self.result}"


def witnesses(definition: Definition) -> list[Witness]:
    """The mildest input that was found for NaN, and for Inf. Raises `Inconclusive` if it cannot search."""
    found: dict[str, Witness] = {}
    for witness in _all_witnesses(definition):
        found.setdefault(witness.result, witness)
    return list(found.values())


def _all_witnesses(definition: Definition) -> Iterator[Witness]:
    recipe = definition.recipe(DTYPES[0])
    nodes = walk([recipe.decode])
    if recipe.x not in nodes:
        raise Inconclusive("what it decodes does not depend on x")
    widest = max(node.grid.block.cols for node in nodes if node.grid.block.cols != WHOLE)
    setup = fitted(definition, Setup(1, min(max(2 * widest, 64), _MOST_COLS)))
    size = footprints.of_nodes(nodes, setup.rows, setup.cols)
    if not size.within(_MOST):
        raise Inconclusive(size.excess(_MOST))
    tried = set()
    for value, dtype, pattern in product(_magnitudes(), DTYPES, _PATTERNS):
        first, rest = rounded(dtype, np.array(pattern(value)))
        if (dtype, first, rest) not in tried:
            tried.add((dtype, first, rest))
            x = np.full((setup.rows, setup.cols), rest)
            x[0, 0] = first
            decoded = _decoded(definition.recipe(dtype), x)
            for result, test in (("NaN", np.isnan), ("Inf", np.isinf)):
                if test(decoded).any():
                    yield Witness(dtype, (setup.rows, setup.cols), first, rest, result)


def _magnitudes() -> list[float]:
    """The magnitudes to try, from the everyday outward."""
    exponents = sorted({*range(-144, 128, 16), 12, 15, 20, -20, -24, -120, -126, -133, -149, 120}, key=abs)
    return [0, *(2.0**exponent for exponent in exponents), 2.0**128]


def _decoded(recipe: Recipe, x: Values) -> Values:
    ones: dict[str, Any] = dict.fromkeys((item.name for item in recipe.inputs), 1.0)
    ones |= {field.name: 1.0 for field in recipe.fields}
    ones |= {array.name: np.broadcast_to(np.float32(1), array.shape) for array in recipe.arrays}
    ones |= {t.name: np.broadcast_to(np.float32(1), [n or 1 for n in t.shape]) for t in recipe.tables}
    rows, cols = x.shape
    (decoded,) = emulator.evaluate([recipe.decode], rows, cols, {**ones, **recipe.defaults, "x": x, SEED: 0})
    return decoded
