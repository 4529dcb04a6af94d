"""Several launches as one CUDA graph, which costs the host about as much as a single launch."""

import ctypes
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, partial

from qdsl.errors import QdslError
from qdsl.runtime.gpu.arguments import Arguments, Run
from qdsl.runtime.gpu.driver import Context, Cuda

# A graph takes about 100 us to make, so a call must come this often on a stream to get one.
PATIENCE = 16

# The most scratch memory that a graph has.
SCRATCH_BYTES = 1 << 20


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


class Graphs:
    """Those of one device. A stream runs each of its graphs whole and in turn, so they share scratch memory.

    It is never freed, and so it is the driver's: torch's might belong to a pool that its owner takes back.
    """

    def __init__(self, driver: Cuda, context: Context, current_stream: Callable[[], int]) -> None:
        self.driver, self.context, self._current_stream = driver, context, current_stream
        self.scratch_of = cache(lambda stream: driver.allocate(SCRATCH_BYTES))

    def launcher(self, lay_out: Callable[[], Arguments], one_by_one: Run) -> Run:
        """Stands for `one_by_one`. The arguments have one more name than that, the first: the scratch."""
        current_stream = self._current_stream
        # The driver runs a graph's launches in turn, so one that served two streams would tie them together.
        idle: defaultdict[int, deque[_Graph]] = defaultdict(deque)

        def run(*values: int) -> None:
            stream = current_stream()
            graphs = idle[stream]
            try:
                graph = graphs.pop()
            except IndexError:
                graph = _Graph(self, stream, lay_out)
            if not graph.start(values):
                one_by_one(*values)
            graphs.append(graph)

        return run


class _Graph:
    """One call on one stream, for one thread at a time."""

    def __init__(self, owner: Graphs, stream: int, lay_out: Callable[[], Arguments]) -> None:
        self._owner, self._stream, self._lay_out = owner, stream, lay_out
        self._context, self._current, self._capturing = owner.context.value, c_void_p(), c_int()
        brief = owner.driver.brief
        self._find_context = partial(brief.cuCtxGetCurrent, byref(self._current))
        self._find_capture = partial(brief.cuStreamIsCapturing, c_void_p(stream), byref(self._capturing))
        self._calls = 0
        self._values: tuple[int, ...] | None = None
        self._launch: Callable[[], int] | None = None

    def start(self, values: tuple[int, ...]) -> bool:
        """Whether it made the launches."""
        # The null stream is the current context's, and a graph cannot be launched into a capture.
        if (
            self._find_context()
            or self._current.value != self._context
            or (self._stream and (self._find_capture() or self._capturing.value))
        ):
            return False
        if not self._launch:
            self._calls += 1
            if self._calls == PATIENCE:
                with suppress(QdslError):  # torch's cache may hold all of the GPU's memory
                    self._make()
            return False
        if values != self._values:
            self._values = None
            self._fill(*values)
            for update in self._updates:
                if update():
                    return False
            self._values = values
        return not self._launch()

    def _make(self) -> None:
        driver, graph, instance = self._owner.driver, c_void_p(), c_void_p()
        fill, self._kernels = self._lay_out()
        self._updates: list[Callable[[], int]] = []
        update = driver.brief.cuGraphExecKernelNodeSetParams
        weakref.finalize(self, _destroy, driver, graph, instance).atexit = False
        last: list[c_void_p] = []
        with driver.loading(self._stream):
            self._fill = partial(fill, self._owner.scratch_of(self._stream))
            driver.call("GraphCreate", byref(graph), 0)
            for function, launch, parameters in self._kernels:
                node, shape = c_void_p(), (launch.workgroups, (launch.threads, 1, 1))
                fields = byref(KernelNode(function, *shape, 0, ctypes.addressof(parameters)))
                before = (c_void_p * len(last))(*last)
                driver.call("GraphAddKernelNode", byref(node), graph, before, c_size_t(len(last)), fields)
                self._updates.append(partial(update, instance, node, fields))
                last = [node]
            driver.call("GraphInstantiateWithFlags", byref(instance), graph, c_uint64(0))
        self._launch = partial(driver.library.cuGraphLaunch, instance, c_void_p(self._stream))


def _destroy(driver: Cuda, graph: c_void_p, instance: c_void_p) -> None:
    """The driver lets launches that are under way finish."""
    with driver.loading(0):
        if instance:
            driver.call("GraphExecDestroy", instance)
        if graph:
            driver.call("GraphDestroy", graph)
