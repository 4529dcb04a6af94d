"""TransformerEngine needs a GPU, so its formulas are restated here in torch."""

import pytest
import torch

from tests.support.library import (
    assert_same,
    assert_tensors,
    block_amax,
    decoded,
    fp8,
    over,
    quantize,
    rows_of,
    stored,
    varied,
)
from tests.support.tensors import normal

SIGNS = torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--"])


def e2m1(values):
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return ((values / step).round() * step).clamp(-6, 6)


def elements(x, scale, gain):
    return e2m1(x * (1 / (scale * (1 / gain))).clamp(max=torch.finfo(torch.float32).max))


def assert_nvfp4(q, x, height=1):
    x = x.float()
    gain = over(2688, x.abs().max())
    scale = fp8(block_amax(x, height, 16)[1] * (gain * (1 / 6))).float()
    assert_tensors(q, tensor_amax=x.abs().max().reshape(1))
    assert_same(q.values("scale"), scale[:, ::16])
    assert_same(q.values("data"), elements(x, scale, gain))


@pytest.mark.parametrize(("name", "height"), [("te_nvfp4", 1), ("te_nvfp4_2d", 16)])
def test_nvfp4(name, height):
    x = varied(48, 80, binades=12)  # the scales of the first rows round to 0
    q = quantize(name, x)
    assert_nvfp4(q, x, height)
    assert (q["scale"].shape, q["data"].shape) == ((128, 8), (48, 40))


def test_nvfp4_after_the_signed_hadamard():
    x = (normal(8, 64) * 16).round()  # so that sums are exact in any order
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    rotated = ((x.float().view(-1, 16) * SIGNS) @ matrix / 4).bfloat16().view(8, 64)
    assert_nvfp4(quantize("te_nvfp4_hadamard", x), rotated)


@pytest.mark.parametrize("name", ["te_nvfp4", "te_nvfp4_four_over_six"])
def test_an_all_zero_tensor_stays_zero(name):
    assert not decoded(name, rows_of([])).any()


@pytest.mark.parametrize("largest_scale", [256, 448])
def test_four_over_six_differs_only_where_the_two_errors_all_but_tie(largest_scale):
    x = varied(256, 256, binades=2).float().view(-1, 16)
    amax, top = x.abs().max(), 6 * largest_scale
    gain = over(top, amax)
    ideal = x.abs().amax(1, keepdim=True) / 6 * gain
    six, four = fp8(ideal).float(), fp8(1.5 * ideal).float()
    in_order = [sum((elements(x, s, gain) * s * amax / top - x).abs().T) for s in (four, six)]
    expected = torch.where(in_order[0] < in_order[1], four[:, 0], six[:, 0])

    q = quantize(f"te_nvfp4_four_over_six(largest_scale = {largest_scale})", x)
    scale = q.values("scale")
    assert ((scale[:, 0] == expected) | torch.isclose(*in_order, rtol=1e-6, atol=0)).all()
    assert 0.2 < (scale == four).float().mean() < 0.8
    assert_same(q.values("data"), elements(x, scale, gain))


def test_mxfp8_rounds_its_scale_up_and_pads_it():
    q = quantize("te_mxfp8", rows_of([448], [450], [], [torch.inf], [torch.nan]))
    assert q["scale"].shape == (128, 4)
    assert stored(q, "scale")[:20:4].tolist() == [127, 128, 0, 254, 255]
