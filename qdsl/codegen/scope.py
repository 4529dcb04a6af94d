"""The state of a source, and of one of its kernels, while they are written."""

from dataclasses import dataclass, field

from qdsl.codegen.addressing import Buffer
from qdsl.codegen.codecs import Codecs
from qdsl.codegen.index import Index
from qdsl.codegen.memory import Memory
from qdsl.codegen.names import Names
from qdsl.codegen.targets import Target
from qdsl.codegen.variant import Variant
from qdsl.model.storage import Array


class Unit:
    """What the kernels of one source share."""

    def __init__(self, target: Target, variant: Variant) -> None:
        self.target = target
        self.variant = variant
        self.names = Names()
        self.memory = Memory(variant, self.names)
        self.codecs = Codecs(target, self.names)
        self.constants: dict[Array, str] = {}
        self.relies_on_width = False  # whether a kernel would be wrong for wider rows than the variant has

    def constant(self, array: Array) -> str:
        if array not in self.constants:
            self.constants[array] = self.names.fresh(f"{array.name}_values")
        return self.constants[array]


class Scope:
    """Notes what a kernel uses, from which its parameters follow."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.live = unit.variant.live
        self.names = Names(unit.names)
        self.buffers: dict[Buffer, bool] = {}  # and whether each is written
        self.sizes: list[Index] = []  # parameters besides the strides and the shape
        self.numbers: dict[str, str] = {}  # passed by value: the parameter for each name of the call's

    def pointer(self, buffer: Buffer, written: bool = False) -> str:
        self.buffers[buffer] = written
        return buffer.pointer

    def number(self, key: str) -> str:
        if key not in self.numbers:
            self.numbers[key] = self.names.fresh(f"{key}_bits")
        return self.numbers[key]


@dataclass(frozen=True)
class Body:
    """A kernel less its parameters and the choice of its matrix. `workgroup` and `thread` are defined."""

    purpose: str
    summary: str
    scope: Scope = field(repr=False)
    threads: int
    workgroups: Index  # for one matrix
    text: str
    resident: int | None = None  # workgroups that share a multiprocessor, which limits their registers
