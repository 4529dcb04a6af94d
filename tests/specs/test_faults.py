"""Inputs on which other quantizers have gone wrong, for the emulator and for the kernels."""

import numpy as np
import pytest
import torch

import qdsl
from tests.support.library import dequantize, quantize, rows_of, stored
from tests.support.tensors import normal

inf, nan = torch.inf, torch.nan

pytestmark = pytest.mark.parametrize(
    "backend", ["emulator", "sim:sm_90", "sim:gfx950", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def test_a_zero_row_has_zero_codes_and_a_finite_scale(backend):
    x = rows_of([], [1] * 128, cols=128)
    q = quantize("fp8_per_token", x, backend)
    assert q["scale"].isfinite().all()
    assert not stored(q, "data")[:128].any()
    assert torch.equal(dequantize(q, backend), x)


@pytest.mark.parametrize("name", ["nvfp4", "te_nvfp4", "compressed_nvfp4"])
def test_a_zero_block_does_not_overflow_its_nvfp4_scale(name, backend):
    x = rows_of([0] * 16 + [1] * 16)
    assert torch.equal(dequantize(quantize(name, x, backend), backend), x)


def test_every_e8m0_scale_decodes(backend):
    scale = torch.arange(256, dtype=torch.uint8)[:, None]
    q = qdsl.load("mxfp8").wrap((256, 1), scale=scale, data=torch.full_like(scale, 0x40))
    expected = [*(2.0 ** np.arange(-126, 128)), inf, nan]
    np.testing.assert_array_equal(dequantize(q, backend, torch.float32)[:, 0], expected)


def test_a_side_field_can_be_kept_from_overflowing(backend):
    text = "format f { total: f16 per 1x32 = clamp(sum(x), -largest(f16), largest(f16)) decode = total }"
    assert quantize(qdsl.parse(text), rows_of([4096] * 32), backend)["total"] == 65504


@pytest.mark.parametrize("name", ["mxfp8", "mxfp6", "mxfp4", "mxint8"])
def test_nan_in_any_place_reaches_the_scale(name, backend):
    x = torch.where(torch.eye(32) == 1, nan, 1.0)
    assert (stored(quantize(name, x, backend), "scale") == 255).all()


def test_inf_saturates_under_the_largest_scale(backend):
    q = quantize("mxfp8", rows_of([inf, -inf, *[1] * 30]), backend)
    assert (stored(q, "scale"), stored(q, "data")[:2].tolist()) == (254, [0x7E, 0xFE])


def test_fp4_ties_go_to_the_even_code(backend):
    x = rows_of([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], cols=8)
    assert dequantize(quantize("mxfp4", x, backend), backend).tolist() == [[0, 1, 1, 2, 2, 4, 4, 6]]


@pytest.mark.parametrize(("rule", "byte", "value"), [("rceil", 128, 512), ("floor", 127, 448)])
def test_the_spec_says_how_a_scale_rounds(rule, byte, value, backend):
    q = quantize(f"mxfp8(rule = {rule}_scale)", rows_of([500]), backend)
    assert (stored(q, "scale"), dequantize(q, backend)[0, 0]) == (byte, value)


@pytest.mark.parametrize(("name", "code"), [("fp8_per_token", 0x7A), ("primus_fp8_rowwise", 0x7B)])
def test_the_spec_says_whether_to_divide_or_multiply(name, code, backend):
    assert stored(quantize(name, rows_of([6.5, 4.875]), backend), "data")[1] == code


@pytest.mark.parametrize(("passed_on", "value"), [("bf16(x)", 2), ("x", 3)])
def test_the_stage_says_whether_to_round_in_between(passed_on, value, backend):
    chain = qdsl.parse(f"stage s {{ yield {passed_on} }} format f = s | mxfp4")
    assert quantize(chain, torch.tensor([[2.504, 6]]), backend).dequantize()[0, 0] == value


def test_stochastic_nvfp4_has_the_right_mean(backend):
    x = rows_of(*[[6] + [2.5] * 15] * 512, cols=16)
    values = quantize("nvfp4(mode = stochastic)", x, backend, seed=1).values("data")[:, 1:]
    assert values.unique().tolist() == [2, 3]
    assert abs(values.mean() - 2.5) < 4.5 * 0.5 / values.numel() ** 0.5


def test_scale_padding_is_written(backend):
    x = normal(3, 48)
    q = quantize("nvfp4_swizzled", x)
    q["scale"].view(torch.uint8).fill_(0x7F)
    scale = stored(quantize("nvfp4_swizzled", x, backend, out=q), "scale")
    assert (np.count_nonzero(scale), scale.size) == (9, 512)


def test_rows_past_a_count_do_not_reach_live_ones(backend):
    counts = torch.tensor([1, 0, 2, 1], dtype=torch.int32)
    live = torch.arange(32)[:, None] < counts[:, None, None]
    x = normal(128, 128).view(4, 32, 128)
    inputs = (torch.where(live, x, unused) for unused in (0, nan))
    clean, dirty = (quantize("nvfp4_swizzled", each, backend, counts=counts) for each in inputs)
    assert [clean.tobytes(name) for name in clean] == [dirty.tobytes(name) for name in dirty]


def test_no_mantissa_bits_leak_into_packed_scales(backend):
    q = quantize("fp8_per_group_ue8m0", normal(1, 512), backend, scale=0.3)
    assert q["scale"].item() == 0x7E7E7E7E  # 0.3 rounded up


def test_a_zero_point_of_0_survives(backend):
    x = torch.arange(16.0).repeat(8, 8).half()
    q = quantize("awq_int4", x, backend)
    assert not q["qzeros"].any()
    assert torch.equal(dequantize(q, backend), x)


def test_gguf_pairs_element_j_with_j_plus_16(backend):
    q = quantize("gguf_mxfp4", rows_of([0] * 16 + [6]), backend)
    assert stored(q, "blocks").tolist() == [127, 0x70] + [0] * 15
