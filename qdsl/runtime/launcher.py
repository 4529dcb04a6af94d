"""The warm path: launches whose arguments are laid out beforehand, all but the addresses and the stream."""

import ctypes
import struct
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_uint64, c_void_p
from functools import partial
from typing import Any

from qdsl.codegen.program import Address, Launch
from qdsl.runtime.driver import Context, Cuda, Driver, Kernel
from qdsl.runtime.sequences import LaunchSequence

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
    slots: list[Address | int] = [*variables, *constants]

    def new_block() -> tuple[Any, ...]:
        """Words for the variables and the constants, what fills them, and the launches that read them."""
        words = (c_uint64 * len(slots))(*[0] * len(variables), *constants)
        places = {slot: ctypes.addressof(words) + WORD_BYTES * i for i, slot in enumerate(slots)}
        kernels = []
        for launch in launches:
            parameters = (c_void_p * len(launch.args))(*(places[arg] for arg in launch.args))
            kernels.append(Kernel(functions[launch.kernel], launch, parameters))
        starts = [(*driver.starter(context, kernel), kernel.launch) for kernel in kernels]
        as_one = None
        if len(kernels) > 1 and isinstance(driver, Cuda):
            as_one = LaunchSequence(driver, context, kernels).start
        return partial(struct.Struct(f"{len(variables)}P").pack_into, words, 0), starts, as_one

    def start_in_context(start: Callable[[], int], launch: Launch) -> None:
        with driver.using(context):
            driver.check(start(), f"launching {launch.kernel}")

    # The driver copies the arguments before it returns, so a block is busy for one call only. Taking it
    # from a deque is atomic, and cheaper than a lock.
    idle = deque([new_block()])

    def run(*values: int) -> None:
        try:
            block = idle.pop()
        except IndexError:
            block = new_block()
        fill, starts, as_one = block
        if shifts:
            values = _with_shifted(values, shifts)
        fill(*values)
        stream = current_stream()
        if not (as_one and as_one(stream, values)):
            for start, slot, launch in starts:
                slot.value = stream
                if start():
                    start_in_context(start, launch)
        idle.append(block)

    return run


def _with_shifted(values: tuple[int, ...], shifts: list[tuple[int, int]]) -> tuple[int, ...]:
    return values + tuple([values[i] + offset for i, offset in shifts])
