"""The emulator, the simulators and the GPU behind one signature: a launch takes one integer a buffer."""

import ctypes
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from qdsl import codegen
from qdsl.codegen.program import Program
from qdsl.codegen.targets import Target, find_target
from qdsl.codegen.tuning import Tuning
from qdsl.dispatch import memory, selfcheck
from qdsl.errors import QdslError
from qdsl.model.calls import SCRATCH, SEED, Call
from qdsl.model.jobs import Job
from qdsl.runtime.compile.tunings import tuning_for
from qdsl.runtime.gpu import devices
from qdsl.runtime.gpu.devices import Device
from qdsl.runtime.simulator.simulation import simulator

# The bytes that each buffer spans, in the order of a launch's arguments; None for a number passed by value.
Sizes = Mapping[str, int | None]

_KERNELS = re.compile(r"(?:gpu|sim:(?P<target>\w+))(?P<options>(?:\+portable|\+general)*)")


class Runner(NamedTuple):
    launch: Callable[..., None]
    in_place: bool = False


class Backend(NamedTuple):
    on_gpu: bool = False
    simulated: Target | None = None
    portable: bool = False
    general: bool = False

    def prepare(self, job: Job, call: Call, sizes: Sizes, device: torch.device) -> Runner:
        if self.on_gpu:
            return self._on_device(job, call, sizes, device)
        if self.simulated is None:
            from qdsl import emulator  # which a first call on a GPU need not wait for

            return Runner(partial(_on_host, partial(emulator.run, job, call), sizes))
        program = self.generate(job, call, self.simulated, Tuning())
        run = partial(simulator(self.simulated).run, program, call)
        return Runner(partial(_on_host, run, sizes), program.in_place)

    def _on_device(self, job: Job, call: Call, sizes: Sizes, device: torch.device) -> Runner:
        gpu = gpu_of(device)
        generate = partial(self.generate, job, call, tuning=tuning_for(job, call, gpu.target))
        return runner_on(gpu, selfcheck.trusted(generate, job, call, gpu, device), call, sizes, device)

    def generate(self, job: Job, call: Call, target: Target, tuning: Tuning) -> Program:
        target = target.portable if self.portable else target
        return codegen.generate(job, call, target, Tuning(general=True) if self.general else tuning)


def find_backend(name: object, device: torch.device) -> Backend:
    if name is None:
        return Backend(on_gpu=device.type != "cpu")
    if name == "emulator":
        return Backend()
    found = _KERNELS.fullmatch(name) if isinstance(name, str) else None
    if not found:
        raise QdslError(
            f"unknown backend {name!r}; the backends are 'emulator', 'gpu' and 'sim:TARGET', "
            "and the last two take '+portable' and '+general'"
        )
    target = find_target(found["target"]) if found["target"] else None
    return Backend(target is None, target, "+portable" in found["options"], "+general" in found["options"])


def gpu_of(device: torch.device) -> Device:
    if device.type != "cuda":
        raise QdslError(f"kernels run on CUDA and ROCm GPUs, and the tensors are on '{device}'")
    return devices.gpu(device.index)


def runner_on(gpu: Device, program: Program, call: Call, sizes: Sizes, device: torch.device) -> Runner:
    nbytes, names = program.scratch_bytes(call), list(sizes)
    if nbytes:
        launch = memory.with_scratch(gpu.prepare(program, call, [SCRATCH, *names]), nbytes, device)
    else:
        launch = gpu.prepare(program, call, names)
    return Runner(gpu.repeated(program, call, names, launch), program.in_place)


def float_bits(value: float) -> int:
    return int.from_bytes(ctypes.c_float(value), "little")


def _on_host(run: Callable[[dict[str, Any]], None], sizes: Sizes, *words: int) -> None:
    run({name: _buffer(name, sizes[name], word) for name, word in zip(sizes, words, strict=True)})


def _buffer(name: str, size: int | None, word: int) -> Any:
    if size is None:
        return word if name == SEED else float(np.uint32(word).view(np.float32))
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(word)), np.uint8)
