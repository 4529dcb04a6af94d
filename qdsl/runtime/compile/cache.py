"""The build cache.

An entry is a folder named by a build's content. It holds a file for each compiler that has built it: the
binary, then its SHA-256. Files appear by rename and name no path, so a hit takes no lock and writes
nothing, and the cache can be moved.
"""

import hashlib
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from qdsl.errors import QdslError
from qdsl.runtime.compile.builds import Build, Compiler, MissingCompiler, digest

LOCK_WAIT_SECONDS = 60.0
CHECKSUM_BYTES = 32
NAME_LENGTH = 80


def cache_dir() -> Path:
    chosen = os.environ.get("QDSL_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("qdsl")


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def cached(build: Build) -> bytes | None:
    """The binary from the cache, or None if it has to be compiled."""
    entry = _entry(build)
    files = sorted(entry.glob("*.bin")) if os.access(entry, os.R_OK) else []
    if files and not switched_on("QDSL_NO_COMPILE"):
        # Another version of this machine's compiler is out of date. Another kind was somebody's choice.
        with suppress(MissingCompiler):
            compiler = build.find_compiler()
            own = _file(entry, compiler)
            files = [own, *(file for file in files if not file.name.startswith(f"{compiler.kind}-"))]
    return next(filter(None, map(_read, files)), None)


def fetch(build: Build) -> bytes:
    """The binary, from the cache or else into it."""
    if binary := cached(build):
        return binary
    compiler, entry = compiler_for(build), _entry(build)
    with _turn(entry):
        if binary := cached(build):
            return binary
        binary = build.run(compiler)
        try:
            publish(_file(entry, compiler), binary + hashlib.sha256(binary).digest())
        except OSError as error:
            advice = "set QDSL_CACHE_DIR to keep kernels between runs"
            warnings.warn(f"cannot write to {cache_dir()} ({error.strerror}); {advice}", stacklevel=1)
        return binary


def compiler_for(build: Build) -> Compiler:
    """The build's compiler. Raises if there is none, or if compiling is forbidden."""
    if switched_on("QDSL_NO_COMPILE"):
        raise QdslError(
            f"{build.name} is not in the cache at {cache_dir()}, and QDSL_NO_COMPILE forbids compiling it"
        )
    return build.find_compiler()


def publish(path: Path, content: bytes) -> None:
    """Writes a file so that nobody sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft:
        draft.write_bytes(content)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` unless the body fails."""
    draft = path.parent / f".{secrets.token_hex(8)}.draft"
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _entry(build: Build) -> Path:
    return cache_dir() / "builds" / f"{build.name[-NAME_LENGTH:]}-{build.key}"


def _file(entry: Path, compiler: Compiler) -> Path:
    return entry / f"{compiler.kind}-{digest(compiler.version)}.bin"


def _read(file: Path) -> bytes | None:
    try:
        content = file.read_bytes()
    except OSError:
        return None
    binary, checksum = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
    return binary if hashlib.sha256(binary).digest() == checksum else None


@contextmanager
def _turn(entry: Path) -> Iterator[None]:
    """Holds an entry's lock if it can. The lock only spares duplicate work, so it is not required."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            entry.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(entry / "lock", timeout=LOCK_WAIT_SECONDS))
        yield
