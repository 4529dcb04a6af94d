"""What `matmul` takes and refuses, and how it behaves under torch's transforms and settings."""

import gc
import weakref

import pytest
import torch
from torch.nn import functional

import qdsl
from tests.support.devices import SimulatedGpu
from tests.support.operands import check, load, quantized, values, varied
from tests.support.tensors import normal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def w():
    return quantized("mxfp4", varied(24, 96))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_each_operand_may_be_plain_or_quantized(w, dtype, device):
    x, w = normal(2, 10, 96, dtype=dtype).to(device), w.to(device)
    for a in (x, load("nvfp4").quantize(x), load("nvfp4").quantize(x, batched=True)):
        for weights in (w, w.dequantize(dtype)):
            path = "fused" if device == "cuda" and weights is w and dtype != F32 else "decoded"
            assert check(path, a, weights).dtype == dtype
            check(path, a, weights, normal(24).to(device), F32)


@pytest.mark.parametrize("backend", [None, "sim:sm_90"])
def test_any_shape_and_strides(w, backend):
    x = normal(96, 97)
    for a in (
        x[0, :96],
        x[:3, 1:],
        x[:, :3].T,
        x[:1, :96].expand(3, 96),
        x[:4, :96].view(2, 2, 96),
        x[:0, 1:],
    ):
        check(None, a, w, x[:24, 5], backend=backend)
    check("decoded", normal(3, 0), quantized("mxfp4", normal(5, 0)), normal(5), backend=backend)
    check("decoded", normal(3, 32), quantized("mxfp4", normal(0, 32)), backend=backend)


def test_the_fused_kernel_takes_quantized_rows_stages_and_hidden_padding():
    a = quantized("ptpc_fp8", normal(3, 256))
    check("fused", a, quantized("silu_mul | mxfp8", normal(7, 512)), None, F32, "sim:gfx950")
    w = quantized("fp8_per_group_tma", varied(7, 256))
    check("fused", a, torch.utils._pytree.tree_map(torch.clone, w), backend="sim:sm_90")


def test_a_choice_says_what_and_why(w):
    gpu = SimulatedGpu("gfx942").backend
    assert str(qdsl.explain_matmul(normal(129, 96), w, backend=gpu)).splitlines() == [
        "decoded: dequantize, then torch's matmul",
        "  not scaled: 'a' is plain",
        "  not int8: 'a' is plain",
        "  not fused: 'a' has 129 rows, and with this format on this GPU it takes 128",
    ]
    assert qdsl.explain_matmul(normal(128, 96), w, backend=gpu).path == "fused"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": [1.0]}, "'a' must be a tensor or a Quantized, and not a list"),
        ({"w": None}, "'w' must be a tensor or a Quantized"),
        ({"a": normal(2, 64)}, r"equal last dimensions, but 'a' is \[2, 64\] and 'w' is \[24, 96\]"),
        ({"a": torch.tensor(1.0)}, "equal last dimensions"),
        ({"a": normal(2, 96).double()}, "'a' must be bfloat16, float16 or float32"),
        ({"a": normal(2, 96).to_sparse()}, "must be a dense tensor"),
        ({"a": normal(2, 96).to("meta")}, "'w' is on cpu, but 'a' is on meta"),
        ({"w": normal(24, 96).half()}, "plain operands must have one dtype"),
        ({"w": normal(2, 24, 96)}, "a stack of experts needs offsets="),
        ({"bias": 1.0}, "'bias' must be a tensor"),
        ({"bias": normal(23)}, r"'bias' must be \[24\]"),
        ({"out_dtype": torch.int8}, "out_dtype must be bfloat16"),
        ({"backend": "cublas"}, "unknown backend"),
        ({"backend": "gpu"}, "kernels run on CUDA and ROCm GPUs"),
        ({"offsets": torch.ones(2)}, "'offsets' must be an int32 or int64 vector"),
        ({"offsets": torch.tensor([1]), "w": normal(2, 24, 96)}, "1 values, for the 2 matrices"),
        ({"offsets": torch.tensor([1]), "bias": normal(24)}, "takes no 'bias'"),
    ],
)
def test_operands_that_do_not_fit(w, changes, message):
    with pytest.raises(qdsl.QdslError, match=message):
        qdsl.matmul(**{"a": normal(2, 96), "w": w} | changes)


@pytest.mark.parametrize("device", DEVICES)
def test_settings_that_trade_precision_are_neither_obeyed_nor_changed(device):
    a, w = (normal(n, 2048, dtype=F32, seed=n).to(device) for n in (64, 2048))
    hot = torch.eye(2048, device=device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, BF16):
            assert torch.equal(qdsl.matmul(hot[:64], w), w.T[:64])
            assert check("decoded", a.half(), w.half()).dtype == F16
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    finally:
        torch.set_float32_matmul_precision("highest")


def test_gradients_reach_the_plain_operands(w):
    x, plain, bias = (normal(*s, dtype=F32).requires_grad_() for s in ((2, 3, 96), (24, 96), (24,)))
    q, above = load("mxfp8").quantize(x), normal(2, 3, 24, dtype=F32, seed=1)
    for operands, decoded, leaves in (
        ((x, w), (x, values(w, F32).float()), (x, bias)),
        ((q, plain), (q.dequantize(), plain), (plain, bias)),
    ):
        found = torch.autograd.grad(qdsl.matmul(*operands, bias), leaves, above)
        torch.testing.assert_close(
            found, torch.autograd.grad(functional.linear(*decoded, bias), leaves, above)
        )


