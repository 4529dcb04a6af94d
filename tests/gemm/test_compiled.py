"""The generated GEMM as the real compilers build it."""

import re
from dataclasses import replace
from itertools import cycle

import pytest

import qdsl
from qdsl.codegen import Tuning, generate
from qdsl.codegen.targets import TARGETS, Family
from qdsl.gemm.prepacking import prepacked
from qdsl.model import jobs
from qdsl.model.calls import Stacking, Strides
from qdsl.model.grids import WHOLE
from qdsl.model.numbers import BF16, F32, TYPES
from qdsl.transforms import prepacking
from tests.support.hazards import overwritten_operands
from tests.support.programs import definition, gemm_call, instructions, multiplying, scratch_bytes

MATRIX_INSTRUCTION = {Family.CUDA: "HG?MMA", Family.HIP: "v_mfma|v_wmma"}
SPECS = "gptq_int4", "mxfp4", "mxfp8", "nvfp4", "gguf_q4_k"
TOKENS = 1, 16, 32, 64, 128, 4096

# `make test` takes one kernel for each target.
WITH_TENSOR_CORES = [name for name, target in TARGETS.items() if target.tensor_cores.types]
SAMPLE = set(zip(WITH_TENSOR_CORES, cycle(SPECS), cycle(TOKENS)))
CASES = [
    pytest.param(target, spec, tokens, marks=[pytest.mark.full] * ((target, spec, tokens) not in SAMPLE))
    for target in WITH_TENSOR_CORES
    for spec in SPECS
    for tokens in TOKENS
]


def product_for(spec, product, tokens, target="sm_90", height=None):
    """The kernel for a large layer's prepacked weights."""
    recipe = prepacking.prepacked(definition(spec), TARGETS[target]).recipe(BF16)
    job = jobs.multiply(recipe, F32 if product.codes else BF16, product)
    call = gemm_call((4096, 8192) if product.invariant else (28672, 8192), tokens)
    if product.codes:
        call = replace(call, strides=call.strides | {jobs.X_SCALES: Strides(0, 256, 1)})
    if product.grouped:
        call = replace(call, stacking=Stacking.BATCH, matrices=8)
    return generate(job, call, TARGETS[target], Tuning(tokens=height)).source


def program_for(spec, target, tokens, is_prepacked=True):
    format = prepacked(qdsl.load(spec), TARGETS[target]) if is_prepacked else qdsl.load(spec)
    return multiplying(format.definition.export(), target, tokens)


@pytest.mark.parametrize(("target", "spec", "tokens"), CASES)
@pytest.mark.sampled(2)
def test_it_is_on_the_tensor_cores_with_no_scratch_memory(target, spec, tokens):
    program = program_for(spec, target, tokens, is_prepacked=tokens != 16)
    assert set(scratch_bytes(program.source).values()) == {0}
    assert re.search(MATRIX_INSTRUCTION[TARGETS[target].family], instructions(program))


@pytest.mark.parametrize("spec", ["mxfp4", pytest.param("nf4", marks=pytest.mark.full)])
@pytest.mark.parametrize(("target", "experts"), [("sm_90", 0), ("sm_90", 8), ("gfx90a", 8)])
def test_nor_do_a_ragged_k_and_a_bias_spill(spec, target, experts):
    recipe = prepacked(qdsl.load(spec), TARGETS[target]).definition.recipe(BF16)
    job = jobs.multiply(recipe, BF16, jobs.Product(BF16, BF16, grouped=bool(experts)))
    call = gemm_call((5760, 2880), 1 << 16)
    call = replace(call, stacking=Stacking.BATCH, matrices=experts) if experts else call
    assert set(scratch_bytes(generate(job, call, TARGETS[target]).source).values()) == {0}


@pytest.mark.parametrize(
    ("target", "spec", "options"),
    [
        ("sm_100a", "gptq_int4", {}),
        ("gfx1100", "mxfp4", {"invariant": True}),
        ("sm_90", "nf4", {"invariant": True}),
        ("sm_90", "nvfp4", {"grouped": True}),
    ],
)
def test_nor_do_scaled_sums_segments_and_experts(target, spec, options):
    product = jobs.Product(BF16, rounds_weights=False, **options)
    source = product_for(spec, product, 128 if target == "sm_100a" else 4096, target)
    assert set(scratch_bytes(source).values()) == {0}


WIDE_SCALES = "format f { s: f32 per 1x64  q: i4  decode = q * s }"


@pytest.mark.parametrize(("spec", "block"), [("gptq_int4", 32), (WIDE_SCALES, 128), (WIDE_SCALES, WHOLE)])
def test_nor_do_the_scales_of_fp8_activations(spec, block):
    source = product_for(spec, jobs.Product(BF16, codes=TYPES["e4m3"], block=block), 4096, height=144)
    assert "W_TYPE e4m3" in source.text and set(scratch_bytes(source).values()) == {0}


@pytest.mark.parametrize(
    ("spec", "step"),
    [("mx6", "Switch"), ("hif4", "Switch"), ("razer", "looked_up"), ("gguf_mxfp4", "looked_up")],
)
def test_switches_and_tables_decode_in_pairs(spec, step):
    source = product_for(spec, jobs.Product(BF16, rounds_weights=False), 1)
    assert f"Gemm::{step}<" in source.text and set(scratch_bytes(source).values()) == {0}


@pytest.mark.parametrize(
    ("spec", "tokens"), [("mxfp4", 4096), ("mxfp4", 16), ("gptq_int4", 32), ("clipped_int4", 128)]
)
def test_ptxas_lets_wgmmas_overlap(spec, tokens):
    """Where it doubts a register it waits for each, and then each ends a group."""
    found = re.findall(r"HGMMA.*", instructions(program_for(spec, "sm_90", tokens)))
    assert 0 < sum("gsb0" in line for line in found) <= len(found) // 2


DIVIDING = "format f { s: f16 per 1x64  q: i4  decode = q * s / 7 }"


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("spec", [DIVIDING, "mxfp4", "hif4", "if4", "nf4"])
@pytest.mark.parametrize("depth", [8192, 2880])
@pytest.mark.sampled(20)
def test_ptxas_keeps_the_operands_of_a_wgmma_in_flight(spec, tokens, depth):
    """The simulator runs the source, and so cannot see this. Branches between wgmmas put it at risk."""
    assert not overwritten_operands(instructions(multiplying(spec, "sm_90", tokens, shape=(28672, depth))))


def test_an_overwritten_operand_is_found():
    loop = """
    .L_x_1:
        F2FP.BF16.F32.PACK_AB R{}, R2, R3 ;
        HGMMA.64x8x16.F32.BF16 R24, R28, gdesc[UR4], R24, gsb0 ;
        WARPGROUP.DEPBAR.LE gsb0, {} ;
        @P0 BRA `(.L_x_1) ;
        EXIT ;
    """
    found = [
        len(overwritten_operands(loop.format(*case))) for case in ((31, "0x1"), (32, "0x1"), (31, "0x0"))
    ]
    assert found == [1, 0, 0]


@pytest.mark.parametrize("is_prepacked", [False, True])
def test_prepacked_and_row_major_weights_come_by_the_tma(is_prepacked):
    found = instructions(program_for("mxfp4", "sm_90", 1, is_prepacked))
    assert ("UBLKCP" in found) == is_prepacked and "LDGSTS" not in found


def test_other_layouts_come_by_wide_copies():
    stored = instructions(program_for("gptq_int4", "sm_90", 1, is_prepacked=False))
    assert set(re.findall(r"LDGSTS\S*\.(\d+) \[", stored)) == {"128"}
