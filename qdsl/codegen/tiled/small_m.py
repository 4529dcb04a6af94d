"""The small-M GEMM: a few tokens times weights that are decoded in registers, on the tensor cores.

A thread block owns some rows of the weights, and its warps split K. Their sums meet in shared memory, and are
added in a fixed order.
"""

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder, KernelBody, Unit, UntiledError
from qdsl.codegen.gemm import GemmOperands
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.layout import LOOP, ORIGIN, THREAD, TOKENS, Bit, LinearLayout, Order, log2
from qdsl.codegen.nodes import Read, operands
from qdsl.codegen.shared import SharedValues
from qdsl.codegen.targets import MatrixInstruction
from qdsl.codegen.text import subscript
from qdsl.codegen.tiled import loads
from qdsl.codegen.tiled.access import analyse, reads_of
from qdsl.codegen.tiled.cursor import TILE_COL, TILE_ROW, Cursor, Tile
from qdsl.codegen.tiled.fast_dequant import as_weights
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.codegen.tiled.small_m_planner import plan
from qdsl.codegen.tuning import Tuning
from qdsl.codegen.values import Value, Words, pack
from qdsl.model.graph import Node, walk
from qdsl.model.grids import COLS, ROWS, ceil_div, round_up
from qdsl.model.jobs import Job

WARP = symbol("wave")


def small_m(job: Job, unit: Unit, tuning: Tuning) -> KernelBody:
    builder, codes = Builder(unit), as_weights(job.roots[0], unit.codecs)
    gemm, nodes = GemmOperands(job, builder), walk([codes], operands)
    reads = reads_of(nodes)
    if gemm.type.bits != 16 or not reads:
        raise UntiledError("the tensor cores take stored weights and 16-bit activations")
    if not (instruction := unit.target.matrix_instruction(gemm.type)):
        raise UntiledError(f"qdsl has no tensor-core instruction for {gemm.type} on {unit.target.name}")
    tile, config = plan(nodes, reads, instruction, unit, tuning)
    steps = _SmallM(builder, gemm, instruction, tile)
    (height, width), turn = gemm.shape, tile.shape.cols // steps.warps.size

    steps.begin()
    with gemm.each_chunk(steps.tokens.size):
        tokens = steps.begin_chunk()
        inside = f"{TILE_COL * tile.shape.cols + WARP * turn} < {width}"
        with builder.inside(ir.For("u64", "tile_col", 0, [inside], unroll=config.turns)):
            bounds = round_up(height, tile.shape.rows), round_up(width, turn)
            cursor = Cursor.locate(builder, tile, tile.corner(TILE_ROW, TILE_COL), bounds)
            weights = steps.decode(Lowering(builder, cursor, nodes, reads), codes)
            steps.multiply(weights, [steps.activations(cursor, token, weights) for token in tokens])
        steps.add_warps(weights)

    summary = f"out: {tile.shape.rows} rows of weights for {steps.warps.size} warps, {turn} columns at a time"
    threads, blocks = tile.fragment.threads.size, ceil_div(height, tile.shape.rows)
    return builder.finish("out", summary, threads, blocks, tuning.registers or config.registers)


