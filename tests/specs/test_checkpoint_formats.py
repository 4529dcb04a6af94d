"""AWQ, GPTQ and AQLM, against their formulas restated in torch."""

import numpy as np
import pytest
import torch

import qdsl
from tests.support.library import assert_same, assert_tensors, decoded, placed, quantize, rows_of, varied
from tests.support.tensors import normal

X = varied(32, 256, torch.float16, binades=4)
GROUPS = X.view(32, 2, 128)


def words(codes, bits):
    """Each row's codes as a stream of int32."""
    stream = placed(codes.reshape(-1), slice(None), bits)
    return torch.from_numpy(stream.view(np.int32)).view(len(codes), -1)


def test_awq():
    low, high = GROUPS.aminmax(dim=2, keepdim=True)
    scales = (high - low).clamp(min=1e-5) / 15
    zeros = (-(low / scales).round()).clamp(0, 15)
    codes = ((GROUPS / scales).round() + zeros).clamp(0, 15)
    order = (torch.arange(0, 32, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).ravel()
    qweight, qzeros = (words(t.view(32, -1)[order].T, 4) for t in (codes, zeros))
    q = quantize("awq_int4", X)
    assert_tensors(q, qweight=qweight, qzeros=qzeros, scales=scales[..., 0].T)
    assert torch.equal(q.dequantize(), ((codes - zeros) * scales).view(32, 256))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_rounds_against_the_stored_scale(bits):
    zero, top = 2 ** (bits - 1), 2**bits - 1
    scales = (2 * GROUPS.float().abs().amax(2, keepdim=True) / top).half()
    codes = ((GROUPS.float() / scales).round() + zero).clamp(0, top).view(32, 256)
    qzeros = words(torch.full((2, 32), zero - 1), bits)
    q = quantize(f"gptq_int{bits}", X)
    assert_tensors(q, qweight=words(codes, bits).T, qzeros=qzeros, scales=scales[..., 0].T)
    assert q["qweight"].is_contiguous() == (bits != 3)


def test_gptq_does_not_clip_a_positive_group():
    x = rows_of([1] * 128, [], cols=128, dtype=torch.float16)
    torch.testing.assert_close(decoded("gptq_int8", x), x.float(), rtol=0.005, atol=0)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_with_activation_order(bits):
    random = torch.Generator().manual_seed(0)
    codes, stored_zeros = (torch.randint(2**bits, (32, n), generator=random) for n in (256, 2))
    scales = normal(32, 2, dtype=torch.float16)
    g_idx = (torch.randperm(256, generator=random) // 128).int()
    weights = (codes - (stored_zeros[:, g_idx] + 1)) * scales.float()[:, g_idx]
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(stored_zeros.T, bits), "scales": scales.T}
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()} | {"g_idx": g_idx}

    format = qdsl.load(f"gptq_int{bits}_act_order")
    assert_same(format.wrap((32, 256), **tensors).dequantize(torch.float32), weights)
    assert_tensors(format.quantize(weights, g_idx=g_idx, scales=scales, qzeros=stored_zeros.int()), **tensors)


@pytest.mark.parametrize(("books", "dtype"), [(1, torch.int16), (2, torch.int8)])
def test_aqlm(books, dtype):
    bits = 8 * dtype.itemsize
    codebooks = normal(books * 2**bits, 8, dtype=torch.float16).view(books, -1, 1, 8)
    codes = torch.randint(2**bits, (6, 5, books), generator=torch.Generator().manual_seed(0))
    scales = normal(6, 1, dtype=torch.float16).view(6, 1, 1, 1)
    expected = sum(codebooks[book, codes[..., book]] for book in range(books)) * scales
    tensors = {"codes": codes.to(dtype), "codebooks": codebooks, "scales": scales}
    q = qdsl.load(f"aqlm_{books}x{bits}").wrap((6, 40), **tensors)
    assert_tensors(q, **tensors)
    assert_same(q.dequantize(torch.float16), expected.view(6, 40))
