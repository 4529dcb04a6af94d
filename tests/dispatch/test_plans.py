"""One plan serves every call of a variant, whatever its rows, and no call that differs from them."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import qdsl
from qdsl.codegen.variant import classify
from qdsl.dispatch import plans
from qdsl.model import jobs
from qdsl.model.numbers import BF16
from tests.support.devices import RecordingGpu
from tests.support.tensors import as_bytes, bits, normal, stored

TOKEN, STATIC, TMA = map(qdsl.load, ("fp8_per_token", "fp8_static", "fp8_per_group_tma"))
NORMED = qdsl.load("add_rms_norm | fp8_per_token")
NOISY = qdsl.parse("format noisy { input k per tensor  data: e4m3 round stochastic = x * k  decode = data }")


_listeners = []
sys.addaudithook(lambda event, arguments: _listeners and _listeners[0].append(event))


@contextmanager
def audited():
    """The names of Python's audit events meanwhile. A new plan is a `compile`, and a file an `open`."""
    _listeners.append(events := [])
    try:
        yield events
    finally:
        _listeners.clear()


def described(result):
    if isinstance(result, tuple):
        return [described(half) for half in result]
    if isinstance(result, torch.Tensor):
        return bits(result), result.stride()
    tensors = [(name, tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in result.items()]
    grouping = [None if rows is None else rows.tolist() for rows in (result.counts, result.offsets)]
    return result.format, result.shape, result.dtype, result.batched, grouping, tensors, stored(result)


def afresh(call):
    plans.forget_plans()
    return described(call())


CALLS = {
    "plain": lambda x, n: TOKEN.quantize(x),
    "padded": lambda x, n: TMA.quantize(x),
    "out": lambda x, n: TOKEN.quantize(x, out=TOKEN.quantize(-x)),
    "padded out": lambda x, n: TMA.quantize(x, out=TMA.quantize(-x)),
    "out of another shape": lambda x, n: TOKEN.quantize(x.view(2, -1, 256), out=TOKEN.quantize(-x)),
    "some outs": lambda x, n: TOKEN.quantize(x, out={"scale": torch.empty(len(x), 1)}),
    "number": lambda x, n: STATIC.quantize(x, scale=n / 4),
    "seed": lambda x, n: NOISY.quantize(x, k=0.3, seed=-n),
    "parameter": lambda x, n: NORMED.quantize(x, residual=-x, weight=torch.nn.Parameter(x[0])),
    "offsets": lambda x, n: TOKEN.quantize(x, offsets=torch.tensor([n, 5])),
    "transposed": lambda x, n: TOKEN.quantize(x.T.contiguous().T),
    "batch": lambda x, n: TMA.quantize(x.view(2, -1, 256), batched=True),
    "gaps": lambda x, n: TOKEN.quantize(x.view(-1, 2, 256).transpose(0, 1)),
    "converted": lambda x, n: STATIC.quantize(x, scale=torch.tensor(n, dtype=torch.float64)),
    "scattered out": lambda x, n: TOKEN.quantize(x, out={"scale": torch.empty(len(x), 2)[:, :1]}),
    "matmul": lambda x, n: qdsl.matmul(TOKEN.quantize(x), TMA.quantize(normal(8, 256)), backend="sim:sm_90"),
    "dual": lambda x, n: TOKEN.quantize_dual(x, colwise=STATIC, scale=(None, n / 4)),
    "dual out": lambda x, n: TOKEN.quantize_dual(x, out=TOKEN.quantize_dual(-x)),
    "dequantize": lambda x, n: TOKEN.quantize(x).dequantize(torch.float32),
    "dequantize out": lambda x, n: TOKEN.quantize(x).dequantize(out=torch.empty(x.shape)),
    "rows": lambda x, n: TMA.quantize(x, rows=torch.arange(n, 4 * n)),
    "dequantize rows": lambda x, n: TOKEN.quantize(x).dequantize(rows=torch.arange(n, 4 * n)),
    "write": lambda x, n: (q := TOKEN.quantize(x)).write(torch.arange(n, 3 * n), -x[: 2 * n]) or q,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_plan_gives_other_rows_what_a_first_call_does(call):
    call(normal(10, 256), 2)
    x = normal(14, 256, seed=1)
    with audited() as events:
        found = call(x, 3)
    assert "compile" not in events and described(found) == afresh(lambda: call(x, 3))


@pytest.mark.parametrize("spec", ["fp8_per_token", "fp8_per_tensor", "fp8_per_group_tma", "nvfp4_swizzled"])
def test_ten_thousand_row_counts_make_a_plan_for_each_variant_and_open_no_file(spec):
    fmt, gpu, x = qdsl.load(spec), RecordingGpu(), torch.empty(10_001, 512, dtype=torch.bfloat16)
    for rows in 3, len(x):
        fmt.quantize(x[:rows], backend=gpu.backend)
    with audited() as events:
        for rows in range(2, len(x) + 1):
            fmt.quantize(x[:rows], backend=gpu.backend)
    job = jobs.quantize(fmt.definition.recipe(BF16), dict.fromkeys(fmt.definition.recipe(BF16).defaults))
    assert [call.rows for call in gpu.calls[2:]] == list(range(2, len(x) + 1))
    assert len(gpu.prepared) == len({classify(job, call) for call in gpu.calls}) == 2
    assert not {"open", "compile"} & set(events)


def test_so_do_dequantize_and_matmul():
    gpu, x = RecordingGpu(), torch.empty(10_000, 256, dtype=torch.bfloat16)
    experts = TOKEN.quantize(normal(625, 1, 256), batched=True)
    offsets = torch.zeros(625, dtype=torch.int32)
    for rows in range(2, len(x) + 1):
        TOKEN.quantize(x[:rows], backend=gpu.backend).dequantize(backend=gpu.backend)
        qdsl.matmul(x[:rows], experts, backend=gpu.backend, offsets=offsets)
    products = sum(program.multiplication is not None for program in gpu.prepared)
    assert len(gpu.prepared) - products == 2 * 2  # each has a variant for few rows
    assert 1 <= products <= 8  # one for each height of a tile


CHANGES = {
    "shape": lambda x: x.view(32, 128),
    "strides": lambda x: x.T,
    "dtype": lambda x: x.half(),
    "sign": lambda x: x._neg_view(),
    "alignment": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(64, 64),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_x_that_differs_is_planned_for(change):
    TOKEN.quantize(normal(64, 64))
    x = change(normal(64, 64))
    assert described(TOKEN.quantize(x)) == afresh(lambda: TOKEN.quantize(x))


def test_a_result_has_the_shape_and_dtype_of_x_whatever_out_had():
    x = normal(6, 64)
    outs = TOKEN.quantize(-x), TOKEN.quantize(-x.view(2, 3, 64), batched=True), TOKEN.quantize(-x.float())
    for out, own in [*product(outs[::2], (x, x.half(), x.view(3, 2, 64))), (outs[1], x.view(2, 3, 64))] * 2:
        found = TOKEN.quantize(own, out=out)
        assert (found.shape, found.dtype, found.batched) == (own.shape, own.dtype, False)
        assert stored(found) == stored(out) == stored(TOKEN.quantize(own))


def test_other_arguments_are_still_refused():
    x = normal(4, 64)
    q = TOKEN.quantize(x)
    TOKEN.quantize(x, out=q), TOKEN.quantize(x, out={"data": q["data"]})
    for wrong in ({"out": STATIC.quantize(x, scale=1.0)}, {"out": {"date": x}}, {"k": 1}, {"backend": "?"}):
        with pytest.raises(qdsl.QdslError):
            TOKEN.quantize(x, **wrong)
    q["data"].resize_(2, 64)
    with pytest.raises(qdsl.QdslError, match="'data' must be"):
        TOKEN.quantize(x, out=q)


def test_an_out_that_comes_to_overlap_or_to_lack_its_padding_is_noticed():
    x = normal(3, 256)
    expected = stored(TMA.quantize(x))
    TMA.quantize(x, out={"scale": TMA.quantize(x)["scale"]})
    arena = as_bytes(b"\x7f" * 32)
    short = torch.frombuffer(arena.numpy()[:28], dtype=torch.float32).as_strided((3, 2), (1, 4))
    assert stored(TMA.quantize(x, out={"scale": short})) == expected and arena[28:].tolist() == [0x7F] * 4

    data = torch.empty(768, dtype=torch.uint8)
    TMA.quantize(x, out={"data": data, "scale": torch.empty(32, dtype=torch.uint8)})
    with pytest.raises(qdsl.QdslError, match="overlap"):
        TMA.quantize(x, out={"data": data, "scale": data[-32:]})


def test_one_object_in_two_places_says_nothing_of_two_objects():
    gpu = RecordingGpu()
    x, weight, (old, new) = normal(4, 64), normal(64), normal(2, 4, 64)
    for out in (old, old, new, old):
        NORMED.quantize(x, residual=old, weight=weight, out={"new_residual": out}, backend=gpu.backend)
        assert [gpu.launched[-1][name] for name in ("residual", "new_residual")] == [
            old.data_ptr(),
            out.data_ptr(),
        ]
    for seed in (1, 2):
        NOISY.quantize(x, k=1, seed=seed, backend=gpu.backend)
        assert {0x3F800000, seed} <= set(gpu.launched[-1].values())


class Watcher(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += (op,)
        return op(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore")
def test_modes_and_tracers_see_a_call_that_has_a_plan():
    x = normal(4, 64)
    TOKEN.quantize(x).dequantize()
    with Watcher() as watcher:
        TOKEN.quantize(x).dequantize()
    assert watcher.seen.count(torch.ops.qdsl.run.default) == 2
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert type(TOKEN.quantize(x)["data"]) is not torch.Tensor
    assert TOKEN.quantize(x.to("meta"))["data"].is_meta
    traced = torch.jit.trace(lambda y: TOKEN.quantize(y)["scale"], x, check_trace=False)
    assert bits(traced(2 * x)) == bits(TOKEN.quantize(2 * x)["scale"])


def test_threads_share_a_plan():
    xs = [normal(4, 64, seed=i) for i in range(32)]
    expected = [afresh(lambda x=x: TOKEN.quantize(x)) for x in xs]
    with ThreadPoolExecutor(4) as threads:
        assert [described(q) for q in threads.map(TOKEN.quantize, xs)] == expected


def test_plans_are_bounded_and_keep_no_tensor():
    gpu, memory = RecordingGpu(), normal(64, 128)
    for step in (*range(64, 65 + plans.MAX_VARIANTS), 65, 64):
        TOKEN.quantize(memory.as_strided((4, 64), (step, 1)), backend=gpu.backend)
    assert len(gpu.prepared) == plans.MAX_VARIANTS + 2
    q = TOKEN.quantize(memory, out=TOKEN.quantize(memory, backend=gpu.backend), backend=gpu.backend)
    references = weakref.ref(memory), weakref.ref(q["data"])
    del memory, q
    gc.collect()
    assert [reference() for reference in references] == [None, None]
