"""The simulator stands in for a GPU that qdsl has never run on, and faults are planted in it."""

import warnings

import pytest
import torch

import qdsl
from qdsl import codegen
from qdsl.codegen.targets import find_target
from qdsl.codegen.variant import classify
from qdsl.dispatch import probes
from qdsl.model import jobs
from qdsl.model.calls import Call, OuterRows, Strides
from qdsl.model.numbers import BF16
from tests.support.devices import RecordingGpu, SimulatedGpu
from tests.support.tensors import normal, stored

MXFP8 = qdsl.load("mxfp8")
X = normal(5, 64)


def test_a_sound_kernel_is_checked_once_and_used():
    gpu = SimulatedGpu("gfx950")
    with warnings.catch_warnings(action="error"):
        assert stored(MXFP8.quantize(X, backend=gpu.backend)) == stored(MXFP8.quantize(X))
    assert gpu.runs == 3
    MXFP8.quantize(X[:4], backend=gpu.backend)
    assert gpu.runs == 4


def test_a_wrong_conversion_falls_back_to_the_portable_kernel():
    gpu = SimulatedGpu("gfx950", lambda program: bool(program.source.target.native))
    with pytest.warns(RuntimeWarning, match="on this gfx950, .* differs from the emulator in 'data', so its"):
        assert stored(MXFP8.quantize(X, backend=gpu.backend)) == stored(MXFP8.quantize(X))


def test_the_call_raises_and_writes_nothing_if_that_is_wrong_too():
    gpu = SimulatedGpu("gfx950", lambda program: True)
    data = torch.zeros(X.numel(), dtype=torch.uint8)
    with pytest.raises(qdsl.QdslError, match="and so does its portable form"):
        MXFP8.quantize(X, out={"data": data}, backend=gpu.backend)
    assert not data.any()


def test_a_target_that_has_run_on_hardware_is_not_checked():
    gpu = RecordingGpu("sm_90")
    MXFP8.quantize(X, backend=gpu.backend)
    assert len(gpu.launched) == 1


@pytest.mark.parametrize(
    "strides",
    [
        Strides(0, 1 << 30, 1),
        Strides(0, 1, 1 << 20),
        Strides(0, 4099, 1),
        Strides(0, 4096, 1, (OuterRows(1 << 10, (1 << 30) + 2),)),
    ],
)
def test_the_probe_of_a_huge_call_is_small_and_valid_for_its_kernel(strides):
    job, target = jobs.quantize(MXFP8.definition.recipe(BF16), {}), find_target("gfx950")
    call = Call(1 << 20, 4096, {"x": strides}, {"x": 4})
    probe = probes.shrunken(job, call)
    program = codegen.generate(job, call, target)
    assert all(case.buffers["x"].size < 4 << 20 for case in probes.of(job, probe, program))
    assert program.launches(probe) and probe.alignment == call.alignment
    assert classify(job, probe).spacings == classify(job, call).spacings
    assert [new % 16 for new in probe.strides["x"][:3]] == [old % 16 for old in strides[:3]]
