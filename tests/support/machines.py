"""GPUs behind the stand-in for a driver, and what it was asked to do."""

import ctypes
from types import SimpleNamespace

from qdsl.codegen.targets import TARGETS
from qdsl.model.symbols import Symbol, as_linear
from qdsl.runtime.gpu.devices import Buffer, Gpu
from tests.support.toys import CALL, launch, program

ADD = "KERNEL(64) void add(const u32* x, u32* out, u64 n) { out[thread_index()] = x[thread_index()] + n; }"
STREAMS, ADDRESS, CALLERS_SCRATCH = 2**40, 2**47, 4096


def _evaluated(word, addresses):
    if not isinstance(word, Symbol):
        return word
    base, _, offset = as_linear(word)
    return addresses[base.operation] + offset


class Machine:
    """Two devices, of which the first is current."""

    def __init__(self, driver, target, capture):
        self.driver, self.target, self.capture = driver, target, capture
        self.streams = [STREAMS, STREAMS + 100]
        scratch = SimpleNamespace(data_ptr=lambda: CALLERS_SCRATCH)
        self.gpus = [
            Gpu(TARGETS[target], driver, i, lambda i=i: self.streams[i], lambda _: scratch) for i in range(2)
        ]
        driver.set_context(driver.context(0))

    def prepare(self, index, *launches, names=("x", "out"), scratch=0):
        """A function of the buffers' addresses. Its calls share a launcher, as those of a plan do."""
        toy = program(self.target, ADD, *(launches or [launch("add", "x", "out", 5)]), scratch=scratch)
        buffers = {name: Buffer(Symbol(name, (), 0)) for name in names}
        prepared = self.gpus[index].prepare(toy, CALL, buffers)

        def run(*addresses):
            at = dict(zip(names, addresses, strict=True))
            prepared.func(*(_evaluated(word, at) for word in prepared.args))

        return run

    def current(self):
        context = type(self.driver.context(0))()
        self.driver.get_context(ctypes.byref(context))
        return context.value

    def log(self):
        lines = (line.split() for line in self.capture.readouterr().out.splitlines())
        return [(name, *map(int, numbers)) for name, *numbers in lines]
