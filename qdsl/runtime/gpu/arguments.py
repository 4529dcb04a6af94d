"""The memory from which the driver reads a call's arguments, laid out once for all of its launches."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_uint64, c_void_p
from functools import partial
from typing import NamedTuple

from qdsl.codegen.program import Address, Launch
from qdsl.runtime.gpu.driver import Kernel

WORD_BYTES = 8

# It takes an int for each of a call's names: a buffer's address, or the bits of a number passed by value.
Run = Callable[..., None]


class Arguments(NamedTuple):
    """The driver copies them before it returns, so they are busy for one call only."""

    fill: Run
    kernels: list[Kernel]


def lay_out(launches: Sequence[Launch], functions: Mapping[str, c_void_p], names: Sequence[str]) -> Arguments:
    """A word for each name, for each address inside a buffer and for each constant."""
    args = dict.fromkeys(arg for launch in launches for arg in launch.args)
    inside = [arg for arg in args if isinstance(arg, Address) and arg.offset]
    variables = [*map(Address, names), *inside]
    constants = [arg for arg in args if not isinstance(arg, Address)]
    slots: list[Address | int] = [*variables, *constants]
    words = (c_uint64 * len(slots))(*[0] * len(variables), *constants)
    places = {slot: ctypes.addressof(words) + WORD_BYTES * i for i, slot in enumerate(slots)}
    kernels = []
    for launch in launches:
        parameters = (c_void_p * len(launch.args))(*(places[arg] for arg in launch.args))
        kernels.append(Kernel(functions[launch.kernel], launch, parameters))
    pack = partial(struct.Struct(f"{len(variables)}P").pack_into, words, 0)
    shifts = [(names.index(arg.buffer), arg.offset) for arg in inside]

    def pack_with_shifts(*values: int) -> None:
        pack(*values, *[values[i] + offset for i, offset in shifts])

    return Arguments(pack_with_shifts if shifts else pack, kernels)
