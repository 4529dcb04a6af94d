"""torch's scaled and int8 matmuls. Without a GPU, models of them check what they are given."""

from unittest import mock

import pytest
import torch

import qdsl
from tests.support import cublas
from tests.support.operands import check, load, quantized, values, varied
from tests.support.tensors import as_bytes, normal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E5M2 = "fp8_per_tensor(element = e5m2)"


def operands(a, w, sizes, device="cpu"):
    m, n, k = sizes
    return quantized(a, varied(m, k)).to(device), quantized(w, varied(n, k, seed=1)).to(device)


@pytest.mark.parametrize(
    ("a", "w", "sizes", "how"),
    [
        ("fp8_per_tensor", "fp8_per_tensor", (37, 48, 208), "each tensor"),
        (E5M2, "fp8_per_tensor", (1, 48, 208), "each tensor"),
        ("ptpc_fp8", "ptpc_fp8", (37, 48, 208), "each row"),
        ("ptpc_fp8", "ptpc_fp8", (1, 16, 4096), "each row"),
        ("fp8_per_tensor", "compressed_fp8_channel", (37, 48, 208), "each row"),
        ("fp8_per_group_tma", "fp8_block", (64, 256, 512), "1x128 by 128x128"),
        ("fp8_per_group_column_major", "fp8_block", (64, 256, 1024), "1x128 by 128x128"),
        ("fp8_per_group", "compressed_fp8_block", (37, 256, 512), "1x128 by 128x128"),
        ("fp8_per_group_tma", "fp8_block", (37, 144, 384), "1x128 blocks"),
        ("fp8_per_group_ue8m0", "fp8_per_group", (3, 48, 256), "1x128 blocks"),
        ("ptpc_fp8", "fp8_block", (20, 256, 128), "1x128 blocks"),
    ],
)
def test_fp8_pairs(hopper, a, w, sizes, how):
    a, w = operands(a, w, sizes, hopper.device)
    assert how in str(qdsl.explain_matmul(a, w, backend=hopper.backend).how)
    bias = normal(sizes[1]).to(hopper.device)
    for own, out_dtype in ((None, None), (bias, BF16), (bias.half(), F16), (bias.float(), BF16), (bias, F32)):
        check("scaled", a, w, own, out_dtype, hopper.backend)


@pytest.mark.parametrize("a", ["int8_per_token", "int8_per_token_azp", "int8_static", "int8_static_azp"])
@pytest.mark.parametrize("w", ["int8_per_token", "compressed_w8a8"])
def test_int8_pairs(hopper, a, w):
    a, w = operands(a, w, (37, 48, 208), hopper.device)
    check("int8", a, w, backend=hopper.backend)
    check("int8", a, w, normal(48).to(hopper.device), F32, hopper.backend)


def test_a_zero_point_that_nearly_cancels_the_sums_loses_nothing(hopper):
    x = torch.zeros(17, 4096)
    x[:, 0] = 1
    a, w = load("int8_per_token_azp").quantize(x), load("int8_per_token").quantize(normal(16, 4096).abs() + 3)
    check("int8", a.to(hopper.device), w.to(hopper.device), None, F32, hopper.backend)


@pytest.mark.parametrize(
    ("a", "w", "path"),
    [
        ("fp8_per_tensor", "fp8_per_tensor", "scaled"),
        ("ptpc_fp8", "ptpc_fp8", "scaled"),
        ("fp8_per_group", "fp8_block", "scaled"),
        ("int8_static", "int8_per_token", "int8"),
    ],
)
def test_one_hot_rows_give_the_decoded_weights(hopper, a, w, path):
    hot = load(a).quantize(torch.eye(512), scale=1.0).to(hopper.device)
    w = quantized(w, varied(128, 512)).to(hopper.device)
    assert torch.equal(check(path, hot, w, None, F32, hopper.backend).cpu().double(), values(w, F32).T)


@pytest.mark.parametrize(
    ("a", "w", "sizes", "path", "reason"),
    [
        ("ptpc_fp8", "ptpc_fp8", (20, 40, 64), "fused", "multiples of 16"),
        ("ptpc_fp8", "ptpc_fp8", (0, 16, 64), "decoded", "empty"),
        ("mxfp8", "mxfp8", (20, 16, 64), "fused", "per 1x32 by 1x32"),
        ("mxfp4", "mxfp4", (20, 16, 64), "fused", "e2m1 by e2m1"),
        ("ptpc_fp8", "gguf_q8_0", (20, 16, 64), "fused", "codes times a scale"),
        ("ptpc_fp8", "primus_mxfp8_shuffled", (20, 16, 128), "fused", "not row-major"),
        ("ptpc_fp8", "primus_mxfp8", (20, 16, 64), "fused", "padded"),
        (E5M2, E5M2, (20, 16, 64), "fused", "torch refuses"),
        ("int8_per_token", "int8_per_token", (16, 16, 64), "fused", "17 rows"),
        ("int8_per_token", "int8_per_token_azp", (20, 16, 64), "fused", "only 'a'"),
        ("int8_per_group", "int8_block", (20, 16, 256), "fused", "varies along a row"),
    ],
)
def test_other_pairs_say_why_they_take_another_path(hopper, a, w, sizes, path, reason):
    a, w = operands(a, w, sizes, hopper.device)
    assert reason in str(qdsl.explain_matmul(a, w, backend=hopper.backend))
    check(path, a, w, backend=hopper.backend)


