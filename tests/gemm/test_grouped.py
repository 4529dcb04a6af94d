import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qdsl
from tests.support.devices import SimulatedGpu
from tests.support.operands import check, load, quantized, varied
from tests.support.tensors import normal

F32 = torch.float32


def ends(*values, device="cpu", dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(0, 3))
def test_any_sizes_of_groups(sizes, left_over):
    offsets, rows = torch.tensor(sizes).cumsum(0), sum(sizes) + left_over
    a, w = normal(rows, 5), normal(len(sizes), 3, 5, seed=1)
    check("tiles", a, w, normal(len(sizes), 3), offsets=offsets)
    check("tiles", a.T, normal(3, rows), None, F32, offsets=offsets)


def test_offsets_are_clamped_and_never_go_back():
    a, w = normal(9, 5), normal(4, 3, 5)
    assert torch.equal(*(qdsl.matmul(a, w, offsets=o) for o in (ends(-2, 5, 3, 99), ends(0, 5, 5, 9))))


def test_one_group_does_not_poison_another():
    a, w = normal(4, 6), normal(3, 6)
    a[:, 0] = torch.nan
    found = qdsl.matmul(a, w, offsets=ends(1, 1, 6))
    assert found[0].isnan().all() and found[1:].isfinite().all()


@pytest.mark.parametrize(
    ("backend", "spec"), [("sim:sm_90", "mxfp4"), ("sim:gfx950", "awq_int4"), ("sim:gfx1201", "nvfp4")]
)
def test_few_rows_an_expert_take_the_fused_kernel(backend, spec):
    w = quantized(spec, varied(4, 21, 203), batched=True)
    offsets = ends(3, 3, 40, 41, dtype=torch.int64)
    found = check("fused", normal(45, 203), w, normal(4, 21), backend=backend, offsets=offsets)
    assert not found[41:].any()


def test_the_paths_of_a_gpu(hopper):
    device, backend = hopper.device, hopper.backend
    w = quantized("mxfp4", varied(4, 48, 192), batched=True).to(device)
    a, bias, offsets = (
        normal(100, 192).to(device),
        normal(4, 48).to(device),
        ends(3, 3, 70, 97, device=device),
    )
    check("fused", a[:60], w, bias, backend=backend, offsets=ends(3, 3, 40, 57, device=device))
    check("fused", a, w, backend=backend, offsets=offsets)
    check("grouped", a, w.dequantize(), backend=backend, offsets=offsets)
    check("tiles", a, w.dequantize(), bias, backend=backend, offsets=offsets)
    check("tiles", a.float(), w, backend=backend, offsets=offsets)
    rows, cols = load("mxfp8").quantize_dual(a, offsets=offsets)
    other = load("mxfp8").quantize_dual(normal(100, 48, seed=3).to(device), offsets=offsets)[1]
    check("fused", rows, w, backend=backend, offsets=offsets)
    check("fused", other, cols, backend=backend, offsets=offsets)
    check("grouped", other.dequantize(), cols, backend=backend, offsets=offsets)
    check("tiles", other.dequantize(), cols, None, F32, backend, offsets)


def column_halves(specs, offsets, nans=()):
    """The halves of two matrices of 700 rows, of which some may be NaN."""
    rows = torch.tensor(nans, dtype=torch.int64)
    xs = (varied(700, size).index_fill(0, rows, torch.nan).to(offsets.device) for size in (45, 150))
    return [load(spec).quantize_dual(x, offsets=offsets)[1] for spec, x in zip(specs, xs, strict=True)]


def check_columns(kernels, *specs):
    offsets = ends(0, 3, 3, 259, 400, 690, device=kernels.device)
    a, w = column_halves(specs, offsets)
    clean = check("fused", a, w, None, F32, kernels.backend, offsets)
    poisoned = column_halves(specs, offsets, nans=[2, 695])
    found = qdsl.matmul(*poisoned, None, F32, kernels.backend, offsets=offsets)
    assert torch.equal(found[2:], clean[2:]) and not found[0].any()
    check("tiles", a, w, None, F32, kernels.backend, offsets + 1)


def test_groups_of_fp8_columns_take_the_fused_kernel(nvidia):
    check_columns(nvidia, "fp8_per_tensor(element = e5m2)", "fp8_per_tensor")


@pytest.mark.full
@pytest.mark.parametrize("specs", [("fp8_per_group", "fp8_per_token"), ("mxfp8", "fp8_block")], ids="-".join)
def test_groups_of_columns_may_have_blocks(nvidia, specs):
    check_columns(nvidia, *specs)


@pytest.mark.full
def test_groups_of_int8_columns_take_the_fused_kernel(kernels):
    check_columns(kernels, "int8_per_token", "int8_per_token")


@pytest.mark.full
def test_an_untried_gpu_checks_the_kernel_for_groups_of_columns():
    offsets, gpu = ends(100, 100, 690), SimulatedGpu("gfx950")
    check("fused", *column_halves(["int8_per_token"] * 2, offsets), None, F32, gpu.backend, offsets)
    assert sum(bool(program.multiplication) for program in gpu.prepared) == 5 + 1  # the probes, and the call


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "dtype"), [(24, torch.bfloat16), (200, torch.bfloat16), (200, F32)])
def test_a_graph_follows_the_offsets_on_the_device(rows, dtype):
    w = quantized("mxfp4", varied(3, 48, 192), batched=True).to("cuda")
    a, offsets = normal(rows, 192, dtype=dtype).cuda(), ends(1, 2, rows, device="cuda")
    qdsl.matmul(a, w, offsets=offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = qdsl.matmul(a, w, offsets=offsets)
    offsets.copy_(ends(7, 7, rows - 2))
    graph.replay()
    assert torch.equal(found, check(None, a, w, offsets=offsets))
