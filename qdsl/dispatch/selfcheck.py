"""The self-check: on a kind of GPU that qdsl has never run on, a kernel must pass before it is used."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qdsl.codegen.program import Program
from qdsl.codegen.targets import Target
from qdsl.errors import QdslError
from qdsl.model.calls import SEED, VECTOR_BYTES, Call
from qdsl.model.jobs import Job, fitted
from qdsl.runtime.gpu.devices import Buffer, Device

# For each GPU and each source that was checked on it: the first output that was wrong, or None.
_verdicts: dict[tuple[Device, str], str | None] = {}


def trusted(
    generate: Callable[[Target], Program], job: Job, call: Call, gpu: Device, where: torch.device
) -> Program:
    """The program for the GPU's target, or its portable one if that alone passes."""
    target = gpu.target
    program = generate(target)
    if target.run_on_hardware or not (call.rows and call.cols and call.matrices):
        return program
    wrong = _verdict(program, job, call, gpu, where)
    if wrong is None:
        return program
    problem = f"on this {target.name}, the kernel {job.name} differs from the emulator in '{wrong}'"
    program = generate(target.portable)
    if _verdict(program, job, call, gpu, where) is not None:
        raise QdslError(f"{problem}, and so does its portable form; `qdsl fuzz` finds a small example")
    warnings.warn(f"{problem}, so its slower portable form is used", RuntimeWarning, stacklevel=2)
    return program


def refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise QdslError(
            "on this GPU a new kernel is checked first, which a graph capture does not allow; "
            "warm up by making the same call once before capturing"
        )


def _verdict(program: Program, job: Job, call: Call, gpu: Device, where: torch.device) -> str | None:
    key = gpu, program.source.text
    if key not in _verdicts:
        from qdsl.dispatch import probes  # with the emulator, which a known GPU has no use for

        refuse_capture(where)
        job = fitted(job, call.concrete())  # before the probe's fewer rows could select another layout
        call = probes.shrunken(job, call.concrete())
        faults = (
            probe.fault(_run(program, call, probe.buffers, gpu, where))
            for probe in probes.of(job, call, program)
        )
        _verdicts[key] = next(filter(None, faults), None)
    return _verdicts[key]


def _run(
    program: Program, call: Call, values: dict[str, Any], gpu: Device, where: torch.device
) -> dict[str, Any]:
    """What the arrays among the values hold after a launch on copies of them."""
    tensors, buffers = {}, {}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            skew = call.alignment.get(name, 0) % VECTOR_BYTES
            tensors[name] = torch.empty(skew + value.size, dtype=torch.uint8, device=where)[skew:]
            buffers[name] = Buffer(tensors[name].copy_(torch.from_numpy(value)).data_ptr(), value.size)
        else:
            buffers[name] = Buffer(value if name == SEED else int(np.float32(value).view(np.uint32)))
    gpu.prepare(program, call, buffers)()
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
