"""Launches, on a stand-in for each vendor's driver and on the GPU."""

import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qdsl
from qdsl.codegen.program import Address
from qdsl.codegen.targets import TARGETS
from qdsl.dispatch.backends import Backend
from qdsl.errors import QdslError
from qdsl.runtime.compile.compilers import compile_source
from qdsl.runtime.gpu import hardware
from qdsl.runtime.gpu.devices import Buffer
from qdsl.runtime.gpu.driver import Cuda, Hip, Kernel, Signature
from tests.support.machines import ADD, ADDRESS, STREAMS, Machine
from tests.support.toys import CALL, gpu, launch, need_compiler, program, source


@pytest.fixture(params=[(Cuda, "sm_90"), (Hip, "gfx942")], ids=["cuda", "hip"])
def machine(request, library, capfd):
    vendor, target = request.param
    need_compiler(target)
    return Machine(vendor(ctypes.CDLL(str(library))), target, capfd)


def test_the_driver_gets_each_launch_in_order_with_64_bit_arguments(machine):
    first = launch(
        "add", "out", Address("x", 2**33), 2**64 - 1, workgroups=(2**22 - 1, 65535, 3), threads=1024
    )
    run = machine.prepare(0, first, launch("other", 7, "x", Address("out", 16)), names=("x", "unused", "out"))
    run(ADDRESS, 0, ADDRESS + 64)
    assert machine.log() == [
        ("load", 0),
        ("add", 0, STREAMS, 2**22 - 1, 65535, 3, 1024, ADDRESS + 64, ADDRESS + 2**33, 2**64 - 1),
        ("other", 0, STREAMS, 1, 1, 1, 64, 7, ADDRESS, ADDRESS + 80),
    ]


def test_a_gemm_gets_maps_of_each_calls_activations_and_weights(library, capfd):
    machine = Machine(Cuda(ctypes.CDLL(str(library))), "sm_90", capfd)
    backend = Backend(on_gpu=True, device=machine.gpus[0])
    w = qdsl.load("mxfp4").quantize(torch.ones(256, 2048, dtype=torch.bfloat16))
    a = torch.ones(8, 2048, dtype=torch.bfloat16)
    for first in (0, 3):
        qdsl.matmul(a[first:], w, backend=backend)
        (_, shared), of_a, of_w, (_, _, _, blocks, *_) = machine.log()[-4:]
        assert of_a == ("map", a[first].data_ptr(), 4096, 8 - first, 128, 8 - first)
        assert of_w == ("map", w["data"].data_ptr(), 1024, 256, 64, 64)
        assert 48 * 1024 < shared <= 227 * 1024 and blocks % 132 == 0


def test_a_launch_keeps_the_memory_that_the_driver_writes_its_map_to(library):
    kernel = Kernel(Signature("gemm", ctypes.c_void_p(1), 32, 1, asks_for_shared=True, boxes=(128,)))
    start = Cuda(ctypes.CDLL(str(library))).starter(ctypes.c_void_p(), kernel)
    memory = weakref.ref(kernel.tensor_maps[0][0])
    del kernel
    assert memory() is not None
    del start
    assert memory() is None


def test_each_call_uses_the_stream_that_is_current(machine):
    run = machine.prepare(0)
    for machine.streams[0] in (0, STREAMS + 7, 0):
        run(1, 2)
    assert [line[2] for line in machine.log()[1:]] == [0, STREAMS + 7, 0]


def test_a_launch_goes_to_its_own_device_and_leaves_the_current_one(machine):
    before = machine.current()
    for index in (1, 0, 1):
        machine.prepare(index)(1, 2)
        assert machine.current() == before
    assert [line[:2] for line in machine.log()] == [
        ("load", 1),
        ("add", 1),
        ("load", 0),
        ("add", 0),
        ("add", 1),
    ]


def test_new_threads_share_a_launcher_without_mixing_their_arguments(machine):
    run = machine.prepare(1)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(run, range(400), range(1000, 1400)))
    assert sorted(line[-3:] for line in machine.log()[1:]) == [(i, 1000 + i, 5) for i in range(400)]


