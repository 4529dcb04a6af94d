"""What both kernels for a product share: the activations, the range of tokens and the result."""

from dataclasses import replace

from qdsl.codegen.expressions import call, read_code
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.nodes import Read
from qdsl.codegen.scope import Scope
from qdsl.codegen.variant import activations
from qdsl.model.calls import OFFSETS
from qdsl.model.graph import Decode
from qdsl.model.grids import COLS, COLUMN, ROWS
from qdsl.model.jobs import BIAS, Job
from qdsl.model.numbers import Mode, Number

ROW, TOKEN, MATRIX = symbol("row"), symbol("token"), symbol("matrix")


class Multiplication:
    """The templates read its attributes. They are C in terms of `row`, `token` and `result`."""

    def __init__(self, job: Job, scope: Scope) -> None:
        x, product, memory, codecs = activations(job), job.product, scope.unit.memory, scope.unit.codecs
        assert product and x.type
        self.type: Number = x.type
        self.shape = x.grid.shape(*scope.live)
        self._x = memory.input(x)
        self.tokens = memory.size("tokens", lambda call: call.tokens)
        scope.sizes.append(self.tokens)
        self.offsets = scope.pointer(memory.shared_by_all(OFFSETS)) if product.grouped else None
        self.bias = None
        if product.bias:
            bias, bits = memory.shared_by_all(BIAS), product.bias.bits
            number = ROW + (MATRIX * self.shape[ROWS] if product.grouped else 0)
            code = read_code(scope.pointer(bias), bits, 8 * bias.alignment, number * bits)
            self.bias = call(codecs.decoder(product.bias), code)
        out = memory.shared_by_all("out")
        self.out_bytes = product.out.bits // 8
        self.out_piece = min(self.out_bytes, out.alignment)
        self.out = f"{scope.pointer(out, written=True)} + {(TOKEN * self.shape[ROWS] + ROW) * self.out_bytes}"
        self.encoder = codecs.encoder(product.out, Mode.EVEN)

    def activation(self, token: Index) -> Decode:
        """One row of `x`, as a value for each column of the weights."""
        down, across = sorted(self._x.digits, key=lambda digit: digit.axis)
        grid, extent = self._x.grid.per(COLUMN), (index(1), self._x.extent[COLS])
        at = replace(self._x, grid=grid, digits=(across,), extent=extent, start=token * down.stride)
        return Decode(grid, (Read(grid, (), at, label="x"),), self.type, label="x")
