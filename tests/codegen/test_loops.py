"""Loops, sums in order and picks across lanes in kernels: their bytes, their launches and their registers."""

import re

import pytest

from qdsl.verify.input_limits import Limits
from tests.support.fuzzing import assert_clean
from tests.support.programs import definition, job_of, program_of, scratch_bytes

CODEBOOK = """format f {{
  array book: f16[{turns}, 2]
  index: u16 per 1x2 = argmin(sum(square(x - book[i, pos(2)])) for i in range({turns}))
  decode = book[index, pos(2)]
}}"""
REFINED = """format f {{
  let step per {block} = amax(x) / 7
  let shift = 0
  for i in range({turns}) {{
    for j in range(2) {{
      let q = i4((x - shift) / step)
      step = {total}(q * x) / max({total}(q * q), 1)
    }}
    shift = pick(shift + x, i, 1x4) / 64
  }}
  scale: f32 per {block} = step
  data:  i4 = (x - shift) / scale
  decode = data * scale
}}"""
IN_DECODE = """format f {
  scale: f16 per 1x32 = log2(amax(x))
  data: u4 = code(e2m1, x / exp(scale))
  let v = value(e2m1, data)
  for i in range(3) { v = v * 0.5 + scale * i }
  decode = v
}"""
ACROSS_LANES = """format f {
  let total per 1x16 = sum_in_order(x)
  outer: f32 per 1x256 = sum_in_order(total) + sum_in_order(x)
  inner: f32 per 1x64 = pick(total, amax(x) * 4, 1x256)
  tile:  f32 per 4x8 = sum_in_order(x) + mean(x)
  decode = outer + inner + tile
}"""


def refined(block, turns=2, total="sum"):
    return REFINED.format(block=block, turns=turns, total=total)


SPECS = {
    "codebook": CODEBOOK.format(turns=5),
    "in a thread": refined("1x32", total="sum_in_order"),
    "across warps": refined("row", total="mean"),
    "across launches": refined("tensor"),
    "odd block": refined("2x12", total="sum_in_order"),
    "in decode": IN_DECODE,
    "across lanes": ACROSS_LANES,
}


def backends():
    for number, name in enumerate(SPECS):
        for turn, backend in enumerate(("sim:sm_90", "sim:gfx950")):
            yield pytest.param(name, backend, 3, marks=() if number % 2 == turn else pytest.mark.full)
        yield pytest.param(name, "sim:gfx1201", 70, marks=pytest.mark.full)
        yield pytest.param(name, "sim:sm_90+general", 30, marks=pytest.mark.full)
        yield pytest.param(name, "gpu", 70, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("name", "backend", "count"), list(backends()))
def test_kernels_equal_the_emulator(name, backend, count):
    assert_clean(definition(SPECS[name]), backend, count, Limits())


@pytest.mark.parametrize("block", ["1x32", "row", "tensor", "1x24"])
def test_a_source_does_not_grow_with_the_turns(block):
    few, many = (program_of(job_of(refined(block, turns))).source.text for turns in (3, 3000))
    assert re.sub(r"\b3000\b", "3", many) == few


@pytest.mark.parametrize(
    ("block", "in_one_launch"), [("1x32", True), ("16x16", True), ("row", True), ("tensor", False)]
)
def test_a_loop_stays_in_one_kernel_if_a_tile_holds_its_blocks(block, in_one_launch):
    program = program_of(job_of(refined(block)))
    assert program.general_because is None
    assert (len(program.summary) == 1) == in_one_launch


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_a_codebook_of_256_does_not_spill(target):
    program = program_of(job_of(CODEBOOK.format(turns=256)), target)
    assert list(scratch_bytes(program.source).values()) == [0]


def test_a_sum_over_the_tensor_is_tiled():
    spec = "format f { scale: f32 per tensor = mean(abs(x)) data: i2 = x / scale decode = data * scale }"
    assert program_of(job_of(spec)).general_because is None
