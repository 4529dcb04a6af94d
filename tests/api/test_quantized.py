import copy
import subprocess
import sys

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


def test_a_clone_has_the_same_bytes_in_memory_of_its_own():
    q = TMA.quantize(normal(3, 256))
    twin, before = q.cpu().clone(), stored(q)
    assert q.nbytes == 3 * 256 + 4 * 2 * 4
    for name in q:
        q.raw(name).zero_()
    assert stored(twin) == before and twin["scale"].stride() == (1, 4)


@pytest.mark.gpu
def test_it_moves_to_the_gpu_and_is_cut_there():
    q = qdsl.load("marlin_int4").quantize(normal(128, 256))
    assert q.cuda().device.type == "cuda" and stored(q.cuda(0)[64:, 128:].cpu()) == stored(q[64:, 128:])


def test_torchs_linear_takes_it():
    q, x, bias = TMA.quantize(normal(8, 256)), normal(3, 256), normal(8)
    linear, wanted = torch.nn.functional.linear, qdsl.matmul(x, q, bias)
    assert torch.equal(linear(x, q, bias), wanted) and torch.equal(linear(x, weight=q, bias=bias), wanted)
    compiled = torch.compile(lambda x: linear(x, q, bias), fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), wanted)
    with torch.autocast("cpu"):
        assert torch.equal(linear(x.float(), q, bias), wanted)
    with pytest.raises(TypeError):
        torch.sin(q)


@pytest.mark.parametrize("spec", ["mxfp4", "fp8_per_group_tma", "gguf_q5_0"])
def test_torch_load_opens_it_with_its_defaults(spec, tmp_path):
    q = qdsl.load(spec).quantize(normal(3, 256))
    torch.save({"q": q, "format": q.format, "weight": qdsl.nn.Linear(q.clone()).weight}, tmp_path / "q.pt")
    found = torch.load(tmp_path / "q.pt")
    assert stored(found["q"]) == stored(found["weight"]) == stored(q) and found["format"] == q.format


@pytest.mark.parametrize("imports", ["qdsl, torch", pytest.param("torch, qdsl", marks=pytest.mark.full)])
def test_importing_qdsl_is_enough_for_torch_load(imports, tmp_path):
    torch.save(TMA.quantize(normal(3, 256)), tmp_path / "q.pt")
    program = f"import sys, {imports}; assert 'lark' not in sys.modules; print(torch.load('q.pt'))"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.startswith("Quantized(fp8_per_group_tma, [3, 256]")
