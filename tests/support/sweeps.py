"""Inputs with every 16-bit value, and a comparison with the emulator that takes the GPU too."""

import pytest
import torch

import qdsl
from tests.support.tensors import stored

EVERY = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).reshape(256, 256)
HOPPER = ["sim:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)]
NVIDIA = [*HOPPER, pytest.param("sim:sm_80", marks=pytest.mark.full)]
EVERYWHERE = [*NVIDIA, pytest.param("sim:gfx942", marks=pytest.mark.full)]


def with_neighbours(dtype):
    """Every tie of a narrow type, and the float32 on either side of it."""
    bits = EVERY.view(dtype).float().view(torch.int32)
    return torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)


def assert_same_on(backend, statements, x, types="", **given):
    device = "cuda" if backend == "gpu" else "cpu"
    format = qdsl.parse(f"{types} format f {{ {statements}  decode = data }}")
    there = {name: value.to(device) for name, value in given.items()}
    found = stored(format.quantize(x.to(device), seed=0, backend=backend, **there).to("cpu"))
    expected = stored(format.quantize(x, seed=0, **given))
    assert [name for name in expected if found[name] != expected[name]] == []
