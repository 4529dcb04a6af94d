import copy

import pytest
import torch
from torch.utils import _pytree

import qdsl
from tests.support.tensors import as_bytes, bits, normal, stored

TMA = qdsl.load("fp8_per_group_tma")


def test_it_reads_like_a_mapping_of_stored_tensors():
    q = qdsl.load("mxfp4").quantize(normal(2, 64))
    assert isinstance(q, qdsl.Quantized) and list(q) == list(dict(q)) == ["scale", "data"] and "data" in q
    assert (len(q), q.format.name, q.shape, q.dtype) == (2, "mxfp4", (2, 64), torch.bfloat16)
    assert repr(q) == "Quantized(mxfp4, [2, 64], torch.bfloat16, cpu)"
    with pytest.raises(KeyError, match="mxfp4 has no stored tensor 'zero'; it stores scale, data"):
        q["zero"]


def test_bytes_include_the_padding_that_a_stride_hides():
    q = TMA.quantize(torch.zeros(3, 256), scale=torch.tensor([[1.0, 2], [3, 4], [5, 6]]))
    assert q.tobytes("scale") == torch.tensor([1.0, 3, 5, 0, 2, 4, 6, 0]).numpy().tobytes()


@pytest.mark.parametrize("spec", ["mxfp4_swizzled", "fp8_per_group_ue8m0", "awq_int4", "gguf_q5_0", "nf4"])
@pytest.mark.parametrize("skew", [0, 1, 4])
def test_wrap_takes_bytes_at_any_address(spec, skew):
    fmt = qdsl.load(spec)
    q = fmt.quantize(normal(3, 256))
    wrapped = fmt.wrap((3, 256), **{name: as_bytes(q.tobytes(name), skew) for name in q})
    assert bits(wrapped.dequantize()) == bits(q.dequantize()) and stored(wrapped) == stored(q)
    if skew != 1:
        assert all((wrapped[n].dtype, wrapped[n].stride()) == (q[n].dtype, q[n].stride()) for n in q)


def test_wrap_shares_memory_that_is_in_order_and_rearranges_the_rest():
    q = TMA.quantize(normal(3, 256, dtype=torch.float16))
    wrapped = TMA.wrap((3, 256), dtype=torch.float16, data=q["data"], scale=q["scale"].contiguous())
    assert wrapped["data"] is q["data"] and stored(wrapped) == stored(q)
    assert bits(wrapped.dequantize()) == bits(q.dequantize())


def test_dequantize_fills_out_in_its_dtype():
    q, out = TMA.quantize(normal(2, 3, 128)), torch.empty(2, 3, 128)
    assert q.dequantize(out=out) is out and bits(out) == bits(q.dequantize(torch.float32))


@pytest.mark.parametrize(
    "change", [lambda q: _pytree.tree_map(torch.clone, q), copy.deepcopy, lambda q: q.to("cpu")]
)
def test_copies_keep_bytes_and_groups(change):
    q = TMA.quantize(normal(2, 3, 256), counts=torch.tensor([2, 3]))
    twin = change(q)
    assert stored(twin) == stored(q) and twin.counts.tolist() == [2, 3]
    assert bits(twin.dequantize()) == bits(q.dequantize())


def test_moving_keeps_strides():
    moved = TMA.quantize(normal(3, 256)).to("meta")
    assert moved.device.type == "meta" and moved["scale"].stride() == (1, 4)
