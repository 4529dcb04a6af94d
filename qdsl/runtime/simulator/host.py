"""Builds the simulator, and kernels for it, with the host's C++ compiler, and calls it."""

import ctypes
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from qdsl.codegen.program import Source
from qdsl.codegen.targets import Family, Target
from qdsl.runtime.compile.builds import Build, Command, MissingCompiler, shipped
from qdsl.runtime.compile.cache import fetch
from qdsl.runtime.simulator.arena import Bytes

# Without -frounding-math, GCC 12 turns `0.0f - float(n)` into a negation, which gives -0 for n = 0.
_EXACT = ("-ffp-contract=off", "-frounding-math")
FLAGS = ("-std=c++17", "-pipe", "-w", "-fPIC", *_EXACT, "-fno-strict-aliasing", "-fno-exceptions")
SIMULATOR_FLAGS = ("-O2", "-fno-omit-frame-pointer", "-fno-semantic-interposition", "-Wl,--no-as-needed,-ldl")
# A kernel's library links nothing: the simulator's symbols, and libm's, are in the process before it.
KERNEL_FLAGS = ("-O0", "-shared", "-nostdlib", "-fno-use-linker-plugin", "-fno-asynchronous-unwind-tables")
SANITIZE_FLAGS = ("-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")

_lock = threading.Lock()  # the simulator's state is global


def run_here(source: Source, plan: str, arena: Bytes) -> str | None:
    """Runs a plan in this process, and returns the description of a fault, or None."""
    with _as_file(fetch(_kernels(source, ()))) as library, _lock:
        fault = _library().simulate(os.fsencode(library), plan.encode(), ctypes.c_void_p(arena.ctypes.data))
    return fault.decode(errors="replace") if fault else None


def run_sanitized(source: Source, plan: str, arena: Bytes) -> str | None:
    """Like `run_here`, but under ASan and UBSan, in a process of its own."""
    simulator = fetch(_simulator(("-rdynamic", *SANITIZE_FLAGS), as_program=True))
    with _as_file(simulator) as program, _as_file(fetch(_kernels(source, SANITIZE_FLAGS))) as library:
        done = subprocess.run(
            [program, library, plan, str(arena.size)], input=arena.data, capture_output=True
        )
    if done.returncode:
        return done.stderr.decode(errors="replace") or f"the simulator ended with status {done.returncode}"
    arena.data[:] = done.stdout
    return None


@cache
def _library() -> ctypes.CDLL:
    with _as_file(fetch(_simulator(("-shared",), as_program=False))) as path:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.simulate.restype = ctypes.c_char_p
    return library


def _simulator(flags: tuple[str, ...], *, as_program: bool) -> Build:
    sources = shipped("simulator", ".cpp")
    if not as_program:
        del sources["sanitized.cpp"]
    headers = {"integers.h": shipped("include", "integers.h")["integers.h"], **_models()}
    return Build("simulator", sources, headers, (*FLAGS, *SIMULATOR_FLAGS, *flags), _find_compiler)


def _kernels(source: Source, extra: tuple[str, ...]) -> Build:
    flags = (*FLAGS, *KERNEL_FLAGS, *_predefined(source.target), *extra)
    name = f"{source.name}-{source.target.name}-simulated"
    return Build(name, {"kernels.cpp": source.text}, {**source.headers, **_models()}, flags, _find_compiler)


def _predefined(target: Target) -> tuple[str, ...]:
    if target.family is Family.CUDA:
        return (f"-D__CUDA_ARCH__={target.name.removeprefix('sm_').rstrip('af')}0",)
    return f"-D__{target.name}__", f"-D__{target.name[:-2].upper()}__", f"-DWAVE_LANES={target.wave}"


@cache
def _models() -> dict[str, str]:
    return shipped("simulator", ".h")


def _find_compiler() -> Command:
    return _compiler(os.environ.get("QDSL_CXX") or "c++")


@cache
def _compiler(name: str) -> Command:
    if compiler := Command.find("cxx", name):
        return compiler
    raise MissingCompiler(
        f"the simulator needs a C++ compiler and found no '{name}': install g++, or set QDSL_CXX"
    )


@contextmanager
def _as_file(binary: bytes) -> Iterator[Path]:
    """A binary as a temporary file. The loader knows libraries by path, so each gets a new one."""
    with tempfile.TemporaryDirectory(prefix="qdsl-") as folder:
        path = Path(folder, "binary")
        path.write_bytes(binary)
        path.chmod(0o700)
        yield path
