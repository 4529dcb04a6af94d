"""The generated GEMM: its tiles, its cuts, its packed decodes and its 8-bit operands."""

import pytest
import torch

import qdsl
import qdsl.nn
from qdsl.dispatch.backends import Backend, simulated
from tests.support.devices import RecordingGpu
from tests.support.operands import check, check_one_hot, load, quantized, values, varied
from tests.support.tensors import normal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("spec", ["gptq_int4", "mxfp4"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(3, 200, 2880), (29, 640, 384), (90, 75, 1100), (128, 130, 256), (300, 40, 128)]
)
@pytest.mark.sampled(2)
def test_ragged_shapes(kernels, spec, m, n, k):
    w = kernels.prepack(quantized(spec, varied(n, k)), when=m % 2)
    path = "decoded" if m > 128 and kernels.backend == "gpu+portable" else "fused"
    check(path, *kernels.move(normal(m, k), w, normal(n)), backend=kernels.backend)


@pytest.mark.parametrize(("spec", "dtype"), [("asymmetric_int", BF16), ("nvfp4", F16)])
def test_experts(kernels, spec, dtype):
    """Some are empty, and the rows in no group hold NaN."""
    w, offsets = quantized(spec, varied(5, 72, 520), batched=True), ends(3, 3, 50, 51, 51)
    a = normal(60, 520, dtype=dtype).index_fill(0, torch.arange(51, 60), torch.nan)
    a, w, bias, offsets = kernels.move(a, kernels.prepack(w, when=dtype == F16), normal(5, 72), offsets)
    assert not check("fused", a, w, bias, None, kernels.backend, offsets)[51:].any()


def test_more_experts_than_lanes(kernels):
    w = quantized("symmetric_int", varied(70, 16, 128), batched=True)
    offsets = (torch.arange(70) % 3).cumsum(0)
    a, w, offsets = kernels.move(normal(69, 128), w, offsets)
    check("fused", a, w, backend=kernels.backend, offsets=offsets)


@pytest.mark.parametrize("spec", ["mxfp8", "nvfp4", "gptq_int4"])
def test_nan_in_padding_and_beside_the_activations_is_not_read(kernels, spec):
    w = kernels.prepack(quantized(spec, varied(21, 203)))
    wanted = values(w, BF16)
    used = w.format.wrap(w.shape, **{name: torch.full_like(w.raw(name), 255) for name in w}).repack(w.format)
    for name in w:  # every bit that no value depends on is set
        w.raw(name).bitwise_or_(~used.raw(name))
    assert torch.equal(values(w, BF16), wanted)
    a = torch.full([5, 256], torch.nan, dtype=BF16)
    a[:, :203] = normal(5, 203)
    a, w = kernels.move(a, w)
    check("fused", a[:, :203], w, backend=kernels.backend)


