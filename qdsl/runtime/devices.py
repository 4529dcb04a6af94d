"""GPUs as devices: a program is compiled and loaded once, and then launched on torch's current stream."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from functools import cache, partial
from typing import Protocol

from qdsl.codegen.program import Program, Source
from qdsl.codegen.targets import Target
from qdsl.model.calls import Call
from qdsl.runtime.compilers import compile_source
from qdsl.runtime.driver import Cuda, Driver, Hip
from qdsl.runtime.hardware import CUDA_LIBRARY, target_for
from qdsl.runtime.launcher import launcher


class Device(Protocol):
    @property
    def target(self) -> Target: ...

    def prepare(self, program: Program, call: Call, names: Sequence[str]) -> Callable[..., None]:
        """A function that launches the program on the device's current stream, without waiting.

        It takes an int for each name: a buffer's address, or the bits of a number passed by value.
        """


class Gpu:
    def __init__(self, target: Target, driver: Driver, index: int, current_stream: Callable[[], int]) -> None:
        self.target = target
        self._driver, self._current_stream = driver, current_stream
        self._context = driver.context(index)
        # Modules are never unloaded, since a captured graph may launch their kernels at any time.
        self._modules: dict[object, tuple[c_void_p, dict[str, c_void_p]]] = {}
        self._lock = threading.Lock()

    def prepare(self, program: Program, call: Call, names: Sequence[str]) -> Callable[..., None]:
        launches = program.launches(call)
        functions = {launch.kernel: self._function(program.source, launch.kernel) for launch in launches}
        return launcher(self._driver, self._context, self._current_stream, launches, functions, names)

    def _function(self, source: Source, kernel: str) -> c_void_p:
        key = (source.target.name, source.text, *source.headers.items())
        binary = None if key in self._modules else compile_source(source)
        with self._lock, self._driver.using(self._context):
            if binary and key not in self._modules:
                self._modules[key] = self._driver.load_module(binary, self._current_stream()), {}
            module, functions = self._modules[key]
            if kernel not in functions:
                functions[kernel] = self._driver.function(module, kernel, self._current_stream())
            return functions[kernel]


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
