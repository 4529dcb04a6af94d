import zlib

import numpy as np
import pytest

from qdsl.emulator import decode, encode
from qdsl.emulator.rounding import draw_noise
from qdsl.model.numbers import F16, TYPES, Mode
from tests.support.emulation import compute, quantize, recipe_of

SHAPE = 256, 512


def mix(h):
    h = (h ^ h >> 16) * 0x7FEB352D % 2**32
    h = (h ^ h >> 15) * 0x846CA68B % 2**32
    return h ^ h >> 16


def test_the_bits_are_those_of_the_documented_generator():
    seed = 0xFEDCBA9876543210
    key = mix((mix(seed % 2**32 ^ zlib.crc32(b"v")) + (seed >> 32)) % 2**32)
    bits = [mix(mix((key + r) % 2**32) ^ c * 0x9E3779B9 % 2**32) for r in range(5) for c in range(40)]
    recipe = recipe_of("v: u8 round stochastic = x decode = v")
    for same_seed in (seed, seed - 2**64):
        stored = quantize(recipe, np.full((5, 40), 0.375), seed=same_seed)["v"]
        assert stored.tolist() == [b >> 8 < 3 << 21 for b in bits]


@pytest.mark.parametrize(
    ("name", "value", "near", "far"),
    [
        ("e2m1", 2.5, 2, 3),
        ("e2m1", -0.01, 0, -0.5),
        ("e4m3", 17.3, 16, 18),
        ("e5m2fnuz", -1.99, -1.75, -2),
        ("e8m0", 5, 4, 8),
        ("bf16", 1 + 2**-10, 1, 1 + 2**-7),
        ("i4", -7.7, -7, -8),
    ],
)
def test_stochastic_rounding_is_unbiased(name, value, near, far):
    values = np.full(SHAPE, value, np.float32)
    type = TYPES[name]
    rounded = decode(type, encode(type, values, Mode.STOCHASTIC, draw_noise(1, 2, SHAPE)))
    assert set(np.unique(rounded)) == {near, far}
    chance = (value - near) / (far - near)
    assert abs(np.mean(rounded == far) - chance) < 4.5 * np.sqrt(chance * (1 - chance) / values.size)


def test_noise_is_uncorrelated_across_rows_columns_seeds_and_fields():
    noise = draw_noise(0, 0, SHAPE)
    others = [np.roll(noise, shift, axis) for shift in (1, 2, 16) for axis in (0, 1)]
    others += [draw_noise(seed, salt, SHAPE) for seed, salt in ((1, 0), (1 << 32, 0), (0, 77))]
    for other in others:
        assert abs(np.corrcoef(noise.ravel(), other.ravel())[0, 1]) < 4.5 / np.sqrt(noise.size)


def test_two_casts_in_one_statement_draw_their_own_bits():
    differences = compute("i8(x, stochastic) - i8(x, stochastic)", np.full((8, 32), 0.5), seed=3)
    assert set(differences) == {-1, 0, 1}


def test_the_neighbour_above_the_largest_f16_is_inf():
    halfway = np.full(2, 65520, np.float32)
    noise = np.array([2**23 - 1, 2**23], np.uint32)
    assert encode(F16, halfway, Mode.STOCHASTIC, noise).tolist() == [0x7C00, 0x7BFF]
    assert encode(F16, halfway + 16, Mode.STOCHASTIC, noise * 0 + 2**24 - 1).tolist() == [0x7C00, 0x7C00]
