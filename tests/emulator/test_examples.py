"""The example specs give the bytes that other projects produced."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from qdsl import emulator, lang
from qdsl.model import jobs
from qdsl.model.numbers import BF16, F16, F32
from tests.support.emulation import dense_call, launch, raw

DATA = Path(__file__).parents[1] / "data"
VECTORS = dict(np.load(DATA / "examples.npz"))
DTYPES = {"bfloat16": BF16, "float16": F16, "float32": F32}
NAMES = sorted({key.split(".")[0] for key in VECTORS})
DUAL = sorted({key.split(".")[0] for key in VECTORS if ".T." in key})


@cache
def examples():
    return {d.name: d for path in (DATA / "examples").glob("*.qdsl") for d in lang.load_all(path)}


def quantized(name, x, dual=False):
    dtype = DTYPES[str(VECTORS[f"{name}.dtype"])]
    job = jobs.quantize(examples()[name].recipe(dtype), {"x": dtype})
    return launch(jobs.dual(job, job) if dual else job, dense_call(x), x=raw(emulator.encode(dtype, x)))


@pytest.mark.parametrize("name", NAMES)
def test_bytes(name):
    for tensor, data in quantized(name, VECTORS[f"{name}.x"]).items():
        np.testing.assert_array_equal(data, VECTORS[f"{name}.{tensor}"].ravel())


@pytest.mark.parametrize("name", DUAL)
def test_the_column_half_by_the_transpose_and_by_a_dual_job(name):
    x = VECTORS[f"{name}.x"]
    dual = quantized(name, x, dual=True)
    for tensor, data in quantized(name, x.T).items():
        np.testing.assert_array_equal(data, VECTORS[f"{name}.T.{tensor}"].ravel())
        np.testing.assert_array_equal(dual[f"{tensor}.T"], data)
        np.testing.assert_array_equal(dual[tensor], VECTORS[f"{name}.{tensor}"].ravel())
