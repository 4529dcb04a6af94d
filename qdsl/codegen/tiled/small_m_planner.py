"""Chooses the tile of a small-M GEMM.

A sum does not care which column sits where, so the fragment follows the weights' layout and the activations
follow the fragment.
"""

from collections.abc import Mapping, Sequence

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Unit, UntiledError
from qdsl.codegen.heuristics import SmallMConfig
from qdsl.codegen.layout import Bit, Fragment, LinearLayout, Order, log2
from qdsl.codegen.nodes import DequantByTable, Gather, Join
from qdsl.codegen.targets import MatrixInstruction
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.cursor import Tile
from qdsl.codegen.tiled.planner import combined_bits, heaviest, lowest_bits
from qdsl.codegen.tuning import Tuning
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Butterfly, Lookup, Node, Pick, Reduce
from qdsl.model.grids import COLS, ROWS, Block

_INSTRUCTION_ROWS = 16
_ACTIVATION_VECTOR = tuple(Bit(COLS, level) for level in range(log2(VECTOR_BYTES // 2)))


def plan(
    nodes: Sequence[Node],
    reads: Mapping[Node, Access],
    instruction: MatrixInstruction,
    unit: Unit,
    tuning: Tuning,
) -> tuple[Tile, SmallMConfig]:
    lowest_bits(nodes)  # refuses blocks that tiles cannot take
    main = heaviest(list(reads.values()))[0]
    config = _config(nodes, main, unit) if _is_simple(nodes, reads) else heuristics.COMPLEX_DECODING
    rows, run = max(tuning.tile_rows or config.rows, _INSTRUCTION_ROWS), tuning.run or config.run
    threads = tuning.threads or config.warps * unit.target.wave
    lanes = instruction.weights.threads
    return _arrange(main, _inner_bits(nodes, unit), lanes, log2(rows), log2(run), log2(threads)), config


def _config(nodes: Sequence[Node], main: Access, unit: Unit) -> SmallMConfig:
    is_narrow, is_unaligned = main.at.bits < 8, main.piece(len(main.vector(VECTOR_BYTES))) < 4
    line = main.run(unit.target.line_bytes)
    rows_in_a_line = max((2 << bit.level for bit in line if bit.axis == ROWS), default=1)
    if not unit.variant.few_tokens:
        config = heuristics.MANY_TOKENS_NARROW_CODES if is_narrow else heuristics.MANY_TOKENS_WIDE_CODES
        if rows_in_a_line > config.rows:
            return heuristics.MANY_TOKENS_TALL_TILES
        return config._replace(warps=heuristics.WARPS_WHEN_UNALIGNED) if is_unaligned else config
    if any(isinstance(node, DequantByTable) for node in nodes):
        return heuristics.FEW_TOKENS_BY_TABLE
    if not (is_narrow or is_unaligned):
        return heuristics.FEW_TOKENS_WIDE_CODES
    if rows_in_a_line > 1:
        return heuristics.FEW_TOKENS_INTERLEAVED_ROWS
    return heuristics.FEW_TOKENS_NARROW_CODES


def _is_simple(nodes: Sequence[Node], reads: Mapping[Node, Access]) -> bool:
    """Whether decoding holds little more than the codes, a scale and a zero point."""
    moves_values = any(isinstance(node, Gather | Join | Lookup | Pick) for node in nodes)
    return len(reads) <= heuristics.SIMPLE_DECODING_READS and not moves_values


def _arrange(
    main: Access, inner: list[Bit], operand: LinearLayout, rows: int, run: int, threads: int
) -> Tile:
    """A tile whose lanes have the axes of the `operand`'s. The sizes are logarithms.

    Registers take a vector of activations and then one of weights, and lanes take what is next in memory.
    """
    lane_cols = sum(bit.axis == COLS for bit in operand.bits)
    own_row_bits, most = rows - (len(operand.bits) - lane_cols), log2(heuristics.SMALL_M_VALUES)
    run = max(len(_ACTIVATION_VECTOR), len(inner), min(run, most - own_row_bits))
    if own_row_bits + run > most or any(bit.axis == ROWS for bit in inner):
        raise UntiledError("its decoding combines more values than a thread holds")

    def in_memory_order(axis: int, levels: int) -> list[Bit]:
        bits = [Bit(axis, level) for level in range(levels)]
        return [bit for bit in dict.fromkeys([*main.order.bits, *bits]) if bit in bits]

    cols = list(dict.fromkeys([*inner, *_ACTIVATION_VECTOR, *in_memory_order(COLS, run + lane_cols)]))
    own_rows, shared_rows = _split_rows(in_memory_order(ROWS, rows), own_row_bits, main)
    free = {COLS: iter(cols[run:]), ROWS: iter(shared_rows)}
    lanes = [next(free[bit.axis]) for bit in operand.bits]
    warps = [Bit(COLS, run + lane_cols + k) for k in range(threads - len(lanes))]
    fragment = Fragment(Order((*sorted(cols[:run]), *own_rows)), Order((*lanes, *warps)))
    return Tile(Block(1 << rows, 1 << run + lane_cols + len(warps)), fragment, skipped=Order())


def _split_rows(bits: list[Bit], count: int, main: Access) -> tuple[list[Bit], list[Bit]]:
    """`count` bits for registers, those that lengthen a vector if there are any, and the rest for lanes."""
    in_vector = [bit for bit in bits if bit in main.vector(VECTOR_BYTES)]
    own = list(dict.fromkeys([*in_vector, *reversed(bits)]))[:count]
    return own, [bit for bit in bits if bit not in own]


def _inner_bits(nodes: Sequence[Node], unit: Unit) -> list[Bit]:
    """The bits across which decoding combines values, and the lower bits of the columns."""
    bits = combined_bits(nodes, Butterfly | Pick | Reduce, unit)
    top = max((bit.level + 1 for bit in bits if bit.axis == COLS), default=0)
    return [*(Bit(COLS, level) for level in range(top)), *(bit for bit in bits if bit.axis == ROWS)]