class _SmallM:
    """The steps of the kernel. Its `sums` are numbered by a tile of tokens, one of rows, and a register."""

    def __init__(
        self, builder: Builder, gemm: GemmOperands, instruction: MatrixInstruction, tile: Tile
    ) -> None:
        self._builder, self._gemm, self._instruction, self._tile = builder, gemm, instruction, tile
        self._lanes, self.warps = Order(tile.fragment.threads.bits).split(builder.target.lane_bits)
        at_once = _on(TOKENS, instruction.activations.threads)
        self.tokens = at_once if builder.unit.variant.few_tokens else _axis(TOKENS, heuristics.SMALL_M_TOKENS)
        self._token_tiles = self.tokens.split(len(at_once.bits))[1]
        self._rows = _axis(ROWS, tile.shape.rows)
        self._partial = SharedValues("partial", (self.warps, self.tokens, self._rows))

    def begin(self) -> None:
        """Defines the thread block's row of tiles, the warp's number and the buffer of sums."""
        uniform = f"shuffle(thread / {self._lanes.size}, 0)"
        self._builder.emit(
            ir.let("u64", "tile_row", "workgroup"),
            ir.let("u32", "wave", uniform, "which tells the compiler that the lanes agree"),
        )
        self._partial.declare(self._builder, padding=heuristics.SMALL_M_PADDING)

    def begin_chunk(self) -> list[Index]:
        """Clears the sums, and returns the thread's token in each tile of tokens."""
        builder, instruction, tiles = self._builder, self._instruction, self._token_tiles
        own = self._in_every_warp(instruction.activations.threads).coordinate(TOKENS, THREAD)
        names = [builder.fresh("own_token") for _ in range(tiles.size)]
        builder.emit(ir.Comment("Lanes without a token repeat the last, which costs less than a mask."))
        for number, name in enumerate(names):
            token = own + tiles.coordinate(TOKENS, index(number))
            builder.emit(ir.let("u64", name, f"lesser(first + {token}, end - 1)"))
        held, at_once = _on(ROWS, self._tile.fragment.registers), _on(ROWS, instruction.weights.registers)
        shape = tiles.size, held.size // at_once.size, instruction.sums.registers.size
        builder.emit(ir.DefineArray("float", "sums", shape, zeroed=True))
        return list(map(symbol, names))

    def decode(self, lowering: Lowering, codes: Node) -> Words:
        """The thread's weights of a turn, as the instruction's operands. Decoded pairs stay together."""
        builder, operand = self._builder, self._instruction.weights.registers
        shared_bytes = builder.shared_bytes
        for _ in lowering.run():
            pass
        if builder.shared_bytes > shared_bytes:
            raise UntiledError("its decoding combines values of several warps")
        pair = lowering.values[codes].order.bits[:1]
        bits = Order(dict.fromkeys(pair + self._tile.fragment.registers.bits))
        free = {axis: iter(_on(axis, bits).bits) for axis in (ROWS, COLS)}
        first = [next(free[bit.axis]) for bit in operand.bits]
        order = Order([*first, *free[ROWS], *free[COLS]])
        weights = Words(builder.fresh("weights"), 16, order, len(operand.bits))
        lowering.pack(codes, weights, [COLS])
        return weights

    def activations(self, cursor: Cursor, token: Index, weights: Words) -> Words:
        """A token's operands, with its columns in the order of the weights'."""
        (read,) = self._gemm.activation(token).args
        assert isinstance(read, Read)
        loaded = loads.load(self._builder, cursor, analyse(read.at, written=False), "x")
        assert loaded
        vector_bits = len(self._instruction.activations.registers.bits)
        x = Words(self._builder.fresh("x"), weights.bits, _on(COLS, weights.order), vector_bits)
        pack(self._builder, x, loaded.extract)
        return x

    def multiply(self, weights: Words, activations: list[Words]) -> None:
        """Adds the weights times each tile of tokens to the sums."""
        loop = weights.vectors
        with self._builder.inside(ir.unrolled(loop.size)):
            for number, x in enumerate(activations):
                sums = subscript("sums", number, loop.within(_on(ROWS, loop)))
                operand = subscript(x.name, loop.within(x.vectors))
                self._builder.emit(ir.MultiplyAdd(self._instruction, sums, weights.vector, operand))

    def add_warps(self, weights: Words) -> None:
        """Adds up the warps' sums, and stores them. Consecutive threads take consecutive rows."""
        builder, (sums, lanes), n = self._builder, self._sums(weights), symbol("n")
        builder.emit(ir.BlankLine())
        self._partial.write(builder, sums, [(self._in_every_warp(lanes), THREAD), (self.warps, WARP)])
        builder.emit(ir.Barrier())
        results, threads = Order(self._rows.bits + self.tokens.bits), self._tile.fragment.threads.size
        with builder.inside(ir.For("u32", "n", THREAD, [f"n < {results.size}"], threads)):
            token, row = (results.coordinate(axis, n) for axis in (TOKENS, ROWS))
            term = self._partial.at([(results, n), (self.warps, LOOP)])
            builder.emit(
                ir.Define("u64", {"token": f"first + {token}", "row": TILE_ROW * self._rows.size + row}),
                ir.variable("float", "result", "0.0f"),
                ir.Each(self.warps.size, ir.Assign("result", term, "+")),
            )
            self._gemm.store_result()
        builder.emit(ir.Barrier())

    def _sums(self, weights: Words) -> tuple[Value, Order]:
        """The sums, and the layout of their lanes. The instruction's rows stand for some of the tile's."""
        operand, sums = self._instruction.weights, self._instruction.sums
        held = self._lanes.bits + weights.order.bits
        renamed = dict(zip(operand.threads.bits + operand.registers.bits, held, strict=False))
        lanes = Order(renamed.get(bit, bit) for bit in sums.threads.bits)
        registers = Order(renamed.get(bit, bit) for bit in sums.registers.bits)
        dimensions = self._token_tiles, _on(ROWS, weights.vectors), registers
        order = Order(bit for dimension in reversed(dimensions) for bit in dimension.bits)
        return Value(order, lambda loop: subscript("sums", *map(loop.within, dimensions))), lanes

    def _in_every_warp(self, lanes: LinearLayout) -> LinearLayout:
        return LinearLayout(lanes.bases + (ORIGIN,) * len(self.warps.bits))


def _axis(axis: int, size: int) -> Order:
    return Order(Bit(axis, level) for level in range(log2(size)))


def _on(axis: int, layout: LinearLayout) -> Order:
    """A layout's bits of one axis."""
    return Order(bit for bit in layout.bits if bit.axis == axis)