def test_on_hopper_torch_takes_only_many_rows_of_fp8(simulated):
    gpu = simulated("sm_90", portable=False)
    for spec, rows, path in (
        ("ptpc_fp8", 64, "fused"),
        ("ptpc_fp8", 513, "scaled"),
        ("int8_per_token", 513, "fused"),
    ):
        assert qdsl.explain_matmul(*operands(spec, spec, (rows, 16, 64)), backend=gpu).path == path


def test_prepacking_leaves_alone_what_torch_takes():
    for spec, target, stays in (
        ("fp8_block", "sm_90", True),
        ("nvfp4", "sm_90", False),
        ("nvfp4", "sm_120a", True),
    ):
        w = quantized(spec, varied(16, 64))
        assert (qdsl.prepack(w, backend=f"sim:{target}") is w) == stays


def test_the_structure_decides_and_not_the_name(hopper):
    mine = """format mine {
      steps: u8 per row = ceil(amax(x) * 8) + 1
      codes: e4m3 = x / (steps / 3000)
      decode = steps / 3000 * codes
    }"""
    impostor = "format ptpc_fp8 { scale: f32 per row = amax(x)  data: e4m3 = x  decode = data + scale }"
    for text, path in ((mine, "scaled"), (impostor, "fused")):
        a, w = (qdsl.parse(text).quantize(varied(*s)).to(hopper.device) for s in ((2, 10, 64), (32, 64)))
        check(path, a, w, backend=hopper.backend)


def test_codes_off_a_vector_boundary_take_another_path(simulated):
    gpu = simulated("sm_90")
    a, w = operands("ptpc_fp8", "ptpc_fp8", (20, 16, 64))
    skewed = w.format.wrap(w.shape, data=as_bytes(w.tobytes("data"), 1), scale=w["scale"])
    check("fused", a, skewed, backend=gpu)
    skewed = w.format.wrap(w.shape, data=w["data"], scale=as_bytes(w.tobytes("scale"), 4))
    check("scaled", a, skewed, backend=gpu)


def test_operands_in_the_wanted_form_are_passed_as_they_are(simulated):
    gpu = simulated("sm_90")
    for specs in (("ptpc_fp8", "ptpc_fp8"), ("fp8_per_group_tma", "fp8_block")):
        a, w = operands(*specs, (20, 128, 512))
        qdsl.explain_matmul(a, w, backend=gpu)
        with mock.patch.object(torch, "_scaled_mm", wraps=torch._scaled_mm) as scaled_mm:
            qdsl.matmul(a, w, backend=gpu)
        passed = [tensor.data_ptr() for tensor in scaled_mm.call_args.args[:4]]
        assert passed == [q[name].data_ptr() for name in ("data", "scale") for q in (a, w)]


@pytest.mark.parametrize(
    ("target", "a", "w", "path"),
    [
        ("sm_100a", "mxfp8_swizzled", "mxfp8", "scaled"),
        ("sm_100a", "fp8_per_group_ue8m0", "te_mxfp8", "scaled"),
        ("sm_100a", "mxfp4_swizzled", "compressed_mxfp4", "scaled"),
        ("sm_120a", "mxfp4_swizzled", "compressed_mxfp4", "fused"),
        ("sm_100a", "mxfp8", "mxfp4", "fused"),
        ("sm_100a", "fp8_per_group", "fp8_block", "fused"),
        ("sm_120a", "nvfp4_swizzled", "compressed_nvfp4", "scaled"),
        ("sm_120a", "te_nvfp4", "nvfp4", "scaled"),
        ("sm_80", "ptpc_fp8", "ptpc_fp8", "fused"),
        ("gfx942", "ptpc_fp8_fnuz240", "ptpc_fp8_fnuz224", "scaled"),
        ("gfx942", "ptpc_fp8", "ptpc_fp8", "fused"),
        ("gfx950", "ptpc_fp8_fnuz240", "ptpc_fp8_fnuz240", "fused"),
        ("gfx950", "aiter_mxfp4_shuffled", "primus_mxfp4", "scaled"),
    ],
)
@pytest.mark.sampled(2)
def test_other_gpus(simulated, target, a, w, path):
    gpu = simulated(target)
    check(path, *operands(a, w, (37, 160, 384)), normal(160), backend=gpu)


def test_a_torch_that_reads_scales_in_another_layout_is_not_used(simulated, monkeypatch):
    gpu = simulated("gfx950")
    monkeypatch.setattr(torch, "_scaled_mm", cublas.scaled_mm)
    with pytest.warns(RuntimeWarning, match="gives a wrong product"):
        check("fused", *operands("mxfp8", "mxfp8", (37, 160, 384)), backend=gpu)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("a", "w"), [("fp8_per_tensor",) * 2, ("ptpc_fp8",) * 2, ("fp8_per_group", "fp8_block")]
)
def test_long_sums_of_one_sign_keep_to_the_bound(a, w):
    """The worst case for an accumulator that truncates."""
    a, w = (load(spec).quantize(normal(256, 16384, seed=i).abs().cuda()) for i, spec in enumerate((a, w)))
    check(None, a, w, None, F32)
