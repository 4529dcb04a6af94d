"""GPUs as devices: a program is compiled and loaded once, and then launched on torch's current stream."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cache, partial
from typing import NamedTuple, Protocol

from qdsl.codegen.program import Launch, Program, Source
from qdsl.codegen.targets import Target
from qdsl.model.calls import SCRATCH, Call
from qdsl.runtime.compile.compilers import compile_source
from qdsl.runtime.gpu.arguments import Arguments, Run, lay_out
from qdsl.runtime.gpu.driver import Cuda, Driver, Hip
from qdsl.runtime.gpu.graphs import SCRATCH_BYTES, Graphs
from qdsl.runtime.gpu.hardware import CUDA_LIBRARY, check_limits, target_for
from qdsl.runtime.gpu.launcher import launcher


class Device(Protocol):
    @property
    def target(self) -> Target: ...

    def prepare(self, program: Program, call: Call, names: Sequence[str]) -> Run:
        """A function that launches the program on the device's current stream, without waiting."""

    def repeated(self, program: Program, call: Call, names: Sequence[str], run: Run) -> Run:
        """Stands for `run`, which finds its own scratch memory, and may cost less when it is called often."""


class _Module(NamedTuple):
    handle: c_void_p
    binary: bytes  # a driver may read it as late as a kernel's first use
    functions: dict[str, c_void_p]


class Gpu:
    def __init__(self, target: Target, driver: Driver, index: int, current_stream: Callable[[], int]) -> None:
        self.target = target
        self._driver, self._current_stream = driver, current_stream
        self._context = driver.context(index)
        self._graphs = Graphs(driver, self._context, current_stream) if isinstance(driver, Cuda) else None
        # Modules are never unloaded, since a captured graph may launch their kernels at any time.
        self._modules: dict[object, _Module] = {}

    def prepare(self, program: Program, call: Call, names: Sequence[str]) -> Run:
        return launcher(self._driver, self._context, self._current_stream, self._load(program, call, names))

    def repeated(self, program: Program, call: Call, names: Sequence[str], run: Run) -> Run:
        if self._graphs and len(program.launches(call)) > 1 and program.scratch_bytes(call) <= SCRATCH_BYTES:
            return self._graphs.launcher(self._load(program, call, [SCRATCH, *names]), run)
        return run

    def _load(self, program: Program, call: Call, names: Sequence[str]) -> Callable[[], Arguments]:
        launches = program.launches(call)
        for launch in launches:
            check_limits(launch, self.target)
        functions = self._module(program.source, launches).functions if launches else {}
        return partial(lay_out, launches, functions, names)

    def _module(self, source: Source, launches: list[Launch]) -> _Module:
        """With the launches' kernels loaded. Threads that race here load twice, and agree on one."""
        key = (source.text, *source.headers.items())
        if key not in self._modules:
            binary = compile_source(source)
            with self._loading():
                self._modules.setdefault(key, _Module(self._driver.load_module(binary), binary, {}))
        module = self._modules[key]
        for kernel in {launch.kernel for launch in launches} - module.functions.keys():
            with self._loading():
                module.functions[kernel] = self._driver.function(module.handle, kernel)
        return module

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with self._driver.using(self._context), self._driver.loading(self._current_stream()):
            yield


@cache
def gpu(index: int) -> Gpu:
    """The GPU that torch calls cuda:index."""
    import torch

    properties = torch.cuda.get_device_properties(index)
    current_stream = partial(torch._C._cuda_getCurrentRawStream, index)
    if torch.version.hip:
        # Symbols are looked up through torch's own library, to reach the very runtime that owns its streams.
        driver = Hip(ctypes.CDLL(torch._C.__file__))
        return Gpu(target_for(properties.gcnArchName), driver, index, current_stream)
    target = target_for(f"sm_{properties.major}{properties.minor}")
    return Gpu(target, Cuda(ctypes.CDLL(CUDA_LIBRARY)), index, current_stream)
