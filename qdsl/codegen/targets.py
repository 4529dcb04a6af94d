"""The table of targets: the facts of each GPU that the generator needs."""

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from qdsl.codegen.layout import TOKENS, Bit, Fragment, Order, log2
from qdsl.errors import QdslError
from qdsl.model.grids import COLS, ROWS
from qdsl.model.numbers import BF16, F16, TYPES, Number


class Family(StrEnum):
    CUDA = auto()
    HIP = auto()

    @property
    def suffix(self) -> str:
        return {Family.CUDA: ".cu", Family.HIP: ".hip"}[self]


@dataclass(frozen=True)
class MatrixInstruction:
    """A tensor-core instruction, with which a warp adds weights times activations to float32 sums.

    Each operand has a layout over the ROWS and COLS of the weights, and the TOKENS.
    """

    type: Number  # of the weights and the activations
    weights: Fragment
    activations: Fragment
    sums: Fragment

    @property
    def function(self) -> str:
        """Its name in the family's header."""
        return f"multiply_add_{self.type}"


def _instructions(**operands: str) -> tuple[MatrixInstruction, ...]:
    """An instruction in f16 and in bf16. An operand is its lanes' bits, a bar, and its registers' bits.

    "w2" is bit 2 of a row of the weights, "k2" of a column, and "t2" of a token.
    """

    def order(words: str) -> Order:
        axes = {"w": ROWS, "k": COLS, "t": TOKENS}
        return Order(Bit(axes[word[0]], int(word[1])) for word in words.split())

    fragments = {name: Fragment(*map(order, text.split("|")[::-1])) for name, text in operands.items()}
    return tuple(MatrixInstruction(type, **fragments) for type in (F16, BF16))


_MMA_16X8X16 = _instructions(
    weights="k1 k2 w0 w1 w2 | k0 w3 k3", activations="k1 k2 t0 t1 t2 | k0 k3", sums="t1 t2 w0 w1 w2 | t0 w3"
)
_MFMA_16X16X16 = _instructions(
    weights="w0 w1 w2 w3 k2 k3 | k0 k1",
    activations="t0 t1 t2 t3 k2 k3 | k0 k1",
    sums="t0 t1 t2 t3 w2 w3 | w0 w1",
)
_WMMA_16X16X16 = _instructions(
    weights="w0 w1 w2 w3 k3 | k0 k1 k2",
    activations="t0 t1 t2 t3 k3 | k0 k1 k2",
    sums="t0 t1 t2 t3 w3 | w0 w1 w2",
)


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    family: Family
    wave: int  # the lanes of a warp
    multiprocessors: int  # of the usual card; others of the same target differ
    shared_bytes: int  # the most that a thread block can ask for
    registers: int  # of a multiprocessor, counted in 32 bits of one lane
    sector_bytes: int = 32  # the least that moves to or from global memory
    line_bytes: int = 128  # of its cache
    native: tuple[Number, ...]  # the types for which the family's header has pack_T and unpack_T
    fp8: Number  # the 8-bit type that its tensor cores take
    matrix_instructions: tuple[MatrixInstruction, ...] = field(hash=False, repr=False)
    run_on_hardware: bool = False

    @property
    def lane_bits(self) -> int:
        """How many bits of a thread's number choose its lane."""
        return log2(self.wave)

    @property
    def portable(self) -> "Target":
        """The same target without its conversion instructions."""
        return replace(self, native=())

    def matrix_instruction(self, type: Number) -> MatrixInstruction | None:
        return next((each for each in self.matrix_instructions if each.type == type), None)


def _row(name: str, multiprocessors: int, shared_kib: int, native: str, fp8: str = "e4m3") -> Target:
    if name.startswith("sm_"):
        family, wave, registers, instructions = Family.CUDA, 32, 64 << 10, _MMA_16X8X16
    elif name.startswith("gfx9"):
        family, wave, registers, instructions = Family.HIP, 64, 128 << 10, _MFMA_16X16X16
    else:  # RDNA, whose multiprocessor is a pair of compute units
        family, wave, registers, instructions = Family.HIP, 32, 192 << 10, _WMMA_16X16X16
    return Target(
        name=name,
        family=family,
        wave=wave,
        multiprocessors=multiprocessors,
        shared_bytes=shared_kib << 10,
        registers=registers,
        native=tuple(TYPES[type] for type in native.split()),
        fp8=TYPES[fp8],
        matrix_instructions=instructions,
    )


TARGETS = {
    target.name: target
    for target in (
        _row("sm_80", 108, 99, "f16 bf16"),  # an A100 has 163 KiB, but sm_86 runs the same binaries
        _row("sm_89", 142, 99, "f16 bf16 e4m3 e5m2"),
        replace(_row("sm_90", 132, 227, "f16 bf16 e4m3 e5m2"), run_on_hardware=True),
        _row("sm_100a", 148, 227, "f16 bf16 e4m3 e5m2 e3m2 e2m3 e2m1"),
        _row("sm_120a", 170, 99, "f16 bf16 e4m3 e5m2 e3m2 e2m3 e2m1"),
        _row("gfx90a", 104, 64, "f16", fp8="e4m3fnuz"),
        _row("gfx942", 304, 64, "f16 e4m3fnuz e5m2fnuz", fp8="e4m3fnuz"),
        _row("gfx950", 256, 160, "f16 bf16 e4m3 e5m2 e2m1"),
        _row("gfx1201", 28, 64, "f16 e4m3 e5m2"),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise QdslError(f"unknown target '{name}'; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
