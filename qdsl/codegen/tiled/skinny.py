"""A few tokens times weights that are decoded in registers, on the matrix instructions.

A workgroup owns some rows of the weights, and its waves walk along them in turns. A sum does not care
which column sits where, so the fragment follows the weights' layout and the activations follow the fragment.
"""

from collections.abc import Sequence
from dataclasses import replace
from textwrap import indent

from qdsl.codegen.index import Index, index, symbol, weigh
from qdsl.codegen.nodes import Read, operands
from qdsl.codegen.products import Multiplication
from qdsl.codegen.scope import Body, Scope, Unit
from qdsl.codegen.targets import MatrixUnit
from qdsl.codegen.templates import render
from qdsl.codegen.tiled import loads, words
from qdsl.codegen.tiled.access import LINE_BYTES, Access, analyse, reads_of
from qdsl.codegen.tiled.bits import LOOP, THREAD, Bit, Fragment, Order, UntiledError, log2
from qdsl.codegen.tiled.builder import Builder
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.codegen.tiled.planner import Tile, combined_bits, heaviest, lowest_bits
from qdsl.codegen.tiled.unpacking import tabulated
from qdsl.codegen.tiled.words import Words, held
from qdsl.codegen.tuning import Tuning
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Butterfly, Node, Pick, Reduce, walk
from qdsl.model.grids import COLS, ROWS, Block, ceil_div, round_up
from qdsl.model.jobs import Job

_MOST_VALUES = 256  # that a thread decodes in a turn
_MOST_ROWS = 64  # in a tile; more would leave too few workgroups


def skinny(job: Job, unit: Unit, tuning: Tuning) -> Body:
    scope, codes, matrix = Scope(unit), tabulated(job.roots[0], unit.codecs), unit.target.matrix_unit
    product, nodes = Multiplication(job, scope), walk([codes], operands)
    reads = reads_of(nodes)
    if product.type.bits != 16 or not reads:
        raise UntiledError("the matrix instructions take stored weights and 16-bit activations")
    main = heaviest(list(reads.values()))[0]
    tile = _plan(nodes, main, unit, tuning)
    lanes, waves = tile.fragment.threads.split(len(matrix.lanes))
    turn, (height, width) = tile.shape.cols // waves.size, product.shape
    corner = symbol("tile_row") * tile.shape.rows, symbol("tile_col") * tile.shape.cols
    builder = Builder(scope, tile, corner, (round_up(height, tile.shape.rows), round_up(width, turn)))

    lowering = Lowering(builder, nodes, reads)
    for _ in lowering.run():
        pass
    if builder.shared_bytes:
        raise UntiledError("its decoding combines values of several waves")
    order = _operand_order(matrix, tile.fragment.registers)
    weights = Words(scope.names.fresh("weights"), 16, order, len(matrix.registers))
    lowering.pack(codes, weights, [COLS])

    width_in_tokens = 1 << sum(role != "k" for role in matrix.lanes)
    token_tiles = 1 if unit.variant.few_tokens else 16 // width_in_tokens
    own = _number(matrix.lanes, "w", THREAD, bounded=False)
    tokens = {scope.names.fresh("own_token"): own + width_in_tokens * k for k in range(token_tiles)}
    loaded = [_activations(builder, product, symbol(name), weights) for name in tokens]
    row_tiles = weights.vectors.only(lambda bit: bit.axis == ROWS)
    rows = _rows(matrix, lanes, weights)
    text = render(
        "skinny.j2",
        product=product,
        tile=tile.shape,
        threads=tile.fragment.threads.size,
        wave=lanes.size,
        turn=turn,
        chunk=token_tiles * width_in_tokens,
        tokens=tokens,
        decoding=indent("\n".join(builder.lines), "    ").strip(),
        weights=weights,
        activations=[f"{x.name}[{weights.vectors.within(x.vectors)}]" for x in loaded],
        row_tiles=row_tiles.size,
        row_tile=weights.vectors.within(row_tiles),
        sums=1 << len(matrix.sum_registers),
        sum_row=weigh(THREAD, [rows.get(role, 0) for role in matrix.sum_lanes], bounded=False)
        + weigh(
            LOOP,
            [*(rows.get(role, 0) for role in matrix.sum_registers), *(1 << b.level for b in row_tiles.bits)],
        ),
        sum_token=_number(matrix.sum_lanes, "t", THREAD, bounded=False)
        + _number(matrix.sum_registers, "t", LOOP, bounded=False),
    )
    summary = f"out: {tile.shape.rows} rows of weights for {waves.size} waves, {turn} columns at a time"
    threads = tile.fragment.threads.size
    # Left alone, the compiler spends registers on these until few waves are left to hide latency.
    is_hungry = not unit.variant.few_tokens or main.piece(held(main, builder.cursor)[1]) < 4
    resident = tuning.resident(threads, 128 if is_hungry else None)
    return Body("out", summary, scope, threads, ceil_div(height, tile.shape.rows), text, resident)


