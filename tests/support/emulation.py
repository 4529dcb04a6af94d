"""Runs specs on the emulator with NumPy alone."""

import numpy as np

from qdsl import emulator, lang
from qdsl.model import jobs
from qdsl.model.calls import Call, Strides
from qdsl.model.numbers import F32

JUNK = 0xA5


def recipe_of(statements, definitions="", dtype=F32):
    return lang.parse(f"{definitions}\nformat f {{ {statements} }}").recipe(dtype)


def raw(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def launch(job, call, **buffers):
    """The outputs' bytes, in buffers that held junk before."""
    outputs = {o.tensor.name: np.full(call.nbytes(o.tensor), JUNK, np.uint8) for o in job.outputs}
    emulator.run(job, call, buffers | outputs)
    return outputs


def dense_call(x, **options):
    rows, cols = x.shape[-2:]
    return Call(rows, cols, {"x": Strides(rows * cols * (x.ndim > 2), cols, 1)}, **options)


def quantize(recipe, x, **buffers):
    x = np.asarray(x, np.float32)
    job = jobs.quantize(recipe, {"x": F32})
    return launch(job, dense_call(x), x=raw(x), **buffers)


def dequantize(recipe, shape, stored):
    return launch(jobs.dequantize(recipe, F32), Call(*shape), **stored)["out"].view(np.float32).reshape(shape)


def compute(expression, x, per="", definitions="", **buffers):
    """The grid of one statement, row after row."""
    recipe = recipe_of(f"v: f32 {per and 'per ' + per} = {expression} decode = v", definitions)
    return quantize(recipe, x, **buffers)["v"].view(np.float32)


def assert_same_bits(actual, expected):
    """Tells the two zeros apart, but not one NaN from another."""
    actual, expected = (np.asarray(a, np.float32).reshape(-1) for a in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))
