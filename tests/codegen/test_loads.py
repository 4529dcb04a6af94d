"""A thread's loads are wide and in flight together, and what lies beyond a row's end shows nowhere."""

import re

import pytest
import torch

import qdsl
from tests.support.programs import instructions, job_of, program_of
from tests.support.tensors import stored

SEVEN_BITS = """type e3m3 = float(exp = 3, man = 3)
format f { s: f32 per 1x32 in amd_scales = amax(x)  data: e3m3 = x / s  decode = data * s }"""


def loads_after_a_use(code):
    """The global loads that come after the first instruction that needs a loaded register."""
    loaded, is_used, late = set(), False, []
    for name, operands in re.findall(r"/\*\w+\*/\s+(?:@\S+ )?\s*([\w.]+)(.*) ;", code):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        is_used |= not loaded.isdisjoint(registers[1:])
        if name.startswith("LDG"):
            late += [name] * is_used
            loaded.update(
                range(registers[0], registers[0] + (4 if "128" in name else 2 if "64" in name else 1))
            )
    assert loaded
    return late


@pytest.mark.parametrize(
    ("spec", "verb", "cols"),
    [("mxfp4", "quantize", 2880), (SEVEN_BITS, "dequantize", 8192)],
    ids=["masked", "shifted"],
)
def test_a_thread_waits_for_memory_once(spec, verb, cols):
    assert not loads_after_a_use(instructions(program_of(job_of(spec, verb), shape=(16384, cols))))


def test_alternating_columns_are_loaded_as_vectors():
    code = instructions(program_of(job_of("clamped_swiglu | mxfp8"), shape=(16384, 5760)))
    assert set(re.findall(r"LDG\S*", code)) == {"LDG.E.128"}


@pytest.mark.parametrize("backend", ["sim:sm_90", pytest.param("sim:gfx950", marks=pytest.mark.full)])
@pytest.mark.parametrize("stage", ["silu_mul", "clamped_swiglu"])
@pytest.mark.parametrize("first", [0, pytest.param(1, marks=pytest.mark.full), 2])
def test_gated_stages_on_slices_and_gathered_rows(stage, first, backend):
    """Lanes beyond the width hold other values than zeros, but a row that is not there is still zeros."""
    fused = qdsl.load(f"{stage} | fp8_per_token")
    x = torch.randn(5, 400, generator=torch.Generator().manual_seed(0)).bfloat16()[:, first : first + 368]
    rows = torch.tensor([4, -1, 0, 7])
    assert stored(fused.quantize(x, rows=rows, backend=backend)) == stored(fused.quantize(x, rows=rows))
