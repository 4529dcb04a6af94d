import functools
from types import SimpleNamespace

import pytest
import torch

import qdsl
from tests.support import cublas
from tests.support.devices import SimulatedGpu


@pytest.fixture
def simulated(monkeypatch):
    """Gives the backend of a target's simulator, with models of that target's matmuls in place of torch's."""

    def become(name, portable=True):
        scaled_mm = functools.partial(cublas.scaled_mm, swizzled=name.startswith("sm_"))
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
        monkeypatch.setattr(torch, "_int_mm", cublas.int_mm)
        monkeypatch.setattr(torch.nn.functional, "scaled_mm", cublas.scaled_mm_v2)
        return SimulatedGpu(name).backend._replace(portable=portable and name == "sm_90")

    return become


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def hopper(request):
    """The device and the backend of an sm_90. Without wgmma, torch's 8-bit kernels come first at any size."""
    if request.param == "simulated":
        return SimpleNamespace(device="cpu", backend=request.getfixturevalue("simulated")("sm_90"))
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90")
    return SimpleNamespace(device="cuda", backend="gpu+portable")


class Kernels:
    """Where the generated GEMM runs: on the GPU, or in a simulator."""

    def __init__(self, backend):
        self.backend, self.device = backend, "cuda" if backend.startswith("gpu") else "cpu"

    def move(self, *operands):
        return [each.to(self.device) for each in operands]

    def prepack(self, w, when=True):
        return qdsl.prepack(w.to(self.device), backend=self.backend).to("cpu") if when else w


ON_THE_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu+portable")]
OTHER_SIMULATORS = [
    pytest.param(f"sim:{name}", marks=pytest.mark.full) for name in ("gfx950", "gfx1100", "gfx1201")
]


@pytest.fixture(params=["sim:sm_90", "sim:sm_80", "sim:gfx942", *OTHER_SIMULATORS, *ON_THE_GPU])
def kernels(request):
    return Kernels(request.param)


@pytest.fixture(params=["sim:sm_90", ON_THE_GPU[0]])
def nvidia(request):
    return Kernels(request.param)
