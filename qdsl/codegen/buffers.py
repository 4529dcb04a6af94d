"""The buffers of a program, and the addressing of what they hold."""

from collections.abc import Callable
from dataclasses import replace
from math import gcd

from qdsl.codegen import addressing
from qdsl.codegen.addressing import Addressing, KernelBuffer, Shape
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.names import Names
from qdsl.codegen.row_map import INDEXED_ROWS, RowMap
from qdsl.codegen.variant import Variant
from qdsl.model.calls import SCRATCH, VECTOR_BYTES, Call, Stacking
from qdsl.model.graph import Input
from qdsl.model.grids import AXES, COLS, ROWS, WHOLE, Grid, round_up
from qdsl.model.jobs import RowIndex
from qdsl.model.layouts import LINEAR, Layout
from qdsl.model.numbers import F32, Number
from qdsl.model.storage import Array, Stored, plain

MATRIX, MATRICES = symbol("matrix"), symbol("matrices")


class BufferTable:
    """The inputs, stored tensors and scratch memory that a source's kernels use."""

    def __init__(self, variant: Variant, names: Names, row_index: RowIndex | None = None) -> None:
        self.variant = variant
        self.names = names
        self.tensors: dict[KernelBuffer, Stored] = {}
        self.sizes: dict[str, Callable[[Call], int]] = {}  # how the host finds each size parameter
        self.dense_values: dict[str, Index] = {}  # what a C header passes for the sizes that it can derive
        self.stride_multiples: dict[str, int] = {}
        self.free_sizes: dict[str, str] = {}  # the parameters that `rows` and `cols` do not decide, described
        self.scratch_bytes = index(0)
        self._by_key: dict[str, KernelBuffer] = {}
        self._tables: dict[str, list[Index]] = {}
        self._inputs: dict[str, Addressing] = {}
        self.row_map = self._row_map(row_index) if row_index else None

    def room(self, tensor: Stored) -> Shape:
        """The shape of the `x` for which a tensor is stored."""
        rows, cols = self.variant.room
        return self.row_map.count if self.row_map and tensor.indexed else rows, cols

    def plane(self, tensor: Stored, number: int) -> Addressing:
        if tensor.name not in self._by_key:
            self._by_key[tensor.name] = self._stored(tensor, tensor.name)
        at = addressing.of_plane(self._by_key[tensor.name], tensor, number, self.room(tensor))
        return addressing.mapped(at, self.variant.live) if tensor.indexed else at

    def scratch(self, name: str, grid: Grid, type: Number = F32, layout: Layout = LINEAR) -> Addressing:
        tensor = plain(name, type, grid, layout)
        return self._in_scratch(tensor, self.reserve(self._for_all_matrices(tensor)))

    def scratch_pair(self, name: str, grid: Grid) -> Callable[[Index | int], Addressing]:
        """Two grids of float32, of which a number's parity chooses one, so that turns can alternate."""
        tensor = plain(name, F32, grid)
        nbytes = round_up(self._for_all_matrices(tensor), VECTOR_BYTES)
        offset = self.reserve(nbytes * 2)
        return lambda number: self._in_scratch(tensor, offset + index(number) % 2 * nbytes)

    def _in_scratch(self, tensor: Stored, offset: Index) -> Addressing:
        return addressing.of_plane(self._stored(tensor, SCRATCH, offset), tensor, 0, self.variant.room)

    def _for_all_matrices(self, tensor: Stored) -> Index:
        nbytes = tensor.nbytes(*self.variant.room)
        if self.variant.stacking is Stacking.OFFSETS:
            return self.over_groups(nbytes)
        return nbytes if self.variant.stacking is Stacking.SINGLE else nbytes * MATRICES

    def reserve(self, nbytes: Index) -> Index:
        """The offset of so many new bytes of scratch memory."""
        offset = self.scratch_bytes
        self.scratch_bytes += round_up(nbytes, VECTOR_BYTES)
        return offset

    def over_groups(self, size: Index) -> Index:
        """A bound, for the host, on the sum over all groups of a size that grows with `rows` in steps."""
        return size + (size.given(rows=1) + 1) * MATRICES

    def shared_by_all(self, key: str) -> KernelBuffer:
        """A buffer that is the same for every matrix."""
        if key not in self._by_key:
            self._by_key[key] = KernelBuffer(
                key, self.names.fresh(f"{key}_ptr"), self._alignment(key), index(0)
            )
        return self._by_key[key]

    def input(self, node: Input) -> Addressing:
        if node.name not in self._inputs:
            self._inputs[node.name] = self._strided(node)
        return self._inputs[node.name]

    def table_shape(self, table: Array) -> list[Index]:
        """The shape of an indexed input, with a parameter for each size that the call decides."""

        def size(axis: int) -> Index:
            found = self.size(f"{table.name}_size{axis}", lambda call: call.tables[table.name][axis])
            self.free_sizes[str(found)] = f"dimension {axis} of {table.name}"
            return found

        if table.name not in self._tables:
            self._tables[table.name] = [index(n) if n else size(axis) for axis, n in enumerate(table.shape)]
        return self._tables[table.name]

    def size(self, name: str, find: Callable[[Call], int], multiple: int = 1) -> Index:
        """A new parameter of the kernels."""
        name = self.names.fresh(name)
        self.sizes[name] = find
        return symbol(name, multiple)

    def tokens(self) -> Index:
        """A new parameter for the rows of a GEMM's activations."""
        found = self.size("tokens", lambda call: call.tokens)
        self.free_sizes[str(found)] = "the rows of x and of out"
        return found

    def grain(self, buffer: KernelBuffer) -> int:
        """The bytes that are known to divide the addresses of both ends of a matrix."""
        tensor = self.tensors.get(buffer)
        return gcd(buffer.alignment, tensor.nbytes(*self.room(tensor)).multiple) if tensor else 1

    def _row_map(self, row_index: RowIndex) -> RowMap:
        count, run = self.size(INDEXED_ROWS, lambda call: call.indexed_rows), index(1)
        self.free_sizes[str(count)] = "the rows that the index chooses from"
        if row_index.in_runs:
            run = self.size("run", lambda call: call.run)
        return RowMap(self.shared_by_all(row_index.name), row_index.type.bits // 8, count, run)

    def _alignment(self, key: str, advance: Index | int = 0) -> int:
        return gcd(dict(self.variant.alignment).get(key, VECTOR_BYTES), index(advance).multiple)

    def _stored(self, tensor: Stored, key: str, offset: Index | int = 0) -> KernelBuffer:
        nbytes = tensor.nbytes(*self.variant.room)
        advance = index(0) if self.variant.stacking is Stacking.SINGLE else nbytes * MATRIX
        if self.variant.stacking is Stacking.OFFSETS:
            advance = symbol(f"group[{len(self.tensors) + 1}]", nbytes.multiple)
        pointer = self.names.fresh(f"{tensor.name}_ptr")
        buffer = KernelBuffer(key, pointer, self._alignment(key, advance), advance, offset=offset)
        self.tensors[buffer] = tensor
        return buffer

    def _strided(self, node: Input) -> Addressing:
        assert node.type
        spacing, known = dict(self.variant.spacings)[node.name], len(self.sizes)

        def stride(word: str, dense: Index) -> Index:
            name = f"{node.name}_{word}_stride"
            size = self.size(name, lambda call: getattr(call.strides[node.name], word), spacing.multiple)
            self.dense_values[str(size)], self.stride_multiples[str(size)] = dense, spacing.multiple
            return size

        dense = node.grid.shape(*self.variant.room)[COLS], index(1)
        row, col = (
            index(0)
            if node.grid.block[axis] == WHOLE
            else index(1)
            if axis == spacing.dense_axis
            else stride(("row", "col")[axis], dense[axis])
            for axis in AXES
        )
        stacking = Stacking.SINGLE if node.indexed else self.variant.stacking
        start = index(0) if stacking is Stacking.SINGLE else stride("matrix", index(0)) * MATRIX
        down = ROWS ^ node.grid.frame.flipped
        if stacking is Stacking.OFFSETS and node.grid.block[down] == 1:
            start += symbol("group[0]") * (row, col)[down]
        advance, pointer = start * (node.type.bits // 8), self.names.fresh(f"{node.name}_ptr")
        outer = [self._outer_rows(node.name, level, spacing.multiple) for level in range(spacing.outer)]
        strides = tuple(self.sizes)[known:]
        buffer = KernelBuffer(node.name, pointer, self._alignment(node.name, advance), advance, strides)
        at = addressing.of_strides(buffer, node.grid, node.type.bits, (row, col), self.variant.live)
        at = addressing.unfolded(at, outer) if outer else at
        return replace(at, mapped=1) if node.indexed else at

    def _outer_rows(self, name: str, level: int, multiple: int) -> tuple[Index, Index]:
        """The parameters for one of an input's `OuterRows`."""
        inner = self.size(f"{name}_inner_rows", lambda call: call.strides[name].outer[level].inner)
        stride = self.size(
            f"{name}_outer_stride", lambda call: call.strides[name].outer[level].stride, multiple
        )
        self.stride_multiples[str(stride)] = multiple
        return inner, stride
