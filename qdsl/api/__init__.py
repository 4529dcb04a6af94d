"""The public classes, `Format` and `Quantized`. Their methods state requests, which `qdsl.dispatch` runs."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Imports the modules that need torch on first use, since loading a format does not."""
    if name not in ("cutting", "ops", "quantized", "quantizing"):
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return import_module(f"{__name__}.{name}")
