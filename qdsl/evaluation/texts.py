"""The text that a model is scored on."""

from importlib.resources import files
from pathlib import Path

from qdsl.errors import QdslError

CONTEXT, TOKENS = 512, 8192


def read_text(path: Path | None = None) -> str:
    """A UTF-8 file, or the included sample."""
    file = path or files("qdsl.evaluation") / "sample.txt"
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise QdslError(f"{path}: cannot be read as UTF-8 text; save it in that encoding") from error
