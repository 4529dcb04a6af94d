"""A build: everything that decides a binary but the compiler, and how a compiler is run on it."""

import hashlib
import json
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Protocol

from qdsl.errors import QdslError


class MissingCompiler(QdslError):
    """No compiler on this machine builds for the target."""


class Rejected(Exception):
    """A compiler's refusal: the command, and what it said."""


class Compiler(Protocol):
    """A program or library that turns a build into a binary."""

    @property
    def kind(self) -> str: ...

    @property
    def version(self) -> str:
        """A text that differs between any two compilers of one kind that might give different binaries."""

    def compile(self, build: "Build", folder: Path) -> bytes:
        """The binary of a build, whose files are in `folder`. Raises `Rejected`."""


@dataclass(frozen=True)
class Build:
    """The sources, headers and flags of one binary, which together name its entry in the cache."""

    name: str
    sources: Mapping[str, str]  # text by file name
    headers: Mapping[str, str]
    flags: tuple[str, ...]  # those that every compiler for it takes, the target among them
    find_compiler: Callable[[], Compiler]

    @property
    def key(self) -> str:
        return digest(list(self.sources.items()), sorted(self.headers.items()), self.flags)

    def run(self, compiler: Compiler) -> bytes:
        """The binary. A build that fails keeps its folder, which the error names."""
        folder = Path(tempfile.mkdtemp(prefix="qdsl-build-"))
        try:
            binary = self._run_in(folder, compiler)
        except Rejected as error:
            command, log = error.args
            raise QdslError(
                f"{self.name} did not compile. Its source is kept in {folder}\n$ {shlex.join(command)}\n{log}"
            ) from None
        shutil.rmtree(folder)
        return binary

    def passes(self, compiler: Compiler) -> bool:
        """Whether the compiler accepts this build. Nothing is kept."""
        with tempfile.TemporaryDirectory() as folder, suppress(Rejected):
            return bool(self._run_in(Path(folder), compiler))
        return False

    def write(self, folder: Path) -> None:
        for name, text in {**self.headers, **self.sources}.items():
            (folder / name).write_text(text, encoding="utf-8")

    def _run_in(self, folder: Path, compiler: Compiler) -> bytes:
        self.write(folder)
        return compiler.compile(self, folder)


@dataclass(frozen=True)
class Command:
    """A compiler that is a program with gcc's options."""

    kind: str
    program: str
    options: tuple[str, ...]
    version: str

    @staticmethod
    def find(kind: str, name: str, options: tuple[str, ...] = ()) -> "Command | None":
        program = shutil.which(name)
        if not program:
            return None
        banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        release = banner.partition("\n")[0]  # later lines say where it is installed
        return Command(kind, str(Path(program).absolute()), options, " ".join([release, *options]))

    def compile(self, build: Build, folder: Path) -> bytes:
        command = [self.program, *self.options, *build.flags, "-I.", *build.sources, "-o", "binary"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Rejected(command, done.stderr)
        return (folder / "binary").read_bytes()


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def shipped(folder: str, suffix: str) -> dict[str, str]:
    """The text of the files in a folder of templates/, by name."""
    files = sorted((resources.files("qdsl.templates") / folder).iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith(suffix)}
