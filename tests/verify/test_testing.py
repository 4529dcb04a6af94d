import pytest
import torch
from hypothesis import find, given, settings

import qdsl
from qdsl.verify import assert_matches, tensors

INT8 = qdsl.parse(
    "format f { scale: f32 per row = amax(x) / 127  data: i8 = x / scale  decode = data * scale }"
)
MODERATE = tensors(INT8, multiple=(1, 4), magnitudes=(1e-3, 1e3))


def int8(x, divide=torch.div):
    scale = x.float().abs().amax(1, keepdim=True) / 127
    return {"scale": scale, "data": divide(x.float(), scale).round().to(torch.int8)}


@settings(max_examples=30)
@given(MODERATE)
def test_a_right_kernel_passes(x):
    assert_matches(INT8, x, int8(x))


def test_the_strategy_finds_a_reciprocal_and_the_assertion_names_the_cell():
    def by_reciprocal(x):
        return int8(x, lambda a, b: a * (1 / b))

    x = find(MODERATE, lambda x: not torch.equal(int8(x)["data"], by_reciprocal(x)["data"]))
    row, col = (int8(x)["data"] != by_reciprocal(x)["data"]).nonzero()[0]
    with pytest.raises(AssertionError, match=f"field 'data', row {row}, column {col}"):
        assert_matches(INT8, x, by_reciprocal(x))


def test_given_values_and_the_seed_count():
    format, x, weight = qdsl.load("rms_norm | mx(mode = stochastic)"), torch.randn(2, 3, 64), torch.rand(64)
    q = dict(format.quantize(x, weight=weight, seed=5, scale=0.5))
    assert_matches(format, x, q, weight=weight, seed=5, scale=0.5)
    for change in ({"weight": 2 * weight}, {"seed": 6}, {"scale": 1.0}):
        with pytest.raises(AssertionError):
            assert_matches(format, x, q, **{"weight": weight, "seed": 5, "scale": 0.5} | change)


def test_padding_counts_unless_it_is_ignored():
    format, x = qdsl.load("mxfp8_swizzled"), torch.ones(1, 32)
    q = dict(format.quantize(x))
    q["scale"].view(torch.uint8).view(-1)[9] = 0x7F
    assert_matches(format, x, q, ignore_padding=True)
    with pytest.raises(AssertionError, match="byte 9 of 'scale' is padding and must be 0x00, but is 0x7f"):
        assert_matches(format, x, q)


def test_a_missing_tensor_is_the_callers_mistake():
    with pytest.raises(qdsl.QdslError, match="'scale' is missing"):
        assert_matches(INT8, torch.ones(1, 4), {"data": torch.ones(1, 4, dtype=torch.int8)})
