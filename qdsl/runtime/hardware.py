"""Which target a GPU is."""

import ctypes
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qdsl.codegen.targets import TARGETS, Target
from qdsl.errors import QdslError
from qdsl.runtime.driver import Cuda

CUDA_LIBRARY = "libcuda.so.1"
AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


def nvidia_target(major: int, minor: int) -> Target:
    """A GPU that the table lacks uses the instructions that it has inherited."""
    name = f"sm_{major}{minor}"
    if listed := TARGETS.get(name) or TARGETS.get(f"{name}a"):
        return listed
    if major < 8:
        raise QdslError(f"this GPU is {name}, and the kernels need sm_80 or later")
    return TARGETS["sm_80"] if major == 8 else replace(TARGETS["sm_89"], name=name)


def amd_target(name: str) -> Target:
    """A GPU that the table lacks converts in software. `name` may list features, as in gfx942:xnack-."""
    name = name.partition(":")[0]
    if name in TARGETS:
        return TARGETS[name]
    relative = TARGETS["gfx90a" if name.startswith("gfx9") else "gfx1201"]
    return replace(relative, name=name, native=TARGETS["gfx90a"].native)


def machine_target() -> Target | None:
    """That of the first GPU that a driver shows, found without torch."""
    with suppress(OSError, QdslError):
        return nvidia_target(*Cuda(ctypes.CDLL(CUDA_LIBRARY)).capability(0))
    for node in sorted(AMD_TOPOLOGY.glob("*/properties")):
        with suppress(OSError):  # a container may list GPUs that are not its own
            if found := re.search(r"gfx_target_version (\d+)(\d\d)(\d\d)", node.read_text()):
                major, minor, stepping = map(int, found.groups())
                return amd_target(f"gfx{major}{minor:x}{stepping:x}")
    return None
