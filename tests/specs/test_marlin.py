"""Marlin against recorded bytes; Machete and AllSpark against their index formulas.

marlin.npz holds two f16 weights, `x` and `x_2of4`, and under `SPEC.TENSOR` what vLLM 0.9.2's marlin_quantize,
awq_marlin_quantize and marlin_24_quantize made of them. `SPEC.decoded` is their reference weight.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import qdsl
from qdsl.codegen.targets import find_target
from qdsl.model.numbers import F16
from qdsl.runtime.aot.c_header import c_header
from qdsl.runtime.aot.kernel_sets import kernel_sets
from tests.support.library import (
    BACKENDS,
    assert_bytes,
    assert_same,
    assert_tensors,
    dequantize,
    placed,
    quantize,
)
from tests.support.tensors import normal

RECORDED = {key: torch.from_numpy(a) for key, a in np.load(Path(__file__).with_name("marlin.npz")).items()}


@pytest.mark.parametrize("spec", [key.removesuffix(".data") for key in RECORDED if key.endswith(".data")])
def test_marlin(spec):
    x, format = RECORDED["x_2of4" if "2of4" in spec else "x"], qdsl.load(spec)
    q = quantize(format, x)
    theirs = format.wrap(x.shape, dtype=x.dtype, **{name: RECORDED[f"{spec}.{name}"] for name in q})
    if f"{spec}.decoded" in RECORDED:
        assert torch.equal(theirs.dequantize(), RECORDED[f"{spec}.decoded"])
    if spec != "marlin_int8_zero_point":
        assert_tensors(q, **theirs)
        return
    # Rows 1 and 2 each have a group of one sign, which vLLM clips by many steps of 8 bits.
    others = [0, *range(3, len(x))]
    assert_tensors(quantize(format, x, scale=theirs.values("scale"), zero=theirs.values("zero")), **theirs)
    for name in q:
        assert_same(q.values(name)[others], theirs.values(name)[others])
    for row in (1, 2):
        assert (q.dequantize() - x)[row].norm() < (theirs.dequantize() - x)[row].norm()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "layout"), [("marlin_int4", "marlin_channel_scales"), ("marlin_int4_2of4", "by_group")]
)
def test_one_group_has_the_order_that_marlin_reads(name, layout, backend):
    x, spec = RECORDED["x_2of4" if "2of4" in name else "x"], f"{name}(block = row, scale_layout = {layout})"
    q = quantize(f"{name}(block = 1x256)", x, backend)
    assert_tensors(q, **{tensor: RECORDED[f"{spec}.{tensor}"] for tensor in q})
    assert_same(dequantize(q, backend), quantize(spec, x).dequantize())


@pytest.mark.parametrize("name", ["marlin_int8", "marlin_int4_zero_point", "marlin_int4(block = row)"])
def test_one_group_is_found_from_the_shape(name):
    x = normal(128, 64, dtype=torch.float16)
    rowwise, colwise = quantize(name, x, dual=True)
    for q in rowwise, colwise, quantize(name, x.T):
        assert_same(q["scale"], q.values("scale").half().view(-1, 4, 4, 2).transpose(1, 2).reshape(1, -1))
    assert_same(colwise.dequantize(), quantize(name, x.T).dequantize())


def test_repacking_to_one_group():
    q = quantize("gptq_int4", normal(64, 128, dtype=torch.float16))
    marlin = q.repack(qdsl.load("marlin_int4"))
    assert_same(marlin["scale"], q["scales"].view(-1, 4, 4, 2).transpose(1, 2).reshape(1, -1))
    assert_same(marlin.dequantize(), q.dequantize())


def test_a_header_for_one_group_refuses_more():
    recipe = qdsl.load("marlin_int4").definition.recipe(F16)
    for cols, condition in ((128, " (((cols + 127) / 128) == 1)"), (256, "!(((cols + 127) / 128) == 1)")):
        assert condition in c_header(
            next(kernel_sets(recipe, F16, cols, find_target("sm_90"))), "k", "k.cubin"
        )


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
    x = normal(256, 256, dtype=torch.float16)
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
    x = normal(48, 32, dtype=torch.float16)
    plain = quantize("symmetric_int(element = u8, block = row)", x)
    n, k = np.indices(x.shape)
    line = n // 32 * 8 + n % 8
    offsets = line * 4 * 32 + k // 16 * 64 + k // 2 % 4 * 16 + n // 8 % 4 * 4 + k // 8 % 2 * 2 + k % 2
    scales = placed(plain["scale"].view(torch.int16), (line * 4 + n // 8 % 4)[:, :1], 16, 64)
    q = quantize("allspark_int8", x)
    assert_bytes(q, data=placed(plain.values("data"), offsets, 8, 64 * 32), scale=scales)
    assert (q["data"].shape, q["scale"].shape) == ((64, 32), (1, 64))
