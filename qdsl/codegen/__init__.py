"""From a job to the source of its kernels. docs/generator.md is the guide."""

from importlib import import_module
from typing import TYPE_CHECKING

from qdsl.codegen.tuning import Tuning

if TYPE_CHECKING:
    from qdsl.codegen.generator import generate

__all__ = ["Tuning", "generate"]


def __getattr__(name: str) -> object:
    """Imports the generator on first use. A build step needs only `program` and `targets`, and no NumPy."""
    if name != "generate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("qdsl.codegen.generator").generate
