"""Which target a GPU is, and what it can launch."""

import ctypes
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qdsl.codegen.program import Launch
from qdsl.codegen.targets import TARGETS, Family, Target
from qdsl.errors import QdslError
from qdsl.model.numbers import F16
from qdsl.runtime.gpu.driver import Cuda

CUDA_LIBRARY = "libcuda.so.1"
AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")

MAX_THREADS, MAX_ARGS = 1024, 64
MAX_WORKGROUPS = (2**31 - 1, 65535, 65535)

# The first pattern that a name matches gives its instructions.
_AMD_RELATIVES = {
    "gfx908": TARGETS["gfx90a"].multiplying(F16),
    r"gfx9\w\w": TARGETS["gfx90a"].multiplying(),
    r"gfx11[05]\w": TARGETS["gfx1100"],
    "gfx1200": TARGETS["gfx1201"],
    "gfx1251": TARGETS["gfx1250"],
    r"gfx1\w\w\w": TARGETS["gfx1100"].multiplying(),
}


def target_for(gpu: str) -> Target:
    """The target of a GPU named as in sm_86 or gfx942:xnack-.

    One that the table lacks gets a relative's row, less the instructions that it may not have.
    """
    name = gpu.partition(":")[0]
    if listed := TARGETS.get(name) or TARGETS.get(f"{name}a"):
        return listed
    if name == "sm_86":
        return TARGETS["sm_80"]  # whose binaries it runs, as a Jetson's sm_87 does not
    if re.fullmatch(r"sm_8\d", name):
        return replace(TARGETS["sm_80"], name=name)
    if blackwell := re.fullmatch(r"(sm_1[012]\d)a?", name):  # only with the suffix does it get FP4 and FP6
        relative = "sm_120a" if name.startswith("sm_12") else "sm_100a"
        return replace(TARGETS[relative], name=f"{blackwell[1]}a")
    if re.fullmatch(r"sm_\d{3}", name):
        return replace(TARGETS["sm_89"], name=name)
    for family, row in _AMD_RELATIVES.items():
        if re.fullmatch(family, name):
            return replace(row, name=name)
    raise QdslError(f"there are no kernels for {name}: they need sm_80, gfx900 or later")


def machine_target() -> Target | None:
    """The target of the first GPU that a driver shows, found without torch."""
    with suppress(OSError, QdslError):
        return target_for("sm_{}{}".format(*Cuda(ctypes.CDLL(CUDA_LIBRARY)).capability(0)))
    for node in sorted(AMD_TOPOLOGY.glob("*/properties")):
        with suppress(OSError):  # a container may list GPUs that are not its own
            if found := re.search(r"gfx_target_version (\d+)(\d\d)(\d\d)", node.read_text()):
                major, minor, stepping = map(int, found.groups())
                return target_for(f"gfx{major}{minor:x}{stepping:x}")
    return None


def check_limits(launch: Launch, target: Target) -> None:
    """Refuses what a driver would refuse, or silently cut short."""
    fits = (
        all(0 < count <= most for count, most in zip(launch.workgroups, MAX_WORKGROUPS, strict=True))
        and launch.threads in range(target.wave, MAX_THREADS + 1, target.wave)
        and (target.family is Family.CUDA or launch.workgroups[0] * launch.threads < 2**32)
        and len(launch.args) <= MAX_ARGS
    )
    if not fits:
        raise QdslError(
            f"{target.name} cannot launch {launch.kernel} as {launch.workgroups} workgroups "
            f"of {launch.threads} threads with {len(launch.args)} arguments"
        )
