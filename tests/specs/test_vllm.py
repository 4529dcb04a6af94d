"""The serving presets against vLLM 0.33.0's own kernels.

QDSL_VLLM_LIBRARY names vllm/_C_stable_libtorch.abi3.so from its wheel, which need not be installed.
"""

import os

import pytest
import torch

import qdsl
from tests.support.library import assert_same, assert_tensors, bytes_of, varied
from tests.support.tensors import normal

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("QDSL_VLLM_LIBRARY" not in os.environ, reason="QDSL_VLLM_LIBRARY is not set"),
]

FP8 = torch.float8_e4m3fn
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
vllm = torch.ops._C


@pytest.fixture(scope="module", autouse=True)
def library():
    torch.ops.load_library(os.environ["QDSL_VLLM_LIBRARY"])


def on_gpu(value, dtype=torch.float32):
    return torch.tensor([value], dtype=dtype).cuda()


def outputs(x, dtype, *scale_shape):
    return torch.empty_like(x, dtype=dtype), x.new_zeros(scale_shape, dtype=torch.float32)


def per_tensor(x):
    data, scale = outputs(x, FP8, 1)
    vllm.dynamic_scaled_fp8_quant(data, x, scale)
    return {"data": data, "scale": scale}


def per_token(x, bound=None):
    data, scale = outputs(x, FP8, len(x), 1)
    vllm.dynamic_per_token_scaled_fp8_quant(data, x, scale, bound)
    return {"data": data, "scale": scale}


