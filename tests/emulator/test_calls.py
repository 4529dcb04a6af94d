import tracemalloc

import numpy as np
import pytest

from qdsl import emulator
from qdsl.model import jobs
from qdsl.model.calls import Call, Stacking, Strides
from qdsl.model.numbers import F16, F32
from tests.support.emulation import compute, dense_call, launch, quantize, raw, recipe_of

pytestmark = pytest.mark.filterwarnings("error")

SCALED = "s: u8 per tensor = amax(x) v: u8 round stochastic = x decode = v + s"


def test_inputs_follow_their_types_and_strides_or_come_by_value():
    recipe = recipe_of("input w per column input b per tensor v: u8 = x * w + b decode = v", dtype=F16)
    job = jobs.quantize(recipe, {"x": F16, "w": F32, "b": None})
    call = Call(2, 3, {"x": Strides(0, 1, 4), "w": Strides(0, 0, 0)})
    stored = launch(job, call, x=raw(np.arange(10, dtype=np.float16)), w=raw(np.float32(2)), b=100.0)
    assert stored["v"].tolist() == [100, 108, 116, 102, 110, 118]


def test_an_output_may_overwrite_an_input():
    job = jobs.quantize(recipe_of("a: f32 = x + 1 b: f32 = x decode = a"), {"x": F32})
    x, b = np.array([[1, 2]], np.float32), np.zeros(2, np.float32)
    emulator.run(job, dense_call(x), {"x": raw(x), "a": raw(x), "b": raw(b)})
    assert (x.tolist(), b.tolist()) == ([[2, 3]], [1, 2])


def test_a_batch_is_its_matrices_one_after_another_each_with_its_own_seed():
    recipe = recipe_of(SCALED)
    x = np.random.default_rng(0).uniform(0, 99, (3, 2, 5)).astype(np.float32)
    call = dense_call(x, stacking=Stacking.BATCH, matrices=3, seed_by_value=False)
    stored = launch(jobs.quantize(recipe, {"x": F32}), call, x=raw(x), seed=raw(np.int64(-9)))
    alone = [quantize(recipe, matrix, seed=m * 0x9E3779B97F4A7C15 - 9) for m, matrix in enumerate(x)]
    for name, data in stored.items():
        assert data.tolist() == [byte for matrix in alone for byte in matrix[name]]


def test_rows_past_a_count_are_padding():
    recipe = recipe_of(SCALED)
    x = np.arange(1, 13, dtype=np.float32).reshape(3, 2, 2)
    call = dense_call(x, stacking=Stacking.COUNTS, matrices=3)
    counts = raw(np.int32([1, -5, 7]))
    stored = launch(jobs.quantize(recipe, {"x": F32}), call, x=raw(x), counts=counts, seed=0)
    assert stored["s"].tolist() == [2, 0, 12]
    assert stored["v"].tolist() == [1, 2, 0, 0, 0, 0, 0, 0, 9, 10, 11, 12]
    out = launch(jobs.dequantize(recipe, F32), call, counts=counts, **stored)["out"]
    assert out.view(np.float32).tolist() == [3, 4, 0, 0, 0, 0, 0, 0, 21, 22, 23, 24]


def test_row_groups_take_the_bytes_that_they_would_alone():
    recipe = recipe_of("input w per row s: u8 per 2x1 = amax(x) v: u8 = x + w decode = v - s")
    x = np.arange(1, 7, dtype=np.float32).reshape(6, 1)
    strides = {"x": Strides(0, 1, 1), "w": Strides(0, 1, 0)}
    call = Call(6, 1, strides, stacking=Stacking.OFFSETS, matrices=3)
    offsets = raw(np.int32([3, 1, 5]))
    job = jobs.quantize(recipe, {"x": F32, "w": F32})
    stored = launch(job, call, x=raw(x), w=raw(10 * x), offsets=offsets)
    assert stored["s"].tolist() == [2, 3, 5, 0]
    assert stored["v"].tolist() == [11, 22, 33, 44, 55, 0]
    out = launch(jobs.dequantize(recipe, F32), call, offsets=offsets, **stored)["out"]
    assert out.view(np.float32).tolist() == [9, 20, 30, 39, 50, 0]


def test_the_column_half_of_row_groups_is_each_groups_transpose():
    half = jobs.quantize(recipe_of("v: u8 = x decode = v"), {"x": F32})
    x = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
    call = dense_call(x, stacking=Stacking.OFFSETS, matrices=2)
    stored = launch(jobs.dual(half, half), call, x=raw(x), offsets=raw(np.int32([2, 99])))
    assert stored["v.T"].tolist() == [1, 3, 2, 4, 5, 6]


def test_invalid_arithmetic_warns_of_nothing():
    x = [[0, np.inf, np.nan, 3e38, -1]]
    assert np.isnan(compute("sqrt(x / x * x * x * x) + exp(x) + f16(x) + pow2_ceil(x)", x)[:3]).all()


def test_intermediates_are_freed():
    x = np.ones((512, 1024), np.float32)
    recipe = recipe_of(f"v: u8 = x{' + 1' * 40} decode = v")
    tracemalloc.start()
    stored = quantize(recipe, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (stored["v"] == 41).all()
    assert peak < 6 * x.nbytes
