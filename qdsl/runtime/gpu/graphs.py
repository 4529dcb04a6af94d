"""Several launches as one CUDA graph, which costs the host about as much as a single launch."""

import ctypes
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, partial

from qdsl.errors import QdslError
from qdsl.runtime.gpu.driver import Context, Cuda, Kernel
from qdsl.runtime.gpu.launches import Launches, Run

# A graph takes about 100 us to make, so a call must come this often on a stream to get one.
PATIENCE = 16

# The most scratch memory that a graph has.
SCRATCH_BYTES = 1 << 20

# CU_STREAM_PER_THREAD, which is another stream in each thread.
_PER_THREAD_STREAM = 2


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
    """The CUDA graphs of one device.

    A stream runs each of its graphs whole and in turn, so they share scratch memory. That is never freed, and
    so it is the driver's: torch's might belong to a pool that its owner takes back.
    """

    def __init__(self, driver: Cuda, context: Context, current_stream: Callable[[], int]) -> None:
        self.driver, self.context, self._current_stream = driver, context, current_stream
        self.scratch_of = cache(lambda stream: driver.allocate(SCRATCH_BYTES))

    def launcher(self, launches: Launches, one_by_one: Run) -> Run:
        """A stand-in for `one_by_one`, which takes the size of the scratch memory and then the words."""
        current_stream = self._current_stream
        # The driver runs a graph's launches in turn, so one that served two streams would tie them together.
        idle: defaultdict[int, deque[_Graph]] = defaultdict(deque)

        def run(nbytes: int, *words: int) -> None:
            stream = current_stream()
            graphs = idle[stream]
            try:
                graph = graphs.pop()
            except IndexError:
                graph = _Graph(self, stream, launches)
            if nbytes > SCRATCH_BYTES or stream == _PER_THREAD_STREAM or not graph.start(words):
                one_by_one(nbytes, *words)
            graphs.append(graph)

        return run


class _Graph:
    """The graph of one plan on one stream, for one thread at a time."""

    def __init__(self, owner: Graphs, stream: int, launches: Launches) -> None:
        self._owner, self._stream, self._launches = owner, stream, launches
        self._found, self._capturing, brief = c_void_p(), c_int(), owner.driver.brief
        # A graph keeps the multiprocessors of the context that made it, and a green context has fewer.
        self._find_contexts = [partial(brief.cuCtxGetCurrent, byref(self._found))]
        if stream:
            self._find_contexts.append(partial(brief.cuStreamGetCtx, c_void_p(stream), byref(self._found)))
        self._find_capture = partial(brief.cuStreamIsCapturing, c_void_p(stream), byref(self._capturing))
        self._calls = 0
        self._words: tuple[int, ...] | None = None
        self._launch: Callable[[], int] | None = None

    def start(self, words: tuple[int, ...]) -> bool:
        """Whether it made the launches. A graph cannot be launched into a capture."""
        if self._stream and (self._find_capture() or self._capturing.value):
            return False
        for find in self._find_contexts:
            if find() or self._found.value != self._owner.context.value:
                return False
        if not self._launch:
            self._calls += 1
            if self._calls == PATIENCE:
                with suppress(QdslError):  # torch's cache may hold all of the GPU's memory
                    self._make(words)
            return False
        if words != self._words:
            self._words, placed = None, self._launches.placed(words, self._scratch)
            for kernel, own, copy_grid, update in self._nodes:
                kernel.fill(*placed[own])
                copy_grid()
                if update():
                    return False
            self._words = words
        return not self._launch()

    def _make(self, words: tuple[int, ...]) -> None:
        driver, graph, instance = self._owner.driver, c_void_p(), c_void_p()
        self._nodes: list[tuple[Kernel, slice, Callable[[], None], Callable[[], int]]] = []
        weakref.finalize(self, _destroy, driver, graph, instance).atexit = False
        last: list[c_void_p] = []
        with driver.loading(self._stream):
            self._scratch = self._owner.scratch_of(self._stream)
            driver.call("GraphCreate", byref(graph), 0)
            for kernel, own in zip(map(Kernel, self._launches.kernels), self._launches.slices(), strict=True):
                kernel.fill(*self._launches.placed(words, self._scratch)[own])
                config, node, before = kernel.config, c_void_p(), (c_void_p * len(last))(*last)
                shape = config.workgroups, config.threads, config.shared_bytes
                fields = KernelNode(kernel.function, *shape, ctypes.addressof(kernel.parameters))
                driver.call(
                    "GraphAddKernelNode", byref(node), graph, before, c_size_t(len(last)), byref(fields)
                )
                update = partial(driver.brief.cuGraphExecKernelNodeSetParams, instance, node, byref(fields))
                self._nodes.append((kernel, own, partial(setattr, fields, "workgroups", shape[0]), update))
                last = [node]
            driver.call("GraphInstantiateWithFlags", byref(instance), graph, c_uint64(0))
        self._launch = partial(driver.library.cuGraphLaunch, instance, c_void_p(self._stream))


def _destroy(driver: Cuda, graph: c_void_p, instance: c_void_p) -> None:
    """Frees a graph. The driver lets launches that are under way finish."""
    with driver.loading(0):
        if instance:
            driver.call("GraphExecDestroy", instance)
        if graph:
            driver.call("GraphDestroy", graph)
