from pathlib import Path

import numpy as np
import pytest
import torch

import qdsl
from tests.support.library import assert_tensors, quantize, rows_of, stored, varied

gguf = pytest.importorskip("gguf")

ENCODED = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", "tq1_0", "tq2_0"]
SEARCHED = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
RECORDED = np.load(Path(__file__).parents[1] / "data" / "ggml.npz")


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


@pytest.mark.parametrize("name", ENCODED)
def test_encoding(name):
    x = varied(64, 512, torch.float32, binades=12)
    x[1:4, :32] = rows_of([], [3, -3], [-2] * 32)
    blocks = torch.from_numpy(gguf.quantize(x.numpy(), kind(name)))
    assert_tensors(quantize(f"gguf_{name}", x), blocks=blocks)


def searches():
    """Every type on the emulator and a GPU. A quick run takes each simulator through a third of them."""
    keys = [key for key in RECORDED if key not in ("x", "importance")]
    for number, key in enumerate(keys):
        yield from ((key, "emulator"), pytest.param(key, "gpu", marks=pytest.mark.gpu))
        for turn, target in enumerate(("sm_90", "gfx950", "gfx1201")):
            is_quick = number % 3 == turn < 2
            yield pytest.param(key, f"sim:{target}", marks=() if is_quick else pytest.mark.full)


@pytest.mark.parametrize(("key", "backend"), list(searches()))
def test_the_searches_find_the_codes_of_llama_cpp(key, backend):
    name, _, weighted = key.partition(".")
    given = {"importance": torch.from_numpy(RECORDED["importance"])} if weighted else {}
    q = quantize(
        f"gguf_{name}{'_imatrix' * bool(weighted)}", torch.from_numpy(RECORDED["x"]), backend, **given
    )
    assert_tensors(q, blocks=torch.from_numpy(RECORDED[key]))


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