def test_gradients_of_experts():
    leaves = x, w, bias = [normal(*s, dtype=F32).requires_grad_() for s in ((7, 5), (2, 3, 5), (2, 3))]
    found = qdsl.matmul(x, w, bias, offsets=torch.tensor([2, 7])).square().sum()
    wanted = torch.cat([x[:2] @ w[0].T + bias[0], x[2:] @ w[1].T + bias[1]]).square().sum()
    torch.testing.assert_close(torch.autograd.grad(found, leaves), torch.autograd.grad(wanted, leaves))


def test_one_compiled_graph_serves_both_paths(w):
    def layer(x):
        return qdsl.matmul(format.quantize(x), w, backend="sim:sm_90") + 1

    format, graphs = load("mxfp8"), []
    compiled = torch.compile(layer, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True)
    for rows in (5, 40):
        assert torch.equal(compiled(normal(rows, 96)), layer(normal(rows, 96)))
    assert len(graphs) == 1


def test_meta_operands_give_a_meta_result(w):
    found = qdsl.matmul(normal(2, 5, 96).to("meta"), w.to("meta"), out_dtype=F32)
    assert (found.shape, found.dtype, found.is_meta) == ((2, 5, 24), F32, True)


@pytest.mark.parametrize(
    ("spec", "rows"), [("ptpc_fp8", 20), ("int8_per_token", 20), ("nf4", 2), ("nf4", 20)]
)
@pytest.mark.sampled(2)
def test_a_plan_keeps_no_operand_alive(simulated, spec, rows):
    gpu = simulated("sm_90")
    a, w = quantized(spec, normal(rows, 64)), quantized(spec, normal(16, 64))
    qdsl.matmul(a, w, backend=gpu)
    references = [weakref.ref(q["data"]) for q in (a, w)]
    del a, w
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_an_untried_gpu_checks_the_kernel_first(w):
    gpu = SimulatedGpu("gfx950")
    check("fused", normal(3, 96), w, normal(24), backend=gpu.backend)
    experts = quantized("mxfp4", varied(2, 24, 96), batched=True)
    check("fused", normal(3, 96), experts, backend=gpu.backend, offsets=torch.tensor([0, 2]))
    assert gpu.runs == 2 * (5 + 2)


def test_a_wrong_kernel_gives_way_to_the_portable_one(w):
    gpu = SimulatedGpu("gfx950", lambda program: program.source.target.native, "out")
    with pytest.warns(RuntimeWarning, match="portable form is used"):
        check("fused", normal(3, 96), w, backend=gpu.backend)


class Idle(SimulatedGpu):
    def _run(self, program, call, arrays):
        arrays["out"][:] = 0


def test_the_callers_zero_weights_do_not_pass_a_kernel_that_writes_zeros():
    zeros = quantized("mxfp4", torch.zeros(24, 96))
    with pytest.raises(qdsl.QdslError, match="and so does its portable form"):
        qdsl.matmul(normal(3, 96), zeros, backend=Idle("gfx950").backend)


@pytest.mark.parametrize("spec", ["nf4", "gptq_int4", "gguf_q4_k", "aqlm_2x8", "mxfp8(element = e5m2)"])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_sound_kernels_pass_the_check(spec, dtype):
    a, w = normal(2, 256, dtype=dtype), quantized(spec, varied(32, 256))
    check("fused", a, w, normal(32), backend=SimulatedGpu("sm_80").backend)


def test_a_choice_says_when_the_scalar_kernel_runs(w):
    picked = qdsl.parse("format f { data: i8 = x  decode = pick(data, 0, 1x24) * data }").quantize(
        varied(24, 96)
    )
    for x, weights in (normal(2, 96), picked), (normal(2, 96, dtype=F32), w):
        assert "scalar kernel" in qdsl.explain_matmul(x, weights, backend="sim:sm_90").how
    assert "scalar" not in qdsl.explain_matmul(normal(2, 96), w, backend="sim:sm_90").how


@pytest.mark.parametrize("backend", [None, "sim:sm_90"])
def test_results_are_not_views(w, backend):
    experts, ends = quantized("mxfp4", varied(2, 24, 96), batched=True), torch.tensor([1, 3])
    assert qdsl.matmul(normal(2, 3, 96), w, backend=backend)._base is None
    assert qdsl.matmul(normal(3, 96), experts, backend=backend, offsets=ends)._base is None


@pytest.mark.parametrize("backend", [None, "sim:sm_90"])
def test_int64_offsets_are_clamped(backend):
    x, experts = normal(3, 96), quantized("mxfp4", varied(2, 24, 96), batched=True)
    found, wanted = (
        qdsl.matmul(x, experts, backend=backend, offsets=torch.tensor(ends))
        for ends in ([2 - 2**32, 2**32 + 1], [0, 3])
    )
    assert torch.equal(found, wanted) and wanted.any()


@pytest.mark.gpu
def test_gpu_tensors_may_ask_for_the_emulator_or_a_simulator(w):
    assert check("decoded", normal(3, 96).cuda(), w.to("cuda"), backend="emulator").is_cuda
    assert check("fused", normal(3, 96).cuda(), w.to("cuda"), backend="sim:sm_90").is_cuda
