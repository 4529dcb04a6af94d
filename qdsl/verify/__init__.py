"""Holds kernels, qdsl's and other people's, to the emulator. The names here are for a user's own tests."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qdsl.verify.testing import assert_matches, specs, tensors

__all__ = ["assert_matches", "specs", "tensors"]


def __getattr__(name: str) -> Any:
    """Imports a name on first use, since they need torch and `qdsl check` does without it."""
    if name not in __all__:
        raise AttributeError(f"module 'qdsl.verify' has no attribute '{name}'")
    return getattr(import_module("qdsl.verify.testing"), name)
