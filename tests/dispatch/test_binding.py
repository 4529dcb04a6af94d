"""What a plan passes and allocates, and how it treats the caller's own outputs."""

import pytest
import torch

import qdsl
from qdsl.model.calls import Strides
from tests.support.devices import RecordingGpu
from tests.support.tensors import as_bytes, bits, normal, stored

MXFP8, TMA = qdsl.load("mxfp8"), qdsl.load("fp8_per_group_tma")
NORMED = qdsl.load("add_rms_norm | fp8_per_token")


@pytest.fixture
def gpu():
    return RecordingGpu()


def test_a_warm_call_prepares_nothing_and_passes_numbers_by_value(gpu):
    fmt = qdsl.load("fp8_static")
    for scale in (1.0, 2.0):
        x = normal(4, 64)
        q = fmt.quantize(x, scale=scale, backend=gpu.backend)
    addresses = {name: tensor.data_ptr() for name, tensor in {"x": x, **q}.items()}
    assert (
        len(gpu.prepared) == 1
        and gpu.launched[-1].items() >= (addresses | {"scale.given": 0x40000000}).items()
    )


def test_views_are_described_and_not_copied(gpu):
    x = normal(70, 8)[1:65, 1:5].T
    MXFP8.quantize(x, backend=gpu.backend)
    (call,) = gpu.calls
    assert gpu.launched[0]["x"] == x.data_ptr()
    assert (call.strides, call.alignment) == ({"x": Strides(0, 1, 8)}, {"x": 2})


UNFOLDED = {
    "a slice of heads": lambda n: normal(n, 12, 128)[:, 4:11],
    "heads before tokens": lambda n: normal(2, n, 3, 128).transpose(1, 2),
    "the last tokens of each sequence": lambda n: normal(3, n + 2, 136)[:, 2:, 1:129],
    "a repeated sequence": lambda n: normal(n, 128).expand(3, n, 128),
    "two dimensions that fold, in a third": lambda n: normal(n, 5, 2, 128)[:, 1:4],
}


@pytest.mark.parametrize("view", UNFOLDED)
def test_leading_dimensions_that_do_not_fold_are_read_in_place_by_one_plan(view, gpu):
    for x in map(UNFOLDED[view], (5, 6, 9)):
        MXFP8.quantize(x, backend=gpu.backend)
        assert gpu.launched[-1]["x"] == x.data_ptr()
    assert len(gpu.prepared) == 1 and gpu.prepared[0].general_because is None


@pytest.mark.parametrize("backend", ["emulator", "sim:sm_90", "sim:gfx950+general"])
@pytest.mark.parametrize("view", UNFOLDED)
def test_they_give_the_bytes_of_a_copy(view, backend):
    for x in map(UNFOLDED[view], (5, 6)):
        given = {"residual": x.flip(-1).transpose(0, 1).contiguous().transpose(0, 1), "weight": normal(128)}
        copies = {name: value.contiguous() for name, value in given.items()}
        wanted = NORMED.quantize(x.contiguous(), **copies)
        assert stored(NORMED.quantize(x, backend=backend, **given)) == stored(wanted)


def test_a_call_allocates_only_its_outputs(gpu):
    x, fmt = normal(512, 1024), qdsl.load("fp8_per_tensor")
    q = fmt.quantize(x, backend=gpu.backend)
    with torch.profiler.profile(profile_memory=True) as profile:
        fmt.quantize(x, out={"data": q["data"]}, backend=gpu.backend)
    sizes = [event.self_cpu_memory_usage for event in profile.events() if event.self_cpu_memory_usage > 0]
    assert sizes == [4]


def test_out_reuses_all_buffers_or_some():
    x, old = normal(3, 256), TMA.quantize(normal(3, 256, seed=1))
    q = TMA.quantize(x, out=old)
    assert all(q[name] is old[name] for name in q) and stored(q) == stored(TMA.quantize(x))
    some = TMA.quantize(-x, out={"data": old["data"]})
    assert list(some) == list(q) and some["data"] is old["data"] and some["scale"] is not old["scale"]
    assert stored(some) == stored(TMA.quantize(-x))


