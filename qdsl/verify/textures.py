"""Arrays of awkward values, made from a few choices and a seed."""

from dataclasses import dataclass
from math import log2

import numpy as np
from numpy.random import Generator

from qdsl import emulator
from qdsl.emulator.arrays import Values
from qdsl.emulator.blocks import spread
from qdsl.model.grids import Block, ceil_div
from qdsl.model.numbers import Float


@dataclass(frozen=True)
class Texture:
    """The few choices from which an array of values is made. The defaults give plain normal values."""

    seed: int = 0
    patch: tuple[int, int] = (1, 32)  # neighbours that share a magnitude
    binades: tuple[float, float] | None = None  # of the patches, from 0 (the least value) to 1 (the largest)
    spread: int = 0  # binades inside a patch
    digits: int | None = 24  # with few, quotients and products land on ties; None varies them by value
    negative: float = 0.5  # the share of values
    zeros: float = 0.0  # the share of values, and of whole patches
    specials: float = 0.0  # the share of values
    edge: int | None = None  # 0 or -1: there every row and column has its largest value
    aims: int = 0  # at how many of the format's roundings


@np.errstate(all="ignore")
def textured(texture: Texture, shape: tuple[int, int], type: Float, random: Generator) -> Values:
    """Finite values of the type, as float32."""
    patch = Block(*texture.patch)
    patches = ceil_div(shape[0], patch.rows), ceil_div(shape[1], patch.cols)
    least, most = log2(type.smallest), log2(type.largest)
    low, high = (least + (most - least) * t for t in texture.binades) if texture.binades else (-3, 3)
    sizes = np.exp2(np.rint(random.uniform(low, high, patches))) * (random.random(patches) >= texture.zeros)
    values = np.abs(random.standard_normal(shape)) * spread(sizes, patch, shape)
    values = np.ldexp(values, -random.integers(0, texture.spread, shape, endpoint=True))
    values *= random.random(shape) >= texture.zeros
    if texture.edge is not None and values.size:
        values[:, texture.edge] = values.max(axis=1) * 1.75
        values[texture.edge] = values.max(axis=0) * 1.75
    fraction, exponent = np.frexp(values)
    digits = texture.digits or random.integers(2, 12, shape, endpoint=True)
    values = np.ldexp(np.rint(np.ldexp(fraction, digits)), exponent - digits)
    return rounded(type, np.where(random.random(shape) < texture.negative, -values, values))


def with_specials(values: Values, share: float, type: Float, random: Generator) -> Values:
    """The values with a share of special ones, of only a few kinds, since a NaN hides its block."""
    if not share or not values.size:
        return values
    normal = type.smallest * 2**type.man
    edges = [np.nan, np.nan, np.inf, 0, type.largest, type.smallest, normal, normal - type.smallest]
    kinds = random.choice(np.array(edges, np.float32), random.integers(1, 4))
    count = max(1, round(share * values.size))
    result = values.copy()
    signs = random.choice(np.array([-1, 1], np.float32), count)
    result.flat[random.integers(0, values.size, count)] = np.copysign(random.choice(kinds, count), signs)
    return result


def rounded(type: Float, values: Values) -> Values:
    """The nearest finite values of the type."""
    return emulator.decode(type, emulator.encode(type, np.clip(values, -type.largest, type.largest)))
