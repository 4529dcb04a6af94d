"""Which compiler builds a source for its GPU, and with what flags."""

import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path

from qdsl.codegen.program import Source
from qdsl.codegen.targets import Family, Target
from qdsl.runtime.compile.builds import Build, Command, Compiler, MissingCompiler, digest, file_hash, shipped
from qdsl.runtime.compile.cache import fetch
from qdsl.runtime.compile.rtc import Rtc, companions, compile_apart

# Each operation is rounded once, as IEEE says, with subnormals.
FLAGS = {
    Family.CUDA: "-arch={} -std=c++17 --fmad=false --ftz=false --prec-div=true --prec-sqrt=true",
    Family.HIP: "--offload-arch={} -std=c++17 -O3 -ffp-contract=off -fno-gpu-flush-denormals-to-zero "
    "-fhip-fp32-correctly-rounded-divide-sqrt",
}

# A bare code object, the same bytes every time, in a version that every ROCm from 6.0 on loads.
CLANG_OPTIONS = (
    *("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"),
    *("-fuse-cuid=none", "-mcode-object-version=5"),
)
OLDEST_CLANG, NEWEST_CLANG = 18, 40
CUDA_MAJOR = 13  # of the NVRTC in pyproject.toml

PROBES = {
    Family.CUDA: "#include <nvidia.h>\nKERNEL(64) void probe() {}",
    Family.HIP: f"#include <amd.h>\nstatic_assert(__clang_major__ >= {OLDEST_CLANG});\n"
    "KERNEL(64) void probe() {}",
}


def compile_source(source: Source) -> bytes:
    """A cubin or an AMD code object, through the cache."""
    return fetch(device_build(source))


def device_build(source: Source) -> Build:
    target = source.target
    sources = {f"kernels{target.family.suffix}": source.text}
    flags = tuple(FLAGS[target.family].format(target.architecture).split())
    find = partial(find_compiler, target)
    return Build(f"{source.name}-{target.name}", sources, source.headers, flags, find)


def find_compiler(target: Target) -> Compiler:
    """The target's compiler. It depends on what is installed, and not on whether torch has been imported."""
    if target.family is Family.CUDA:
        return _torchs_older_nvrtc(target) or _nvrtc()
    if chosen := os.environ.get("QDSL_CLANG"):
        if clang := _clang(chosen, target):
            return clang
        raise MissingCompiler(f"QDSL_CLANG is '{chosen}', which is not a clang that builds for {target.name}")
    clangs = (_clang(name, target) for name in _clang_names())
    if compiler := _hiprtc(target) or next(filter(None, clangs), None):
        return compiler
    raise MissingCompiler(
        f"no compiler for {target.name}: install a ROCm torch that knows it, or a recent clang with lld "
        "(on Debian, clang-22 and lld-22), or name a clang in QDSL_CLANG"
    )


@cache
def _nvrtc() -> Rtc:
    """The NVRTC that is installed with qdsl, or else a CUDA toolkit's."""
    try:
        for path in _nvrtc_files(CUDA_MAJOR):
            return Rtc("nvrtc", path)
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return Rtc("nvrtc", Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path)))
    except (ImportError, RuntimeError, OSError) as error:
        raise MissingCompiler(f"no compiler for CUDA: install nvidia-cuda-nvrtc ({error})") from None


@cache
def _torchs_older_nvrtc(target: Target) -> Rtc | None:
    """The NVRTC of a torch for an older CUDA, if it knows the target. That driver may load nothing newer."""
    versions = (runpy.run_path(str(file)).get("cuda") for file in _installed("torch/version.py"))
    major = int((next(versions, None) or str(CUDA_MAJOR)).partition(".")[0])
    for path in _nvrtc_files(major) if major < CUDA_MAJOR else ():
        with suppress(OSError):
            if _probe(target).passes(nvrtc := Rtc("nvrtc", path)):
                return nvrtc
    return None


def _nvrtc_files(major: int) -> Iterator[Path]:
    """Where wheels put a version of NVRTC, and then where conda does."""
    name = f"lib/libnvrtc.so.{major}"
    return chain(_installed(f"nvidia/*/{name}"), Path(sys.prefix).glob(name))


@cache
def _hiprtc(target: Target) -> Rtc | None:
    """The hiprtc that ROCm's torch brings, inside itself or in a package beside it, if it knows the target.

    On a target that it does not know it kills its process, so it is tried in another one. Its own version
    never changes: the compiler is in comgr, and signs the binaries that it makes.
    """
    for path in chain(_installed("torch/lib/libhiprtc.so*"), _installed("_rocm_sdk_core/lib/libhiprtc.so*")):
        if binary := compile_apart("hiprtc", path, _probe(target)):
            signatures = [text.decode() for text in re.findall(rb"clang version [ -~]+", binary)]
            with suppress(OSError):
                return Rtc("hiprtc", path, digest(signatures, *map(file_hash, companions("hiprtc", path))))
    return None


def _installed(pattern: str) -> Iterator[Path]:
    """The first file that matches a pattern in each folder of installed packages. Nothing is imported."""
    for folder in sys.path:
        yield from sorted(Path(folder).absolute().glob(pattern))[:1]


def _clang_names() -> Iterator[str]:
    yield str(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm/bin/clang"))
    yield from (f"clang-{version}" for version in range(NEWEST_CLANG, OLDEST_CLANG - 1, -1))
    yield "clang"


@cache
def _clang(name: str, target: Target) -> Command | None:
    """That clang, if it knows the target's instructions and has a linker for it."""
    clang = Command.find("clang", name, CLANG_OPTIONS)
    return clang if clang and _probe(target).passes(clang) else None


def _probe(target: Target) -> Build:
    """An empty kernel, which a compiler builds if it knows the target and all the words of its header."""
    return device_build(Source("probe", target, PROBES[target.family], shipped("include", ".h")))