def _plan(nodes: Sequence[Node], main: Access, unit: Unit, tuning: Tuning) -> Tile:
    """Registers take a vector of activations and then one of weights; lanes take what is next in memory."""
    matrix, inner = unit.target.matrix_unit, _inner_bits(nodes, unit)
    lowest_bits(nodes)
    lane_cols = matrix.lanes.count("k")
    lane_rows = len(matrix.lanes) - lane_cols
    # Narrow codes are bound by decoding, and want many waves. More rows share each load of the activations.
    narrow = main.at.bits < 8
    down = [bit.level + 1 for bit in main.run(LINE_BYTES) if bit.axis == ROWS]
    rows = max(log2(tuning.tile_rows or (16 if narrow and unit.variant.few_tokens else 32)), 4, *down)
    rows = min(rows, log2(max(_MOST_ROWS, tuning.tile_rows or 0)))
    run = max(3, len(inner), min(log2(tuning.run or 32), log2(_MOST_VALUES) - rows + lane_rows))
    if rows - lane_rows + run > log2(_MOST_VALUES) or any(bit.axis == ROWS for bit in inner):
        raise UntiledError("its decoding combines more values than a thread holds")

    def in_memory_order(axis: int, levels: int) -> list[Bit]:
        bits = [Bit(axis, level) for level in range(levels)]
        return [bit for bit in dict.fromkeys([*main.order.bits, *bits]) if bit in bits]

    cols = list(
        dict.fromkeys([*inner, *(Bit(COLS, k) for k in range(3)), *in_memory_order(COLS, run + lane_cols)])
    )
    own_rows, shared_rows = _split_rows(in_memory_order(ROWS, rows), rows - lane_rows, main)
    free = {"k": iter(cols[run:]), "w": iter(shared_rows)}
    lanes = [next(free[role[0]]) for role in matrix.lanes]
    threads = tuning.threads or (8 if narrow and rows == 5 else 4) * unit.target.wave
    waves = [Bit(COLS, run + lane_cols + k) for k in range(log2(threads) - len(lanes))]
    shape = Block(1 << rows, 1 << run + lane_cols + len(waves))
    fragment = Fragment(Order((*sorted(cols[:run]), *own_rows)), Order((*lanes, *waves)))
    return Tile(shape, fragment, skipped=Order(()))


def _split_rows(bits: list[Bit], count: int, main: Access) -> tuple[list[Bit], list[Bit]]:
    """`count` bits for registers, those that lengthen a vector if there are any, and the rest for lanes."""
    in_vector = [bit for bit in bits if bit in main.vector(VECTOR_BYTES)]
    own = list(dict.fromkeys([*in_vector, *reversed(bits)]))[:count]
    return own, [bit for bit in bits if bit not in own]


def _inner_bits(nodes: Sequence[Node], unit: Unit) -> list[Bit]:
    """The columns up to the highest bit across which decoding combines values, or any bit of the rows."""
    bits = combined_bits(nodes, Butterfly | Pick | Reduce, unit)
    top = max((bit.level + 1 for bit in bits if bit.axis == COLS), default=0)
    return [*(Bit(COLS, level) for level in range(top)), *(bit for bit in bits if bit.axis == ROWS)]


def _operand_order(matrix: MatrixUnit, registers: Order) -> Order:
    """A thread's weights, an instruction's operand after another."""
    free = {
        "k": iter(b for b in registers.bits if b.axis == COLS),
        "w": iter(b for b in registers.bits if b.axis == ROWS),
    }
    operand = [next(free[role[0]]) for role in matrix.registers]
    return Order((*operand, *free["w"], *free["k"]))


def _activations(builder: Builder, product: Multiplication, token: Index, weights: Words) -> Words:
    (read,) = product.activation(token).args
    assert isinstance(read, Read)
    loaded = loads.load(builder, analyse(read.at, written=False), "x")
    assert loaded
    operand = weights.order.split(weights.vector_bits)[0].only(lambda bit: bit.axis == COLS)
    order = weights.order.only(lambda bit: bit.axis == COLS)
    operands = replace(
        weights, name=builder.scope.names.fresh("x"), order=order, vector_bits=len(operand.bits)
    )
    words.pack(builder, operands, loaded.codes, lambda _: ())
    return operands


def _rows(matrix: MatrixUnit, lanes: Order, weights: Words) -> dict[str, int]:
    """What each bit of the instruction's row adds to the tile's."""
    roles = zip((*matrix.lanes, *matrix.registers), (*lanes.bits, *weights.order.bits), strict=False)
    return {role: 1 << bit.level for role, bit in roles if role != "k"}


def _number(roles: Sequence[str], kind: str, number: Index, bounded: bool) -> Index:
    return weigh(number, [index(1 << int(role[1]) if role[0] == kind else 0) for role in roles], bounded)
