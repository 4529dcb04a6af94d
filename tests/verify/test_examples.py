"""The fuzzer's inputs have what they are meant to have."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

from qdsl import emulator, lang
from qdsl.codegen.heuristics import FEW_ELEMENTS
from qdsl.model.calls import Stacking
from qdsl.model.numbers import BF16, F16
from qdsl.verify import fuzzing
from qdsl.verify.cases import Memory, Setup, Verb
from qdsl.verify.examples import example
from qdsl.verify.exhaustive import Sweep
from qdsl.verify.input_limits import DTYPE_NAMES, Limits
from qdsl.verify.peers import Peer
from qdsl.verify.subjects import Kernels
from qdsl.verify.textures import Texture


class Anything(Kernels):
    def cost(self, case):
        return 0


@cache
def default_cases(seed=0):
    return list(fuzzing.cases(lang.load("mxfp8"), Anything("sim:sm_90"), fuzzing.EXAMPLES, seed, Limits()))


def test_a_default_run_has_every_kind_of_call():
    setups = {case.setup for case in default_cases()}
    assert len(setups) < 40  # each costs a build
    assert {(s.verb, s.dtype) for s in setups} >= {(Verb.QUANTIZE, dtype) for dtype in DTYPE_NAMES}
    assert {s.verb for s in setups} == set(Verb)
    quantizing = [s for s in setups if s.verb is Verb.QUANTIZE]
    assert {s.stacking for s in quantizing} == set(Stacking) and {s.memory for s in quantizing} == set(Memory)
    assert {s.misaligned for s in quantizing} == {(False, False), (True, False), (False, True)}
    assert any(s.memory is Memory.CONTIGUOUS and s.stacking is Stacking.SINGLE for s in setups)
    assert {0} < {s.rows * s.cols for s in setups} and max(s.rows * s.cols for s in setups) > FEW_ELEMENTS
    assert max(s.rows for s in setups) > 256 and max(s.cols for s in setups) >= 32768


def test_a_simulator_affords_every_stacking():
    cases = fuzzing.cases(lang.load("mxfp8_swizzled"), Kernels("sim:sm_90"), fuzzing.EXAMPLES, 0, Limits())
    assert {c.setup.stacking for c in cases if c.setup.rows * c.setup.cols > 1000} == set(Stacking)


def test_a_default_run_has_every_kind_of_value():
    cases = [c for c in default_cases() if c.setup.verb is not Verb.DEQUANTIZE and c.setup.dtype != "f16"]
    x = np.concatenate([matrix.grids["x"].ravel()[:50_000] for case in cases for matrix in case.matrices])
    for kind in (np.isnan(x), np.isinf(x), x == 0, (x != 0) & (abs(x) < 2.0**-126), abs(x) > 2.0**127):
        assert set(np.signbit(x[kind])) == {False, True}


def test_every_small_setup_has_an_input_whose_rows_peak_at_their_ends():
    def peaks_last(case):
        sizes = [abs(m.grids["x"]) for m in case.matrices if m.rows]
        return all((x[:, -1] > x[:, :-1].max(axis=1, initial=0)).all() for x in sizes)

    cases = [c for c in default_cases() if c.setup.verb is not Verb.DEQUANTIZE]
    small = {s for s, n in Counter(c.setup for c in cases).items() if n == fuzzing.INPUTS_PER_SETUP}
    assert len(small) > 10 and small == {c.setup for c in cases if c.setup in small and peaks_last(c)}


def test_a_subject_that_affords_nothing_gets_tiny_plain_calls():
    class Nothing(Kernels):
        def cost(self, case):
            return 2

    setups = {case.setup for case in fuzzing.cases(lang.load("mxfp8"), Nothing("sim:sm_90"), 20, 0, Limits())}
    assert {(s.verb, s.stacking) for s in setups} == {
        (Verb.QUANTIZE, Stacking.SINGLE),
        (Verb.DEQUANTIZE, Stacking.SINGLE),
    }
    assert max(s.rows * s.cols for s in setups) < 1000


def test_a_seed_decides_everything():
    def first(seed):
        cases = fuzzing.cases(lang.load("mxfp8"), Anything("sim:sm_90"), 7, seed, Limits())
        return [(c.setup, c.seed, [g.tobytes() for m in c.matrices for g in m.grids.values()]) for c in cases]

    assert first(1) == first(1) != first(2)


def aimed_x(spec, dtype, aims):
    return (
        example(lang.load(spec), Setup(64, 128, dtype=dtype), Texture(aims=aims), Limits())
        .matrices[0]
        .grids["x"]
    )


@pytest.mark.parametrize(("dtype", "least"), [("f32", 300), ("f16", 1), ("bf16", 1)])
def test_aiming_tells_a_division_from_a_product(dtype, least):
    def disagreements(x):
        scale, type = (
            abs(x).max(1, keepdims=True) / np.float32(448),
            lang.load("mxfp8").recipe(BF16).fields[1].codes.type,
        )
        return np.count_nonzero(emulator.encode(type, x / scale) != emulator.encode(type, x * (1 / scale)))

    plain, aimed = (disagreements(aimed_x("fp8_per_token", dtype, aims)) for aims in (0, 4))
    assert aimed >= max(least, 3 * plain)


def test_aiming_finds_the_ties_of_a_scale_and_of_shifted_codes():
    blocks = aimed_x("mxfp8", "f32", 4).reshape(-1, 32)
    assert np.mean(np.frexp(abs(blocks).max(1))[0] == 0.5) > 0.1
    x = aimed_x("int8_per_token_azp", "f32", 4)
    steps = x * (1 / ((x.max(1) - x.min(1)) / np.float32(255)))[:, None]
    assert np.mean(steps % 1 == 0.5) > 0.05


def test_limits_are_kept():
    limits = Limits(("f16",), (3, 48), magnitudes=(0.5, 64))
    for case in fuzzing.cases(lang.load("nvfp4"), Peer("f", None, "cpu"), 40, 0, limits):
        (matrix,), setup = case.matrices, case.setup
        assert setup.is_plain and setup.dtype == "f16" and setup.rows % 3 == setup.cols % 48 == 0
        assert 0.5 <= abs(matrix.grids["x"]).min() <= abs(matrix.grids["x"]).max() <= 64


def test_a_sweep_puts_every_value_under_every_scale_that_can_hold_it():
    definition, pairs = lang.load("mxfp4"), np.zeros((256, 1 << 16), bool)
    scale = definition.recipe(F16).fields[0].codes
    for case in Sweep(definition, "f16", Limits(), stacked=True):
        for x in (matrix.grids["x"] for matrix in case.matrices):
            (codes,) = emulator.evaluate([scale], *x.shape, {"x": x})
            pairs[codes.repeat(32, axis=1), x.astype(np.float16).view(np.uint16)] = True
    sizes = abs(np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64))
    for exponent in range(-14, 16):  # of the block's maximum, which e2m1 scales by a further 4
        assert pairs[exponent + 125, sizes < 2.0 ** (exponent + 1)].all()
    assert pairs[255, ~np.isnan(sizes)].all()
