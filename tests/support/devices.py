"""Stand-ins for a GPU. A call with CPU tensors runs on one when it is given its `backend`."""

from functools import partial

from qdsl.codegen.targets import find_target
from qdsl.dispatch.backends import Backend, on_host
from qdsl.runtime.simulator.simulation import simulator


class StandIn:
    def __init__(self, target="sm_90"):
        self.target, self.backend = find_target(target), Backend(on_gpu=True, device=self)
        self.prepared = []


class RecordingGpu(StandIn):
    """Runs nothing, and notes each program that was prepared, and the call and the words of each launch."""

    def __init__(self, target="sm_90"):
        super().__init__(target)
        self.calls, self.launched = [], []

    def prepare(self, program, call, buffers):
        self.prepared.append(program)
        return partial(self._note, call, {name: buffer.word for name, buffer in buffers.items()})

    def _note(self, call, words):
        self.calls.append(call)
        self.launched.append(words)


class SimulatedGpu(StandIn):
    """Runs kernels in the simulator, and flips a bit of the buffer `spoiled` after those that `is_faulty`."""

    def __init__(self, target="sm_90", is_faulty=lambda program: False, spoiled="data"):
        super().__init__(target)
        self.is_faulty, self.spoiled, self.runs = is_faulty, spoiled, 0

    def prepare(self, program, call, buffers):
        self.prepared.append(program)
        return on_host(self._run, program, call, buffers)

    def _run(self, program, call, arrays):
        simulator(self.target).run(program, call, arrays)
        self.runs += 1
        if self.is_faulty(program):
            arrays[self.spoiled][0] ^= 1
