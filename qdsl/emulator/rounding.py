"""Rounding: the choice between the two magnitudes of a type that lie around a value."""

from typing import NamedTuple

import numpy as np

from qdsl.emulator.arrays import Values
from qdsl.model.numbers import Exponent, Float, Integer, Mode

NOISE_BITS = 24


class Bracket(NamedTuple):
    """Where magnitudes lie among those of a type, which are ranked from 0 for the least."""

    rank: Values  # of the neighbour at or below
    fraction: Values  # of the way to the neighbour above; exact


def locate(type: Float | Exponent | Integer, magnitudes: Values) -> Bracket:
    """The brackets of finite float64 magnitudes. Ranks carry on past the type's range, without end."""
    match type:
        case Integer():
            steps, first = magnitudes, np.zeros((), np.int64)
        case Exponent():
            half, exponent = np.frexp(np.maximum(magnitudes, type.smallest))
            steps, first = 2 * half - 1, exponent + 126
        case Float():
            least = 1 - type.bias
            exponent = np.frexp(np.maximum(magnitudes, 2.0**least))[1] - 1
            steps, first = np.ldexp(magnitudes, type.man - exponent), (exponent - least) << type.man
    whole = np.floor(steps)
    return Bracket(first + whole.astype(np.int64), steps - whole)


def round_rank(bracket: Bracket, mode: Mode, negative: Values, noise: Values | None) -> Values:
    """The rank of the neighbour that the mode chooses."""
    rank, fraction = bracket
    match mode:
        case Mode.EVEN:
            outward = (fraction > 0.5) | (fraction == 0.5) & (rank & 1 == 1)
        case Mode.AWAY:
            outward = fraction >= 0.5
        case Mode.TOWARD:
            outward = fraction > 0.5
        case Mode.ZERO | Mode.DOWN | Mode.UP:
            outward = (fraction > 0) & ~truncates(mode, negative)
        case Mode.STOCHASTIC:
            if noise is None:
                raise ValueError("stochastic rounding needs noise")
            outward = np.floor(fraction * 2**NOISE_BITS) > noise
    return rank + outward


def truncates(mode: Mode, negative: Values) -> Values:
    """Whether the mode never makes a value of this sign larger in magnitude."""
    return (mode is Mode.ZERO) | (mode is Mode.DOWN) & ~negative | (mode is Mode.UP) & negative


def seed_of_matrix(seed: int, number: int) -> int:
    """The seed with which a matrix of a batch, or a group of rows, is rounded. The first keeps the call's."""
    return (seed + number * 0x9E3779B97F4A7C15) % 2**64


def draw_noise(seed: int, salt: int, shape: tuple[int, int]) -> Values:
    """NOISE_BITS for each cell of a grid, which depend on nothing but the seed, the salt and the cell."""
    low, high = np.array([[seed & 0xFFFFFFFF], [seed >> 32 & 0xFFFFFFFF]], np.uint32)
    rows, cols = (np.arange(size).astype(np.uint32) for size in shape)
    key = _mix(_mix(low ^ salt) + high)
    return _mix(_mix(key + rows)[:, None] ^ cols * 0x9E3779B9) >> 32 - NOISE_BITS


def _mix(h: Values) -> Values:
    h = (h ^ h >> 16) * 0x7FEB352D
    h = (h ^ h >> 15) * 0x846CA68B
    return h ^ h >> 16
