"""The row of the indexed buffers that each row of a job stands for, as kernels find it."""

from dataclasses import dataclass

from qdsl.codegen.addressing import KernelBuffer
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.text import call
from qdsl.codegen.variant import Variant
from qdsl.model.calls import Stacking

# The parameter for the rows that the index chooses from. No other name can have taken it yet.
INDEXED_ROWS = "indexed_rows"


@dataclass(frozen=True)
class RowMap:
    """An index in memory, and the parameters that go with it."""

    buffer: KernelBuffer
    entry_bytes: int
    count: Index  # the rows that it chooses from
    run: Index  # the rows that an entry stands for

    @property
    def sizes(self) -> list[Index]:
        return [size for size in (self.count, self.run) if size.constant is None]

    def slot(self, row: Index, variant: Variant) -> Index:
        """The row that one of the matrix at hand stands for. It is at least `count` if there is none."""
        first = {Stacking.SINGLE: index(0), Stacking.OFFSETS: symbol("group[0]")}.get(
            variant.stacking, symbol("matrix") * variant.room[0]
        )
        runs = () if self.run == 1 else (self.run, self.count)
        found = call(f"read_row<{self.entry_bytes}>", self.buffer.pointer, first + row, *runs)
        return symbol(f"({row} < rows ? {found} : NO_ROW)")
