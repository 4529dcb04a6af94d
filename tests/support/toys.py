"""Programs written by hand, so that the runtime is tested apart from the code generator."""

import numpy as np
import pytest

from qdsl.codegen.program import Address, Launch, Program, Source
from qdsl.codegen.targets import TARGETS, Family
from qdsl.model.calls import Call
from qdsl.runtime.compile.builds import MissingCompiler, shipped
from qdsl.runtime.compile.compilers import find_compiler
from qdsl.runtime.gpu.devices import Buffer
from qdsl.runtime.simulator.simulation import simulator

CALL = Call(1, 1)


def need_compiler(target):
    """Skips where nothing builds for AMD; `make test` installs a clang that does."""
    try:
        return find_compiler(TARGETS.get(target, target))
    except MissingCompiler as error:
        if "CUDA" in str(error):
            raise
        pytest.skip(str(error))


def source(target, text, name="toy"):
    target = TARGETS.get(target, target)
    header = "nvidia.h" if target.family is Family.CUDA else "amd.h"
    return Source(name, target, f"#include <{header}>\n{text}\n", shipped("include", ".h"))


def launch(kernel, *args, workgroups=(1, 1, 1), threads=64):
    return Launch(kernel, workgroups, threads, tuple(Address(a) if isinstance(a, str) else a for a in args))


def program(target, text, *launches, scratch=0):
    return Program(source(target, text), (), None, False, lambda _: list(launches), lambda _: scratch)


def simulate(toy, **buffers):
    flat = {name: b.reshape(-1).view(np.uint8) if np.ndim(b) else b for name, b in buffers.items()}
    simulator(toy.source.target).run(toy, CALL, flat)


def gpu(index):
    import torch

    from qdsl.dispatch.backends import gpu_of

    return gpu_of(torch.device("cuda", index))


def run_on_gpu(toy, **arrays):
    import torch

    flat = [array.reshape(-1).view(np.uint8) for array in arrays.values()]
    tensors = [torch.from_numpy(array).cuda() for array in flat]
    gpu(0).prepare(toy, CALL, {n: Buffer(t.data_ptr()) for n, t in zip(arrays, tensors, strict=True)})()
    for array, tensor in zip(flat, tensors, strict=True):
        array[:] = tensor.cpu().numpy()
