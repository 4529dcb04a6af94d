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


@pytest.mark.full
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


@pytest.mark.parametrize(
    ("statements", "options", "reason"),
    [
        ("data: i8 = x", {"dtypes": [torch.float16], "magnitudes": (1e-30, 1e-10)}, "no value of f16 but 0"),
        ("data: i8 = x", {"magnitudes": (1e-30, 1e-10)}, "nothing but zeros"),
        ("data: u4 = x + 8", {"magnitudes": (0, 0.1)}, "what zeros give"),
        ("pad 1048576x1048576  data: i8 = x", {}, "too large to run"),
    ],
)
def test_tensors_on_which_no_test_could_fail_are_refused(statements, options, reason):
    with pytest.raises(qdsl.QdslError, match=reason):
        tensors(qdsl.parse(f"format f {{ {statements}  decode = data }}"), **options)


@settings(max_examples=20)
@given(tensors(qdsl.load("mxfp8"), magnitudes=(1e-30, 1e-10)))
def test_tensors_have_only_the_magnitudes_that_are_asked_for(x):
    assert x.dtype != torch.float16 and ((x.double().abs() >= 1e-30) & (x.double().abs() <= 1e-10)).all()


def test_a_format_that_only_decodes_is_held_to_its_given_fields():
    format, data = qdsl.parse("format f { data: i8  decode = data }"), torch.tensor([[1.0, 2.0]])
    assert find(tensors(format), torch.numel).ndim == 2
    assert_matches(format, torch.ones(1, 2), {"data": data.to(torch.int8)}, data=data)
    with pytest.raises(AssertionError, match="field 'data', row 0, column 1"):
        assert_matches(format, torch.ones(1, 2), {"data": torch.ones(1, 2, dtype=torch.int8)}, data=data)
