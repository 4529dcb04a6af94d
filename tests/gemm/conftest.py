import functools
from types import SimpleNamespace

import pytest
import torch

from qdsl.gemm import trials
from tests.support import cublas
from tests.support.operands import simulate_gpu


@pytest.fixture
def simulated(monkeypatch):
    """Call it with a target. backend="gpu" is then its simulator, with models of torch's matmuls."""

    def become(name):
        simulate_gpu(monkeypatch, name)
        scaled_mm = functools.partial(cublas.scaled_mm, swizzled=name.startswith("sm_"))
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
        monkeypatch.setattr(torch, "_int_mm", cublas.int_mm)
        monkeypatch.setattr(torch.nn.functional, "scaled_mm", cublas.scaled_mm_v2)

    yield become
    trials.refusal_of.cache_clear()


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def hopper(request):
    """The device and the backend of an sm_90."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")("sm_90")
        return SimpleNamespace(device="cpu", backend="gpu")
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90")
    return SimpleNamespace(device="cuda", backend=None)