def per_group(x, column_stride=None):
    data, scale = outputs(x, FP8, len(x), x.shape[1] // 128)
    if column_stride:
        scale = scale.new_empty_strided(scale.shape, (1, column_stride))
    layout = column_stride is not None, column_stride not in (None, len(x))
    vllm.per_token_group_fp8_quant(x, data, scale, 128, 1e-10, -448.0, 448.0, False, *layout)
    return {"data": data, "scale": scale}


def packed(x):
    data = torch.empty_like(x, dtype=FP8)
    scale = x.new_empty_strided((len(x), -(-x.shape[1] // 512)), (1, aligned(x)), dtype=torch.int32)
    vllm.per_token_group_fp8_quant_packed(x, data, scale, 128, 1e-10, -448.0, 448.0)
    return {"data": data, "scale": scale}


def aligned(x):
    return -(-len(x) // 4) * 4


def int8_per_token(x, azp=False):
    data, scale = outputs(x, torch.int8, len(x), 1)
    zero = torch.empty_like(scale, dtype=torch.int32) if azp else None
    vllm.dynamic_scaled_int8_quant(data, x, scale, zero)
    return {"data": data, "scale": scale} | ({"zero": zero} if azp else {})


def int8_per_group(x):
    data, scale = outputs(x, torch.int8, len(x), x.shape[1] // 128)
    vllm.per_token_group_quant_int8(x, data, scale, 128, 1e-10, -128.0, 127.0)
    return {"data": data, "scale": scale}


def static_fp8(x, scale):
    data = torch.empty_like(x, dtype=FP8)
    vllm.static_scaled_fp8_quant(data, x, scale, None)
    return data


def static_int8(x, scale, zero=None):
    data = torch.empty_like(x, dtype=torch.int8)
    vllm.static_scaled_int8_quant(data, x, scale, zero)
    return data


DYNAMIC = {
    "fp8_per_tensor": per_tensor,
    "fp8_per_token": per_token,
    "fp8_per_group_reciprocal": per_group,
    "fp8_per_group_reciprocal(scale_layout = column_major)": lambda x: per_group(x, len(x)),
    "fp8_per_group_reciprocal(scale_layout = tma_aligned)": lambda x: per_group(x, aligned(x)),
    "fp8_per_group_ue8m0": packed,
    "int8_per_token": int8_per_token,
    "int8_per_token_azp": lambda x: int8_per_token(x, azp=True),
    "int8_per_group_reciprocal": int8_per_group,
}


def activations(dtype=torch.bfloat16, special=None):
    x = varied(70, 1152, dtype, binades=12 if dtype == torch.float16 else 40)
    x[1], x[2, :128] = 0, 0
    if special is not None:
        x[35, 5] = special
    return x.cuda()


def ours(spec, x, **given):
    return qdsl.load(spec).quantize(x, **given)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic(name, dtype):
    if name == "fp8_per_group_ue8m0" and dtype == torch.float32:
        pytest.skip("vLLM's packed kernel takes 16-bit input")
    x = activations(dtype)
    q, theirs = ours(name, x), DYNAMIC[name](x)
    assert_tensors(q, **theirs)
    assert q["scale"].stride() == theirs["scale"].stride()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["fp8_per_group", "int8_per_group"])
def test_groups_that_divide_have_the_same_scales_and_codes_within_a_step(name, dtype):
    x = activations(dtype)
    q, theirs = ours(name, x), DYNAMIC[f"{name}_reciprocal"](x)
    assert_same(q["scale"], theirs["scale"])
    steps = (q["data"].view(torch.int8).int() - theirs["data"].view(torch.int8)).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.005


def test_an_upper_bound():
    x, bound = activations(), on_gpu(3.0)
    assert_tensors(ours("fp8_per_token", x, bound=bound), **per_token(x, bound))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_static(dtype):
    x, scale, zero = varied(70, 1152, dtype, binades=6).cuda(), on_gpu(0.013), on_gpu(-7, torch.int32)
    assert_same(ours("fp8_per_tensor", x, scale=scale)["data"], static_fp8(x, scale))
    assert_same(ours("int8_static", x, scale=scale)["data"], static_int8(x, scale))
    assert_same(ours("int8_static_azp", x, scale=scale, zero=zero)["data"], static_int8(x, scale, zero))


@pytest.mark.parametrize(("block", "shape"), [("row", (70, 1)), ("column", (1, 1152)), ("1x128", (70, 9))])
def test_static_fp8_in_blocks(block, shape):
    x, scale = varied(70, 1152, binades=6).cuda(), (normal(*shape, dtype=torch.float32).abs() + 0.01).cuda()
    assert_same(ours(f"fp8_static(block = {block})", x, scale=scale)["data"], static_fp8(x, scale))


@pytest.mark.parametrize("name", DYNAMIC)
def test_differs_on_nan_which_vllms_scale_skips(name):
    x = activations(special=torch.nan)
    assert_same(DYNAMIC[name](x)["scale"], ours(name, activations(special=0))["scale"])
    assert ours(name, x).dequantize()[35, 5].isnan()


@pytest.mark.parametrize("name", [name for name in DYNAMIC if name != "int8_per_token"])
def test_differs_on_inf_but_in_no_other_row(name):
    x = activations(special=torch.inf)
    q, theirs = ours(name, x), DYNAMIC[name](x)
    assert any((bytes_of(q[tensor]) != bytes_of(theirs[tensor])).any() for tensor in theirs)
    assert_same(q["data"][:35], theirs["data"][:35])


def test_int8_per_token_agrees_on_inf():
    x = activations(special=torch.inf)
    assert_tensors(ours("int8_per_token", x), **int8_per_token(x))


def test_differs_on_a_scale_of_0():
    x = torch.zeros(4, 128, dtype=torch.bfloat16).cuda()
    assert not bytes_of(ours("fp8_per_tensor", x)["data"]).any()
    assert (bytes_of(per_tensor(x)["data"]) == 0x7E).all()


def test_differs_on_a_constant_row_which_vllm_loses():
    x = torch.ones(4, 128, dtype=torch.bfloat16).cuda()
    q, theirs = ours("int8_per_token_azp", x), int8_per_token(x, azp=True)
    assert not theirs["scale"].any() and torch.equal(q.dequantize(), x)


def test_differs_on_the_codes_of_a_row_whose_scale_cannot_be_inverted():
    x = torch.zeros(4, 128, dtype=torch.bfloat16).cuda()
    x[:, -1] = -(2.0**-133)
    q, theirs = ours("int8_per_token_azp", x), int8_per_token(x, azp=True)
    assert_tensors(q, scale=theirs["scale"], zero=theirs["zero"])
    assert (q["data"][0, 0].item(), theirs["data"][0, 0].item()) == (0, 127)


def test_static_formats_differ_on_nan_and_past_int32():
    x, scale, zero = torch.zeros(4, 128).cuda(), on_gpu(1.0), on_gpu(5, torch.int32)
    x[0, 0], x[0, 1] = torch.nan, 2.0**32
    fp8 = ours("fp8_per_tensor", x, scale=scale)["data"], static_fp8(x, scale)
    int8 = ours("int8_static_azp", x, scale=scale, zero=zero)["data"], static_int8(x, scale, zero)
    assert [bytes_of(data)[0] for data in fp8] == [0x7F, 0x7E]
    assert [data[0, :2].tolist() for data in int8] == [[0, 127], [5, -128]]
    assert_same(ours("int8_static", x, scale=scale)["data"], static_int8(x, scale))


def assert_within_vllms_tolerances(q, theirs, scale_rtol):
    """And, since those are wide, that hardly any code differs."""
    data, scale = theirs["data"].float(), theirs["scale"]
    decoded = data * scale.repeat_interleave(data.shape[1] // scale.shape[1], dim=1)
    torch.testing.assert_close(q["scale"], scale, rtol=scale_rtol, atol=0)
    torch.testing.assert_close(q.dequantize(torch.float32), decoded, rtol=5e-2, atol=5e-2)
    assert (q["data"].float() != data).float().mean() < 0.005


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("group", [None, 128])
def test_fused_norms(group, residual):
    x, weight = normal(32, 2048).cuda(), (normal(1, 2048, seed=1)[0] / 16).cuda()
    given = {"residual": normal(32, 2048, seed=2).cuda()} if residual else {}
    stage, block = "add_rms_norm" if residual else "rms_norm", f"1x{group}" if group else "row"
    q = ours(f"{stage} | fp8_per_token(block = {block})", x, weight=weight, **given)

    data, scale = outputs(x, FP8, 32, 2048 // (group or 2048))
    arguments = data, x, weight, scale, 1e-6, None, given.get("residual")
    if group:
        vllm.rms_norm_per_block_quant(*arguments, group, False)
    else:
        vllm.rms_norm_dynamic_per_token_quant(*arguments)
    assert_within_vllms_tolerances(q, {"data": data, "scale": scale}, 1e-2 if group else 1e-5)
    if residual:
        assert_same(q["new_residual"], given["residual"])


def test_fused_silu():
    x = (normal(32, 4096) / 4).cuda()
    data, scale = outputs(x[:, :2048].contiguous(), FP8, 32, 16)
    vllm.silu_and_mul_per_block_quant(data, x, scale, 128, None, False)
    q = ours("silu_mul | fp8_per_token(block = 1x128)", x)
    assert_within_vllms_tolerances(q, {"data": data, "scale": scale}, 1e-5)
