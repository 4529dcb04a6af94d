"""A compiler for quantization formats."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qdsl.api.formats import Format, formats, fp8_type, load, parse
from qdsl.errors import QdslError

if TYPE_CHECKING:
    from qdsl.api.quantized import Quantized

__all__ = ["Format", "QdslError", "Quantized", "formats", "fp8_type", "load", "parse"]

# These need torch, so their modules are imported on first use.
_LAZY = {"Quantized": "qdsl.api.quantized"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qdsl' has no attribute '{name}'")
    value = globals()[name] = getattr(import_module(_LAZY[name]), name)
    return value
