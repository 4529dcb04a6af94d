"""The simulator as a device: it runs a program's own text on the CPU."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from qdsl.codegen.program import Address, Launch, Program
from qdsl.codegen.targets import Target, find_target
from qdsl.errors import QdslError
from qdsl.model.calls import SCRATCH, SEED, Call
from qdsl.runtime.compile.cache import switched_on
from qdsl.runtime.gpu.hardware import check_limits
from qdsl.runtime.simulator import host
from qdsl.runtime.simulator.arena import Arena, Bytes

SCRATCH_POISON = 0x7F  # as a float nearly the largest, so that no maximum hides it
# A larger buffer is usually a sparse view, with strides that test 64-bit offsets.
LARGEST_COPY = 1 << 28


@dataclass(frozen=True)
class Simulator:
    """A simulated GPU of one target."""

    target: Target

    def run(self, program: Program, call: Call, buffers: Mapping[str, Bytes | int | float]) -> None:
        """Runs a program on the emulator's kind of buffers. A fault raises, and leaves them as they were."""
        launches = program.launches(call)
        if not launches:
            return
        for launch in launches:
            check_limits(launch, program.source.target)
        arrays = {name: value for name, value in buffers.items() if isinstance(value, np.ndarray)}
        numbers = {name: _bits(name, v) for name, v in buffers.items() if not isinstance(v, np.ndarray)}
        arrays[SCRATCH] = np.full(program.scratch_bytes(call), SCRATCH_POISON, np.uint8)
        sanitize = switched_on("QDSL_SANITIZE")
        arena = Arena(arrays, math.inf if sanitize else LARGEST_COPY)
        plan = " ".join(map(str, _plan(launches, program.source.target, arena, numbers)))
        if fault := (host.run_sanitized if sanitize else host.run_here)(program.source, plan, arena.bytes):
            raise QdslError(f"fault in the {self.target.name} simulator: {fault}")
        arena.copy_back()


def simulator(target: Target | str) -> Simulator:
    return Simulator(find_target(target) if isinstance(target, str) else target)


def _bits(name: str, number: int | float) -> int:
    if name == SEED:
        return int(number)
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.uint32))


def _plan(
    launches: list[Launch], target: Target, arena: Arena, numbers: Mapping[str, int]
) -> Iterator[object]:
    """The words that templates/simulator/simulate.cpp reads."""
    # The order of threads varies with the input, so that a fuzzer meets each, and a failure repeats.
    order = sum(zlib.crc32(array[:4096].data) for array in arena.buffers.values()) % 4
    yield from (order, target.wave, len(arena.buffers))
    for name, array in arena.buffers.items():
        yield from (name[:60], arena.place(name) % 2**64, array.size)
    for launch in launches:
        yield from (launch.kernel, *launch.workgroups, launch.threads, launch.shared_bytes or 0)
        yield len(launch.args) + len(launch.tensor_maps)
        for buffer, *sizes in launch.tensor_maps:
            yield from (2, arena.place(buffer) % 2**64, *sizes)
        for arg in launch.args:
            if not isinstance(arg, Address):
                yield from (0, arg % 2**64)
            elif arg.buffer in numbers:
                yield from (0, numbers[arg.buffer] % 2**64)
            else:
                yield from (1, (arena.place(arg.buffer) + arg.offset) % 2**64)
