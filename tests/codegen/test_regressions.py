"""Small cases that the fuzzer once found."""

from itertools import product

import pytest
import torch

import qdsl
from tests.support.comparing import assert_same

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
    "stochastic scales that lanes share out draw the bits of their own blocks": (
        "s: u4 round stochastic per 1x32 = amax(x) * 8  data: i8 in column_major = x",
        torch.rand(128, 256, generator=torch.Generator().manual_seed(0)),
    ),
    "the planes of a record for the whole tensor lie apart": (
        "s: f16 per 1x16 = amax(x)  data: e4m3 = x / s  record all per tensor = s, data",
        torch.rand(67, 224, generator=torch.Generator().manual_seed(0)),
    ),
}


@pytest.mark.parametrize("backend", ["sim:sm_90", "sim:gfx950+general"])
@pytest.mark.parametrize("case", CASES)
def test_kernels_equal_the_emulator(case, backend):
    assert_same(*CASES[case], backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("type", ["wide", "narrow", "u4", "i8", "e8m0", "e2m1", "e4m3", "e4m3fnuz", "f16"])
def test_the_compiler_encodes_constants_as_the_gpu_would(type):
    """It folds the encoder, and may not keep the instructions' rules for zeros and NaN."""
    types = (
        "type wide = float(exp = 8, man = 3, bias = 127, specials = ieee, signed = false)"
        "type narrow = float(exp = 4, man = 3, bias = 7, specials = fn, signed = false)"
    )
    values = "0", "-0", "rint(-0.25)", "0 / 0", "-(0 / 0)", "1 / 0", "-1 / 0"
    cases = enumerate(product(["even", "toward", "up"], values))
    fields = " ".join(f"c{i}: {type} round {mode} per 1x5 = {value}" for i, (mode, value) in cases)
    assert_same(f"{fields}  data: f16 = x", torch.ones(2, 10, device="cuda"), backend="gpu", types=types)


def test_ranges_that_part_at_an_odd_column_inside_a_later_stages_range():
    format = qdsl.parse("""
      stage first { columns[0:61] { yield -x } columns[61:96] { yield x } }
      stage second { columns[0:48] { yield x } columns[48:96] { yield 2 * x } }
      format plain { data: f32 = x  decode = data }
      format both = first | second | plain
    """)
    found = format.quantize(torch.ones(1, 96), backend="sim:sm_90")["data"]
    assert found[0].tolist() == [-1] * 48 + [-2] * 13 + [2] * 35
