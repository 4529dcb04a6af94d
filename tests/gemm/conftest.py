import functools
from types import SimpleNamespace

import pytest
import torch

from tests.support import cublas
from tests.support.devices import SimulatedGpu


@pytest.fixture
def simulated(monkeypatch):
    """Gives the backend of a target's simulator, with models of that target's matmuls in place of torch's."""

    def become(name):
        scaled_mm = functools.partial(cublas.scaled_mm, swizzled=name.startswith("sm_"))
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
        monkeypatch.setattr(torch, "_int_mm", cublas.int_mm)
        monkeypatch.setattr(torch.nn.functional, "scaled_mm", cublas.scaled_mm_v2)
        return SimulatedGpu(name).backend

    return become


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def hopper(request):
    """The device and the backend of an sm_90."""
    if request.param == "simulated":
        return SimpleNamespace(device="cpu", backend=request.getfixturevalue("simulated")("sm_90"))
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90")
    return SimpleNamespace(device="cuda", backend=None)
