"""Marlin against recorded bytes; Machete and AllSpark against their index formulas.

marlin.npz holds two f16 weights, `x` and `x_2of4`, and under `SPEC.TENSOR` what vLLM 0.9.2's marlin_quantize,
awq_marlin_quantize and marlin_24_quantize made of them. `SPEC.decoded` is their reference weight.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.library import assert_bytes, assert_same, assert_tensors, normal, placed, quantize

RECORDED = {key: torch.from_numpy(a) for key, a in np.load(Path(__file__).with_name("marlin.npz")).items()}


@pytest.mark.parametrize("spec", [key.removesuffix(".data") for key in RECORDED if key.endswith(".data")])
def test_marlin(spec):
    q = quantize(spec, RECORDED["x_2of4" if "2of4" in spec else "x"])
    assert_tensors(q, **{name: RECORDED[f"{spec}.{name}"] for name in q})
    if f"{spec}.decoded" in RECORDED:
        assert torch.equal(q.dequantize(), RECORDED[f"{spec}.decoded"])


@pytest.mark.parametrize(
    ("name", "bits", "in_thread"),
    [
        ("machete_int4", 4, lambda h, k: k % 2 * 4 + k // 8 % 2 * 2 + h),
        ("machete_int8", 8, lambda h, k: k // 8 % 2 * 4 + h * 2 + k % 2),
        ("machete_int4_a8", 4, lambda h, k: k % 2 * 4 + h * 2 + k // 2 % 2),
        ("machete_int4_a8_channel", 4, lambda h, k: h * 4 + k % 4),
    ],
)
def test_machete(name, bits, in_thread):
    x = normal(256, 256, torch.float16)
    plain = quantize(
        f"symmetric_int(element = u{bits}, block = {'row' if 'channel' in name else '1x128'})", x
    )
    n, k = np.indices(x.shape)
    tile = k // 64 * 2 + n // 128
    thread = n // 16 % 8 * 32 + n % 8 * 4 + k // (4 if "a8" in name else 2) % 4
    offsets = (tile * 256 + thread) * 32 + k // 16 % 4 * 8 + in_thread(n // 8 % 2, k)
    q = quantize(name, x)
    assert_bytes(q, data=placed(plain.values("data"), offsets, bits))
    assert_same(q["scale"], plain["scale"].T)
    assert q["data"].shape == (256 * bits // 32, 256)


def test_allspark():
    x = normal(48, 32, torch.float16)
    plain = quantize("symmetric_int(element = u8, block = row)", x)
    n, k = np.indices(x.shape)
    line = n // 32 * 8 + n % 8
    offsets = line * 4 * 32 + k // 16 * 64 + k // 2 % 4 * 16 + n // 8 % 4 * 4 + k // 8 % 2 * 2 + k % 2
    scales = placed(plain["scale"].view(torch.int16), (line * 4 + n // 8 % 4)[:, :1], 16, 64)
    q = quantize("allspark_int8", x)
    assert_bytes(q, data=placed(plain.values("data"), offsets, 8, 64 * 32), scale=scales)
    assert (q["data"].shape, q["scale"].shape) == ((64, 32), (1, 64))
