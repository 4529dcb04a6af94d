"""The table of targets."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

from qdsl.errors import QdslError
from qdsl.model.numbers import BF16, F16, TYPES, Number


class Family(StrEnum):
    CUDA = auto()
    HIP = auto()

    @property
    def suffix(self) -> str:
        return {Family.CUDA: ".cu", Family.HIP: ".hip"}[self]


@dataclass(frozen=True)
class MatrixUnit:
    """What each bit of a lane's number, and of a value's place in the lane, stands for in multiply_add_T.

    "w2" is bit 2 of a row of the weights, "t0" bit 0 of a token, and "k" any bit of a column. Tokens lie as
    the weights do, bit for bit, but never across registers.
    """

    lanes: tuple[str, ...]
    registers: tuple[str, ...]
    sum_lanes: tuple[str, ...]
    sum_registers: tuple[str, ...]


def _matrix_unit(*roles: str) -> MatrixUnit:
    return MatrixUnit(*(tuple(role.split()) for role in roles))


_MMA = _matrix_unit("k k w0 w1 w2", "k w3 k", "t1 t2 w0 w1 w2", "t0 w3")
_MFMA = _matrix_unit("w0 w1 w2 w3 k k", "k k", "t0 t1 t2 t3 w2 w3", "w0 w1")
_WMMA = _matrix_unit("w0 w1 w2 w3 k", "k k k", "t0 t1 t2 t3 w3", "w0 w1 w2")


@dataclass(frozen=True)
class Target:
    name: str
    family: Family
    wave: int
    native: tuple[Number, ...]  # the types for which the family's header has pack_T and unpack_T
    fp8: Number  # the 8-bit type that its matrix instructions take
    matrix_types: tuple[Number, ...] = (F16, BF16)  # those for which it has multiply_add_T
    run_on_hardware: bool = False

    @property
    def matrix_unit(self) -> MatrixUnit:
        return _MMA if self.family is Family.CUDA else _MFMA if self.wave == 64 else _WMMA

    @property
    def portable(self) -> "Target":
        """The same target without its conversion instructions."""
        return replace(self, native=())


def _target(name: str, wave: int, native: str, fp8: str = "e4m3", *, run_on_hardware: bool = False) -> Target:
    family = Family.CUDA if name.startswith("sm_") else Family.HIP
    types = tuple(TYPES[type] for type in native.split())
    return Target(name, family, wave, types, TYPES[fp8], run_on_hardware=run_on_hardware)


TARGETS = {
    target.name: target
    for target in (
        _target("sm_80", 32, "f16 bf16"),
        _target("sm_89", 32, "f16 bf16 e4m3 e5m2"),
        _target("sm_90", 32, "f16 bf16 e4m3 e5m2", run_on_hardware=True),
        _target("sm_100a", 32, "f16 bf16 e4m3 e5m2 e3m2 e2m3 e2m1"),
        _target("sm_120a", 32, "f16 bf16 e4m3 e5m2 e3m2 e2m3 e2m1"),
        _target("gfx90a", 64, "f16", fp8="e4m3fnuz"),
        _target("gfx942", 64, "f16 e4m3fnuz e5m2fnuz", fp8="e4m3fnuz"),
        _target("gfx950", 64, "f16 bf16 e4m3 e5m2 e2m1"),
        _target("gfx1201", 32, "f16 e4m3 e5m2"),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise QdslError(f"unknown target '{name}'; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
