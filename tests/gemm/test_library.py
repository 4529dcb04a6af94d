"""Every library format, against the float64 product of what the emulator decodes."""

import pytest
import torch

import qdsl
from tests.support.operands import check, check_one_hot, fitting, quantized, ragged_depth, varied
from tests.support.tensors import normal

SIMULATORS = "sim:sm_90", "sim:gfx950", "sim:gfx1201", "sim:sm_80", "sim:gfx942"
DTYPES = torch.bfloat16, torch.float16, torch.bfloat16, torch.float32
ROWS = 16, 1, 70, 9, 33, 8, 100
NAMES = qdsl.formats()

# Each simulator meets each dtype. `make test` takes a share of the formats, and `make test-full` the rest.
SHARE = 8
CASES = [
    pytest.param(
        name,
        SIMULATORS[i % 5],
        DTYPES[i // 5 % 4],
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
    check_one_hot(w, rows, dtype, backend)


def weights(name):
    return quantized(name, varied(*fitting(name, 37, ragged_depth(name))))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(3)
def test_dequantize_and_multiply(name):
    check_both("decoded", weights(name), 19, torch.bfloat16)


@pytest.mark.parametrize(("name", "backend", "dtype", "rows"), CASES)
def test_the_generated_kernel_in_the_simulators(name, backend, dtype, rows):
    w = weights(name)
    check_both("fused", qdsl.prepack(w, backend=backend) if rows % 2 else w, rows, dtype, backend=backend)


@pytest.mark.parametrize(("name", "rows"), [("gptq_int4", 70), ("mxfp4", 9)])
def test_the_wmma_of_rdna_3(name, rows):
    check_both("fused", weights(name), rows, torch.bfloat16, backend="sim:gfx1151")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(3)
def test_prepacking_keeps_the_values_and_leads_back_to_the_bytes(name):
    w = weights(name)
    packed = qdsl.prepack(w)
    back = packed.repack(w.format)
    assert torch.equal(packed.dequantize(), w.dequantize()) and qdsl.prepack(packed) is packed
    assert all(back.tobytes(tensor) == w.tobytes(tensor) for tensor in w)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_the_gpu(name):
    i = NAMES.index(name)
    ragged, whole = weights(name).to("cuda"), quantized(name, varied(*fitting(name, 256, 1024))).to("cuda")
    check_both("fused", ragged, 1 + i % 16, DTYPES[i % 4], "cuda")
    check_both(None, qdsl.prepack(whole), ROWS[i % len(ROWS)], torch.bfloat16, "cuda")
    check_both(None, whole, 300, torch.bfloat16, "cuda")
    check(None, quantized(name, varied(*fitting(name, 40, 1024), seed=2)).to("cuda"), whole)
