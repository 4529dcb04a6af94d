"""NVRTC and hiprtc: compilers that are libraries, with one interface. Neither needs a GPU."""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from qdsl.runtime.compile.builds import Build, Rejected

BINARY = {"nvrtc": "CUBIN", "hiprtc": "Code"}


class Rtc:
    def __init__(self, kind: str, path: Path) -> None:
        self.kind = kind
        self._library = ctypes.CDLL(str(path))
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        # Patch releases report the same version.
        self.version = f"{major.value}.{minor.value}, {path.stat().st_size} bytes"

    def compile(self, build: Build, folder: Path) -> bytes:
        ((name, text),) = build.sources.items()
        command = [self.kind, *build.flags, name]
        program = c_void_p()
        headers = len(build.headers), _strings(build.headers.values()), _strings(build.headers)
        if status := self._call("CreateProgram", byref(program), text.encode(), name.encode(), *headers):
            raise Rejected(command, f"error {status} on creating the program")
        try:
            if self._call("CompileProgram", program, len(build.flags), _strings(build.flags)):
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


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    return (c_char_p * len(encoded))(*encoded)
