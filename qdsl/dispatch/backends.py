"""The emulator, the simulators and the GPU behind one interface."""

import ctypes
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from qdsl import codegen
from qdsl.codegen.program import Program
from qdsl.codegen.targets import Target, find_target
from qdsl.codegen.tuning import Tuning
from qdsl.dispatch import selfcheck, torch_private
from qdsl.errors import QdslError
from qdsl.model.calls import SEED, Call
from qdsl.model.jobs import Job
from qdsl.runtime.compile.tunings import tuning_for
from qdsl.runtime.gpu.devices import Buffer, Buffers, Device, Gpu
from qdsl.runtime.gpu.driver import Cuda, Driver, Hip
from qdsl.runtime.gpu.hardware import CUDA_LIBRARY, target_for
from qdsl.runtime.simulator.simulation import simulator

_KERNELS = re.compile(r"(?:gpu|sim:(?P<target>\w+))(?P<options>(?:\+portable|\+general)*)")


class Runner(NamedTuple):
    launch: partial[None]  # its arguments may be symbolic
    in_place: bool = False  # as in a Program


class Backend(NamedTuple):
    """Where a job runs. With none of these set, that is the emulator."""

    on_gpu: bool = False
    simulated: Target | None = None
    portable: bool = False
    general: bool = False
    device: Device | None = None  # in place of the GPU that the tensors are on

    def gpu(self, device: torch.device) -> Device:
        return self.device or gpu_of(device)

    def prepare(self, job: Job, call: Call, buffers: Buffers, device: torch.device) -> Runner:
        if self.on_gpu:
            gpu = self.gpu(device)
            generate = partial(self.generate, job, call, tuning=tuning_for(job, call.concrete(), gpu.target))
            program = selfcheck.trusted(generate, job, call, gpu, device)
            return Runner(gpu.prepare(program, call, buffers), program.in_place)
        if self.simulated:
            program = self.generate(job, call, self.simulated, Tuning())
            return Runner(on_host(simulator(self.simulated).run, program, call, buffers), program.in_place)
        from qdsl import emulator  # which a first call on a GPU need not wait for

        return Runner(on_host(emulator.run, job, call, buffers))

    def generate(self, job: Job, call: Call, target: Target, tuning: Tuning) -> Program:
        target = target.portable if self.portable else target
        return codegen.generate(job, call, target, Tuning(general=True) if self.general else tuning)


BackendName = str | Backend | None


def find_backend(name: object, device: torch.device) -> Backend:
    if isinstance(name, Backend):
        return name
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
    target = simulated(found["target"]) if found["target"] else None
    return Backend(target is None, target, "+portable" in found["options"], "+general" in found["options"])


def simulated(name: str) -> Target:
    """A target as a simulator has it. With few multiprocessors, a small GEMM meets every way to cut it."""
    return replace(find_target(name), multiprocessors=3)


def gpu_of(device: torch.device) -> Gpu:
    """The GPU that torch calls `device`."""
    if device.type != "cuda":
        raise QdslError(f"kernels run on CUDA and ROCm GPUs, and the tensors are on '{device}'")
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    driver: Driver
    if torch.version.hip:
        name, driver = properties.gcnArchName, Hip(ctypes.CDLL(torch_private.LIBRARY))
    else:
        name, driver = f"sm_{properties.major}{properties.minor}", Cuda(ctypes.CDLL(CUDA_LIBRARY))
    allocate = partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda", index))
    target = replace(target_for(name), multiprocessors=properties.multi_processor_count)
    return Gpu(target, driver, index, partial(torch_private.current_stream, index), allocate)


def float_bits(value: float) -> int:
    return int.from_bytes(ctypes.c_float(float(value)), "little")


def on_host(run: Callable[..., None], what: Job | Program, call: Call, buffers: Buffers) -> partial[None]:
    """The launch of the emulator's or a simulator's `run`, on buffers in the host's memory."""
    return partial(_run_on_arrays, partial(run, what), call, dict(buffers))


def _run_on_arrays(run: Callable[..., None], call: Call, buffers: Buffers) -> None:
    run(call, {name: _array(name, buffer) for name, buffer in buffers.items()})


def _array(name: str, buffer: Buffer) -> Any:
    if buffer.nbytes is None:
        return buffer.word if name == SEED else float(np.uint32(buffer.word).view(np.float32))
    return np.frombuffer(memoryview((ctypes.c_uint8 * buffer.nbytes).from_address(buffer.word)), np.uint8)
