from fractions import Fraction

import numpy as np
import pytest

from qdsl.emulator.arithmetic import fma
from tests.support.emulation import assert_same_bits, compute

inf, nan = np.inf, np.nan


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("min(x, -x)", [0.0, -0.0, 2, nan], [-0.0, -0.0, -2, nan]),
        ("max(x, -x)", [0.0, -0.0, -2, nan], [0.0, 0.0, 2, nan]),
        ("max(x, x)", [0.0, -0.0], [0.0, -0.0]),
        ("clamp(x, 0, 1)", [-0.0, nan, inf, 0.5], [0.0, nan, 1, 0.5]),
        ("rint(x)", [0.5, 1.5, -0.5, 2.5], [0, 2, -0.0, 2]),
        ("ceil(x)", [-0.5, 0.5], [-0.0, 1]),
        ("floor(x) - trunc(x)", [-0.5, 0.5], [-1, 0]),
        ("sqrt(x)", [-0.0, -1, 9], [-0.0, nan, 3]),
        (
            "pow2_floor(x)",
            [-0.0, -3, 4, 3 * 2**-149, -inf, nan, 3e38],
            [0, 2, 4, 2**-148, inf, nan, 2.0**127],
        ),
        ("pow2_ceil(x)", [-0.0, -3, 4, 3 * 2**-149, -inf, nan, 3e38], [0, 4, 4, 2**-147, inf, nan, inf]),
        ("where(x != x or x >= 2 and x <= 3, 1, 0)", [nan, 1, 2, 3, 4], [1, 0, 1, 1, 0]),
        ("x * x - 1", [1 + 2**-12], [2**-11]),  # a fused product would keep 2^-24
        ("x / 4", [2**-126], [2**-128]),
        ("pos(3) + 10 * rows + 100 * cols", [0] * 4, [410, 411, 412, 410]),
    ],
)
def test_operations(expression, x, expected):
    assert_same_bits(compute(expression, [x]), expected)


def test_fma_rounds_once():
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=(3, 500)) * 2.0 ** rng.integers(-20, 20, (3, 500))).astype(np.float32)
    for *operands, result in zip(a, b, c, fma(a, b, c), strict=True):
        x, y, z = (Fraction(float(v)) for v in operands)
        neighbours = [result, np.nextafter(result, inf), np.nextafter(result, -inf)]
        assert result == min(neighbours, key=lambda v: abs(Fraction(float(v)) - (x * y + z)))


def test_fma_makes_no_tie_of_its_own():
    a = np.full(2, 1 + 2**-12, np.float32)  # its square lies halfway between two float32
    assert fma(a, a, [2**-80, -(2**-80)]).tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11]


def test_exp_is_within_2_ulp():
    x = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    x = x[(x > -87.3) & (x < 88.7)]
    exact = np.exp(x.astype(np.float64))
    ulp = np.ldexp(1.0, np.frexp(exact)[1] - 24)
    assert np.max(np.abs(compute("exp(x)", [x]) - exact) / ulp) < 2


def test_exp_at_the_ends():
    x = [0.0, -0.0, 88.8, inf, -103.5, -104, -inf, nan]
    assert_same_bits(compute("exp(x)", [x]), [1, 1, inf, inf, 2**-149, 0, 0, nan])
