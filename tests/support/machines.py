"""GPUs behind the stand-in for a driver, and what it was asked to do."""

import ctypes

from qdsl.codegen.targets import TARGETS
from qdsl.runtime.gpu.devices import Gpu
from tests.support.toys import CALL, launch, program

ADD = "KERNEL(64) void add(const u32* x, u32* out, u64 n) { out[thread_index()] = x[thread_index()] + n; }"
STREAMS, ADDRESS = 2**40, 2**47


class Machine:
    """Two devices, of which the first is current."""

    def __init__(self, driver, target, capture):
        self.driver, self.target, self.capture = driver, target, capture
        self.streams = [STREAMS, STREAMS + 100]
        self.gpus = [Gpu(TARGETS[target], driver, i, lambda i=i: self.streams[i]) for i in range(2)]
        driver.set_context(driver.context(0))

    def prepare(self, index, *launches, names=("x", "out")):
        toy = program(self.target, ADD, *(launches or [launch("add", "x", "out", 5)]))
        return self.gpus[index].prepare(toy, CALL, names)

    def current(self):
        context = type(self.driver.context(0))()
        self.driver.get_context(ctypes.byref(context))
        return context.value

    def log(self):
        lines = (line.split() for line in self.capture.readouterr().out.splitlines())
        return [(name, *map(int, numbers)) for name, *numbers in lines]
