"""The library and the examples under NVIDIA's compute-sanitizer. Run as a module, this makes the calls."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qdsl
from qdsl.timing.workloads import operands
from qdsl.verify.cases import Setup, fitted
from tests.support.fuzzing import examples

SHARDS = 5
SHAPES = (37, 201), (130, 1368), (1025, 2176)  # the last gets the plans for large tensors
PRODUCTS = "ragged or experts or padding or test_8_bit_activations or invariance or columns"


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
def test_it_finds_nothing(tool, shard):
    sanitize(tool, "tests.test_compute_sanitizer", str(shard))


def sanitize(tool, *module, kernels=None):
    """With torch's allocator off, each tensor is an allocation of its own and starts uninitialized."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    command += ["--kernel-name", f"kns={kernels}"] * bool(kernels)  # racecheck objects to cuBLAS
    done = subprocess.run(
        [*command, sys.executable, "-m", *module],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "SUMMARY: 0 " in done.stdout


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_it_finds_nothing_in_the_gemm(tool):
    """initcheck objects by design, since counters are read before anything is written there."""
    sanitize(tool, "pytest", "-q", "-m", "gpu", "tests/gemm", "-k", PRODUCTS, kernels="multiply_")


def exercise(format, shape, device):
    """Copying the results to the host makes initcheck look at every byte, padding included."""
    setup = fitted(format.definition, Setup(*shape))
    x = torch.randn(setup.rows, setup.cols, dtype=torch.bfloat16).to(device)
    q = format.quantize(x, **operands(format, x))
    for key in q:
        q.tobytes(key)
    q.dequantize().cpu()


def formats(shard):
    return [*map(qdsl.load, qdsl.formats()), *map(qdsl.Format, examples().values())][shard::SHARDS]


if __name__ == "__main__":
    for format in formats(int(sys.argv[1])):
        for shape in SHAPES:
            exercise(format, shape, "cuda")
