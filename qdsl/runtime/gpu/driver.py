"""The CUDA driver and the HIP runtime, which differ in little but their names."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any, ClassVar, NamedTuple

from qdsl.errors import QdslError

Context = c_void_p | c_int  # what a thread makes current to use a device: a CUcontext, or HIP's device index

CAPTURE_MODE_RELAXED = 2
INVALID_DEVICE = 101
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76
MAX_DYNAMIC_SHARED_SIZE_BYTES, PREFERRED_SHARED_MEMORY_CARVEOUT = 8, 9

# A CUtensorMap, and what describes one: its start, two sizes, a stride, and the two sides of its box.
_MAP_BYTES, _MAP_WORDS = 128, 5
_Map = c_uint64 * (_MAP_BYTES // 8)
_UNIT_STEPS = (c_uint * 2)(1, 1)
_MAP_OF_BYTES = 0, 2  # UINT8, in two dimensions
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _FETCHES_256_BYTES, _FILLS_WITH_ZEROS = 0, 3, 0
# A CUlaunchAttribute of the kind PROGRAMMATIC_STREAM_SERIALIZATION.
_MAY_START_EARLY = (c_uint64 * 9)(6, 1)


class LaunchConfig(ctypes.Structure):
    """CUDA's CUlaunchConfig."""

    _fields_ = (
        ("workgroups", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Signature(NamedTuple):
    """What stays the same in all the launches of a kernel."""

    name: str
    function: c_void_p
    threads: int
    arguments: int
    asks_for_shared: bool = False
    boxes: tuple[int, ...] = ()  # the width of each tensor map's
    starts_early: bool = False

    @property
    def words(self) -> str:
        """What a launch brings, as a format of `struct`: the maps' sizes, the arguments and the grid."""
        grid = "I" * (7 if self.asks_for_shared else 3)
        return "PQQQII" * len(self.boxes) + "P" * self.arguments + grid


class Kernel:
    """A kernel, and the memory from which the driver reads its arguments and its grid.

    The driver copies them before it returns, so they are busy for one launch only.
    """

    def __init__(self, signature: Signature) -> None:
        self.name, self.function = signature.name, signature.function
        # One call fills them all, since the grid follows the arguments.
        first, size = _MAP_WORDS * len(signature.boxes), ctypes.sizeof(c_uint64)
        self.words = (c_uint64 * (first + signature.arguments + ctypes.sizeof(LaunchConfig) // size))()
        self.fill = partial(struct.Struct(signature.words).pack_into, self.words, 0)
        addresses = [ctypes.addressof(self.words) + (first + i) * size for i in range(signature.arguments)]
        self.config = LaunchConfig.from_buffer(self.words, (first + signature.arguments) * size)
        self.config.threads = signature.threads, 1, 1
        self.stream = c_void_p.from_buffer(self.config, LaunchConfig.stream.offset)
        self.tensor_maps = [(_aligned_map(), box) for box in signature.boxes]
        addresses[:0] = (ctypes.addressof(memory) for memory, _ in self.tensor_maps)
        if signature.starts_early:
            self.config.attributes, self.config.attribute_count = ctypes.addressof(_MAY_START_EARLY), 1
        self.parameters = (c_void_p * len(addresses))(*addresses)


def _aligned_map() -> "ctypes.Array[c_uint64]":
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    return _Map.from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)


class Driver(ABC):
    """A vendor's library. Its functions have no `argtypes`, which are slow: pass ctypes pointers."""

    prefix: ClassVar[str]
    get_context: Any
    set_context: Any

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    @abstractmethod
    def context(self, index: int) -> Context: ...

    @abstractmethod
    def starter(self, context: Context, kernel: Kernel) -> Callable[[], int]:
        """A function that makes the launch and returns a status.

        It outlives the Kernel, so it must hold all the memory that the driver uses, and not only addresses.
        Where `context` is not the current one, it either launches in it all the same, or fails harmlessly.
        """

    @abstractmethod
    def describe(self, status: int) -> str: ...

    @abstractmethod
    def loading(self, stream: int) -> AbstractContextManager[None]:
        """Within this, modules and their kernels may be loaded without harm to a capture of `stream`."""

    def allow_shared(self, function: c_void_p, nbytes: int) -> None:  # noqa: B027 (HIP needs no leave)
        """Lets a kernel's launches ask for so much shared memory."""

    def check(self, status: int, action: str) -> None:
        if status:
            raise QdslError(f"{action} failed: {self.describe(status)} (error {status})")

    def call(self, name: str, *args: object) -> None:
        self.check(getattr(self.library, self.prefix + name)(*args), self.prefix + name)

    @contextmanager
    def using(self, context: Context) -> Iterator[None]:
        before = type(context)()
        self.check(self.get_context(byref(before)), "finding the current device")
        self.check(self.set_context(context), "selecting the device")
        try:
            yield
        finally:
            self.set_context(before)

    def load_module(self, binary: bytes) -> c_void_p:
        module = c_void_p()
        self.call("ModuleLoadData", byref(module), binary)
        return module

    def function(self, module: c_void_p, name: str) -> c_void_p:
        function = c_void_p()
        self.call("ModuleGetFunction", byref(function), module, name.encode())
        return function


class Cuda(Driver):
    prefix = "cu"

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library)
        self.get_context, self.set_context = library.cuCtxGetCurrent, library.cuCtxSetCurrent
        # For functions that never wait for the GPU, which are quicker if they keep the interpreter's lock.
        self.brief = ctypes.PyDLL(library._name)
        self.call("Init", 0)

    def context(self, index: int) -> Context:
        """The primary context, which is the one that torch uses."""
        context = c_void_p()
        self.call("DevicePrimaryCtxRetain", byref(context), self._device(index))
        return context

    def starter(self, context: Context, kernel: Kernel) -> Callable[[], int]:
        """The launch as a function. The driver itself refuses a kernel from outside the stream's context."""
        config, handle = byref(kernel.config), c_void_p.from_param(kernel.function.value)
        launch = partial(self.library.cuLaunchKernelEx, config, handle, byref(kernel.parameters), None)
        start: Callable[[], int] = launch
        for number in range(len(kernel.tensor_maps)):
            start = _unless_failed(self._encoder(kernel, number), start)
        return start

    def _encoder(self, kernel: Kernel, number: int) -> Callable[[], int]:
        """A function that writes a tensor map, from the words that describe it."""
        (memory, box), size = kernel.tensor_maps[number], ctypes.sizeof(c_uint64)
        first = number * _MAP_WORDS * size
        sizes = (byref(kernel.words, first + word * size) for word in (1, 3, 4))
        options = _NOT_INTERLEAVED, _SWIZZLES[box], _FETCHES_256_BYTES, _FILLS_WITH_ZEROS
        described = *_MAP_OF_BYTES, c_void_p.from_buffer(kernel.words, first), *sizes, _UNIT_STEPS, *options
        return partial(self.brief.cuTensorMapEncodeTiled, byref(memory), *described)

    def allow_shared(self, function: c_void_p, nbytes: int) -> None:
        self.call("FuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)
        self.call("FuncSetAttribute", function, PREFERRED_SHARED_MEMORY_CARVEOUT, 100)

    def allocate(self, nbytes: int) -> int:
        """The address of new memory on the current device."""
        address = c_uint64()
        self.call("MemAlloc_v2", byref(address), c_size_t(nbytes))
        return address.value

    def capability(self, index: int) -> tuple[int, int]:
        major, minor = c_int(), c_int()
        self.call("DeviceGetAttribute", byref(major), COMPUTE_CAPABILITY_MAJOR, self._device(index))
        self.call("DeviceGetAttribute", byref(minor), COMPUTE_CAPABILITY_MINOR, self._device(index))
        return major.value, minor.value

    def describe(self, status: int) -> str:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return (text.value or b"unknown error").decode()

    @contextmanager
    def loading(self, stream: int) -> Iterator[None]:
        # In the stricter modes, an allocation by the loader would ruin any capture under way.
        mode = c_int(CAPTURE_MODE_RELAXED)
        self.call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self.call("ThreadExchangeStreamCaptureMode", byref(mode))

    def _device(self, index: int) -> c_int:
        device = c_int()
        self.call("DeviceGet", byref(device), index)
        return device


def _unless_failed(first: Callable[[], int], second: Callable[[], int]) -> Callable[[], int]:
    return lambda: first() or second()


class Hip(Driver):
    prefix = "hip"

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library)
        self.get_context, self.set_context = library.hipGetDevice, library.hipSetDevice
        library.hipGetErrorString.restype = c_char_p

    def context(self, index: int) -> Context:
        return c_int(index)

    def starter(self, context: Context, kernel: Kernel) -> Callable[[], int]:
        """The launch as a function. It checks the device, since HIP may not refuse another one's kernel."""
        current = c_int()
        get_device = partial(self.get_context, byref(current))
        # The grid, the thread block and the shared memory, which ctypes reads anew at each call.
        shape = [c_uint.from_buffer(kernel.config, i * ctypes.sizeof(c_uint)) for i in range(7)]
        launch = self.library.hipModuleLaunchKernel
        start = partial(launch, kernel.function, *shape, kernel.stream, kernel.parameters, None)
        return lambda: get_device() or (start() if current.value == context.value else INVALID_DEVICE)

    def describe(self, status: int) -> str:
        return str(self.library.hipGetErrorString(status).decode())

    @contextmanager
    def loading(self, stream: int) -> Iterator[None]:
        # ROCm has been seen to capture a wrong graph, with no error, when a module is loaded meanwhile.
        capturing = c_int()
        self.call("StreamIsCapturing", c_void_p(stream), byref(capturing))
        if capturing.value:
            raise QdslError(
                "cannot load a kernel during graph capture: warm up first, with one call outside it"
            )
        yield
