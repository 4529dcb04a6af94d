import numpy as np
import pytest
import torch

from tests.support.library import (
    assert_bytes,
    assert_tensors,
    decoded,
    placed,
    quantize,
    rows_of,
    stored,
    varied,
)

torchao = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_torchao", "nvfp4_swizzled"])
def test_torchao(name, dtype):
    x = varied(130, 80, dtype)
    x[5, :16] = 0
    outer = torchao.per_tensor_amax_to_scale(x.abs().max())
    scale, data = torchao.nvfp4_quantize(x, 16, outer)
    ours = quantize(name, x)
    assert_tensors(ours, outer=outer.reshape(1))
    assert_bytes(ours, scale=to_blocked(scale) if "swizzled" in name else scale, data=data)


@pytest.mark.parametrize("outer", [None, 0.002])
def test_a_given_outer_scale_and_torchaos_single_level(outer):
    x = varied(32, 64)
    scale, data = torchao.nvfp4_quantize(x, 16, outer and torch.tensor(outer))
    assert_bytes(quantize("nvfp4", x, outer=outer or 1.0), scale=scale, data=data)


def test_an_all_zero_tensor_stays_zero_where_torchao_has_nan():
    x = rows_of([])
    assert (
        torchao.nvfp4_quantize(x, 16, torchao.per_tensor_amax_to_scale(x.abs().max()))[0]
        .float()
        .isnan()
        .all()
    )
    assert not decoded("nvfp4", x).any() and not decoded("nvfp4_torchao", x).any()


def test_the_least_outer_scale_keeps_tiny_tensors_finite():
    x = rows_of([2.0**-120, -(2.0**-121)])
    torch.testing.assert_close(decoded("nvfp4", x), x.float(), rtol=0.1, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_inf_spoil_the_tensor(value):
    assert decoded("nvfp4", rows_of([value], [1])).isnan().all()


def test_the_8x4_layout():
    x = varied(11, 80)
    r, c = np.indices((11, 5))
    offsets = r // 8 * 64 + c // 4 * 32 + r % 8 * 4 + c % 4
    expected = placed(stored(quantize("nvfp4", x), "scale").reshape(11, 5), offsets, 8, 16 * 8)
    assert_bytes(quantize("nvfp4_swizzled_8x4", x), scale=expected)
