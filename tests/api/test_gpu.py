"""What only a GPU shows: streams, graphs, launch limits and the allocator."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

import qdsl
from qdsl.dispatch import plans
from qdsl.dispatch.backends import Backend, gpu_of
from qdsl.runtime.gpu.graphs import PATIENCE
from tests.support.tensors import bits, normal, stored

pytestmark = pytest.mark.gpu

MXFP8, TMA = qdsl.load("mxfp8"), qdsl.load("fp8_per_group_tma")
NOISY = qdsl.load("mx(mode = stochastic)")


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


@pytest.mark.parametrize("backend", [None, "gpu+portable", "gpu+general", "emulator"])
@pytest.mark.parametrize("spec", ["mxfp4_swizzled", "fp8_per_group_ue8m0", "nvfp4", "gguf_q4_0"])
def test_results_stay_on_the_gpu_and_equal_the_emulators(spec, backend):
    x, fmt = normal(130, 640), qdsl.load(spec)
    q, expected = fmt.quantize(x.cuda(), backend=backend), fmt.quantize(x)
    assert q.device.type == "cuda" and stored(q) == stored(q.to("cpu")) == stored(expected)
    assert bits(expected.to("cuda").dequantize(backend=backend)) == bits(expected.dequantize())


def test_groups_are_read_on_the_device_without_waiting():
    x, fmt = normal(4, 40, 64), qdsl.load("nvfp4_swizzled")
    for name, rows in {"counts": [1, 0, 40, 17], "offsets": [3, 3, 140, 160]}.items():
        rows = torch.tensor(rows, dtype=torch.int32)
        on_gpu = x.cuda(), rows.cuda()
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = fmt.quantize_dual(on_gpu[0], **{name: on_gpu[1]})
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for half, expected in zip(found, fmt.quantize_dual(x, **{name: rows}), strict=True):
            assert stored(half) == stored(expected) and bits(half.dequantize()) == bits(expected.dequantize())


@pytest.mark.parametrize("target", ["marlin_int4", "marlin_int4_zero_point"])
def test_gptq_repacks_to_marlin(target):
    q, other = qdsl.load("gptq_int4").quantize(normal(128, 512)), qdsl.load(target)
    assert stored(q.to("cuda").repack(other)) == stored(q.repack(other))


def test_the_residual_is_written_in_place_and_nothing_is_allocated():
    fmt, given = (
        qdsl.load("add_rms_norm | fp8_per_token"),
        {"residual": normal(9, 4096), "weight": normal(4096)},
    )
    x = normal(9, 4096, seed=1)
    expected = fmt.quantize(x, **given)
    x, given = x.cuda(), {name: value.cuda() for name, value in given.items()}
    out = dict(fmt.quantize(x, **given)) | {"new_residual": given["residual"]}
    before = allocations()
    q = fmt.quantize(x, out=out, **given)
    assert allocations() == before and stored(q) == stored(expected)


@pytest.mark.parametrize("fmt", [MXFP8, TMA], ids=repr)
def test_a_call_allocates_only_its_outputs(fmt):
    x = normal(130, 1024).cuda()
    fmt.quantize(x, scale=1.0), fmt.quantize(x)
    before = allocations()
    fmt.quantize(x, scale=1.0), fmt.quantize(x)
    assert allocations() - before == 4


def test_a_repeated_call_allocates_no_scratch_memory_on_any_stream():
    fmt, x = qdsl.load("fp8_per_tensor"), normal(16, 4096).cuda()
    q = fmt.quantize(x)
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(PATIENCE):
                fmt.quantize(x, out=q)
            before = allocations()
            fmt.quantize(x, out=q)
        assert allocations() == before


def test_repeated_calls_on_two_streams_and_threads_keep_their_scratch_apart():
    formats = qdsl.load("fp8_per_tensor"), qdsl.load("nvfp4")
    xs, streams = [normal(256, 4096, seed=i) * (i + 1) for i in range(4)], [torch.cuda.Stream() for _ in "ab"]

    def repeat(x, stream):
        with torch.cuda.stream(stream):
            x = x.cuda()
            torch.cuda._sleep(500_000_000)  # so that the streams' queues fill, and then run side by side
            found = [[fmt.quantize(x) for fmt in formats] for _ in range(4 * PATIENCE)]
            return {tuple(tuple(stored(q).items()) for q in pair) for pair in found}

    expected = [{tuple(tuple(stored(fmt.quantize(x)).items()) for fmt in formats)} for x in xs]
    repeat(xs[0], streams[0])
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(repeat, xs, 2 * streams)) == expected


def test_a_side_stream_sees_what_was_written_on_it():
    x, new = torch.zeros(64, 256, device="cuda"), normal(64, 256, dtype=torch.float32).cuda()
    MXFP8.quantize(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        q = MXFP8.quantize(x.copy_(new))
    torch.cuda.synchronize()
    assert stored(q) == stored(MXFP8.quantize(new.cpu()))


@pytest.mark.parametrize("fmt", [NOISY, qdsl.load("nvfp4")], ids=repr)
def test_a_replay_sees_new_input_and_a_new_seed(fmt):
    x, seed = torch.zeros(64, 256, dtype=torch.bfloat16, device="cuda"), torch.tensor(0, device="cuda")
    fmt.quantize(x, seed=seed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = fmt.quantize(x, seed=seed)
    for step in (1, 2):
        x.copy_(normal(64, 256, seed=step))
        seed.fill_(step)
        graph.replay()
        assert stored(q) == stored(fmt.quantize(x.cpu(), seed=step))


@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_repeated_calls_of_two_launches_keep_their_own_tensors_and_never_wait(on_a_side_stream):
    fmt, xs = qdsl.load("fp8_per_tensor"), [normal(5 + 9 * i, 384, seed=i) for i in range(4 * PATIENCE)]
    stream = torch.cuda.Stream() if on_a_side_stream else torch.cuda.default_stream()
    on_gpu, graph = [x.cuda() for x in xs], torch.cuda.CUDAGraph()
    plans.forget_plans()
    with torch.cuda.stream(stream):
        fmt.quantize(on_gpu[0])
        torch.cuda._sleep(2_000_000_000)
        found = [fmt.quantize(x) for x in on_gpu]
    assert not stream.query()
    with torch.cuda.graph(graph, stream=stream if on_a_side_stream else None):
        captured = fmt.quantize(on_gpu[1])
        plans.forget_plans()  # which must not harm the capture
    graph.replay()
    assert list(map(stored, [*found, captured])) == [stored(fmt.quantize(x)) for x in [*xs, xs[1]]]


FIRST_CALL = """
import torch, qdsl
fmt, x, graph = qdsl.load("nvfp4"), torch.zeros(64, 256, device="cuda"), torch.cuda.CUDAGraph()
try:
    with torch.cuda.graph(graph):
        q = fmt.quantize(x)
