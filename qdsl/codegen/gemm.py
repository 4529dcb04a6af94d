"""What every GEMM kernel shares: the activations, the loop over tokens and the store of a result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.expressions import read_code
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.nodes import Read
from qdsl.codegen.text import call
from qdsl.codegen.variant import activations
from qdsl.model.calls import OFFSETS
from qdsl.model.graph import Decode
from qdsl.model.grids import COLS, COLUMN, ROWS
from qdsl.model.jobs import BIAS, Job
from qdsl.model.numbers import Mode, Number

ROW, TOKEN, MATRIX = symbol("row"), symbol("token"), symbol("matrix")


class GemmOperands:
    """The operands of a GEMM besides its weights."""

    def __init__(self, job: Job, builder: Builder) -> None:
        x, product, buffers, codecs = activations(job), job.product, builder.unit.buffers, builder.codecs
        assert product and x.type
        self.type: Number = x.type
        self.shape = x.grid.shape(*builder.live)  # of the weights
        self._builder = builder
        self._x = buffers.input(x)
        self._tokens = buffers.size("tokens", lambda call: call.tokens)
        builder.sizes.append(self._tokens)
        self._offsets = builder.pointer(buffers.shared_by_all(OFFSETS)) if product.grouped else None

        result = "result"
        if product.bias:
            bias, bits = buffers.shared_by_all(BIAS), product.bias.bits
            number = ROW + (MATRIX * self.shape[ROWS] if product.grouped else 0)
            code = read_code(builder.pointer(bias), bits, 8 * bias.alignment, number * bits)
            result += f" + {call(codecs.decoder(product.bias), code)}"
        out, nbytes = buffers.shared_by_all("out"), product.out.bits // 8
        address = f"{builder.pointer(out, written=True)} + {(TOKEN * self.shape[ROWS] + ROW) * nbytes}"
        self._epilogue = (
            ir.let("u32", "word", call(codecs.encoder(product.out, Mode.EVEN), result)),
            ir.Store(ir.Space.GLOBAL, address, "&word", nbytes, min(nbytes, out.alignment)),
        )

    def activation(self, token: Index) -> Decode:
        """One row of `x`, as a value for each column of the weights."""
        down, across = sorted(self._x.digits, key=lambda digit: digit.axis)
        grid, extent = self._x.grid.per(COLUMN), (index(1), self._x.extent[COLS])
        at = replace(self._x, grid=grid, digits=(across,), extent=extent, start=token * down.stride)
        return Decode(grid, (Read(grid, (), at, label="x"),), self.type, label="x")

    @contextmanager
    def each_chunk(self, size: int) -> Iterator[None]:
        """The loop over the matrix's tokens, `size` at a time. They run from `first`, and stop at `end`."""
        if self._offsets:
            before = call("read_offset", self._offsets, "matrix - 1", self._tokens)
            self._builder.emit(
                ir.let("u64", "begin", f"matrix ? {before} : 0"),
                ir.let("u64", "end", call("read_offset", self._offsets, MATRIX, self._tokens)),
            )
        else:
            self._builder.emit(ir.Define("u64", {"begin": 0, "end": self._tokens}))
        with self._builder.inside(ir.For("u64", "first", "begin", ["first < end"], size)):
            yield

    def store_result(self, *conditions: str) -> None:
        """Stores `result`, with its bias, for `token` and `row`, unless they lie past the edge."""
        inside = [*conditions, f"{TOKEN} < end", f"{ROW} < {self.shape[ROWS]}"]
        self._builder.emit(ir.If(inside, self._epilogue))
