import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qdsl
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
    check("grouped", other, cols, backend=backend, offsets=offsets)
    check("tiles", other, cols, None, F32, backend, offsets)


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
