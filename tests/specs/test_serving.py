"""vLLM's formulas, restated in torch. test_vllm.py holds the same presets to its kernels."""

import pytest
import torch

import qdsl
from tests.support.library import (
    assert_same,
    assert_tensors,
    block_amax,
    fp8,
    over,
    quantize,
    rows_of,
    varied,
)
from tests.support.tensors import normal

X = varied(10, 640, binades=40)


def int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def test_a_bound_limits_the_maximum():
    scale = (X.float().abs().amax(1, keepdim=True).clamp(max=3) / 448).clamp(min=1 / (448 * 512))
    assert_tensors(quantize("fp8_per_token", X, bound=3.0), scale=scale, data=fp8(X / scale))


@pytest.mark.parametrize("top", [224, 240])
def test_fnuz_stops_at_its_maximum_under_a_bound(top):
    q = quantize(f"ptpc_fp8_fnuz{top}", rows_of([9, -9]), bound=1.0)
    assert q["data"].float()[0, :2].tolist() == [top, -top]


def test_an_fn_checkpoint_converts_to_fnuz():
    fn = quantize("ptpc_fp8", X)
    codes = fn["data"].view(torch.uint8)
    fnuz = qdsl.load("ptpc_fp8_fnuz224").wrap(X.shape, data=codes * (codes != 0x80), scale=2 * fn["scale"])
    assert torch.equal(fnuz.dequantize(torch.float32), fn.dequantize(torch.float32))


def test_static_scales():
    x, scale, zero = normal(4, 64), torch.tensor([0.013]), torch.tensor([-7], dtype=torch.int32)
    channels = torch.linspace(0.001, 0.1, 64)[None]
    assert_tensors(quantize("fp8_per_tensor", x, scale=scale), scale=scale, data=fp8(x * (1 / scale)))
    assert_tensors(quantize("fp8_static(block = column)", x, scale=channels), data=fp8(x * (1 / channels)))
    assert_tensors(quantize("int8_static", x, scale=scale), scale=scale, data=int8(x / scale))
    with_zero = quantize("int8_static_azp", x, scale=scale, zero=zero)
    assert_tensors(with_zero, zero=zero, data=int8((x * (1 / scale)).round() + zero))


@pytest.mark.parametrize(("suffix", "strides"), [("", (5, 1)), ("_column_major", (1, 10)), ("_tma", (1, 12))])
def test_group_scales_and_their_strides(suffix, strides):
    per_group, per_element = (a.clamp(min=1e-10) / 448 for a in block_amax(X, 1, 128))
    q = quantize(f"fp8_per_group{suffix}", X)
    assert_tensors(q, scale=per_group, data=fp8(X / per_element))
    assert q["scale"].stride() == strides


def test_packed_scales():
    scale = (block_amax(X, 1, 128)[0].clamp(min=1e-10) / 448).clamp(min=1e-10)
    exponents = (scale.view(torch.int32) + 0x7FFFFF >> 23).to(torch.uint8)
    q = quantize("fp8_per_group_ue8m0", X)
    assert_same(q["scale"], torch.nn.functional.pad(exponents, (0, 3)).view(torch.int32))
    assert q["scale"].stride() == (1, 12)


def test_groups_by_the_reciprocal():
    x = varied(130, 200, binades=40)
    for name, top, encode in (("fp8", 448, fp8), ("int8", 127, lambda v: int8(v.trunc()))):
        per_block, per_element = (a.clamp(min=1e-10) / top for a in block_amax(x, 1, 128))
        q = quantize(f"{name}_per_group_reciprocal", x)
        assert_tensors(q, scale=per_block, data=encode(x * over(1, per_element)))


def test_tiles():
    x = varied(300, 200, binades=60)
    per_tile, per_element = (a.clamp(min=1e-4) / 448 for a in block_amax(x, 128, 128))
    assert_tensors(quantize("fp8_block", x), scale=per_tile, data=fp8(x * over(1, per_element)))


@pytest.mark.parametrize(
    ("name", "height", "whole"), [("int8_per_group", 1, torch.trunc), ("int8_block", 128, torch.round)]
)
def test_int8_groups_and_tiles(name, height, whole):
    x = varied(130, 200, binades=40)
    per_block, per_element = (a.clamp(min=1e-10) / 127 for a in block_amax(x, height, 128))
    assert_tensors(quantize(name, x), scale=per_block, data=int8(whole(x / per_element)))
