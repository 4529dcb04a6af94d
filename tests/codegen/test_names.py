"""A spec's names never hide the kernels' own."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from qdsl import QdslError
from qdsl.codegen import Tuning, generate
from qdsl.codegen.targets import TARGETS
from qdsl.model.calls import Stacking
from qdsl.runtime.aot.kernel_sets import dense_call
from tests.support.comparing import assert_same
from tests.support.programs import LARGE, definition, job_of, multiplying
from tests.support.tensors import normal


def is_free(name):
    try:
        return bool(
            definition(f"format f {{ let {name} = x  all: i8 = {name}  data: i8 = x  decode = data }}")
        )
    except QdslError:
        return False


def declared_names():
    """Those of the tiled and the general kernels for groups of rows, and of the GEMM."""
    job = job_of("rms_norm | nvfp4_swizzled")
    call = replace(dense_call(job, *LARGE), stacking=Stacking.OFFSETS, matrices=2)
    programs = [generate(job, call, TARGETS["sm_90"], Tuning(general=general)) for general in (False, True)]
    text = "".join(program.source.text for program in [*programs, multiplying("mxfp4", "sm_90")])
    return sorted(
        filter(is_free, set(re.findall(r"(?:u32|u64|float|bool|int|Tree|,)\*? ([a-z_]+)(?: =|\[|;)", text)))
    )


@pytest.mark.parametrize("backend", ["sim:sm_90", "sim:gfx950+general"])
def test_a_spec_may_use_any_name_that_kernels_declare(backend):
    names = declared_names()
    assert {"thread", "member", "digit", "group", "tree", "tile_row", "strip"} <= set(names)
    lets = [f"let {name} = {before} + 1" for before, name in pairwise(["x", *names])]
    fields = f"all: f32 per tensor = sum({names[-1]})  data: i8 round stochastic = {names[-1]} - all / 99"
    offsets = torch.tensor([2, 5], dtype=torch.int32)
    assert_same(" ".join([*lets, fields]), normal(5, 40), backend=backend, offsets=offsets)
