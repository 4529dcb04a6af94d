"""Files that a command writes where the user says, as for `--json`.

Such a file replaces only an earlier output that nobody has changed. The cache remembers each output by
the hash of its content, so nothing is left beside the file, and it may be moved.
"""

import os
from contextlib import suppress
from pathlib import Path

from qdsl.errors import QdslError
from qdsl.runtime.compile.builds import file_hash
from qdsl.runtime.compile.cache import cache_dir, publish


def check_output(path: Path) -> None:
    """Raises what `write_output` would, so that a command can refuse a path before its work."""
    if not _destination(path).parent.is_dir() or (path.exists() and not path.is_file()):
        raise QdslError(f"cannot write {path}: it must be a file in a folder that exists")
    if path.exists() and path.stat().st_size and not _receipt(path).exists():
        raise QdslError(
            f"{path} exists, and qdsl has no record of writing it as it is; remove it, or give another name"
        )


def write_output(path: Path, content: bytes) -> None:
    """Writes the whole file or nothing. A symbolic link stays one."""
    check_output(path)
    try:
        publish(_destination(path), content)
    except OSError as error:
        raise QdslError(f"cannot write {path}: {error.strerror}") from error
    record_output(path)


def record_output(path: Path) -> None:
    """Notes that qdsl wrote the file as it is."""
    with suppress(OSError):  # without its receipt, the file is only safer
        publish(_receipt(path), b"")


def _destination(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _receipt(path: Path) -> Path:
    return cache_dir() / "outputs" / file_hash(path)
