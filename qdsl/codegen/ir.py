"""The statement IR: kernels as frozen data, which only printer.py turns into text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod

from qdsl.codegen.text import Expression


class Statement:
    """One step of a kernel."""


# The body of a loop or a branch. As in C, it is one statement or a list of them, which opens a scope.
Nested = Statement | Sequence[Statement]


# Registers


@dataclass(frozen=True)
class Define(Statement):
    """Variables of one type, by name. Only a mutable one may have no value yet."""

    type: str
    values: Mapping[str, Expression | None]
    mutable: bool = False
    remark: str = ""


def let(type: str, name: str, value: Expression, remark: str = "") -> Define:
    return Define(type, {name: value}, remark=remark)


def variable(type: str, name: str, value: Expression) -> Define:
    return Define(type, {name: value}, mutable=True)


@dataclass(frozen=True)
class DefineArray(Statement):
    """An array, which stays in registers if its subscripts are constants once loops are unrolled."""

    type: str
    name: str
    shape: tuple[int, ...]
    zeroed: bool = False


@dataclass(frozen=True)
class DefineFunction(Statement):
    """A local function of the u32 `n`."""

    name: str
    value: Expression


@dataclass(frozen=True)
class Assign(Statement):
    target: Expression
    value: Expression
    operator: str = ""  # "+" for +=


@dataclass(frozen=True)
class Together(Statement):
    """Assignments that share a line."""

    assignments: Sequence[Assign]


@dataclass(frozen=True)
class Evaluate(Statement):
    """A call of a header's function that writes registers through an argument."""

    call: Expression


@dataclass(frozen=True)
class Lambda(Statement):
    """A local function that has copies of the variables around it."""

    name: str
    parameters: Sequence[tuple[str, str]]  # types and names
    body: Nested = ()


# Memory


class Space(Enum):
    GLOBAL = auto()
    SHARED = auto()


@dataclass(frozen=True)
class SharedBuffer(Statement):
    """An array in shared memory."""

    type: str
    name: str
    shape: tuple[int, ...]
    alignment: int | None  # in bytes, if more than its type's

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * {"u8": 1, "bool": 1, "u32": 4, "float": 4}[self.type]


@dataclass(frozen=True)
class Load(Statement):
    """Reads `nbytes`, in aligned pieces of `piece` bytes, into words that hold zeros."""

    space: Space
    words: Expression
    address: Expression
    nbytes: int
    piece: int


@dataclass(frozen=True)
class Store(Statement):
    """Writes `nbytes` of words, in aligned pieces of `piece` bytes."""

    space: Space
    address: Expression
    words: Expression
    nbytes: int
    piece: int


@dataclass(frozen=True)
class StoreClipped(Statement):
    """A global store, a byte at a time, of the first `room` of `nbytes`."""

    address: Expression
    words: Expression
    nbytes: int
    room: Expression


@dataclass(frozen=True)
class CopyToGlobal(Statement):
    """Copies one aligned piece from shared memory."""

    address: Expression
    shared: Expression
    nbytes: int


class Barrier(Statement):
    """Waits for every thread of the block, and orders their accesses to shared memory."""


# Control flow. Conditions must all hold.


@dataclass(frozen=True)
class Each(Statement):
    """A statement for each `i` below `size`, unrolled. With a size of 1 there is no `i`."""

    size: int
    statement: Statement
    conditions: Sequence[str] = ()


@dataclass(frozen=True)
class For(Statement):
    type: str
    counter: str
    start: Expression
    conditions: Sequence[str]
    step: int | None = None  # None counts up by one, and 0 leaves the counter to the body
    unroll: int | bool = False  # by a factor, or if True wholly; False leaves it to the compiler
    body: Nested = ()


def unrolled(size: int) -> For:
    """A loop over `i` below `size`, for a body of several statements."""
    return For("int", "i", 0, [f"i < {size}"], unroll=True)


@dataclass(frozen=True)
class While(Statement):
    conditions: Sequence[str]
    body: Nested = ()


@dataclass(frozen=True)
class If(Statement):
    conditions: Sequence[str]
    body: Nested = ()
    otherwise: Sequence[Statement] = ()


class Break(Statement):
    pass


@dataclass(frozen=True)
class Return(Statement):
    value: Expression | None = None


# For readers


@dataclass(frozen=True)
class Comment(Statement):
    text: str


class BlankLine(Statement):
    pass


# Whole sources


@dataclass(frozen=True)
class KernelFunction:
    name: str
    summary: str
    parameters: Sequence[tuple[str, str]]  # types and names
    threads: int
    resident: int | None  # thread blocks that must fit a multiprocessor, which limits their registers
    body: Sequence[Statement]


@dataclass(frozen=True)
class TranslationUnit:
    comments: Sequence[str]
    headers: Sequence[str]
    codecs: Sequence[str]  # functions between one value and its code, which are a library as the headers are
    constants: Mapping[str, Sequence[float]]
    kernels: Sequence[KernelFunction]
    settings: Mapping[str, object] = field(default_factory=dict)  # macros, which the headers read
