"""Everything about one run of a job but the contents of its buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple

from qdsl.model.storage import Stored
from qdsl.model.symbols import value_of

VECTOR_BYTES = 16

# Buffers that no spec names: one int64, two int32 vectors (see Stacking), and the kernels' own bytes.
SEED, COUNTS, OFFSETS, SCRATCH = "seed", "counts", "offsets", "scratch.bytes"
# A vector that chooses rows: those to read, or those to write.
ROW_INDEX, SLOTS = "rows", "slots.index"


_SIZES = "rows", "cols", "matrices", "tokens", "column_groups", "indexed_rows", "run"


class Stacking(StrEnum):
    """How a call holds its matrices. Each is treated on its own, and they are stored one after another."""

    SINGLE = auto()
    BATCH = auto()
    # As BATCH, but matrix m has only counts[m] rows, clamped into range. It is stored with room for all
    # the rows, and the cells beyond its own grid are padding.
    COUNTS = auto()
    # Matrix m is the rows from the end of the one before up to offsets[m], clamped into range. It takes
    # the bytes that it would take alone, and the bytes after the last matrix are zero.
    OFFSETS = auto()


class OuterRows(NamedTuple):
    """A leading dimension that does not fold into the one inside it."""

    inner: int  # the size of that one
    stride: int


class Strides(NamedTuple):
    """The strides of an input's grid, in elements; 0 repeats.

    Under OFFSETS, a grid with a value for each row of `x` has them all, and a matrix starts at its own.
    """

    matrix: int
    row: int
    col: int
    outer: tuple[OuterRows, ...] = ()  # the innermost first; `row` is the stride of the one inside them all

    def of_row(self, number: Any) -> Any:
        """The offset of a row, or of each in an array of numbers."""
        offset, stride = 0, self.row
        for inner, next_stride in self.outer:
            offset, number, stride = offset + number % inner * stride, number // inner, next_stride
        return offset + number * stride

    def concrete(self) -> "Strides":
        """The strides, with the present values of their symbols."""
        outer = tuple(OuterRows(*map(value_of, each)) for each in self.outer)
        return Strides(value_of(self.matrix), value_of(self.row), value_of(self.col), outer)


@dataclass(frozen=True)
class Call:
    rows: int  # of one matrix of `x`; under OFFSETS, of all together
    cols: int
    strides: Mapping[str, Strides] = field(default_factory=dict)  # of every input that is a tensor
    alignment: Mapping[str, int] = field(default_factory=dict)  # in bytes, where less than VECTOR_BYTES
    stacking: Stacking = Stacking.SINGLE
    matrices: int = 1
    seed_by_value: bool = True  # or else SEED is memory
    tokens: int = 0  # the rows of `x` in a product, where `rows` and `cols` describe the weights
    column_groups: int = 0  # of a product that has them
    tables: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the shape of each indexed input
    indexed_rows: int = 0  # of the buffers whose rows an index chooses; `rows` counts the chosen
    run: int = 1  # the consecutive rows that each entry of the index stands for

    def concrete(self) -> "Call":
        """The call, with the present values of its symbols."""
        sizes = {name: value_of(getattr(self, name)) for name in _SIZES}
        strides = {name: own.concrete() for name, own in self.strides.items()}
        tables = {name: tuple(map(value_of, shape)) for name, shape in self.tables.items()}
        return replace(self, strides=strides, tables=tables, **sizes)

    def nbytes(self, tensor: Stored) -> int:
        """The size of a stored tensor's buffer."""
        if tensor.indexed:
            return tensor.nbytes(self.indexed_rows, self.cols)
        if self.stacking is Stacking.OFFSETS:
            rows = tensor.grouped_rows(self.rows, self.matrices)
            if rows is not None:
                # A group without rows still takes bytes if a record spans the rows, and has a scale in it.
                return tensor.nbytes(rows, self.cols) + (self.matrices - 1) * tensor.nbytes(0, self.cols)
        return self.matrices * tensor.nbytes(self.rows, self.cols)

    @property
    def all_rows(self) -> int:
        """The rows of all the matrices together."""
        return self.rows if self.stacking is Stacking.OFFSETS else self.rows * self.matrices
