"""How kernels wait for those before them, find their group of rows, and finish long reductions."""

import re
from dataclasses import replace

import pytest
import torch

import qdsl
from qdsl.codegen import Tuning, generate
from qdsl.codegen.targets import TARGETS
from qdsl.model.calls import Stacking
from qdsl.runtime.aot.kernel_sets import dense_call
from qdsl.runtime.gpu.hardware import target_for
from qdsl.verify.cases import Setup, fitted
from qdsl.verify.examples import Texture, example
from qdsl.verify.mismatch_reports import report
from qdsl.verify.mismatches import compare
from qdsl.verify.subjects import Kernels
from tests.support.fuzzing import ANYTHING
from tests.support.programs import LARGE, definition, disassembly, job_of
from tests.support.tensors import normal, stored

JOB = job_of("fp8_per_tensor")
GROUPED = replace(dense_call(JOB, *LARGE), stacking=Stacking.OFFSETS, matrices=8)


@pytest.mark.parametrize("general", [False, True])
def test_a_kernel_that_starts_early_waits_before_it_touches_memory_or_ends(general):
    program = generate(JOB, GROUPED, TARGETS["sm_90"], Tuning(general=general))
    code = disassembly(program.source)
    for launch in program.launches(GROUPED):
        steps = re.findall(r"(?:@\S+ )?\b(?:ACQBULK|PREEXIT|LDG|STG|EXIT|BRA)\b", code[launch.kernel])
        assert launch.starts_early and steps[:2] == ["ACQBULK", "PREEXIT"]


@pytest.mark.parametrize("gpu", ["sm_80", "sm_87", "sm_89", "sm_90", "sm_110", "sm_120", "gfx950"])
def test_kernels_start_early_from_hopper_on(gpu):
    is_new = gpu in ("sm_90", "sm_110", "sm_120")
    for target, expected in ((target_for(gpu), is_new), (target_for(gpu).portable, False)):
        program = generate(JOB, GROUPED, target)
        assert {launch.starts_early for launch in program.launches(GROUPED)} == {expected}
        assert ("take_turn_in_stream" in program.source.text) == expected


@pytest.mark.parametrize("backend", ["sim:sm_90", "sim:gfx950", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("groups", [31, 33, 130])
def test_more_groups_than_lanes(groups, backend):
    """Some offsets fall back or are negative, and the last rows are in no group."""
    fmt, x = qdsl.load("fp8_block(block = 4x32)"), normal(200, 35)
    jitter = torch.randint(-9, 3, (groups,), generator=torch.Generator().manual_seed(groups))
    offsets, device = (torch.linspace(0, 170, groups) + jitter).int(), "cuda" if backend == "gpu" else "cpu"
    found = fmt.quantize(x.to(device), offsets=offsets.to(device), backend=backend)
    assert stored(found) == stored(fmt.quantize(x, offsets=offsets, backend="emulator"))


REDUCING = "format f {{ scale: f32 per {} = {}(x)  data: e4m3 = x / scale  decode = data * scale }}"
LONG_REDUCTIONS = [
    (REDUCING.format("tensor", "sum"), Setup(97, 101), "+general"),
    (REDUCING.format("column", "peak"), Setup(333, 3), "+general"),
    (REDUCING.format("row", "lowest"), Setup(2, 601), "+general"),
    (REDUCING.format("tensor", "amax"), Setup(70, 600, stacking=Stacking.COUNTS, as_if_large=True), ""),
    (REDUCING.format("column", "sum"), Setup(300, 72, as_if_large=True), ""),
    (REDUCING.format("column", "mean").replace("e4m3", "i2"), Setup(19, 72, as_if_large=True), ""),
    pytest.param("rms_norm | fp8_per_token", Setup(270, 4096, as_if_large=True), "", marks=pytest.mark.full),
]


@pytest.mark.parametrize("backend", ["sim:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("spec", "setup", "path"), LONG_REDUCTIONS, ids=range(len(LONG_REDUCTIONS)))
def test_reductions_that_load_in_batches_go_backwards_or_prefetch(spec, setup, path, backend):
    format = definition(spec)
    mismatch = compare(example(format, fitted(format, setup), Texture(), ANYTHING), Kernels(backend + path))
    assert not mismatch, report(mismatch)
