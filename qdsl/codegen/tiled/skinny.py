"""A few tokens times weights that are decoded in registers, on the matrix instructions.

A workgroup owns some rows of the weights, and its waves walk along them in turns.
"""

from collections.abc import Sequence
from dataclasses import replace
from textwrap import indent

from qdsl.codegen.index import Index, symbol, weigh
from qdsl.codegen.nodes import Read, operands
from qdsl.codegen.products import Multiplication
from qdsl.codegen.scope import Body, Scope, Unit
from qdsl.codegen.targets import MatrixUnit
from qdsl.codegen.templates import render
from qdsl.codegen.tiled import loads, words
from qdsl.codegen.tiled.access import analyse, reads_of
from qdsl.codegen.tiled.bits import LOOP, THREAD, Order, UntiledError
from qdsl.codegen.tiled.builder import Builder
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.codegen.tiled.pairs import as_weights
from qdsl.codegen.tiled.skinny_planner import plan
from qdsl.codegen.tiled.words import Words
from qdsl.codegen.tuning import Tuning
from qdsl.model.graph import Node, walk
from qdsl.model.grids import COLS, ROWS, ceil_div, round_up
from qdsl.model.jobs import Job


def skinny(job: Job, unit: Unit, tuning: Tuning) -> Body:
    scope, codes, matrix = Scope(unit), as_weights(job.roots[0], unit.codecs), unit.target.matrix_unit
    product, nodes = Multiplication(job, scope), walk([codes], operands)
    reads = reads_of(nodes)
    if product.type.bits != 16 or not reads:
        raise UntiledError("the matrix instructions take stored weights and 16-bit activations")
    if product.type not in unit.target.matrix_types:
        raise UntiledError(f"qdsl has no matrix instruction for {product.type} on {unit.target.name}")
    tile, habits = plan(nodes, reads, unit, tuning)
    threads, waves = tile.fragment.threads.size, tile.fragment.threads.size // unit.target.wave
    turn, (height, width) = tile.shape.cols // waves, product.shape
    corner = tile.corner(symbol("tile_row"), symbol("tile_col"))
    builder = Builder(scope, tile, corner, (round_up(height, tile.shape.rows), round_up(width, turn)))
    weights = _weights(builder, Lowering(builder, nodes, reads), codes)

    width_in_tokens = 1 << sum(role != "k" for role in matrix.lanes)
    chunk = width_in_tokens if unit.variant.few_tokens else 16
    own = _number(matrix.lanes, "w", THREAD)
    tokens = {scope.names.fresh("own_token"): own + first for first in range(0, chunk, width_in_tokens)}
    loaded = [_activations(builder, product, symbol(name), weights) for name in tokens]
    text = render(
        "skinny.j2",
        product=product,
        tile=tile.shape,
        threads=threads,
        wave=unit.target.wave,
        turn=turn,
        turns=habits.turns,
        chunk=chunk,
        tokens=tokens,
        decoding=indent("\n".join(builder.lines), "    ").strip(),
        weights=weights,
        activations=[f"{x.name}[{weights.vectors.within(x.vectors)}]" for x in loaded],
        **_sums(matrix, tile.fragment.threads, weights),
    )
    summary = f"out: {tile.shape.rows} rows of weights for {waves} waves, {turn} columns at a time"
    workgroups = ceil_div(height, tile.shape.rows)
    return Body("out", summary, scope, threads, workgroups, text, tuning.resident(threads, habits.registers))


def _weights(builder: Builder, lowering: Lowering, codes: Node) -> Words:
    for _ in lowering.run():
        pass
    if builder.shared_bytes:
        raise UntiledError("its decoding combines values of several waves")
    matrix = builder.scope.unit.target.matrix_unit
    order = _operand_order(matrix, lowering.values[codes].order, builder.tile.fragment.registers)
    weights = Words(builder.scope.names.fresh("weights"), 16, order, len(matrix.registers))
    lowering.pack(codes, weights, [COLS])
    return weights


def _operand_order(matrix: MatrixUnit, decoded: Order, registers: Order) -> Order:
    """A thread's weights, an instruction's operand after another. Pairs stay as decoding leaves them."""
    bits = dict.fromkeys([*decoded.bits[:1], *registers.bits])
    free = {"k": (b for b in bits if b.axis == COLS), "w": (b for b in bits if b.axis == ROWS)}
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


def _sums(matrix: MatrixUnit, threads: Order, weights: Words) -> dict[str, object]:
    """For the template: which of a thread's sums an operand adds to, and the row and the token of each."""
    lanes, row_tiles = threads.bits[: len(matrix.lanes)], weights.vectors.only(lambda bit: bit.axis == ROWS)
    roles = zip((*matrix.lanes, *matrix.registers), (*lanes, *weights.order.bits), strict=False)
    rows = {role: 1 << bit.level for role, bit in roles if role != "k"}
    by_lane = [rows.get(role, 0) for role in matrix.sum_lanes]
    by_register = [
        *(rows.get(role, 0) for role in matrix.sum_registers),
        *(1 << b.level for b in row_tiles.bits),
    ]
    return {
        "sums": 1 << len(matrix.sum_registers),
        "row_tiles": row_tiles.size,
        "row_tile": weights.vectors.within(row_tiles),
        "sum_row": weigh(THREAD, by_lane, bounded=False) + weigh(LOOP, by_register),
        "sum_token": _number(matrix.sum_lanes, "t", THREAD) + _number(matrix.sum_registers, "t", LOOP),
    }


def _number(roles: Sequence[str], kind: str, number: Index) -> Index:
    return weigh(number, [1 << int(role[1]) if role[0] == kind else 0 for role in roles], bounded=False)
