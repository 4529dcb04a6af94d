"""A compiler for quantization formats."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qdsl.errors import QdslError
from qdsl.pickles import allow_in_torch_load

if TYPE_CHECKING:
    from qdsl import nn
    from qdsl.api.cutting import cat
    from qdsl.api.formats import Format, formats, fp8_type, load, parse
    from qdsl.api.quantized import Quantized
    from qdsl.checkpoints import load_file, save_file
    from qdsl.gemm import explain_matmul, matmul, prepack

__version__ = "0.2.0"

__all__ = [
    "Format",
    "QdslError",
    "Quantized",
    "cat",
    "explain_matmul",
    "formats",
    "fp8_type",
    "load",
    "load_file",
    "matmul",
    "nn",
    "parse",
    "prepack",
    "save_file",
]

# Each name's module is imported on first use, so that a program pays only for what it needs: torch above all.
_LAZY = {
    **dict.fromkeys(("Format", "formats", "fp8_type", "load", "parse"), "qdsl.api.formats"),
    "Quantized": "qdsl.api.quantized",
    "cat": "qdsl.api.cutting",
    "explain_matmul": "qdsl.gemm",
    "load_file": "qdsl.checkpoints",
    "matmul": "qdsl.gemm",
    "prepack": "qdsl.gemm",
    "save_file": "qdsl.checkpoints",
}

allow_in_torch_load()


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("qdsl.nn")
    if name not in _LAZY:
        raise AttributeError(f"module 'qdsl' has no attribute '{name}'")
    value = globals()[name] = getattr(import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
