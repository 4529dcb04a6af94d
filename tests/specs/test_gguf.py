import numpy as np
import pytest
import torch

import qdsl
from tests.support.library import assert_tensors, quantize, rows_of, stored, varied

gguf = pytest.importorskip("gguf")

ENCODED = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"]
SEARCHED = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl"]


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


@pytest.mark.parametrize("name", ENCODED)
def test_encoding(name):
    x = varied(64, 512, torch.float32, binades=12)
    x[1:4, :32] = rows_of([], [3, -3], [-2] * 32)
    blocks = torch.from_numpy(gguf.quantize(x.numpy(), kind(name)))
    assert_tensors(quantize(f"gguf_{name}", x), blocks=blocks)


@pytest.mark.parametrize("name", ENCODED + SEARCHED)
@np.errstate(all="ignore")
def test_decoding_any_bytes(name):
    shape = 128, 512
    blocks = np.random.default_rng(0).integers(256, size=gguf.quant_shape_to_byte_shape(shape, kind(name)))
    blocks = blocks.astype(np.uint8)
    ours = qdsl.load(f"gguf_{name}").wrap(shape, blocks=torch.from_numpy(blocks)).dequantize(torch.float32)
    expected = gguf.dequantize(blocks, kind(name))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(ours.isnan(), ~numbers)
    np.testing.assert_array_equal(ours.numpy().view(np.uint32)[numbers], expected.view(np.uint32)[numbers])


@pytest.mark.parametrize(("amax", "ours", "theirs"), [(256 - 2**-16, 132, 133), (2**-127, 0, 254)])
@np.errstate(all="ignore")
def test_where_the_mxfp4_scale_differs(amax, ours, theirs):
    x = rows_of([amax], dtype=torch.float32)
    assert stored(quantize("gguf_mxfp4", x), "blocks")[0] == ours
    assert gguf.quantize(x.numpy(), kind("mxfp4"))[0, 0] == theirs
