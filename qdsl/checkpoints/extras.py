"""The packages of the optional extra `eval`."""

from importlib import import_module
from types import ModuleType

from qdsl.errors import QdslError


def require(module: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        advice = "in qdsl's folder, run: pip install '.[eval]'"
        raise QdslError(f"{purpose} needs the optional extra `eval` ({error}); {advice}") from error
