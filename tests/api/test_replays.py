"""A repeated call skips the plans, and any call that differs from it does not."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import qdsl
from qdsl.api import replays
from qdsl.dispatch import eager
from tests.support.tensors import RecordingDevice, as_bytes, bits, normal, stored, use_as_gpu

TOKEN, STATIC, TMA = map(qdsl.load, ("fp8_per_token", "fp8_static", "fp8_per_group_tma"))
NORMED = qdsl.load("add_rms_norm | fp8_per_token")
NOISY = qdsl.parse("format noisy { input k per tensor  data: e4m3 round stochastic = x * k  decode = data }")


@pytest.fixture
def planned(monkeypatch):
    """Has an entry for each call that was not replayed."""
    calls, run = [], eager.run
    monkeypatch.setattr(eager, "run", lambda *arguments: calls.append(None) or run(*arguments))
    return calls


def described(result):
    if isinstance(result, tuple):
        return [described(half) for half in result]
    if isinstance(result, torch.Tensor):
        return bits(result), result.stride()
    tensors = [(name, tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in result.items()]
    grouping = [None if rows is None else rows.tolist() for rows in (result.counts, result.offsets)]
    return result.format, result.shape, result.dtype, result.batched, grouping, tensors, stored(result)


def afresh(call):
    eager.forget_plans()
    return described(call())


CALLS = {
    "plain": lambda x, n: TOKEN.quantize(x),
    "padded": lambda x, n: TMA.quantize(x[:3]),
    "out": lambda x, n: TOKEN.quantize(x, out=TOKEN.quantize(-x)),
    "padded out": lambda x, n: TMA.quantize(x[:3], out=TMA.quantize(-x[:3])),
    "out of another shape": lambda x, n: TOKEN.quantize(x.view(2, 2, -1), out=TOKEN.quantize(-x)),
    "some outs": lambda x, n: TOKEN.quantize(x, out={"scale": torch.empty(4, 1)}),
    "number": lambda x, n: STATIC.quantize(x, scale=n / 4),
    "seed": lambda x, n: NOISY.quantize(x, k=0.3, seed=-n),
    "parameter": lambda x, n: NORMED.quantize(x, residual=-x, weight=torch.nn.Parameter(x[0])),
    "offsets": lambda x, n: TOKEN.quantize(x, offsets=torch.tensor([n, 4], dtype=torch.int32)),
    "dual": lambda x, n: TOKEN.quantize_dual(x, colwise=STATIC, scale=(None, n / 4)),
    "dual out": lambda x, n: TOKEN.quantize_dual(x, out=TOKEN.quantize_dual(-x)),
    "dequantize": lambda x, n: TOKEN.quantize(x).dequantize(torch.float32),
    "dequantize out": lambda x, n: TOKEN.quantize(x).dequantize(out=torch.empty(4, 256)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_replay_gives_what_a_first_call_does(call, planned):
    call(normal(4, 256), 2)
    planned.clear()
    x = normal(4, 256, seed=1)
    replayed = described(call(x, 3))
    assert not planned and replayed == afresh(lambda: call(x, 3))


def test_a_replay_hands_back_an_out_whose_format_was_loaded_again():
    x, again = normal(4, 256), qdsl.load("fp8_per_token")
    q, pair = again.quantize(-x), again.quantize_dual(-x)
    TOKEN.quantize(x, out=q), TOKEN.quantize_dual(x, out=pair)
    found = TOKEN.quantize(x, out=q), *TOKEN.quantize_dual(x, out=pair)
    assert list(map(id, found)) == list(map(id, (q, *pair)))
    assert described(found) == described((TOKEN.quantize(x), *TOKEN.quantize_dual(x)))


CHANGES = {
    "shape": lambda x: x.view(32, 128),
    "strides": lambda x: x.T,
    "dtype": lambda x: x.half(),
    "sign": lambda x: x._neg_view(),
    "alignment": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(64, 64),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_x_that_differs_is_planned_for(change, planned):
    TOKEN.quantize(normal(64, 64))
    planned.clear()
    x = change(normal(64, 64))
    found = described(TOKEN.quantize(x))
    assert planned and found == afresh(lambda: TOKEN.quantize(x))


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


def test_one_object_in_two_places_says_nothing_of_two_objects(monkeypatch):
    gpu = use_as_gpu(monkeypatch, RecordingDevice())
    x, weight, (old, new) = normal(4, 64), normal(64), normal(2, 4, 64)
    for out in (old, old, new, old):
        NORMED.quantize(x, residual=old, weight=weight, out={"new_residual": out}, backend="gpu")
        assert [gpu.launched[-1][name] for name in ("residual", "new_residual")] == [
            old.data_ptr(),
            out.data_ptr(),
        ]
    for seed in (1, 2):
        NOISY.quantize(x, k=1, seed=seed, backend="gpu")
        assert {0x3F800000, seed} <= set(gpu.launched[-1].values())


class Watcher(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += (op,)
        return op(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore")
def test_modes_and_tracers_see_a_call_that_has_a_replay():
    x = normal(4, 64)
    TOKEN.quantize(x).dequantize()
    with Watcher() as watcher:
        TOKEN.quantize(x).dequantize()
    assert watcher.seen.count(torch.ops.qdsl.run.default) == 2
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert type(TOKEN.quantize(x)["data"]) is not torch.Tensor
    assert TOKEN.quantize(x.to("meta"))["data"].is_meta
    (replay,) = TOKEN._singles[x.numel()]
    arguments, found = (x, {}, None, None, False, None, None, None), []
    torch.jit.trace(lambda y: found.append(replay(*arguments)) or y + 1, x, check_trace=False)
    torch.vmap(lambda y: found.append(replay(*arguments)) or y)(x)
    assert found == [None, None] and replay(*arguments) is not None


def test_a_call_that_has_no_replay_is_seldom_transcribed(monkeypatch):
    use_as_gpu(monkeypatch, RecordingDevice())
    tries, transcribe = [], replays.transcribe
    monkeypatch.setattr(replays, "transcribe", lambda *parts: tries.append(None) or transcribe(*parts))
    for _ in range(100):
        TOKEN.quantize(normal(4, 64), offsets=torch.tensor([1, 4]), backend="gpu")  # converted to int32
    assert len(tries) == 7 and not TOKEN._singles


def test_threads_share_a_replay():
    xs = [normal(4, 64, seed=i) for i in range(32)]
    expected = [afresh(lambda x=x: TOKEN.quantize(x)) for x in xs]
    with ThreadPoolExecutor(4) as threads:
        assert [described(q) for q in threads.map(TOKEN.quantize, xs)] == expected


def test_replays_are_bounded_and_keep_no_tensor(monkeypatch):
    use_as_gpu(monkeypatch, RecordingDevice())
    memory = normal(64, 128)
    for step in range(64, 128):
        TOKEN.quantize(memory.as_strided((4, 64), (step, 1)), backend="gpu")
    assert len(TOKEN._singles[256]) == replays.MAX_ALIKE
    q = TOKEN.quantize(memory, out=TOKEN.quantize(memory, backend="gpu"), backend="gpu")
    references = weakref.ref(memory), weakref.ref(q["data"])
    del memory, q
    gc.collect()
    assert [reference() for reference in references] == [None, None]
