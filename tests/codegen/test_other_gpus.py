"""A GPU outside the table of targets gets the instructions that it has, and no others."""

import re

import numpy as np
import pytest
import torch

import qdsl
from qdsl.model.numbers import BF16, F16
from qdsl.runtime.compile.compilers import compile_source
from qdsl.runtime.gpu.hardware import target_for
from qdsl.runtime.simulator.simulation import simulator
from tests.support.library import bytes_of, stored
from tests.support.programs import gemm_call, instructions, job_of, multiplying, program_of
from tests.support.tensors import normal


@pytest.mark.parametrize(
    ("gpu", "dtype", "instruction"),
    [
        *((gpu, BF16, None) for gpu in ("gfx906", "gfx908", "gfx1030", "gfx1251")),
        ("gfx1102", F16, "v_wmma"),
        ("gfx1150", BF16, "v_wmma"),
        ("gfx908:xnack-", F16, "v_mfma"),
    ],
    ids=str,
)
def test_a_small_matmul_compiles(gpu, dtype, instruction):
    code = instructions(multiplying("mxfp8", target_for(gpu), dtype=dtype))
    assert set(re.findall("v_mfma|v_wmma", code)) == {instruction} - {None}


@pytest.mark.parametrize("gpu", ["gfx906", "gfx1250"])
def test_without_matrix_instructions_one_hot_rows_give_the_weights(gpu):
    w, x = qdsl.load("mxfp8").quantize(normal(24, 64)), torch.eye(64, dtype=torch.bfloat16)[5:8]
    out, target = np.zeros(3 * 24 * 2, np.uint8), target_for(gpu)
    buffers = {"x": bytes_of(x), "out": out, **{name: stored(w, name).copy() for name in w}}
    simulator(target).run(multiplying("mxfp8", target, 3, shape=w.shape), gemm_call(w.shape, 3), buffers)
    assert torch.equal(torch.from_numpy(out).view(torch.bfloat16).view(3, 24), w.dequantize().T[5:8])


@pytest.mark.parametrize(
    ("gpu", "spec", "instruction"),
    [
        ("sm_110", "mxfp6", "F2FP.SATFINITE.E[23]M[23]"),
        ("gfx1200", "mxfp8", "v_cvt_pk_fp8_f32"),
        ("gfx1251", "mxfp8", "v_cvt_pk_fp8_f32"),
    ],
)
def test_it_keeps_its_conversions(gpu, spec, instruction):
    target = target_for(gpu)
    assert target_for(target.name) == target  # as a generated build file asks for it
    assert re.search(instruction, instructions(program_of(job_of(spec), target)))


def test_a_jetson_orin_gets_binaries_of_its_own():
    """The options with which ptxas made a cubin are kept in it."""
    assert b"-arch sm_87" in compile_source(program_of(job_of("mxfp8"), target_for("sm_87")).source)
