"""Blocks, layouts and rows whose sizes are not powers of two."""

from dataclasses import replace

import pytest

from qdsl.model.calls import Stacking
from qdsl.verify.cases import Indexing, Memory, Setup, Verb, fitted
from qdsl.verify.examples import Texture, example
from qdsl.verify.mismatch_reports import report
from qdsl.verify.mismatches import compare
from qdsl.verify.subjects import Kernels
from tests.support.fuzzing import ANYTHING, assert_clean
from tests.support.programs import definition, instructions, job_of, program_of

SCALED = "format f {{ {} scale: f32 per {} = {}  data: {} = x / scale  decode = data * scale {} }}"


def scaled(block, size="amax(x)", element="e4m3", before="", after=""):
    return SCALED.format(before, block, size, element, after)


TILED = {
    "96": "mxfp8(block = 1x96)",
    "24, with scales shared out": scaled("1x24", "sqrt(mean(x * x))", "i4"),
    "20, whose vectors share a word": "mxfp4(block = 1x20)",
    "square": scaled("12x12", "sum(abs(x))"),
    "down the columns": scaled("24x1", "peak(x)"),
    "in order": scaled("1x40", "sum_in_order(abs(x))", "e2m1 round stochastic"),
    "nested": scaled("1x96", "highest(top)", before="let top per 1x8 = lowest(x + pos(5))"),
    "twice the side": scaled("1x96", "sum(top) + pick(top, 1, 1x96)", before="let top per 1x48 = amax(x)"),
    "under a row's scale": scaled("1x24", "amax(x) / top", before="let top per row = highest(x)"),
    "under the tensor's": scaled(
        "1x24", "part / top", before="let part per 1x24 = amax(x) let top per tensor = sum(part)"
    ),
    "after a norm": "rms_norm | mxfp8(block = 1x48)",
    "rotated and padded": scaled("1x48", "amax(hadamard(x, 16))", before="pad 1x48"),
    "record": scaled("1x24", element="i4", after="record blocks per 1x24 = scale, data"),
    "layout": "layout tiles = (R r:2) (C c:24) -> R C r c\n" + scaled("1x8", element="i8 in tiles"),
}


@pytest.mark.parametrize("name", TILED)
def test_an_odd_side_is_tiled(name):
    for verb in ("quantize", "dequantize"):
        assert program_of(job_of(TILED[name], verb), shape=(1536, 7680)).general_because is None


def backends():
    for number, name in enumerate(TILED):
        yield pytest.param(name, ("sim:sm_90", "sim:gfx950")[number % 2], 6)
        yield pytest.param(name, ("sim:gfx950", "sim:sm_90")[number % 2], 70, marks=pytest.mark.full)
        yield pytest.param(name, "gpu", 30, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("name", "backend", "count"), list(backends()))
def test_kernels_equal_the_emulator(name, backend, count):
    assert_clean(definition(TILED[name]), backend, count)


@pytest.mark.parametrize("block", ["128x8", "4x5"])
def test_a_pick_from_memory_may_have_blocks_that_cross_the_runs(block):
    layout = "layout threes = (R a:3) (C b:3) -> C R a b"
    text = f"{layout} format f {{ data: f32 in threes = pick(x, pos(8) + 1, {block})  decode = data }}"
    assert_clean(definition(text), "sim:sm_90", 4)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (scaled("1x72", "amax(top)", before="let top per 1x24 = amax(x)"), "1x72 blocks and its side of 24"),
        (scaled("1x48", "sum(x - top)", before="let top per 1x24 = amax(x)"), "its sum pairs values"),
        ("mxfp4(block = 1x25)", "a run of 25 elements does not fill whole bytes"),
    ],
)
def test_sides_that_tiles_cannot_take_are_named(spec, reason):
    assert reason in program_of(job_of(spec)).general_because


@pytest.mark.parametrize(
    ("cols", "threads"), [(2880, 96), (5120, 160), (7168, 224), (8192, 256), (28672, 448), (53248, 896)]
)
def test_no_warp_is_launched_beyond_the_end_of_a_row(cols, threads):
    (launch,) = program_of(job_of("rms_norm | fp8_per_token"), shape=(16384, cols)).host.launches
    assert launch.threads == threads


WHOLE_ROWS = {
    "rms_norm | fp8_per_token": 5120,
    "int8_per_token_azp": 2880,
    "silu_mul | nvfp4_per_token": 2 * 10248,
    scaled("row", "sum(top)", before="let top per 1x2048 = lowest(x)"): 4100,
    scaled("row", "lowest(abs(x))", before="pad 1x2048"): 4100,
    "rms_norm | fp8_per_group": 640,
    "fp8_per_token": 576,
    "int8_per_token": 53248,
    "add_rms_norm | int8_per_token": 1531,
}


@pytest.mark.parametrize(
    "backend",
    [
        "sim:sm_90",
        pytest.param("sim:gfx950", marks=pytest.mark.full),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("spec", WHOLE_ROWS, ids=range(len(WHOLE_ROWS)))
def test_rows_that_fill_part_of_a_tile(spec, backend):
    format, subject = definition(spec), Kernels(backend)
    setup = fitted(format, Setup(3, WHOLE_ROWS[spec], as_if_large=True))
    mismatch = compare(example(format, setup, Texture(), ANYTHING), subject)
    assert not mismatch, report(mismatch)


OVERHANGING = [
    ("mxfp8", Setup(19, 529)),
    ("mxfp4", Setup(19, 275, dtype="f16", misaligned=(True, True))),
    ("mxfp6", Setup(19, 131, dtype="f32")),
    ("mxfp8", Setup(3, 5)),
    ("mxfp8", Setup(19, 256, memory=Memory.RAGGED)),
    ("mxfp8", Setup(67, 70, Verb.DUAL, stacking=Stacking.OFFSETS)),
    ("mxfp4", Setup(19, 529, Verb.DEQUANTIZE)),
    ("fp8_per_group", Setup(19, 258, indexing=Indexing.SLOTS)),
    ("add_rms_norm | int8_per_token_azp", Setup(3, 4097)),
    ("silu_mul | fp8_per_token", Setup(5, 2 * 333)),
]


@pytest.mark.parametrize(
    "backend",
    [
        "sim:sm_90",
        pytest.param("sim:gfx950", marks=pytest.mark.full),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("spec", "setup"), OVERHANGING, ids=range(len(OVERHANGING)))
def test_vectors_that_overhang_the_ends_of_rows(spec, setup, backend):
    format = definition(spec)
    case = example(format, fitted(format, replace(setup, as_if_large=True)), Texture(), ANYTHING)
    mismatch = compare(case, Kernels(backend))
    assert not mismatch, report(mismatch)


@pytest.mark.parametrize("verb", ["quantize", "dequantize"])
def test_an_odd_width_moves_whole_vectors(verb):
    code = instructions(program_of(job_of("mxfp8", verb), shape=(16384, 4097)))
    assert "STG.E.128" in code and ("LDG.E.128" in code or verb == "dequantize")
