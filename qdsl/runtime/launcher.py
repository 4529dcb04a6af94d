"""The warm path: launches whose arguments are laid out beforehand, all but the addresses and the stream."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_uint64, c_void_p
from typing import Any

from qdsl.codegen.program import Address, Launch
from qdsl.runtime.driver import Context, Driver

WORD_BYTES = 8


def launcher(
    driver: Driver,
    context: Context,
    current_stream: Callable[[], int],
    launches: Sequence[Launch],
    functions: Mapping[str, c_void_p],
    names: Sequence[str],
) -> Callable[..., None]:
    """A function of one int for each name, which makes the launches in order."""
    args = dict.fromkeys(arg for launch in launches for arg in launch.args)
    shifted = [arg for arg in args if isinstance(arg, Address) and arg.offset]
    variables = [*map(Address, names), *shifted]
    constants = [arg for arg in args if not isinstance(arg, Address)]
    shifts = [(names.index(arg.buffer), arg.offset) for arg in shifted]
    fill = struct.Struct(f"{1 + len(variables)}Q").pack_into
    launch_kernel, get_context, wanted = driver.launch_kernel, driver.get_context, context.value

    def new_block() -> tuple[Any, ...]:
        words, calls = _lay_out(launches, functions, variables, constants)
        current = type(context)()
        return words, calls, current, byref(current)

    # The driver copies the arguments before it returns, so a block is busy for one call only. Taking it
    # from a list is atomic, and cheaper than a lock.
    idle = [new_block()]

    def launch(*values: int) -> None:
        try:
            block = idle.pop()
        except IndexError:
            block = new_block()
        words, calls, current, current_pointer = block
        if shifts:
            values += tuple([values[i] + offset for i, offset in shifts])
        fill(words, 0, current_stream(), *values)
        get_context(current_pointer)
        if current.value == wanted:
            for kernel, call in calls:
                if status := launch_kernel(*call):
                    driver.check(status, f"launching {kernel}")
        else:
            with driver.using(context):
                for kernel, call in calls:
                    driver.check(launch_kernel(*call), f"launching {kernel}")
        idle.append(block)

    return launch


def _lay_out(
    launches: Sequence[Launch],
    functions: Mapping[str, c_void_p],
    variables: list[Address],
    constants: list[int],
) -> tuple[Any, list[tuple[str, tuple[Any, ...]]]]:
    """A block of words (the stream, the variables, the constants), and the driver calls that read it."""
    slots: list[Address | int | None] = [None, *variables, *constants]
    words = (c_uint64 * len(slots))(*(slot if isinstance(slot, int) else 0 for slot in slots))
    stream = c_void_p.from_buffer(words)
    calls = []
    for launch in launches:
        pointers = [ctypes.addressof(words) + WORD_BYTES * slots.index(arg) for arg in launch.args]
        parameters = byref((c_void_p * len(pointers))(*pointers))
        function = c_void_p.from_param(functions[launch.kernel].value)
        call = (function, *launch.workgroups, launch.threads, 1, 1, 0, stream, parameters, None)
        calls.append((launch.kernel, call))
    return words, calls
