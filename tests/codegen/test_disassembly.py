"""What the real compilers make of the library's kernels for a large tensor."""

import re
import struct
from math import inf

import pytest

import qdsl
from qdsl.codegen.targets import TARGETS, Family
from qdsl.model.numbers import BF16
from qdsl.runtime.aot.kernel_sets import plain_jobs
from qdsl.runtime.compile.compilers import compile_source
from tests.support.fuzzing import examples
from tests.support.programs import (
    disassembly,
    job_of,
    program_of,
    scratch_bytes,
    together,
)

WIDE_LOAD = {Family.CUDA: r"LDG\.E\.(\w+\.)*128", Family.HIP: r"global_load_(dwordx4|b128)"}

# The instructions that encode and decode a type. f16 and bf16 often decode by a shift or within a product.
CONVERSIONS = {
    Family.CUDA: {
        "f16": [r"F2FP(\.F16\.F32)?\.PACK_AB"],
        "bf16": [r"F2FP\.BF16(\.F32)?\.PACK_AB"],
        **{
            type: [rf"F2FP\.SATFINITE\.{type.upper()}\.F32", rf"F2FP\.F16\.{type.upper()}\.UNPACK"]
            for type in ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
        },
    },
    Family.HIP: {
        "f16": [r"v_cvt_(pk_)?f16_f32"],
        "bf16": ["v_cvt_pk_bf16_f32"],
        "e2m1": ["v_cvt_scalef32_pk_fp4_f32", "v_cvt_scalef32_pk_f32_fp4"],
        **{type: ["v_cvt_pk_fp8_f32", "v_cvt_pk_f32_fp8"] for type in ("e4m3", "e4m3fnuz")},
        **{type: ["v_cvt_pk_bf8_f32", "v_cvt_pk_f32_bf8"] for type in ("e5m2", "e5m2fnuz")},
    },
}
VERBS = "quantize", "dequantize"


def kernels_of(program):
    return [launch.kernel for launch in program.host.launches]


def samples():
    """`make test` gives every third format one target, in turn."""
    for number, target in enumerate(TARGETS):
        yield pytest.param(target, qdsl.formats()[3 * number :: 3 * len(TARGETS)], id=target)
        yield pytest.param(target, qdsl.formats(), marks=pytest.mark.full, id=f"{target}-all")


@pytest.mark.parametrize(("target", "names"), list(samples()))
@pytest.mark.sampled(2)
def test_the_library_is_tiled_with_wide_loads_and_no_scratch_memory(target, names):
    jobs = [job for name in names for job in plain_jobs(qdsl.load(name).definition.recipe(BF16), BF16)]
    programs = [program_of(job, target) for job in jobs]
    source = together(programs)
    assert scratch_bytes(source) == {kernel: 0 for program in programs for kernel in kernels_of(program)}
    code, wide_load = disassembly(source), WIDE_LOAD[TARGETS[target].family]
    for job, program in zip(jobs, programs, strict=True):
        assert program.general_because is None, job.name
        if "x" in job.inputs:
            assert any(re.search(wide_load, code[kernel]) for kernel in kernels_of(program)), job.name


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled(2)
def test_a_native_type_is_converted_by_its_instruction(target):
    spec = "format as_{0} {{ scale: f32 per 1x32 = amax(x)  data: {0} = x / scale  decode = data * scale }}"
    cases = [
        (program_of(job_of(spec.format(type), verb), target), pattern)
        for type in TARGETS[target].native
        for verb, pattern in zip(VERBS, CONVERSIONS[TARGETS[target].family][type.name], strict=False)
    ]
    code = disassembly(together(program for program, _ in cases))
    for program, pattern in cases:
        assert re.search(pattern, code[program.source.name]), program.source.name


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_tables_of_constants_may_hold_infinity(target):
    """Three levels are padded with it for the search, and 1e39 overflows to it."""
    statements = "array ends = [1, 1e39, -1e39]  data: three = x  decode = ends[data]"
    spec = f"type three = table(0, 1, 2)  format f {{ {statements} }}"
    for verb in ("quantize", "dequantize"):
        source = program_of(job_of(spec, verb), target).source
        assert "INFINITE" in source.text and struct.pack("f", inf) in compile_source(source)


@pytest.mark.full
def test_the_examples_compile_for_amd():
    jobs = [job for example in examples().values() for job in plain_jobs(example.recipe(BF16), BF16)]
    assert compile_source(together(program_of(job, "gfx950") for job in jobs)).startswith(b"\x7fELF")
