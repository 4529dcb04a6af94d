"""A run is bounded on any legal spec, and is never in vain."""

from dataclasses import replace

import pytest

from qdsl import lang
from qdsl.verify import fuzzing
from qdsl.verify.cases import Setup, Verb, footprint
from qdsl.verify.evidence import Inconclusive, conclusive
from qdsl.verify.examples import example
from qdsl.verify.exhaustive import Sweep
from qdsl.verify.input_limits import Limits
from qdsl.verify.mismatches import compare
from qdsl.verify.sizing import sized
from qdsl.verify.subjects import Kernels
from qdsl.verify.textures import Texture
from tests.support import toys

SIMULATOR = "sim:sm_90"
WIDE_TILES = "layout wide = (R) (C i:1048576) -> C R i"


def definition(statements):
    return lang.parse(f"{WIDE_TILES}  format f {{ {statements}  decode = data }}")


@pytest.mark.parametrize(
    "statements",
    [
        "pad 1024x1024  data: i8 = x",
        "pad 1048576x1  data: i8 = x",
        "data: i8 = hadamard(x, 1048576)",
        "data: i8 in wide = x",
        "data: i8 = x  record whole per 1x1048576 = data",
    ],
)
def test_a_format_with_huge_tiles_gets_few_and_small_cases(statements):
    huge = definition(statements)
    for verb in Verb:
        for shape in ((515, 160), (2, 65792), (0, 128)):
            assert footprint(huge, sized(huge, Setup(*shape, verb), Limits())).largest <= 1 << 21
    assert 3 <= fuzzing.default_count(huge, Kernels(SIMULATOR), Limits()) <= fuzzing.EXAMPLES / 2
    with pytest.raises(Inconclusive, match="too large"):
        Sweep(huge, "bf16", Limits(), stacked=True)


def test_a_format_with_huge_arrays_is_not_run():
    arrays = " ".join(f"array t{i}: f32[2048, 4096]" for i in range(20))
    huge = definition(f"{arrays}  data: i8 = {' + '.join(f't{i}[x, x]' for i in range(20))}")
    with pytest.raises(Inconclusive, match="too large to run"):
        fuzzing.cases(huge, Kernels(SIMULATOR), 1, 0, Limits())


def test_the_largest_formats_of_the_library_get_the_usual_count():
    for name in ("aqlm_1x16", "marlin_int4", "primus_mxfp4_hadamard", "deepseek_v4_kv"):
        assert fuzzing.default_count(lang.load(name), Kernels(SIMULATOR), Limits()) == fuzzing.EXAMPLES


def test_a_long_search_gets_fewer():
    assert 20 < fuzzing.default_count(lang.load("gguf_q4_k"), Kernels(SIMULATOR), Limits()) < fuzzing.EXAMPLES


def test_a_launch_that_would_take_hours_is_not_simulated():
    class Wasteful(Kernels):
        def _program(self, case, call):
            launch = toys.launch("k", workgroups=(1 << 30, 1, 1))
            return replace(super()._program(case, call), launches=lambda _: [launch])

    with pytest.raises(Inconclusive, match="too many threads"):
        compare(example(lang.load("mxfp8"), Setup(1, 32), Texture(), Limits()), Wasteful(SIMULATOR))


def test_a_budget_that_drew_only_empty_inputs_and_zeros_is_extended():
    mxfp8 = lang.load("mxfp8")
    empty, zeros, ordinary = (
        example(mxfp8, Setup(rows, 32), Texture(zeros=share), Limits())
        for rows, share in ((0, 0), (2, 1), (2, 0))
    )
    chosen = conclusive([empty, zeros, zeros, ordinary, ordinary], 2)
    assert list(map(id, chosen)) == [id(empty), id(zeros), id(ordinary)]
    for cases in ([], [empty, zeros]):
        with pytest.raises(Inconclusive):
            list(conclusive(cases, 2))
