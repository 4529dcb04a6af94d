"""GPUs as devices: a program is compiled and loaded once, and then launched on torch's current stream."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_void_p
from functools import partial
from typing import Any, NamedTuple, Protocol

from qdsl.codegen.program import Address, Launch, Program, Source
from qdsl.codegen.targets import Target
from qdsl.model.calls import SCRATCH, Call
from qdsl.runtime.compile.compilers import compile_source
from qdsl.runtime.gpu.driver import Cuda, Driver, Signature
from qdsl.runtime.gpu.graphs import Graphs
from qdsl.runtime.gpu.hardware import check_limits
from qdsl.runtime.gpu.launches import Launches, one_by_one


class Buffer(NamedTuple):
    """An address and a size, or with no size the bits of a number that is passed by value."""

    word: int
    nbytes: int | None = None


Buffers = Mapping[str, Buffer]


class Device(Protocol):
    @property
    def target(self) -> Target: ...

    def __hash__(self) -> int: ...

    def prepare(self, program: Program, call: Call, buffers: Buffers) -> partial[None]:
        """The program's launch on the device's current stream, which does not wait.

        The call and the buffers may be symbolic, and then so are the launch's arguments. Scratch memory is
        the device's to find, unless it is among the buffers.
        """


class _Module(NamedTuple):
    handle: c_void_p
    binary: bytes  # a driver may read it as late as a kernel's first use
    functions: dict[str, c_void_p]


class Gpu:
    """A device behind a driver. `allocate` gives a tensor of so many bytes, for use on the current stream."""

    def __init__(
        self,
        target: Target,
        driver: Driver,
        index: int,
        current_stream: Callable[[], int],
        allocate: Callable[[int], Any],
    ) -> None:
        self.target = target
        self._driver, self._current_stream, self._allocate = driver, current_stream, allocate
        self._context = driver.context(index)
        self._graphs = Graphs(driver, self._context, current_stream) if isinstance(driver, Cuda) else None
        # Modules are never unloaded, since a captured graph may launch their kernels at any time.
        self._modules: dict[object, _Module] = {}

    def prepare(self, program: Program, call: Call, buffers: Buffers) -> partial[None]:
        listed = program.launches(call)
        for launch in listed:
            check_limits(launch, self.target)
        functions = self._module(program.source, listed).functions if listed else {}
        args = [arg for launch in listed for arg in _words(launch)]
        starts = {SCRATCH: 0} | {name: buffer.word for name, buffer in buffers.items()}
        words = [starts[arg.buffer] + arg.offset if isinstance(arg, Address) else arg for arg in args]
        launches = Launches(
            [_signature(launch, functions[launch.kernel]) for launch in listed],
            [i for i, arg in enumerate(args) if isinstance(arg, Address) and arg.buffer not in buffers],
        )
        run, allocate = (
            one_by_one(self._driver, self._context, self._current_stream, launches),
            self._allocate,
        )
        if not launches.scratch_words:
            return partial(run, *words)

        def run_with_scratch(nbytes: int, *words: int) -> None:
            scratch = allocate(nbytes)
            run(*launches.placed(words, scratch.data_ptr()))

        graphs = self._graphs if listed[1:] and not listed[-1].tensor_maps else None
        repeated = graphs and graphs.launcher(launches, run_with_scratch)
        return partial(repeated or run_with_scratch, program.scratch_bytes(call), *words)

    def _module(self, source: Source, launches: list[Launch]) -> _Module:
        """The source's module, with the launches' kernels. Threads that race load twice, and agree on one."""
        key = (source.text, *source.headers.items())
        if key not in self._modules:
            binary = compile_source(source)
            with self._loading():
                self._modules.setdefault(key, _Module(self._driver.load_module(binary), binary, {}))
        module = self._modules[key]
        for launch in (launch for launch in launches if launch.kernel not in module.functions):
            with self._loading():
                function = self._driver.function(module.handle, launch.kernel)
                if launch.shared_bytes is not None:
                    self._driver.allow_shared(function, self.target.shared_bytes)
                module.functions[launch.kernel] = function
        return module

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with self._driver.using(self._context), self._driver.loading(self._current_stream()):
            yield


def _signature(launch: Launch, function: c_void_p) -> Signature:
    extras = launch.shared_bytes is not None, tuple(each.box_bytes for each in launch.tensor_maps)
    return Signature(launch.kernel, function, launch.threads, len(launch.args), *extras, launch.starts_early)


def _words(launch: Launch) -> Iterator[Address | int]:
    """A launch's words, in the order of its Signature."""
    for buffer, row_bytes, rows, box_bytes, box_rows in launch.tensor_maps:
        yield from (Address(buffer), row_bytes, rows, row_bytes, box_bytes, box_rows)
    yield from (*launch.args, *launch.workgroups)
    if launch.shared_bytes is not None:
        yield from (launch.threads, 1, 1, launch.shared_bytes)
