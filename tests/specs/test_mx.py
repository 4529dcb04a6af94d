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

gfloat = pytest.importorskip("gfloat")
format_info_mxint8 = pytest.importorskip("gfloat.formats").format_info_mxint8
mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")

ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": torch.float4_e2m1fn_x2,
}
RULES = ["floor", "ceil", "even", "rceil"]


def both(x, rule="floor", element="e4m3"):
    """Our result, and torchao's scale and data."""
    mode = mx_tensor.ScaleCalculationMode[rule.upper()]
    ours = quantize(f"mx(element = {element}, rule = {rule}_scale)", x)
    return ours, *mx_tensor.to_mx(x, ELEMENTS[element], 32, mode)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("rule", RULES)
def test_torchao(rule, element, dtype):
    x = varied(130, 96, dtype, binades=100)
    x[:128, :32] = torch.linspace(-1, 1, 32) * (1 + torch.arange(128)[:, None] / 128)  # every bf16 maximum
    x[-1, :64] = rows_of([torch.finfo(torch.bfloat16).max, 1e38], cols=64)  # and a zero block
    ours, scale, data = both(x, rule, element)
    assert_tensors(ours, scale=scale)
    assert_bytes(ours, data=placed(data.ravel(), slice(None), 6) if element in ("e2m3", "e3m2") else data)


@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
def test_swizzled_scales_are_torchaos(element):
    x = varied(130, 160)
    scale, data = mx_tensor.to_mx(x, ELEMENTS[element], 32, is_swizzled_scales=True)
    assert_bytes(quantize(f"mxfp{8 if element == 'e4m3' else 4}_swizzled", x), scale=scale, data=data)


@pytest.mark.parametrize("rule", RULES)
def test_differs_from_torchao_under_scale_byte_0(rule):
    x = rows_of([2.0**-122])
    ours, scale, data = both(x, rule)
    assert_tensors(ours, scale=scale)
    assert (ours.values("data")[0, 0], data[0, 0].float()) == (32, 0 if rule == "rceil" else 16)
    assert torch.equal(ours.dequantize(), x)


def test_differs_from_torchao_on_inf():
    ours, scale, _ = both(rows_of([torch.inf, -torch.inf, 1]))
    assert (stored(ours, "scale"), scale.view(torch.uint8)) == (254, 247)
    assert stored(ours, "data")[:3].tolist() == [0x7E, 0xFE, 0]


def test_differs_from_torchao_in_the_codes_beside_nan():
    ours, scale, data = both(rows_of([torch.nan, 1]))
    assert_tensors(ours, scale=scale)
    assert ours.values("data").isnan().all()
    assert not data.float()[0, 1:].isnan().any()


def test_differs_from_torchao_where_its_logarithm_rounds():
    ours, scale, _ = both(rows_of([448 * 1024 + 2**-5], dtype=torch.float32), "rceil")
    assert (stored(ours, "scale"), scale.view(torch.uint8)) == (138, 137)


def test_mxint8_equals_gfloat():
    x = varied(16, 32, torch.float32)
    x[0, 0] = -1.999
    expected = [
        gfloat.quantize_block(format_info_mxint8, row, gfloat.compute_scale_amax) for row in x.numpy()
    ]
    np.testing.assert_array_equal(decoded("mxint8", x), expected)
    assert quantize("mxint8", x)["data"][0, 0] == -128


@pytest.mark.parametrize(
    ("rule", "scales"),
    [
        ("floor", [127, 127, 127, 127]),
        ("ceil", [127, 128, 128, 128]),
        ("rceil", [127, 127, 128, 128]),
        ("even", [127, 127, 127, 128]),
    ],
)
def test_mxint8_takes_every_rule(rule, scales):
    x = rows_of([1], [127 / 64], [127.25 / 64], [127.5 / 64], dtype=torch.float32)
    assert stored(quantize(f"mxint8(rule = {rule}_scale)", x), "scale").tolist() == scales
