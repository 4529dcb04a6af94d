"""Inputs, comparisons and stand-ins for a GPU."""

import ctypes

import numpy as np
import torch

from qdsl.codegen.targets import find_target
from qdsl.dispatch import backends, eager, selfcheck
from qdsl.runtime.simulator.simulation import simulator


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def stored(q):
    return {name: q.tobytes(name) for name in q}


def bits(tensor):
    """Compares NaN and -0 as what they are."""
    return tensor.dtype, tensor.shape, tensor.detach().cpu().reshape(-1).view(torch.uint8).tolist()


def as_bytes(data, skew=0):
    """A uint8 tensor of the bytes, which starts `skew` bytes into its storage."""
    return torch.frombuffer(bytearray(bytes(skew) + data), dtype=torch.uint8).clone()[skew:]


class StandIn:
    def repeated(self, program, call, names, run):
        return run


class RecordingDevice(StandIn):
    """Runs nothing, and notes each call that was prepared and the arguments of each launch."""

    def __init__(self, target="sm_90"):
        self.target = find_target(target)
        self.prepared, self.launched = [], []

    def prepare(self, program, call, names):
        self.prepared.append((program, call))
        return lambda *words: self.launched.append(dict(zip(names, words, strict=True)))


class SimulatedGpu(StandIn):
    """Runs MXFP8 quantizers, and spoils the last code of those that `is_faulty`."""

    def __init__(self, is_faulty, target="gfx950"):
        self.is_faulty, self.target, self.runs, self.last_run = is_faulty, find_target(target), 0, None

    def prepare(self, program, call, names):
        codes = call.rows * call.cols
        sizes = {"x": 2 * call.rows * call.strides["x"].row, "scale": codes // 32, "data": codes}
        sizes["x"] -= 2 * (call.strides["x"].row - call.cols)

        def launch(*words):
            at = dict(zip(names, words, strict=True))
            buffers = {
                n: np.ctypeslib.as_array((ctypes.c_uint8 * sizes[n]).from_address(at[n])) for n in sizes
            }
            simulator(self.target).run(program, call, buffers)
            buffers["data"][-1] ^= self.is_faulty(program)
            self.runs, self.last_run = self.runs + 1, program

        return launch


def use_as_gpu(monkeypatch, device):
    """Gives CPU tensors with backend="gpu" to `device`."""
    monkeypatch.setattr(backends, "gpu_of", lambda _: device)
    eager.forget_plans()
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    return device
