import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from qdsl import lang
from qdsl.model.numbers import F32
from tests.support.emulation import assert_same_bits, compute, dequantize, quantize, recipe_of

inf, nan = np.inf, np.nan


def pairwise(values):
    while len(values) > 1:
        values = [sum(values[i + 1 : i + 2], values[i]) for i in range(0, len(values), 2)]
    return values[0]


def signed_order(value):
    return value, np.copysign(1, value)


ONE_BLOCK = {
    "amax": lambda block: max(abs(block).flat),
    "highest": lambda block: max(block.flat, key=signed_order),
    "lowest": lambda block: min(block.flat, key=signed_order),
    "peak": lambda block: max(block.flat, key=abs),
    "sum": lambda block: pairwise([pairwise(list(row)) for row in block]),
}
SIDES = {"1x4": (1, 4), "3x5": (3, 5), "2x1": (2, 1), "row": (1, 99), "column": (99, 1), "tensor": (99, 99)}
AWKWARD = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0**24, -(2.0**24), 3.0, 0.375, -inf])


@pytest.mark.parametrize("kind", ONE_BLOCK)
@settings(max_examples=40)
@given(
    block=st.sampled_from(list(SIDES)),
    x=arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=11), elements=AWKWARD),
)
def test_a_reduction_equals_its_definition_block_by_block(kind, block, x):
    height, width = SIDES[block]
    corners = [(r, c) for r in range(0, x.shape[0], height) for c in range(0, x.shape[1], width)]
    with np.errstate(invalid="ignore"):
        expected = [ONE_BLOCK[kind](x[r : r + height, c : c + width]) for r, c in corners]
    assert_same_bits(compute(f"{kind}(x)", x, block), expected)


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("sum(x)", [[2**24, 0, 1, 1, 1]], 2**24 + 4),  # ((2^24 + 0) + (1 + 1)) + 1, and a tie goes to even
        ("sum(x)", [[2**24, 1], [-(2**24), 1]], 1),  # rows first
        ("sum(x)", [[-0.0, -0.0, -0.0]], -0.0),
        ("highest(x)", [[-0.0, 0.0, -0.0]], 0.0),
        ("lowest(x)", [[0.0, -0.0, 0.0]], -0.0),
        ("peak(x)", [[1, -3], [3, 2]], -3),
        ("peak(x)", [[-0.0, 0.0]], -0.0),
    ],
)
def test_order_and_zeros(expression, x, expected):
    assert_same_bits(compute(expression, x, "tensor"), expected)


@pytest.mark.parametrize("kind", ONE_BLOCK)
def test_nan_propagates_from_every_place(kind):
    assert np.isnan(compute(f"{kind}(x)", np.where(np.eye(7), nan, inf), "row")).all()


@pytest.mark.parametrize("kind", ONE_BLOCK)
def test_no_elements_give_zero(kind):
    assert_same_bits(compute(f"{kind}(x)", np.ones((2, 0)), "row"), [0, 0])
    assert_same_bits(compute(f"{kind}(x)", np.ones((0, 3)), "tensor"), [0])


def test_a_sum_counts_the_values_of_its_arguments_grid():
    recipe = recipe_of("let a per 1x2 = amax(x) v: f32 per tensor = sum(a) decode = v")
    assert quantize(recipe, [[1, 2, 3], [4, 5, 6]])["v"].view(np.float32) == 2 + 3 + 5 + 6


def test_hadamard_is_the_sylvester_matrix():
    sylvester = [[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]
    assert_same_bits(compute("hadamard(x, 16)", np.eye(16).reshape(8, 32)), sylvester)


def test_hadamard_starts_with_neighbours():
    assert compute("hadamard(x, 4)", [[2**24, 1, -(2**24), 1]])[0] == 1


def test_pick_numbers_the_values_that_a_block_has():
    x = np.arange(15).reshape(3, 5)
    assert compute("pick(x, 3, 2x3)", x, "2x3").tolist() == [5, 9, 12, 14]


def test_pick_from_a_coarser_grid_with_an_index_for_each_element():
    recipe = recipe_of("let a per 1x2 = amax(x) v: f32 = pick(a, 1 - pos(2), 1x4) decode = v")
    assert quantize(recipe, [[1, 2, 3, 4, 5, 6]])["v"].view(np.float32).tolist() == [4, 2, 4, 2, 6, 6]


@pytest.mark.parametrize("expression", ["levels[x]", "pick(5 + pos(8), x, 1x3)"])
def test_indices_are_truncated_and_clamped_and_nan_is_0(expression):
    x = [[1.9, -4, inf], [nan, 2.5, -inf]]
    assert compute(expression, x, definitions="array levels = [5, 6, 7]").tolist() == [6, 5, 7, 5, 7, 5]


@pytest.mark.parametrize(("how", "expected"), [("", [4, 15, 26, 37]), ("by 2", [2, 13, 46, 57])])
def test_split(how, expected):
    text = f"""stage s {{ split a, b = x {how} yield 10 * a + b }}
        format plain {{ v: u8 = x decode = v }}
        format f = s | plain"""
    assert quantize(lang.parse(text).recipe(F32), [range(8)])["v"].tolist() == expected


def test_pad_extends_with_zeros_and_dequantize_crops():
    recipe = recipe_of("pad 2x4 v: u8 = x + cols decode = v")
    stored = quantize(recipe, [[1, 2, 3]])
    assert stored["v"].tolist() == [5, 6, 7, 4, 4, 4, 4, 4]
    assert dequantize(recipe, (1, 3), stored).tolist() == [[5, 6, 7]]
