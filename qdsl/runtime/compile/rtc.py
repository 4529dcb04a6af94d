"""NVRTC and hiprtc: compilers that are libraries, with one interface. Neither needs a GPU.

As a module, this is the other process of `compile_apart`.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from qdsl.runtime.compile.builds import Build, Rejected

# NVRTC 13.0 and older would take a generic lambda for a host function.
OWN_FLAGS = {"nvrtc": ("-default-device",), "hiprtc": ()}
BINARY = {"nvrtc": "CUBIN", "hiprtc": "Code"}

# What each opens by name once it compiles. A wheel may give the file another name than the one asked for.
COMPANIONS = {"nvrtc": "libnvrtc-builtins.so*", "hiprtc": "libamd_comgr.so*"}


class Rtc:
    """A loaded compiler. Raises OSError if the library, or its companion, does not load."""

    def __init__(self, kind: str, path: Path, backend: str = "") -> None:
        """`backend` identifies the code that does the compiling, where that lies in another library."""
        self.kind = kind
        *_, self._library = (ctypes.CDLL(str(file)) for file in (*companions(kind, path), path))
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        # Patch releases report the same version.
        self.version = f"{major.value}.{minor.value}, {path.stat().st_size} bytes {backend}".strip()

    def compile(self, build: Build, folder: Path) -> bytes:
        (name,) = build.sources
        return self.compile_file(folder / name, build.flags)

    def compile_file(self, source: Path, flags: Sequence[str]) -> bytes:
        """The binary of a source, which may include the headers beside it."""
        flags = [*flags, *OWN_FLAGS[self.kind]]
        command, program = [self.kind, *flags, source.name], c_void_p()
        files = sorted(source.parent.glob("*.h"))
        headers = len(files), _strings(map(Path.read_bytes, files)), _strings(f.name.encode() for f in files)
        text, name = source.read_bytes(), source.name.encode()
        if status := self._call("CreateProgram", byref(program), text, name, *headers):
            raise Rejected(command, f"error {status} on creating the program")
        try:
            if self._call("CompileProgram", program, len(flags), _strings(map(str.encode, flags))):
                raise Rejected(command, self._get("ProgramLog", program).decode(errors="replace").strip("\0"))
            return self._get(BINARY[self.kind], program)
        finally:
            self._call("DestroyProgram", byref(program))

    def _get(self, what: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        content = ctypes.create_string_buffer(size.value + 1)
        self._call(f"Get{what}", program, content)
        return content.raw[: size.value]

    def _call(self, function: str, *args: object) -> int:
        return int(getattr(self._library, self.kind + function)(*args))


def companions(kind: str, path: Path) -> list[Path]:
    return sorted({file.resolve() for file in path.parent.glob(COMPANIONS[kind])})


def compile_apart(kind: str, path: Path, build: Build) -> bytes | None:
    """The binary from a library that only another process loads. None if that fails, or crashes."""
    command = [sys.executable, "-P", "-m", __name__, kind, str(path), *build.sources, *build.flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build.write(folder)
        subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        return (folder / "binary").read_bytes() if (folder / "binary").exists() else None


def _strings(texts: Iterable[bytes]) -> Any:
    listed = list(texts)
    return (c_char_p * len(listed))(*listed)


if __name__ == "__main__":
    kind, library, source, *flags = sys.argv[1:]
    Path("binary").write_bytes(Rtc(kind, Path(library)).compile_file(Path(source), flags))
