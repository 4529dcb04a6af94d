"""The simulator stands in for a GPU that qdsl has never run on, and faults are planted in it."""

import warnings

import pytest
import torch

import qdsl
from qdsl import codegen
from qdsl.codegen.targets import find_target
from qdsl.dispatch import probes
from qdsl.model import jobs
from qdsl.model.calls import Call, Strides
from qdsl.model.numbers import BF16
from tests.support.tensors import RecordingDevice, SimulatedGpu, normal, stored, use_as_gpu

MXFP8 = qdsl.load("mxfp8")
X = normal(5, 64)


def test_a_sound_kernel_is_checked_once_and_used(monkeypatch):
    gpu = use_as_gpu(monkeypatch, SimulatedGpu(lambda program: False))
    with warnings.catch_warnings(action="error"):
        assert stored(MXFP8.quantize(X, backend="gpu")) == stored(MXFP8.quantize(X))
    assert gpu.runs == 3
    MXFP8.quantize(X[:4], backend="gpu")
    assert gpu.runs == 4


def test_a_wrong_conversion_falls_back_to_the_portable_kernel(monkeypatch):
    use_as_gpu(monkeypatch, SimulatedGpu(lambda program: bool(program.source.target.native)))
    with pytest.warns(RuntimeWarning, match="on this gfx950, .* differs from the emulator in 'data', so its"):
        assert stored(MXFP8.quantize(X, backend="gpu")) == stored(MXFP8.quantize(X))


def test_the_call_raises_and_writes_nothing_if_that_is_wrong_too(monkeypatch):
    use_as_gpu(monkeypatch, SimulatedGpu(lambda program: True))
    data = torch.zeros(X.numel(), dtype=torch.uint8)
    with pytest.raises(qdsl.QdslError, match="and so does its portable form"):
        MXFP8.quantize(X, out={"data": data}, backend="gpu")
    assert not data.any()


def test_a_target_that_has_run_on_hardware_is_not_checked(monkeypatch):
    gpu = use_as_gpu(monkeypatch, RecordingDevice("sm_90"))
    MXFP8.quantize(X, backend="gpu")
    assert len(gpu.launched) == 1


@pytest.mark.parametrize("strides", [Strides(0, 1 << 30, 1), Strides(0, 1, 1 << 20), Strides(0, 4099, 1)])
def test_the_probe_of_a_huge_call_is_small_and_valid_for_its_kernel(strides):
    job, target = jobs.quantize(MXFP8.definition.recipe(BF16), {}), find_target("gfx950")
    call = Call(1 << 20, 4096, {"x": strides}, {"x": 4})
    probe = probes.shrunken(job, call)
    program = codegen.generate(job, call, target)
    for buffers in probes.edge_cases(job, probe):
        assert buffers["x"].size < 4 << 20
    assert program.launches(probe) and probe.alignment == call.alignment
    assert [new % 16 for new in probe.strides["x"]] == [old % 16 for old in strides]
