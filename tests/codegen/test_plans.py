"""Which path a job takes, and that no choice of the planner changes a bit."""

import pytest

from qdsl import formats
from qdsl.codegen import Tuning
from qdsl.model.numbers import BF16
from qdsl.runtime.compile.tunings import trying
from qdsl.timing.tuner import CHOICES
from qdsl.transforms.repacking import repacking
from qdsl.verify import fuzzing
from qdsl.verify.mismatch_reports import report
from qdsl.verify.mismatches import compare
from qdsl.verify.subjects import Kernels
from tests.support.fuzzing import ANYTHING, assert_clean
from tests.support.programs import definition, job_of, program_of

SERVING = ["fp8_per_token", "fp8_per_group", "fp8_block", "mxfp4", "add_rms_norm | fp8_per_token"]
ODD_SCALES = (
    "format f { s: f16 per row in swizzle_128x4 = amax(x)  data: i5 = x / s * 15  decode = data * s }"
)

# Each is here for a part of the tiled path that the others do not reach.
VARIED = [
    "rms_norm | fp8_per_token",  # an ordered sum across warps
    "primus_mxfp4_shuffled",  # staged stores
    "awq_int4",  # scales that are spread over lanes
    "gguf_q5_0",  # a record, put together in shared memory
    "allspark_int8",  # a tile that skips rows
    "gptq_int3_act_order",  # gathered columns, and vectors of three bytes
    ODD_SCALES,  # scales that another launch puts in place
]


@pytest.mark.parametrize("name", formats())
@pytest.mark.sampled(3)
def test_the_library_is_tiled_where_thread_blocks_are_largest(name):
    for verb in ("quantize", "dequantize"):
        assert program_of(job_of(name, verb), "gfx942").general_because is None


@pytest.mark.parametrize("cols", [1368, 2880, 7168, 65536])
@pytest.mark.parametrize("spec", [*SERVING, "silu_mul | fp8_per_group", ODD_SCALES])
def test_odd_and_long_rows_stay_on_the_tiled_path(spec, cols):
    for target in ("sm_90", "gfx950"):
        assert program_of(job_of(spec), target, (16384, cols)).general_because is None


@pytest.mark.parametrize("spec", SERVING)
def test_a_serving_format_takes_one_launch(spec):
    assert len(program_of(job_of(spec)).summary) == 1


@pytest.mark.parametrize("spec", ["fp8_per_tensor", "nvfp4"])
def test_the_halves_of_a_dual_share_the_tensors_maximum(spec):
    single, dual = (program_of(job_of(spec, verb)).host.launches for verb in ("quantize", "dual"))
    assert len(dual) == len(single)


SQUARES = "format f { s: f32 per 64x64 = amax(x) / 15  data: i5 = x / s  decode = data * s }"


# A sector of the first holds 4 rows. 256 codes of the second are the fewest that end with a sector.
@pytest.mark.parametrize(("spec", "tile"), [("allspark_int8", "4 rows from"), (SQUARES, "64x256")])
def test_a_tile_grows_until_its_stores_fill_sectors(spec, tile):
    assert tile in program_of(job_of(spec)).summary[0]


def test_rows_of_records_are_stored_in_long_runs_at_a_width_with_few_factors_of_two():
    assert "x512," in program_of(job_of("gguf_q8_0"), shape=(16384, 2880)).summary[0]


def test_the_check_before_a_repack_is_tiled():
    source, target = (definition(name).recipe(BF16) for name in ("gptq_int4", "marlin_int4"))
    assert program_of(repacking(source, target).proof).general_because is None


def tunings():
    """`make test` gives each choice one format, in turn."""
    choices = [{name: value} for name, values in CHOICES.items() for value in values if name != "registers"]
    for i, choice in enumerate(choices):
        for j, spec in enumerate(VARIED):
            marks = () if i % len(VARIED) == j else pytest.mark.full
            yield pytest.param(spec, Tuning(**choice), marks=marks, id=f"{j}-{choice}")


@pytest.mark.parametrize(("spec", "tuning"), list(tunings()))
@pytest.mark.sampled(2)
def test_no_tuning_changes_a_bit(spec, tuning):
    with trying(tuning) as planned:
        assert_clean(definition(spec), "sim:sm_90", 11)
    assert planned


@pytest.mark.parametrize("backend", ["sim:sm_90", "sim:gfx950"])
@pytest.mark.parametrize("spec", VARIED, ids=range(len(VARIED)))
@pytest.mark.sampled(2)
def test_the_plans_for_large_tensors(spec, backend):
    """The simulator seldom affords a tensor that would get them."""
    subject = Kernels(backend)
    for case in fuzzing.cases(definition(spec), subject, 20, 0, ANYTHING):
        mismatch = compare(case.with_setup(as_if_large=True), subject)
        assert not mismatch, report(mismatch)


@pytest.mark.parametrize("type", ["u3", "u5", "i3", "e3m2"])
def test_columns_are_gathered_from_codes_that_straddle_bytes(type):
    spec = f"""format f {{
      group: i32 per column
      zeros: {type} per 1x32
      data:  f16 = x - pick(zeros, group, row)
      decode = data
    }}"""
    assert program_of(job_of(spec)).general_because is None
    assert_clean(definition(spec), "sim:sm_90", 15)
