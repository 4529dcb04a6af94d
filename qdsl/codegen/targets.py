"""The table of targets: the facts of each GPU that the generator needs."""

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from qdsl.codegen.layout import Bit, Fragment, Order, log2
from qdsl.errors import QdslError
from qdsl.model.grids import COLS, ROWS
from qdsl.model.numbers import BF16, F16, TYPES, Float, Number


class Family(StrEnum):
    CUDA = auto()
    HIP = auto()

    @property
    def suffix(self) -> str:
        return {Family.CUDA: ".cu", Family.HIP: ".hip"}[self]


@dataclass(frozen=True)
class TensorCores:
    """The instructions with which a warp multiplies 16 rows of weights by some tokens."""

    tokens: int
    halves: Fragment = field(hash=False)  # the layout of the weights, in a type of 16 bits
    bytes: Fragment = field(hash=False)  # and in one of 8
    types: tuple[Number, ...] = ()
    copies: int = 1  # of each operand, in the warp's registers


def _operand(text: str) -> Fragment:
    """A layout as its lanes' bits, a bar, and its registers'. "w2" is bit 2 of a row, "k2" of a column."""
    parts = (
        (Bit({"w": ROWS, "k": COLS}[word[0]], int(word[1])) for word in part.split())
        for part in text.split("|")
    )
    lanes, registers = map(Order, parts)
    return Fragment(registers, lanes)


# NVIDIA's rows g and g + 8 stand for rows 2g and 2g + 1, so that a lane's results are neighbours.
_MMA = TensorCores(8, _operand("k1 k2 w1 w2 w3 | k0 w0 k3"), _operand("k2 k3 w1 w2 w3 | k0 k1 w0 k4"))
_MFMA = TensorCores(16, _operand("w0 w1 w2 w3 k2 k3 | k0 k1"), _operand("w0 w1 w2 w3 k3 k4 | k0 k1 k2"))
_WMMA = TensorCores(16, _operand("w0 w1 w2 w3 k3 | k0 k1 k2"), _operand("w0 w1 w2 w3 k3 | k0 k1 k2"))
# RDNA 3 deals the rows of the sums out to a wave's halves in turn, so its row 2i + h stands for row 8h + i.
_DEALT = _operand("w3 w0 w1 w2 k3 | k0 k1 k2")
_WMMA_OF_RDNA3 = TensorCores(16, _DEALT, _DEALT, copies=2)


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
    tensor_cores: TensorCores = field(repr=False)
    warpgroups: bool = False  # whether it has Hopper's wgmma and TMA
    dependent_launch: bool = False  # whether a kernel may start before the one ahead of it has ended
    prefetch_bytes: int = 0  # how far ahead a kernel may fetch into L2, which must hold several times that
    run_on_hardware: bool = False

    @property
    def lane_bits(self) -> int:
        """How many bits of a thread's number choose its lane."""
        return log2(self.wave)

    @property
    def portable(self) -> "Target":
        """The same target without its conversion instructions, and without Hopper's own."""
        return replace(self, native=(), warpgroups=False, dependent_launch=False, prefetch_bytes=0)

    @property
    def architecture(self) -> str:
        """The target's name for the compilers."""
        return f"{self.name}a" if self.warpgroups else self.name

    @property
    def copies_in_background(self) -> bool:
        """Whether a thread can copy from global to shared memory without waiting."""
        return self.family is Family.CUDA

    def multiplying(self, *types: Number) -> "Target":
        """The same target, with tensor cores for only these types."""
        return replace(self, tensor_cores=replace(self.tensor_cores, types=types))

    def multiplies(self, weights: Number, activations: Number) -> bool:
        """Whether its tensor cores take these types. The two kinds of FP8 mix."""
        both = weights, activations
        mixes = all(isinstance(type, Float) and type.bits == 8 for type in both)
        return all(type in self.tensor_cores.types for type in both) and (weights == activations or mixes)

    def operand(self, type: Number) -> Fragment:
        """The layout in which its tensor cores take weights of a type."""
        return self.tensor_cores.bytes if type.bits == 8 else self.tensor_cores.halves


def _row(name: str, multiprocessors: int, shared_kib: int, native: str, fp8: str = "e4m3") -> Target:
    if name.startswith("sm_"):
        family, wave, registers, instructions = Family.CUDA, 32, 64 << 10, _MMA
    elif name.startswith("gfx9"):
        family, wave, registers, instructions = Family.HIP, 64, 128 << 10, _MFMA
    else:  # RDNA, whose multiprocessor is a pair of compute units
        family, wave, registers, instructions = (
            Family.HIP,
            32,
            192 << 10,
            _WMMA_OF_RDNA3 if name.startswith("gfx11") else _WMMA,
        )
    bytes = [type for type in (*native.split(), "i8") if TYPES[type].bits == 8 and name != "gfx90a"]
    return Target(
        name=name,
        family=family,
        wave=wave,
        multiprocessors=multiprocessors,
        shared_bytes=shared_kib << 10,
        registers=registers,
        native=tuple(TYPES[type] for type in native.split()),
        fp8=TYPES[fp8],
        tensor_cores=replace(instructions, types=(F16, BF16, *map(TYPES.__getitem__, bytes))),
        dependent_launch=family is Family.CUDA and not name.startswith("sm_8"),
    )


TARGETS = {
    target.name: target
    for target in (
        _row("sm_80", 108, 99, "f16 bf16"),  # an A100 has 163 KiB, but sm_86 runs the same binaries
        _row("sm_89", 142, 99, "f16 bf16 e4m3 e5m2"),
        replace(
            _row("sm_90", 132, 227, "f16 bf16 e4m3 e5m2"),
            warpgroups=True,
            prefetch_bytes=2 << 20,
            run_on_hardware=True,
        ),
        _row("sm_100a", 148, 227, "f16 bf16 e4m3 e5m2 e3m2 e2m3 e2m1"),
        _row("sm_103a", 148, 227, "f16 bf16 e4m3 e5m2 e3m2 e2m3 e2m1"),
        _row("sm_120a", 170, 99, "f16 bf16 e4m3 e5m2 e3m2 e2m3 e2m1"),
        _row("sm_121a", 48, 99, "f16 bf16 e4m3 e5m2 e3m2 e2m3 e2m1"),
        _row("gfx90a", 104, 64, "f16", fp8="e4m3fnuz"),
        _row("gfx942", 304, 64, "f16 e4m3fnuz e5m2fnuz", fp8="e4m3fnuz"),
        _row("gfx950", 256, 160, "f16 bf16 e4m3 e5m2 e2m1"),
        _row("gfx1100", 48, 64, "f16"),
        _row("gfx1151", 20, 64, "f16"),
        _row("gfx1201", 28, 64, "f16 e4m3 e5m2"),
        _row("gfx1250", 128, 64, "f16 e4m3 e5m2").multiplying(),  # its WMMA differs, so its sizes are unused
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise QdslError(f"unknown target '{name}'; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
