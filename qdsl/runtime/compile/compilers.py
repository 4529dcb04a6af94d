"""Which compiler builds a source for its GPU, and with what flags."""

import importlib.util
import os
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from qdsl.codegen.program import Source
from qdsl.codegen.targets import Family, Target
from qdsl.runtime.compile.builds import Build, Command, Compiler, MissingCompiler, shipped
from qdsl.runtime.compile.cache import fetch
from qdsl.runtime.compile.rtc import Rtc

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


def compile_source(source: Source) -> bytes:
    """A cubin or an AMD code object, through the cache."""
    return fetch(device_build(source))


def device_build(source: Source) -> Build:
    target = source.target
    sources = {f"kernels{target.family.suffix}": source.text}
    flags = tuple(FLAGS[target.family].format(target.name).split())
    find = partial(find_compiler, target)
    return Build(f"{source.name}-{target.name}", sources, source.headers, flags, find)


def find_compiler(target: Target) -> Compiler:
    if target.family is Family.CUDA:
        return _nvrtc()
    if chosen := os.environ.get("QDSL_CLANG"):
        if clang := _clang(chosen, target):
            return clang
        raise MissingCompiler(f"QDSL_CLANG is '{chosen}', which is not a clang that builds for {target.name}")
    if compiler := _hiprtc() or next(filter(None, (_clang(name, target) for name in _clang_names())), None):
        return compiler
    raise MissingCompiler(
        f"no compiler for {target.name}: install ROCm's torch, or a recent clang with lld "
        "(on Debian, clang-22 and lld-22), or name a clang in QDSL_CLANG"
    )


@cache
def _nvrtc() -> Rtc:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return Rtc("nvrtc", Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path)))
    except (ImportError, RuntimeError, OSError) as error:
        raise MissingCompiler(f"no compiler for CUDA: install nvidia-cuda-nvrtc ({error})") from None


@cache
def _hiprtc() -> Rtc | None:
    """The one that ROCm's torch brings, inside itself or in a package beside it. Imports neither."""
    for package in ("torch", "_rocm_sdk_core"):
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            for path in sorted(Path(folder).glob("lib/libhiprtc.so*")):
                return Rtc("hiprtc", path)
    return None


def _clang_names() -> Iterator[str]:
    yield str(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm/bin/clang"))
    yield from (f"clang-{version}" for version in range(NEWEST_CLANG, OLDEST_CLANG - 1, -1))
    yield "clang"


@cache
def _clang(name: str, target: Target) -> Command | None:
    """That clang, if it knows the target's instructions and has a linker for it."""
    clang = Command.find("clang", name, CLANG_OPTIONS)
    if not clang:
        return None
    text = (
        f"#include <amd.h>\nstatic_assert(__clang_major__ >= {OLDEST_CLANG});\nKERNEL(64) void probe() {{}}"
    )
    return (
        clang if device_build(Source("probe", target, text, shipped("include", ".h"))).passes(clang) else None
    )