SCALED = {
    "e8m0": "scale: e8m0 per 1x32  data: e2m1  decode = data * scale",
    "f16 by floats": "scale: f16 per 1x32  data: e2m3  decode = data * scale",
    "f16": "scale: f16 per 1x32  data: u4  decode = (data - 8) * scale",
    "a zero point": "scale: f16 per 1x32  zero: u4 per 1x32  data: u4  decode = (data - (zero + 1)) * scale",
    "bf16": "scale: bf16 per 1x32  data: i8  decode = data * scale",
    "e8m0 by integers": "scale: e8m0 per 1x32  data: i3  decode = data * scale",
}


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("text", SCALED.values(), ids=SCALED)
@pytest.mark.sampled(2)
def test_packed_decodes_are_exact_for_scales_of_every_size(nvidia, text, dtype):
    """Each row has one scale, so that one which is not finite spoils only its own results."""
    format, random = qdsl.parse(f"format f {{ {text} }}"), torch.Generator().manual_seed(0)
    rows = 65536 if nvidia.device == "cuda" else 512
    shaped = format.quantize(torch.zeros(rows, 32), **dict.fromkeys(format._tensors, 0.0))
    stored = {n: torch.randint(256, shaped.raw(n).shape, dtype=torch.uint8, generator=random) for n in shaped}
    codes = torch.arange(rows) * (65536 // rows + (rows < 65536))
    stored["scale"] = codes.to(torch.int16 if len(stored["scale"]) > rows else torch.uint8).view(torch.uint8)
    w = nvidia.prepack(format.wrap((rows, 32), **stored), when=dtype == BF16)
    wanted = values(w, dtype)
    (eye, w), finite = nvidia.move(torch.eye(32, dtype=dtype), w), wanted.isfinite().all(1)
    for batches in ([eye], eye.split(16)):  # low tiles may scale the sums
        found = torch.cat([qdsl.matmul(a, w, backend=nvidia.backend) for a in batches]).cpu().double().T
        assert finite.sum() > rows // 3 and torch.equal(found[finite], wanted[finite])
        assert not found[~finite].isfinite().all(1).any()


@pytest.mark.parametrize(
    ("a", "w", "how"),
    [
        ("ptpc_fp8", "ptpc_fp8", "e4m3 by e4m3"),
        ("fp8_per_tensor(element = e5m2)", "fp8_per_tensor", "e4m3 by e5m2"),
        ("fp8_per_group_tma", "fp8_block", "e4m3 by e4m3"),
        ("mxfp8", "mxfp8", "e4m3 by e4m3"),
        ("fp8_per_token", "gptq_int4", "e4m3 by e4m3"),
        ("fp8_per_group(block = 1x64)", "mxfp4", "e4m3 by e4m3"),
        ("int8_per_group", "int8_block", "i8 by i8"),
        ("int8_per_token", "gguf_q5_0", "i8 by i8"),
    ],
)
@pytest.mark.parametrize(
    "kernels", ["sim:sm_90", "sim:gfx1201", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.sampled(2)
def test_8_bit_activations(kernels, a, w, how):
    depth = 416 if w == "gguf_q5_0" else 403
    x, weights = quantized(a, varied(21, depth, seed=1)), quantized(w, varied(150, depth))
    x, weights, bias = kernels.move(x, kernels.prepack(weights, when=len(w) % 2), normal(150))
    assert how in qdsl.explain_matmul(x, weights, backend=kernels.backend).how
    check("fused", x, weights, bias, None, kernels.backend)
    columns = torch.arange(0, depth, 13)
    hot = load(a).quantize(torch.eye(depth)[columns], scale=1.0).to(kernels.device)
    found = qdsl.matmul(hot, weights, None, F32, kernels.backend)
    assert torch.equal(found.cpu().double(), values(weights, F32)[:, columns].T)


@pytest.mark.parametrize(
    ("backend", "a", "w", "how"),
    [
        ("sim:sm_80", "int8_per_token", "marlin_int8", "i8 by i8"),
        ("sim:sm_89", "ptpc_fp8", "awq_int4", "e4m3 by e4m3"),
        ("sim:gfx942", "ptpc_fp8_fnuz240", "symmetric_int", "e4m3fnuz by e4m3fnuz"),
        ("sim:gfx950", "int8_per_group", "int8_block", "i8 by i8"),
        ("sim:sm_80", "ptpc_fp8", "ptpc_fp8", None),
        ("sim:sm_90", "ptpc_fp8", "nf4", None),
        ("sim:sm_90", "ptpc_fp8", "nvfp4", None),
        ("sim:sm_90", "int8_per_token", "gptq_int8", None),
        ("sim:sm_90", "int8_per_token_azp", "int8_per_token", None),
    ],
)
def test_8_bit_tensor_cores_take_only_what_converts_exactly(backend, a, w, how):
    a, w = quantized(a, varied(9, 256, seed=1)), quantized(w, varied(64, 256))
    found = qdsl.explain_matmul(a, w, backend=backend).how
    assert how in found if how else "multiplies" not in found
    check("fused", a, w, backend=backend)


@pytest.mark.parametrize("spec", ["fp8_per_tensor", "fp8_per_group", "mxfp8"])
def test_8_bit_activations_that_were_quantized_in_groups(nvidia, spec):
    offsets = ends(5, 5, 40)
    a, w = (
        quantized(spec, varied(44, 256, seed=1), offsets=offsets),
        quantized(spec, varied(3, 40, 256), batched=True),
    )
    a, w, offsets = nvidia.move(a, w, offsets)
    assert "multiplies" in qdsl.explain_matmul(a, w, backend=nvidia.backend, offsets=offsets).how
    check("fused", a, w, backend=nvidia.backend, offsets=offsets)


def test_a_tile_may_span_two_blocks_of_rows(nvidia):
    w, offsets = quantized("fp8_block", varied(3, 400, 300), batched=True), ends(70, 70, 149)
    a, w, offsets = nvidia.move(quantized("fp8_per_group", varied(150, 300, seed=1)), w, offsets)
    check("fused", a, w, None, F32, nvidia.backend, offsets)


def test_trainings_grouped_hybrid_products_take_the_8_bit_tensor_cores():
    gpu, (x, w) = RecordingGpu(), (normal(40, 128), normal(3, 64, 128))
    hybrid, offsets = qdsl.nn.recipe("hybrid"), ends(5, 5, 40)
    for format, a, weights in ((hybrid.activations, x, w), (hybrid.gradients, normal(40, 64), w.mT)):
        operands = format.quantize(a, offsets=offsets), hybrid.weights.quantize(weights, batched=True)
        assert "multiplies e4m3" in qdsl.explain_matmul(*operands, backend=gpu.backend, offsets=offsets).how
    halves = [f.quantize_dual(x, offsets=offsets)[1] for f in (hybrid.gradients, hybrid.activations)]
    assert "multiplies e4m3" in qdsl.explain_matmul(*halves, backend=gpu.backend, offsets=offsets).how


def test_the_sums_are_scaled_only_where_the_bound_says_so(nvidia):
    a, w = nvidia.move(normal(4, 512), quantized("gptq_int4", varied(64, 512)))
    assert qdsl.explain_matmul(a, w, backend=nvidia.backend).decoded_to == F32
    assert qdsl.explain_matmul(load("nf4").quantize(a), w, backend=nvidia.backend).decoded_to == BF16
    check_one_hot(w, 7, BF16, nvidia.backend)


def test_batch_invariance_scales_the_sums_at_every_size_or_at_none(nvidia):
    a, w = nvidia.move(normal(260, 256), quantized("gptq_int4", varied(64, 256)))
    options = {"backend": nvidia.backend, "batch_invariant": True}
    assert [qdsl.explain_matmul(a[:m], w, **options).decoded_to for m in (1, 140, 260)] == [F32] * 3
    whole = check(None, a, w, None, F32, **options)
    assert torch.equal(qdsl.matmul(a[255:], w, None, F32, **options), whole[255:])


@pytest.mark.parametrize(("spec", "k"), [("gptq_int4", 2048), ("mxfp4", 200), (None, 512)])
@pytest.mark.sampled(2)
def test_batch_invariance(kernels, spec, k):
    w = quantized(spec, varied(48, k)) if spec else varied(48, k)
    a, w, bias = kernels.move(normal(70, k), w, normal(48))

    def product_of(rows):
        return qdsl.matmul(rows, w, bias, F32, kernels.backend, batch_invariant=True)

    whole = product_of(a)
    check(None, a, w, bias, F32, kernels.backend, batch_invariant=True)
    for rows in (slice(0, 1), slice(9, 30), slice(69, 70)):
        assert torch.equal(product_of(a[rows]), whole[rows])


def test_scaled_sums_are_batch_invariant_whether_a_tile_is_cut_or_whole(nvidia):
    x, w = varied(400, 8192, seed=1), quantized("int8_per_token", varied(16, 8192))
    a, first, w = nvidia.move(quantized("int8_per_token", x), quantized("int8_per_token", x[:1]), w)
    whole = check("fused", a, w, None, F32, nvidia.backend, batch_invariant=True)
    assert torch.equal(qdsl.matmul(first, w, None, F32, nvidia.backend, batch_invariant=True), whole[:1])


@pytest.mark.parametrize(
    ("backend", "spec", "rows"),
    [("sim:sm_90", "nf4", 768), ("sim:sm_80", "if4", 256), ("sim:gfx942", "if4", 128)],
)
def test_batch_invariance_of_tiles_that_keep_their_total_in_l2(backend, spec, rows):
    """These have no registers for it, and the lowest tiles do."""
    w, a = qdsl.prepack(quantized(spec, varied(48, 1024)), backend=backend), normal(rows, 1024)
    options = {"backend": backend, "batch_invariant": True}
    whole = check("fused", a, w, None, F32, **options)
    assert torch.equal(qdsl.matmul(a[-3:], w, None, F32, **options), whole[-3:])


@pytest.mark.parametrize("backend", [None, "sim:sm_90"])
def test_batch_invariance_of_experts(backend):
    a, w = normal(40, 1024), quantized("mxfp4", varied(3, 32, 1024), batched=True)
    whole = check(None, a, w, normal(3, 32), F32, backend, ends(10, 12, 39), batch_invariant=True)
    part = qdsl.matmul(a[9:13], w, normal(3, 32), F32, backend, offsets=ends(1, 3, 4), batch_invariant=True)
    assert torch.equal(part, whole[9:13]) and not whole[39].any()


def test_a_sum_over_the_batch_cannot_be_invariant():
    with pytest.raises(qdsl.QdslError, match="cannot be batch-invariant"):
        qdsl.matmul(normal(4, 8), normal(4, 8), offsets=ends(3, 8), batch_invariant=True)


@pytest.mark.parametrize(("spec", "shape"), [("gptq_int4", (4096, 4096)), ("nf4", (28672, 8192))])
def test_all_row_counts_take_at_most_eight_kernels(spec, shape):
    gpu, format = RecordingGpu(), load(spec)
    meta = format.quantize(torch.empty(shape, dtype=BF16, device="meta"))
    w = format.wrap(shape, **{name: torch.empty_like(t, device="cpu") for name, t in meta.items()})
    a = torch.empty(5000, shape[1], dtype=BF16)
    for rows in (*range(1, 300), *range(300, 5000, 97)):
        qdsl.matmul(a[:rows], w, backend=gpu.backend)
    assert 4 <= len({program.source.text for program in gpu.prepared}) <= 8
    assert len(gpu.prepared) <= 10 and [call.tokens for call in gpu.calls[:3]] == [1, 2, 3]


def test_a_simulator_takes_the_generated_kernel_for_anything():
    a, backend = normal(40, 96), Backend(simulated=simulated("sm_90"))
    for w in (normal(24, 96), normal(96, 24).T, quantized("aqlm_2x8", varied(24, 96))):
        check("fused", a, w, backend=backend)
    unbatched = quantized("mxfp4", varied(2, 24, 96))
    check("fused", a, unbatched, backend=backend, offsets=ends(7, 40))


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("spec", "activations", "n", "k"),
    [
        ("gptq_int4", None, 4096, 14336),
        ("symmetric_int", None, 28672, 1024),
        ("mxfp4", None, 2880, 2880),
        ("nf4", None, 28672, 1024),
        ("nvfp4", None, 4096, 4096),  # whose low tiles take mma.sync, and its high ones wgmma
        ("fp8_block", "fp8_per_group_tma", 7168, 2048),
    ],
)
def test_real_sizes(spec, activations, n, k, invariant):
    """Every kernel of a series, with all the GPU's multiprocessors joining pieces."""
    w, a = qdsl.prepack(quantized(spec, varied(n, k).cuda())), normal(4100, k).cuda()
    first_rows = []
    for m in (1, 16, 31, 64, 100, 256, 1500, 4100):
        x = load(activations).quantize(a[:m]) if activations else a[:m]
        choice = qdsl.explain_matmul(x, w, None, F32, batch_invariant=invariant)
        found, *again = (qdsl.matmul(x, w, None, F32, batch_invariant=invariant) for _ in range(8))
        left, right = (
            (each if isinstance(each, torch.Tensor) else each.dequantize(choice.decoded_to)).double()
            for each in (x, w)
        )
        assert ((found - left @ right.T).abs() <= choice.error * (left.abs() @ right.abs().T)).all(), m
        assert all(torch.equal(found, each) for each in again)
        first_rows.append(found[0])
    assert not invariant or all(torch.equal(row, first_rows[0]) for row in first_rows)


TILED_RANGES = """
layout tiles = (R r:64) (C c:128) -> C R r c
format f {
  columns[0:128] { a: i8 in tiles = x  decode = a }
  columns[128:384] { b: e4m3 in tiles = x  decode = b }
}"""


@pytest.mark.parametrize(
    ("spec", "k"), [("format f = deepseek_v4_kv", 512), (TILED_RANGES, 384)], ids=["rows", "tiles"]
)
def test_each_range_of_columns_is_read_only_in_its_own_stages(nvidia, spec, k):
    a, w = nvidia.move(normal(9, k), qdsl.parse(spec).quantize(varied(64, k)))
    check("fused", a, w, backend=nvidia.backend)
