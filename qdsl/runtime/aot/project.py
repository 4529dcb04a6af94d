"""The folder that `qdsl build` fills: sources, headers, a ninja file, and then the binaries."""

import os
import shlex
import subprocess
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import NamedTuple

import ninja

from qdsl.codegen.program import Source
from qdsl.codegen.targets import Family
from qdsl.codegen.templates import render
from qdsl.errors import QdslError
from qdsl.runtime.aot.c_header import c_header
from qdsl.runtime.aot.kernel_sets import KernelSet
from qdsl.runtime.aot.manifest import Manifest
from qdsl.runtime.compile.cache import cache_dir, cached, compiler_for, publish
from qdsl.runtime.compile.compilers import device_build

NINJA_FILE, INCLUDE = "build.ninja", "include/qdsl"
MARKER = "# Written by `qdsl build`."
BINARY_SUFFIXES = {Family.CUDA: ".cubin", Family.HIP: ".co"}


class Compilation(NamedTuple):
    """One step of the ninja file."""

    binary: str
    source: Source
    inputs: list[str]


class Project:
    """The files of a build. Their paths are relative and made of identifiers, so none needs escaping."""

    def __init__(self, sets: Iterable[KernelSet]) -> None:
        self.files: dict[str, str] = {}
        self.steps: list[Compilation] = []
        for kernels in sets:
            self._add(kernels)
        python = shlex.quote(sys.executable).replace("$", "$$")
        self.files[NINJA_FILE] = render(
            "deploy/build.ninja.j2", marker=MARKER, python=python, steps=self.steps
        )

    def build(self, folder: Path, on_backup: Callable[[Path], None]) -> None:
        """Brings the folder up to date. What can be refused is refused before anything is written."""
        rules = _content(folder / NINJA_FILE)
        if rules and not rules.removeprefix(BOM_UTF8).startswith(MARKER.encode()):
            raise QdslError(
                f"{folder / NINJA_FILE} belongs to another build; choose another folder with --out"
            )
        changed = {
            name: text for name, text in self.files.items() if _content(folder / name) != text.encode()
        }
        # Ninja goes by times. Removing what differs from the cache makes it go by content.
        stale = [step.binary for step in self.steps if _is_stale(folder / step.binary, step.source)]
        manifest, names = Manifest(folder, bool(rules)), [*self.files, *(step.binary for step in self.steps)]
        for backup in manifest.clear([*changed, *stale]):
            on_backup(backup)
        manifest.record(names)  # now as well, so that what a killed build leaves is not taken for the user's
        try:
            for name, text in changed.items():
                publish(folder / name, text.encode())
            environment = os.environ | {"QDSL_CACHE_DIR": str(cache_dir())}
            if subprocess.run([Path(ninja.BIN_DIR, "ninja")], cwd=folder, env=environment).returncode:
                raise QdslError(f"the build in {folder} failed")
        finally:
            manifest.record(names)
        if not all(cached(device_build(step.source)) for step in self.steps):
            raise QdslError(f"the kernels are in {folder}, but the cache at {cache_dir()} cannot be written")

    def _add(self, kernels: KernelSet) -> None:
        source, target = kernels.program.source, kernels.program.source.target
        # Two formats may have one name, as two settings of one format's parameters do.
        for name in (kernels.name if i == 1 else f"{kernels.name}_{i}" for i in count(1)):
            path = f"{target.name}/{name}{target.family.suffix}"
            if path not in self.files:
                break
            if self.files[path] == source.text:
                return
        binary = name + BINARY_SUFFIXES[target.family]
        inputs = {path: source.text} | {f"{INCLUDE}/{name}": text for name, text in source.headers.items()}
        self.files |= inputs | {f"{target.name}/{name}.h": c_header(kernels, f"{name}_{target.name}", binary)}
        self.steps.append(Compilation(f"{target.name}/{binary}", source, list(inputs)))


def _is_stale(binary: Path, source: Source) -> bool:
    """Whether a binary differs from the cache's. Raises if it would have to be compiled, and cannot be."""
    build = device_build(source)
    wanted = cached(build)
    if wanted is None:
        compiler_for(build)
    return wanted is None or wanted != _content(binary)


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None
