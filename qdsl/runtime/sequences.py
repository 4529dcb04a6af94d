"""Several launches as one CUDA graph, which costs the host about as much as a single launch."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial

from qdsl.runtime.driver import Context, Cuda, Kernel

# A graph takes about 100 us to make, so a call must come this often to get one.
PATIENCE = 16


class KernelNode(ctypes.Structure):
    """CUDA's CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("workgroups", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
    )


class LaunchSequence:
    """For one stream: the driver runs a graph's launches in turn, which would tie two streams together."""

    def __init__(self, driver: Cuda, context: Context, kernels: Sequence[Kernel]) -> None:
        self._driver, self._context, self._kernels = driver, context.value, kernels
        self._current, self._capturing = c_void_p(), c_int()
        self._find_context = partial(driver.brief.cuCtxGetCurrent, byref(self._current))
        self._calls = 0
        self._stream: int | None = None
        self._values: object = None
        self._updates: list[Callable[[], int]] = []
        self._start: Callable[[], int]

    def start(self, stream: int, values: object) -> bool:
        """Whether it made the launches. `values` are what the kernels' parameters now hold."""
        # The null stream is the current context's, and a graph cannot be launched into a capture.
        if (
            self._find_context()
            or self._current.value != self._context
            or (stream and self._captures(stream))
        ):
            return False
        if stream != self._stream:
            self._calls += 1
            if self._calls != PATIENCE:
                return False
            self._make(stream)
        if values != self._values:
            self._values = None
            for update in self._updates:
                if update():
                    return False
            self._values = values
        return not self._start()

    def _captures(self, stream: int) -> int:
        failed: int = self._driver.brief.cuStreamIsCapturing(c_void_p(stream), byref(self._capturing))
        return failed or self._capturing.value

    def _make(self, stream: int) -> None:
        driver, graph, instance = self._driver, c_void_p(), c_void_p()
        update = driver.brief.cuGraphExecKernelNodeSetParams
        last: list[c_void_p] = []
        with driver.loading(stream):
            driver.call("GraphCreate", byref(graph), 0)
            for function, launch, parameters in self._kernels:
                node, shape = c_void_p(), (launch.workgroups, (launch.threads, 1, 1))
                fields = byref(KernelNode(function, *shape, 0, ctypes.addressof(parameters)))
                before = (c_void_p * len(last))(*last)
                driver.call("GraphAddKernelNode", byref(node), graph, before, c_size_t(len(last)), fields)
                self._updates.append(partial(update, instance, node, fields))
                last = [node]
            driver.call("GraphInstantiateWithFlags", byref(instance), graph, c_uint64(0))
        weakref.finalize(self, _destroy, driver, graph, instance).atexit = False
        self._stream, self._start = stream, partial(driver.library.cuGraphLaunch, instance, c_void_p(stream))


def _destroy(driver: Cuda, graph: c_void_p, instance: c_void_p) -> None:
    """The driver lets launches that are under way finish."""
    with driver.loading(0):
        driver.call("GraphExecDestroy", instance)
        driver.call("GraphDestroy", graph)
