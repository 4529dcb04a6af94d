"""A compiler for quantization formats."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qdsl.api.formats import Format, formats, fp8_type, load, parse
from qdsl.errors import QdslError

if TYPE_CHECKING:
    from qdsl import nn
    from qdsl.api.quantized import Quantized
    from qdsl.checkpoints import load_file, save_file
    from qdsl.gemm import explain_matmul, matmul

__all__ = [
    "Format",
    "QdslError",
    "Quantized",
    "explain_matmul",
    "formats",
    "fp8_type",
    "load",
    "load_file",
    "matmul",
    "nn",
    "parse",
    "save_file",
]

# These need torch, so their modules are imported on first use.
_LAZY = {
    "Quantized": "qdsl.api.quantized",
    "explain_matmul": "qdsl.gemm",
    "load_file": "qdsl.checkpoints",
    "matmul": "qdsl.gemm",
    "save_file": "qdsl.checkpoints",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("qdsl.nn")
    if name not in _LAZY:
        raise AttributeError(f"module 'qdsl' has no attribute '{name}'")
    value = globals()[name] = getattr(import_module(_LAZY[name]), name)
    return value