except qdsl.QdslError as error:
    assert "warm up" in str(error) and not qdsl.dispatch.backends.gpu_of(x.device).target.run_on_hardware
else:
    x.normal_()
    graph.replay()
    assert all(q.tobytes(name) == fmt.quantize(x.cpu()).tobytes(name) for name in q)
"""


def test_a_process_may_make_its_first_call_inside_a_capture(tmp_path, monkeypatch):
    monkeypatch.setenv("QDSL_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", FIRST_CALL], check=True)


@pytest.mark.parametrize("shape", [(131_073, 32_768), (65_536 * 128 + 1, 32)], ids=["offsets", "row tiles"])
def test_the_last_rows_are_right_past_32_bit_limits(shape):
    if torch.cuda.mem_get_info()[0] < 6 * shape[0] * shape[1]:
        pytest.skip("needs more GPU memory")
    x, tail = torch.zeros(shape, dtype=torch.bfloat16, device="cuda"), normal(2, shape[1])
    x[-2:] = tail.cuda()
    q, expected = MXFP8.quantize(x), MXFP8.quantize(tail)
    assert all(bits(q[name][-2:]) == bits(expected[name]) for name in q)
    assert bits(q.dequantize(out=x)[-2:]) == bits(expected.dequantize())


class Untried:
    """This GPU, as if qdsl had never run on its kind."""

    def __init__(self):
        gpu = gpu_of(torch.device("cuda"))
        self.target, self.prepare = replace(gpu.target, run_on_hardware=False), gpu.prepare


@pytest.mark.filterwarnings("error")
def test_the_first_use_check_passes_on_this_gpu():
    x, fmt, backend = normal(130, 256), qdsl.load("nvfp4_swizzled"), Backend(on_gpu=True, device=Untried())
    q = fmt.quantize(x.cuda(), backend=backend)
    assert bits(q.dequantize(backend=backend)) == bits(fmt.quantize(x).dequantize())
    assert bits(qdsl.matmul(x[:3].cuda(), q, backend=backend)) == bits(qdsl.matmul(x[:3].cuda(), q))


def test_the_tensors_gpu_is_used_and_the_current_one_is_kept():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = normal(4, 128)
    assert stored(MXFP8.quantize(x.to("cuda:1"))) == stored(MXFP8.quantize(x))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("rows", [1, 64, 4096])
def test_a_chain_of_kernels_that_start_early_sees_each_result_and_overwrites_none(rows, captured):
    """Each call reads what the one before wrote, and overwrites what that one read."""
    formats = [qdsl.load(name) for name in ("fp8_per_tensor", "mxfp4", "int8_per_token", "nvfp4")]
    start = normal(rows, 4096).cuda()
    x, outs = start.clone(), [fmt.quantize(start) for fmt in formats]

    def chain(pause):
        x.copy_(start)
        for fmt, out in 5 * list(zip(formats, outs, strict=True)):
            for step in (partial(fmt.quantize, x, out=out), partial(out.dequantize, out=x)):
                step()
                pause()
            x.add_(start)

    chain(torch.cuda.synchronize)
    expected, run = x.clone(), partial(chain, lambda: None)
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay
    for _ in range(20):
        run()
        assert torch.equal(x, expected)
