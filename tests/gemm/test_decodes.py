"""Decodes that the GEMM rewrites: small and odd blocks, several scales, divisions and choices of a type."""

import random

import pytest
import torch

import qdsl
from tests.support.decodes import random_format, with_random_codes, with_usual_values
from tests.support.operands import check, quantized, values, varied
from tests.support.tensors import normal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = (77, 403), (128, 384), (300, 136), (128, 128)
SIMULATORS = *["sim:sm_90"] * 4, "sim:sm_80", "sim:gfx942", "sim:gfx950", "sim:gfx1201"

SPECS = {
    "blocks of 8": "s: e8m0 per 1x8  q: e2m1  decode = q * s",
    "blocks of 8, with zero points": "s: f16 per 1x8  z: u4 per 1x8  q: u4  decode = (q - z) * s",
    "a shift for each 4": "s: e8m0 per 1x32  e: u1 per 1x4  q: i4  decode = q * (1 - e / 2) * s",
    "a shift for each pair": "s: e8m0 per 1x16  e: u1 per 1x2  q: e2m1  decode = q * (1 - e / 2) * s",
    "two switches": (
        "s: f32 per 1x64  e: u1 per 2x8  f: u1 per 1x4  q: i3  decode = q * (1 + e) * where(f > 0, -3, 1) * s"
    ),
    "a table in 16 bits": "s: f16 per 1x32  q: u4  decode = (q * q - 100) * s",
    "a special value by a sign": (
        "s: e4m3 per 1x16  q: u4  decode = where(q == 8, where(s < 0, -5, 5), value(e2m1, q)) * abs(s)"
    ),
    "products that round": "s: f16 per 1x32  t: f32 per 1x64  q: i4  decode = q * s * t",
    "an outer scale": "s: e4m3 per 1x16  t: f32 per row  q: e2m1  decode = q * s * t",
    "an outer scale by a choice": "t: f32 per row  q: u4  decode = where(q == 8, 5, value(e2m1, q)) * t",
    "a scale that may be subnormal": "s: f32 per 1x32  q: i8  decode = q * s",
    "blocks of 48": "s: f16 per 1x48  q: i4  decode = q * s",
    "blocks of 24 and 72": "s: u4 per 1x24  t: f16 per 1x72  q: i3  decode = q * s * t",
    "blocks of 20": "s: e8m0 per 1x20  q: i5  decode = q * s",
    "blocks of 6": "s: bf16 per 1x6  q: e2m1  decode = q * s",
    "blocks of 3x96": "s: f32 per 3x96  low: f16 per 3x96  q: u2  decode = q * s + low",
    "a short divisor": "s: f16 per 1x32  q: i8  decode = q / s",
    "a long divisor": "s: f32 per 1x32  q: e2m3  decode = q / s",
    "a constant divisor": "s: bf16 per 1x32  q: i8  decode = q * s / 127",
    "a rounded dividend": "s: f32 per 1x32  t: f16 per row  q: i4  decode = q * s / t",
    "a difference as dividend": "s: f16 per 1x32  z: f16 per 1x32  q: u4  decode = (q - z) / s",
    "a choice of type": (
        "s: f16 per 1x32  k: u1 per 1x16  q: u4  decode = where(k > 0, value(i4, q), value(e2m1, q)) * s"
    ),
}


def format_of(name):
    return qdsl.parse(f"format f {{ {SPECS[name]} }}")


@pytest.mark.parametrize(("rows", "dtype"), [(7, BF16), (16, F16), (40, BF16)])
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled(8)
def test_ragged_products(kernels, name, rows, dtype):
    w = kernels.prepack(with_usual_values(format_of(name), (77, 403)), when=rows != 16)
    a, w = kernels.move(normal(rows, 403, dtype=dtype), w)
    assert "scalar" not in qdsl.explain_matmul(a, w, backend=kernels.backend).how
    check(None, a, w, backend=kernels.backend)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("make", [with_usual_values, with_random_codes])
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled(4)
def test_one_hot_rows_give_the_decoded_weights(nvidia, name, make, dtype):
    """A row that is not finite spoils only its own results. On a GPU there are enough to meet many ties."""
    w = make(format_of(name), (65536 if nvidia.device == "cuda" else 512, 32))
    wanted = values(w, dtype)
    (eye, w), finite = nvidia.move(torch.eye(32, dtype=dtype), nvidia.prepack(w)), wanted.isfinite().all(1)
    for batches in ([eye], eye.split(16)):  # low tiles may scale the sums
        found = torch.cat([qdsl.matmul(a, w, backend=nvidia.backend) for a in batches]).cpu().double().T
        assert finite.sum() > len(finite) // 64 and torch.equal(found[finite], wanted[finite])
        assert not found[wanted.isnan().any(1)].isfinite().any()


