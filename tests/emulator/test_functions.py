"""`code`, `value`, `mean`, `sum_in_order` and `log2`, against their definitions."""

from functools import reduce

import ml_dtypes
import numpy as np
import pytest

from qdsl.emulator.arithmetic import log2
from tests.support.emulation import assert_same_bits, compute

X = (np.random.default_rng(0).normal(size=(5, 70)) * 10.0 ** np.arange(-2, 3)[:, None]).astype(np.float32)
BLOCKS = {"1x32": (1, 32), "2x3": (2, 3), "row": (1, 70), "column": (5, 1), "tensor": (5, 70)}


def blocks(shape):
    return [
        X[r : r + shape[0], c : c + shape[1]] for r in range(0, 5, shape[0]) for c in range(0, 70, shape[1])
    ]


@pytest.mark.parametrize("block", BLOCKS)
def test_sum_in_order_is_a_c_loop(block):
    expected = [reduce(np.add, own.flat, np.float32(0)) for own in blocks(BLOCKS[block])]
    assert_same_bits(compute("sum_in_order(x)", X, block), expected)


@pytest.mark.parametrize("block", ["1x4", "1x1"])
def test_sum_in_order_starts_from_plus_0(block):
    assert not np.signbit(compute("sum_in_order(x)", [[-0.0] * 4], block)).any()


@pytest.mark.parametrize("block", BLOCKS)
def test_mean_counts_what_a_block_at_the_edge_has(block):
    counts = np.float32([own.size for own in blocks(BLOCKS[block])])
    assert_same_bits(compute("mean(x)", X, block), compute("sum(x)", X, block) / counts)


def test_mean_counts_values_and_not_elements():
    tops = "fn tops(v) { let top per 1x4 = highest(v) yield top }"
    assert_same_bits(compute("mean(tops(x))", [[1, 2, 3, 4, 0, 0, 8, 0, 3]], "row", tops), [5])


@pytest.mark.parametrize(
    ("type", "theirs"),
    [("e2m1", ml_dtypes.float4_e2m1fn), ("e5m2", ml_dtypes.float8_e5m2), ("f16", np.float16)],
)
def test_code_and_value_are_the_bits_of_a_type(type, theirs):
    cast = X.astype(theirs)
    codes = cast.view(f"u{cast.itemsize}")
    assert_same_bits(compute(f"code({type}, x)", X), codes)
    assert_same_bits(compute(f"value({type}, x)", codes), cast)


def test_code_takes_a_mode_and_is_unsigned():
    assert_same_bits(compute("code(i4, x, down)", [[-0.5, 1.9, -100, np.nan]]), [15, 1, 8, 0])


def test_value_truncates_and_clamps_its_code():
    codes = [[2.9, -3, 99, np.nan, 9.5]]
    assert_same_bits(compute("value(i4, x)", codes), [2, 0, -1, 0, -7])
    assert_same_bits(compute("value(t, x)", codes, definitions="type t = table(4, 5, 6)"), [6, 4, 6, 4, 6])


@pytest.mark.parametrize("step", [4099, pytest.param(7, marks=pytest.mark.full)])
def test_log2_is_within_2_ulp(step):
    for first in range(1, 0x7F800000, step << 22):
        values = np.arange(first, min(first + (step << 22), 0x7F800000), step, np.uint32).view(np.float32)
        exact = np.log2(values.astype(np.float64))
        assert (np.abs(log2(values) - exact) <= 2 * np.spacing(np.abs(exact).astype(np.float32))).all()


def test_log2_is_exact_on_powers_of_two_and_at_the_ends():
    assert_same_bits(compute("log2(x)", [2.0 ** np.arange(-149, 128)]), np.arange(-149, 128))
    ends = [[0, -0.0, np.inf, -1, -np.inf, np.nan]]
    assert_same_bits(compute("log2(x)", ends), [-np.inf, -np.inf, np.inf, np.nan, np.nan, np.nan])
