"""The state of a source, and of one of its kernels, while their IR is built."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from qdsl.codegen import heuristics, ir
from qdsl.codegen.addressing import KernelBuffer
from qdsl.codegen.buffers import BufferTable
from qdsl.codegen.codecs import Codecs
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.index import Index
from qdsl.codegen.names import Names
from qdsl.codegen.program import Multiplication, Repeat
from qdsl.codegen.targets import Target
from qdsl.codegen.variant import Variant
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.grids import ROWS
from qdsl.model.jobs import RowIndex
from qdsl.model.storage import Array


class UntiledError(Exception):
    """The tiled path cannot take a job, for the reason given."""


class Unit:
    """What the kernels of one source share."""

    def __init__(self, target: Target, variant: Variant, row_index: RowIndex | None = None) -> None:
        self.target = target
        self.variant = variant
        self.names = Names()
        self.buffers = BufferTable(variant, self.names, row_index)
        self.codecs = Codecs(target, self.names)
        self.constants: dict[Array, str] = {}
        self.relies_on_width = False  # whether a kernel would be wrong for wider rows than the variant has

    def constant(self, array: Array) -> str:
        """The name of a constant array in the source."""
        if array not in self.constants:
            self.constants[array] = self.names.fresh(f"{array.name}_values")
        return self.constants[array]


# A kernel's tensor maps by their parameters' names: the buffer and the sizes of a TensorMap.
Maps = Mapping[str, tuple[str, Sequence[Index]]]


@dataclass(frozen=True)
class Pipeline:
    """What the GEMM's skeleton needs. Such a kernel finds its matrices itself, and has no prologue."""

    settings: Mapping[str, object]
    shared_bytes: Index
    tensor_maps: Maps
    multiplication: Multiplication
    limit: str  # a condition on the sizes, in C


@dataclass(frozen=True)
class KernelBody:
    """A kernel less its prologue, which defines `thread`, `workgroup` and `rows`, and finds its matrix."""

    purpose: str  # ends its name, if the source has others
    summary: str
    threads: int
    blocks: Index  # thread blocks for one matrix
    resident: int | None  # thread blocks that must fit a multiprocessor
    shared_bytes: int
    statements: Sequence[ir.Statement]
    pointers: Mapping[KernelBuffer, bool]  # and whether each is written
    numbers: Mapping[str, str]  # passed by value: the parameter for each name of the call's
    sizes: Sequence[Index]  # parameters besides the strides and the shape
    repeats: tuple[Repeat, ...] = ()  # the host's loops around its launch
    pipeline: Pipeline | None = None


class Builder:
    """Collects a kernel's statements, and notes the parameters and the shared memory that they use."""

    def __init__(self, unit: Unit) -> None:
        self.unit, self.target, self.codecs = unit, unit.target, unit.codecs
        self.live = unit.variant.live
        self.fresh = Names(unit.names).fresh
        self.shared_bytes = 0
        self.needs_every_warp = False  # even those of a tile that hold no element
        self.sizes: list[Index] = unit.buffers.row_map.sizes if unit.buffers.row_map else []
        self._pointers: dict[KernelBuffer, bool] = {}
        self._numbers: dict[str, str] = {}
        self._statements: list[ir.Statement] = []

    def emit(self, *statements: ir.Statement) -> None:
        self._statements += statements

    @contextmanager
    def inside(self, head: ir.For | ir.If | ir.Lambda, before: Sequence[ir.Statement] = ()) -> Iterator[None]:
        """Emits a statement whose body is what is emitted meanwhile, after those that `before` then has."""
        outer, self._statements = self._statements, []
        yield
        self._statements = [*outer, *before, replace(head, body=self._statements)]

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Gives the `if` that was emitted last what is emitted meanwhile as its other branch."""
        (*outer, head), self._statements = self._statements, []
        assert isinstance(head, ir.If)
        yield
        self._statements = [*outer, replace(head, otherwise=self._statements)]

    def shared(self, name: str, type: str, *shape: int, alignment: int | None = VECTOR_BYTES) -> str:
        """Declares a buffer in shared memory, and returns its name."""
        buffer = ir.SharedBuffer(type, name, shape, alignment)
        self.shared_bytes += buffer.nbytes
        self.emit(buffer)
        return name

    def pointer(self, buffer: KernelBuffer, written: bool = False) -> str:
        """The parameter that points to a buffer."""
        self._pointers[buffer] = written or self._pointers.get(buffer, False)
        return buffer.pointer

    def with_slot(self, place: Coordinates) -> Coordinates:
        """The place, with its row of the indexed buffers if the job has any."""
        row_map = self.unit.buffers.row_map
        if place.slot or not row_map:
            return place
        self.pointer(row_map.buffer)
        return replace(place, slot=row_map.slot(place.element[ROWS], self.unit.variant), slots=row_map.count)

    def needs(self, *sizes: Index) -> None:
        """Makes parameters of symbols that the host knows."""
        self.sizes += [size for size in sizes if size not in self.sizes]

    def number(self, key: str) -> str:
        """The parameter that holds the bits of a number that is passed by value."""
        if key not in self._numbers:
            self._numbers[key] = self.fresh(f"{key}_bits")
        return self._numbers[key]

    def finish(
        self, purpose: str, summary: str, threads: int, blocks: Index, registers: int | None = None
    ) -> KernelBody:
        """The kernel as built. `registers` limits those of a thread."""
        if self.shared_bytes > (most := min(heuristics.SHARED_BYTES, self.target.shared_bytes)):
            raise UntiledError(f"it needs more than {most >> 10} KiB of shared memory")
        fitting = registers and self.target.registers // (threads * registers)
        resident = None if fitting is None else min(max(fitting, 1), heuristics.MOST_RESIDENT)
        return KernelBody(
            purpose,
            summary,
            threads,
            blocks,
            resident,
            self.shared_bytes,
            self._statements,
            self._pointers,
            self._numbers,
            self.sizes,
        )
