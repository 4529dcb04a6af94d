"""What the real compilers make of the library's kernels for a large tensor."""

import re
import struct
from itertools import cycle, product
from math import inf

import pytest

import qdsl
from qdsl.codegen.targets import TARGETS, Family
from qdsl.model.numbers import BF16
from qdsl.runtime.aot.kernel_sets import plain_jobs
from qdsl.runtime.compile.compilers import compile_source
from tests.support.fuzzing import examples
from tests.support.programs import disassembly, job_of, multiplying, program_of, usage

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
MATRIX_INSTRUCTION = {Family.CUDA: "HMMA", Family.HIP: "v_mfma|v_wmma"}


def library():
    """`make test` gives every other format one target, in turn."""
    quick = set(zip(qdsl.formats()[::2], cycle(TARGETS)))
    for pair in product(qdsl.formats(), TARGETS):
        yield pytest.param(*pair, marks=() if pair in quick else pytest.mark.full)


@pytest.mark.parametrize(("name", "target"), list(library()))
def test_the_library_is_tiled_with_wide_loads_and_no_scratch_memory(name, target):
    for job in plain_jobs(qdsl.load(name).definition.recipe(BF16), BF16):
        program = program_of(job, target)
        assert program.general_because is None
        assert {kernel.scratch_bytes for kernel in usage(program)} == {0}
        if "x" in job.inputs:
            assert re.search(WIDE_LOAD[TARGETS[target].family], disassembly(program))


@pytest.mark.parametrize(
    ("target", "type"), [(name, type.name) for name, target in TARGETS.items() for type in target.native]
)
def test_a_native_type_is_converted_by_its_instruction(target, type):
    spec = f"format f {{ scale: f32 per 1x32 = amax(x)  data: {type} = x / scale  decode = data * scale }}"
    for verb, pattern in zip(
        ("quantize", "dequantize"), CONVERSIONS[TARGETS[target].family][type], strict=False
    ):
        assert re.search(pattern, disassembly(program_of(job_of(spec, verb), target)))


@pytest.mark.parametrize(("name", "target"), list(zip(cycle(["gptq_int4", "mxfp4", "mxfp8"]), TARGETS)))
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_product_is_on_the_matrix_instructions_with_no_scratch_memory(name, target, tokens):
    program = multiplying(name, target, tokens)
    assert re.search(MATRIX_INSTRUCTION[TARGETS[target].family], disassembly(program))
    assert {kernel.scratch_bytes for kernel in usage(program)} == {0}


def test_a_product_reads_records_of_18_bytes_with_no_narrow_load_but_the_scales():
    """A thread takes a record from each of four rows in a turn."""
    loads = re.findall(r"LDG\S*", disassembly(multiplying("gguf_q4_0", "sm_90")))
    assert sum(not re.match(WIDE_LOAD[Family.CUDA], load) for load in loads) == 4


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_tables_of_constants_may_hold_infinity(target):
    """Three levels are padded with it for the search, and 1e39 overflows to it."""
    statements = "array ends = [1, 1e39, -1e39]  data: three = x  decode = ends[data]"
    spec = f"type three = table(0, 1, 2)  format f {{ {statements} }}"
    for verb in ("quantize", "dequantize"):
        source = program_of(job_of(spec, verb), target).source
        assert "INFINITE" in source.text and struct.pack("f", inf) in compile_source(source)


@pytest.mark.parametrize("name", examples())
def test_the_examples_compile_for_amd(name):
    for job in plain_jobs(examples()[name].recipe(BF16), BF16):
        assert compile_source(program_of(job, "gfx950").source).startswith(b"\x7fELF")