@pytest.mark.parametrize("backend", [None, "sim:sm_90"])
def test_out_takes_bytes_at_any_address_and_writes_nothing_around_them(backend):
    x = normal(3, 256)
    expected = stored(TMA.quantize(x))
    arenas = {name: as_bytes(b"\x7f" * (len(data) + 2)) for name, data in expected.items()}
    TMA.quantize(x, out={name: arena[1:-1] for name, arena in arenas.items()}, backend=backend)
    assert {name: bytes(arena.tolist())[1:-1] for name, arena in arenas.items()} == expected
    assert all(arena[0] == arena[-1] == 0x7F for arena in arenas.values())


def test_an_out_whose_storage_ends_before_its_padding_is_not_overrun():
    x, scale = normal(3, 256), torch.empty_strided((3, 2), (1, 4))
    assert stored(TMA.quantize(x, out={"scale": scale})) == stored(TMA.quantize(x))
    assert scale.untyped_storage().nbytes() == 7 * 4


def test_an_out_with_other_strides_gets_the_same_values():
    x, scale, data = normal(3, 256), torch.empty(3, 2), torch.empty(768, 2, dtype=torch.uint8)[:, 0]
    q, expected = TMA.quantize(x, out={"scale": scale, "data": data}), TMA.quantize(x)
    assert torch.equal(scale, expected["scale"]) and bytes(data.tolist()) == expected.tobytes("data")
    assert stored(q) == stored(expected)


def test_padding_is_not_written_over_a_neighbour():
    x, column = normal(3, 128), torch.ones(4, 1)
    TMA.quantize(x, out={"scale": column[:3]})
    assert column.tolist() == [*TMA.quantize(x)["scale"].tolist(), [1]]


@pytest.mark.parametrize("backend", [None, "sim:sm_90", "sim:sm_90+general"])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_new_residual_may_overlap_the_old(backend, shift):
    x, weight, memory = normal(4, 64), normal(64, seed=1), normal(5, 64, seed=2)
    expected = stored(NORMED.quantize(x, residual=memory[:4], weight=weight))
    out = {"new_residual": memory[shift : shift + 4]}
    assert (
        stored(NORMED.quantize(x, residual=memory[:4], weight=weight, out=out, backend=backend)) == expected
    )


def test_only_the_very_same_memory_is_written_in_place(gpu):
    x, weight, square = normal(64, 64), normal(64), normal(64, 64)
    for residual in (square, square.T):
        NORMED.quantize(
            x, residual=residual, weight=weight, out={"new_residual": square}, backend=gpu.backend
        )
    assert [words["residual"] == words["new_residual"] for words in gpu.launched] == [True, False]


def test_dequantize_may_write_over_what_it_reads():
    memory = torch.zeros(2, 64)
    q = MXFP8.quantize(normal(2, 64), out={"data": memory.view(torch.uint8).flatten()[:128]})
    expected = bits(q.dequantize(torch.float32))
    assert bits(q.dequantize(out=memory, backend="sim:sm_90")) == expected


@pytest.mark.parametrize("strides", [(64, 1), (1, 4)], ids=["in place", "through a copy"])
def test_autograd_sees_a_write_through_out(strides):
    w, x = torch.ones(4, 64, requires_grad=True), normal(4, 64, dtype=torch.float32)
    for write in (
        lambda out: NORMED.quantize(x, residual=out, weight=1.0, out={"new_residual": out}),
        lambda out: MXFP8.quantize(x).dequantize(out=out),
    ):
        out = torch.empty_strided((4, 64), strides).normal_()
        loss = (w * out).sum()
        write(out)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_results_are_not_views():
    x, offsets = normal(2, 3, 256), torch.tensor([2, 6])
    halves = TMA.quantize(x), *MXFP8.quantize_dual(x.flatten(0, 1), offsets=offsets)
    results = [tensor for q in halves for tensor in (*dict(q).values(), q.dequantize(), q.values("scale"))]
    assert all(tensor._base is None for tensor in results)


@pytest.mark.parametrize("name", ["counts", "offsets"])
def test_int64_counts_and_offsets_are_clamped(name):
    x = normal(2, 3, 64) if name == "counts" else normal(3, 64)
    found, wanted = (MXFP8.quantize(x, **{name: torch.tensor(n)}) for n in ([2 - 2**32, 2**32 + 1], [0, 3]))
    assert stored(found) == stored(wanted) and bits(found.dequantize()) == bits(wanted.dequantize())
