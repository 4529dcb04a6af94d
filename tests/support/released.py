"""What release 0.1.0 stored. tests/data/README.md describes the files."""

import functools
import hashlib
from pathlib import Path

import torch

import qdsl

FOLDER = Path(__file__).parents[1] / "data/0.1.0"


@functools.cache
def library():
    """Each library format's tensor, and the `x` that they hold."""
    return qdsl.load_file(FOLDER / "library.safetensors")


def hash_of_values(q):
    """As the files record it. Adding 0 makes the two zeros one."""
    return hashlib.sha256((q.dequantize(torch.float32) + 0).numpy().tobytes()).hexdigest()[:16]
