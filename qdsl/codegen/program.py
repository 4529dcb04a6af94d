"""What the code generator hands to the runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qdsl.codegen.index import Index
from qdsl.codegen.targets import Target
from qdsl.model.calls import Call
from qdsl.model.numbers import Number


@dataclass(frozen=True)
class Source:
    """One translation unit of `extern "C"` kernels."""

    name: str  # a C identifier
    target: Target
    text: str
    headers: Mapping[str, str]  # the text of all that it includes, by name


class Address(NamedTuple):
    """A place in a named buffer. For a number passed by value: its float32 bits, or the seed's 64."""

    buffer: str
    offset: int = 0


class TensorMap(NamedTuple):
    """Rows of bytes as the TMA takes them, in boxes that are swizzled over their width."""

    buffer: str
    row_bytes: int
    rows: int
    box_bytes: int  # 32, 64 or 128
    box_rows: int


@dataclass(frozen=True)
class Launch:
    kernel: str
    workgroups: tuple[int, int, int]  # none is 0
    threads: int
    args: tuple[Address | int, ...]  # each takes 64 bits
    shared_bytes: int | None = None  # if it asks for shared memory besides what it declares
    tensor_maps: tuple[TensorMap, ...] = ()  # which it takes before the other arguments
    starts_early: bool = False  # whether the kernel itself waits for the one ahead of it in the stream


class Repeat(NamedTuple):
    """A loop that the host runs, because its threads must all wait for each other in every turn."""

    counter: Index  # a symbol, which the kernels' arguments may depend on
    turns: int


@dataclass(frozen=True)
class HostLaunch:
    kernel: str
    workgroups: str  # along x; the launch is skipped when it is 0
    threads: int
    args: tuple[tuple[str | None, str], ...]  # a buffer and an offset into it, or None and a number
    repeats: tuple[Repeat, ...] = field(default=(), repr=False)  # the loops around it, the outermost first
    shared_bytes: str | None = field(default=None, repr=False)  # this and the maps as in a Launch
    tensor_maps: tuple[tuple[str, ...], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Host:
    """The launches for one matrix as C expressions in `rows` and `cols`, which are 64-bit and unsigned.

    They may call `lesser(a, b)` and `greater(a, b)`.
    """

    launches: tuple[HostLaunch, ...] = ()
    scratch_bytes: str = "0"
    strides: tuple[tuple[str, str], ...] = ()  # further names that they use, with the values for dense inputs
    assumes: tuple[str, ...] = ()  # conditions on which the kernels are right
    nbytes: tuple[tuple[str, str], ...] = ()  # the size of each stored tensor, read or written
    sizes: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # more names that they use, described
    limits: tuple[str, ...] = field(default=(), repr=False)  # conditions on those


class Multiplication(NamedTuple):
    """How a GEMM uses the tensor cores."""

    tokens: int  # of a tile
    operand: Number  # of the weights, as they take them
    scales_sums: bool  # so the weights are never rounded
    is_subnormal: bool  # narrow codes count in FP8's subnormals
    is_slow: bool  # its decode waits for global memory
    has_low_tiles: bool  # its highest would not fit shared memory


@dataclass(frozen=True)
class Program:
    """The kernels of a job, for all the calls of one variant."""

    source: Source
    summary: tuple[str, ...]  # for people: a line for each kernel
    general_because: str | None  # why the tiled path was not taken
    in_place: bool  # whether a row-major output of elements may be the very memory of an input like it
    launches: Callable[[Call], list[Launch]]  # to be run in order
    scratch_bytes: Callable[[Call], int]  # the size of the buffer SCRATCH, which needs no clearing
    host: Host = field(default_factory=Host)
    multiplication: Multiplication | None = None
