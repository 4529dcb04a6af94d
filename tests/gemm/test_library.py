"""Every library format, against the float64 product of what the emulator decodes."""

import pytest
import torch

import qdsl
from tests.support.operands import check, fitting, quantized, ragged_depth, values, varied
from tests.support.tensors import normal

SIMULATORS = "sim:sm_90", "sim:gfx950", "sim:gfx1201"
DTYPES = torch.bfloat16, torch.float16, torch.float32
ROWS = 16, 1, 5, 9, 8
NAMES = qdsl.formats()

# Each simulator meets each dtype. `make test` takes a share of the formats, and `make test-full` the rest.
SHARE = 8
CASES = [
    pytest.param(
        name,
        SIMULATORS[i % 3],
        DTYPES[i // 3 % 3],
        ROWS[i % len(ROWS)],
        marks=[pytest.mark.full] * bool(i % SHARE),
        id=name,
    )
    for i, name in enumerate(NAMES)
]


def check_both(path, w, rows, dtype, device="cpu", backend=None):
    """Dense rows keep to the bound, and one-hot rows pick out columns of the decoded weights."""
    n, k = w.shape
    a, bias = normal(rows, k, dtype=dtype).to(device), normal(n, dtype=dtype).to(device)
    check(path, a, w, bias, backend=backend)
    columns = torch.linspace(k - 1, 0, rows).long()
    hot = torch.nn.functional.one_hot(columns, k).to(a)
    found = qdsl.matmul(hot, w, torch.zeros_like(bias), backend=backend)
    assert torch.equal(found.cpu().double(), values(w, dtype)[:, columns].T)


def weights(name):
    return quantized(name, varied(*fitting(name, 37, ragged_depth(name))))


@pytest.mark.parametrize("name", NAMES)
def test_dequantize_and_multiply(name):
    check_both("decoded", weights(name), 19, torch.bfloat16)


@pytest.mark.parametrize(("name", "backend", "dtype", "rows"), CASES)
def test_the_skinny_kernel_in_the_simulators(name, backend, dtype, rows):
    check_both("skinny", weights(name), rows, dtype, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_the_gpu(name):
    i = NAMES.index(name)
    ragged, whole = weights(name).to("cuda"), quantized(name, varied(*fitting(name, 256, 1024))).to("cuda")
    check_both("skinny", ragged, ROWS[i % len(ROWS)], DTYPES[i % 3], "cuda")
    check_both("skinny", whole, ROWS[i % 2], torch.bfloat16, "cuda")
    check_both("decoded", whole, 19, torch.bfloat16, "cuda")
    check(None, quantized(name, varied(*fitting(name, 40, 1024), seed=2)).to("cuda"), whole)
