"""The simulator stands in for the GPU, and a made-up clock for its timing."""

from functools import partial

import pytest

import qdsl
from qdsl.codegen import Tuning
from qdsl.runtime.compile.tunings import tuning_for
from qdsl.timing import tuner
from qdsl.timing.workloads import TimedCall, Workload, workload
from tests.support.devices import SimulatedGpu
from tests.support.tensors import normal, stored

MXFP8 = qdsl.load("mxfp8")


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Its `times` are by the end of a kernel's summary. Every other kernel takes 100 us."""

    def device_us(call, inputs):
        call(inputs[0])
        return gpu.times.get(gpu.prepared[-1].summary[0].rpartition(", ")[2], 100)

    monkeypatch.setenv("QDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "CHOICES", {"elements": (16,), "threads": (64, 256)})
    monkeypatch.setattr(tuner, "device_us", device_us)
    gpu = SimulatedGpu()
    gpu.work = Workload(
        partial(MXFP8.quantize, backend=gpu.backend), [normal(5, 64, seed=i) for i in range(2)]
    )
    gpu.times = {}
    return gpu


def test_each_choice_builds_on_the_best_so_far_and_the_next_call_uses_the_result(gpu):
    gpu.times = {"128 threads of 16 values": 90, "64 threads of 16 values": 80}
    assert tuner.tune(gpu.work) == Tuning(elements=16, threads=64)
    x = normal(7, 64)
    assert stored(qdsl.load("mxfp8").quantize(x, backend=gpu.backend)) == stored(MXFP8.quantize(x))
    assert gpu.prepared[-1].summary[0].endswith("64 threads of 16 values")


def test_a_gain_within_the_noise_changes_nothing(gpu):
    gpu.times = {"128 threads of 16 values": 99.5}
    assert tuner.tune(gpu.work) == Tuning()


def test_a_choice_that_gives_other_bytes_is_an_error_and_is_not_kept(gpu):
    gpu.is_faulty = lambda program: "256 threads" in program.summary[0]
    gpu.times = {"128 threads of 16 values": 90}
    with pytest.raises(qdsl.QdslError, match=r"gives other results with .*threads=256"):
        tuner.tune(gpu.work)
    assert tuning_for(*gpu.work.plan()) == Tuning()


def test_a_stochastic_format_is_tuned_on_one_seed(gpu):
    gpu.times = {"128 threads of 16 values": 90}
    format = qdsl.load("mxfp8(mode = stochastic)")
    work = workload(format, TimedCall.QUANTIZE, [normal(5, 64)], backend=gpu.backend)
    assert tuner.tune(work) == Tuning(elements=16)
    format.quantize(normal(7, 64), backend=gpu.backend)
    assert gpu.prepared[-1].summary[0].endswith("128 threads of 16 values")