@pytest.mark.parametrize("index", [0, 1])
def test_a_refusal_is_an_error_and_restores_the_device(machine, index):
    before = machine.current()
    machine.streams.reverse()  # each device now has the other's
    with pytest.raises(QdslError, match=r"launching add failed: the stand-in refuses \(error 400\)"):
        machine.prepare(index)(1, 2)
    with pytest.raises(QdslError, match="cannot launch add"):
        machine.prepare(index, launch("add", workgroups=(2**32 + 1, 1, 1)))
    with pytest.raises(QdslError, match="ModuleGetFunction failed"):
        machine.prepare(index, launch("absent"))
    assert machine.current() == before


def test_a_first_call_during_capture_works_or_asks_for_a_warm_up(machine, monkeypatch):
    machine.prepare(0)
    monkeypatch.setenv("STAND_IN_CAPTURING", "1")
    machine.prepare(0)(1, 2)
    if isinstance(machine.driver, Hip):
        with pytest.raises(QdslError, match="warm up first"):
            machine.prepare(1)
    else:
        machine.prepare(1)(1, 2)
        assert machine.log()[-1][:2] == ("add", 1)


def test_no_launches_need_no_kernel(machine):
    machine.gpus[0].prepare(program(machine.target, "not C++"), CALL, {})()
    assert machine.log() == []


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("sm_90", "sm_90"),
        ("sm_100", "sm_100a"),
        ("sm_103", "sm_103a"),
        ("sm_121", "sm_121a"),
        ("sm_86", "sm_80"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
    ],
)
def test_a_gpus_name_gives_its_target(name, target):
    assert hardware.target_for(name) == TARGETS[target]


def test_an_old_gpu_is_refused():
    with pytest.raises(QdslError, match="sm_75"):
        hardware.target_for("sm_75")


@pytest.mark.parametrize(("name", "wave"), [("gfx1100", 32), ("gfx908:xnack-", 64), ("sm_103", 32)])
def test_a_gpu_outside_the_table_gets_kernels(name, wave):
    target = hardware.target_for(name)
    need_compiler(target)
    packs = " + ".join(f"pack_{type}(v)" for type in target.native)
    text = f"KERNEL(64) void k(u32* out, float* v) {{ *out = shuffle_xor<{wave // 2}>({packs}); }}"
    assert (target.wave, target.run_on_hardware) == (wave, False)
    assert compile_source(source(target, text)).startswith(b"\x7fELF")


def test_the_machines_target_comes_from_whichever_driver_is_there(library, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "CUDA_LIBRARY", str(tmp_path / "absent.so"))
    monkeypatch.setattr(hardware, "AMD_TOPOLOGY", tmp_path)
    assert hardware.machine_target() is None
    for node, version in enumerate([0, 90010]):  # a CPU, then a GPU
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    assert hardware.machine_target() == TARGETS["gfx90a"]
    monkeypatch.setattr(hardware, "CUDA_LIBRARY", str(library))
    assert hardware.machine_target() == TARGETS["sm_89"]


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.fixture(autouse=True)
    def tensors(self, request):
        import torch

        self.torch = torch
        self.x, self.out = torch.zeros(2, 64, dtype=torch.int32, device="cuda")
        self.text = f"{ADD} // {request.node.name}"  # so that each test loads its own

    def add(self, n):
        toy = program(gpu(0).target, self.text, launch("add", "x", "out", n))
        gpu(0).prepare(toy, CALL, {"x": Buffer(self.x.data_ptr()), "out": Buffer(self.out.data_ptr())})()

    def test_the_driver_and_torch_agree_on_the_target(self):
        assert hardware.machine_target() == gpu(0).target

    def test_a_launch_waits_its_turn_on_a_side_stream_and_the_host_does_not(self):
        self.add(0)
        self.x.fill_(1)
        self.torch.cuda.synchronize()
        with self.torch.cuda.stream(side := self.torch.cuda.Stream()):
            self.torch.cuda._sleep(500_000_000)
            self.x.fill_(10)
            self.add(5)
        assert not side.query()
        side.synchronize()
        assert self.out.tolist() == [15] * 64

    def test_a_first_call_is_captured(self):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            self.add(5)
        for value in (1, 2):
            self.x.fill_(value)
            graph.replay()
            assert self.out.tolist() == [value + 5] * 64

    def test_a_thread_that_has_never_used_the_gpu_can_launch(self):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.add, 3).result()
        assert self.out.tolist() == [3] * 64
