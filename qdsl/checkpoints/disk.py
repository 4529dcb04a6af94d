"""Reading and writing files, with errors that name them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from qdsl.errors import QdslError
from qdsl.runtime.compile.cache import drafting


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A draft to write, which replaces `path` once it is whole and on the disk."""
    try:
        with drafting(path) as draft:
            draft.touch()
            mode = draft.stat().st_mode
            yield draft
            draft.chmod(mode)  # safetensors makes its files private, whatever the umask
            with draft.open("rb") as file:
                os.fsync(file.fileno())
    except (OSError, SafetensorError) as error:
        raise QdslError(f"cannot write {path}: {_cause(error)}") from error


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """A safetensors file. Its tensors are views of one mapping, which lives as long as any of them."""
    if not path.is_file():
        raise QdslError(f"cannot read {path}: there is no such file")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except OSError as error:
        raise QdslError(f"cannot read {path}: {_cause(error)}") from error
    except SafetensorError as error:
        raise QdslError(f"{path} is cut short, damaged or not a safetensors file ({error})") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise QdslError(f"cannot read {path}: {_cause(error)}") from error
    if not isinstance(content, dict):
        raise QdslError(f"cannot read {path}: it is not a JSON object")
    return content


def json_bytes(content: object) -> bytes:
    """Indented JSON. Infinity and NaN, which models' configurations have, are spelt as Python reads them."""
    return (json.dumps(content, indent=2) + "\n").encode()


def write_json(path: Path, content: object) -> None:
    with atomically(path) as draft:
        draft.write_bytes(json_bytes(content))


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
