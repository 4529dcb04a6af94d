"""Small cases that the fuzzer once found."""

import pytest
import torch

import qdsl

# The statements before `decode`, and x.
CASES = {
    "the peak of zeros is the first": (
        "data: f32 per 1x3 = peak(x)",
        torch.tensor([[-0.0, 0, 0, 0, -0.0, 0]]),
    ),
    "a staged plane of more than 16 bits keeps them all": (
        "data: f32 = x  plane low = data[0:11]  plane high = data[11:32]",
        -torch.rand(9, 2050, generator=torch.Generator().manual_seed(0)),
    ),
    "zero less a position of zero is positive": ("data: f32 = x * (0 - pos(4))", torch.ones(2, 8)),
    "a fold takes a reduction that a tile has made": (
        "s: f32 per 128x1 = amax(x)  t: f32 per column = amax(s)  data: e4m3 = x / s",
        torch.rand(130, 300, generator=torch.Generator().manual_seed(0)),
    ),
    "the planes of a record for the whole tensor lie apart": (
        "s: f16 per 1x16 = amax(x)  data: e4m3 = x / s  record all per tensor = s, data",
        torch.rand(67, 224, generator=torch.Generator().manual_seed(0)),
    ),
}


@pytest.mark.parametrize("backend", ["sim:sm_90", "sim:gfx950+general"])
@pytest.mark.parametrize("case", CASES)
def test_kernels_equal_the_emulator(case, backend):
    statements, x = CASES[case]
    format = qdsl.parse(f"format f {{ {statements}  decode = data }}")
    found, expected = format.quantize(x, backend=backend), format.quantize(x)
    assert [name for name in expected if found.tobytes(name) != expected.tobytes(name)] == []
