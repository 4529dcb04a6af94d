"""On a kind of GPU that qdsl has never run on, a kernel must equal the emulator before it is used."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qdsl.codegen.program import Program
from qdsl.codegen.targets import Target
from qdsl.errors import QdslError
from qdsl.model.calls import SCRATCH, SEED, VECTOR_BYTES, Call
from qdsl.model.jobs import Job
from qdsl.runtime.gpu.devices import Device

# For each source that was checked: the first output in which it differed, or None.
_verdicts: dict[tuple[str, str], str | None] = {}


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


def _verdict(program: Program, job: Job, call: Call, gpu: Device, where: torch.device) -> str | None:
    key = gpu.target.name, program.source.text
    if key not in _verdicts:
        if where.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise QdslError(
                f"on {gpu.target.name} a new kernel is first compared with the emulator, which a graph "
                "capture does not allow; warm up by making the same call once before capturing"
            )
        _verdicts[key] = _first_difference(program, job, call, gpu, where)
    return _verdicts[key]


def _first_difference(program: Program, job: Job, call: Call, gpu: Device, where: torch.device) -> str | None:
    # Imported here, since a first call on a known GPU has no use for them.
    from qdsl import emulator
    from qdsl.dispatch.probes import edge_cases, shrunken

    call = shrunken(job, call)
    for buffers in edge_cases(job, call):
        found = _run(program, call, buffers, gpu, where)
        emulator.run(job, call, buffers)
        for name in (output.tensor.name for output in job.outputs):
            if not np.array_equal(found[name].cpu().numpy(), buffers[name]):
                return name
    return None


def _run(
    program: Program, call: Call, buffers: dict[str, Any], gpu: Device, where: torch.device
) -> dict[str, Any]:
    tensors = {SCRATCH: torch.empty(program.scratch_bytes(call), dtype=torch.uint8, device=where)}
    words = {}
    for name, value in buffers.items():
        if isinstance(value, np.ndarray):
            skew = call.alignment.get(name, 0) % VECTOR_BYTES
            tensors[name] = torch.empty(skew + value.size, dtype=torch.uint8, device=where)[skew:]
            tensors[name].copy_(torch.from_numpy(value))
        else:
            words[name] = value if name == SEED else int(np.float32(value).view(np.uint32))
    words |= {name: tensor.data_ptr() for name, tensor in tensors.items()}
    gpu.prepare(program, call, list(words))(*words.values())
    return tensors