@pytest.mark.parametrize("name", ["blocks of 48", "blocks of 3x96", "a constant divisor", "an outer scale"])
@pytest.mark.sampled(4)
def test_experts(kernels, name):
    w, offsets = with_usual_values(format_of(name), (3, 40, 200)), torch.tensor([9, 9, 30])
    a, w, offsets = kernels.move(normal(33, 200), kernels.prepack(w), offsets)
    check("fused", a, w, backend=kernels.backend, offsets=offsets)


def test_odd_blocks_take_the_8_bit_tensor_cores(nvidia):
    w = quantized("symmetric_int(block = 1x96)", varied(70, 403))
    a, w = nvidia.move(quantized("fp8_per_token", varied(21, 403, seed=1)), nvidia.prepack(w))
    assert "multiplies e4m3" in qdsl.explain_matmul(a, w, backend=nvidia.backend).how
    check("fused", a, w, backend=nvidia.backend)


@pytest.mark.parametrize("activations", ["fp8_per_token", "fp8_per_group", None])
@pytest.mark.parametrize("element", ["i4", "e2m1"])
def test_one_hot_rows_give_weights_at_both_ends_of_float32(nvidia, element, activations):
    """The tensor cores take these codes over a power of two, which no float32 scale has room for."""
    format = qdsl.parse(
        f"format f {{ s: f32 per 1x128 = amax(x) / 7  q: {element} = x / s  decode = q * s }}"
    )
    sizes = torch.tensor([1e-40, 1e-36, 1, 5e37]).repeat(16)
    w, hot = format.quantize(normal(64, 256, dtype=F32) * sizes[:, None]), torch.eye(256, dtype=BF16)[::16]
    a, moved = nvidia.move(quantized(activations, hot, scale=1.0) if activations else hot.contiguous(), w)
    how = qdsl.explain_matmul(a, moved, None, F32, nvidia.backend).how
    assert ("multiplies e4m3" in how) == bool(activations)
    found = qdsl.matmul(a, moved, None, F32, nvidia.backend)
    assert torch.equal(found.cpu().double(), values(w, F32)[:, ::16].T)


def check_random_decode(seed, backend, device):
    """One-hot rows give each row of the weights that is finite."""
    choice, format = random.Random(seed).choice, random_format(seed)
    dtype, count, (n, k) = choice([BF16, BF16, F16]), choice([8, 16, 40, 100]), choice(SHAPES)
    columns = torch.randperm(k, generator=torch.Generator().manual_seed(seed))[:count]
    hot, is_prepacked, invariant = torch.eye(k, dtype=dtype)[columns].to(device), seed % 3, seed % 7 == 0
    for w in (with_usual_values(format, (n, k)), with_random_codes(format, (n, k))):
        wanted, w = values(w, dtype), w.to(device)
        w = qdsl.prepack(w, backend=backend) if is_prepacked else w
        found = qdsl.matmul(hot, w, backend=backend, batch_invariant=invariant).cpu().double().T
        finite = wanted.isfinite().all(1)
        assert torch.equal(found[finite], wanted[finite][:, columns]), format.definition.export()
        assert not found[wanted.isnan().any(1)].isfinite().any()


@pytest.mark.parametrize("seed", range(600))
@pytest.mark.sampled(50)
def test_random_decodes(seed):
    check_random_decode(seed, SIMULATORS[seed % len(SIMULATORS)], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(600, 720))
def test_random_decodes_on_the_gpu(seed):
    check_random_decode(seed, "gpu", "cuda")
