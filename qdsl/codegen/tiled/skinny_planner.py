"""Chooses a product's tile.

A sum does not care which column sits where, so the fragment follows the weights' layout and the activations
follow the fragment.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qdsl.codegen.nodes import Gather, Join, Tabulate
from qdsl.codegen.scope import Unit
from qdsl.codegen.tiled.access import LINE_BYTES, Access
from qdsl.codegen.tiled.bits import Bit, Fragment, Order, UntiledError, log2
from qdsl.codegen.tiled.planner import Tile, combined_bits, heaviest, lowest_bits
from qdsl.codegen.tuning import Tuning
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Butterfly, Lookup, Node, Pick, Reduce
from qdsl.model.grids import COLS, ROWS, Block

_MOST_VALUES = 256  # that a thread decodes in a turn
_MOST_ROWS = 64  # in a tile; more would leave too few workgroups


class Habits(NamedTuple):
    """The sizes that suit a kind of weights."""

    rows: int = 32  # in a tile, which share each load of the activations
    waves: int = 4
    run: int = 32  # columns that a thread decodes in a turn
    turns: int = 1  # that are unrolled, so that their loads are in flight together
    registers: int | None = None  # to which a thread is held


def plan(
    nodes: Sequence[Node], reads: Mapping[Node, Access], unit: Unit, tuning: Tuning
) -> tuple[Tile, Habits]:
    lowest_bits(nodes)
    main = heaviest(list(reads.values()))[0]
    habits = _habits(nodes, main, unit) if _is_simple(nodes, reads) else Habits(rows=16)
    rows, run = max(tuning.tile_rows or habits.rows, 16), tuning.run or habits.run
    threads = tuning.threads or habits.waves * unit.target.wave
    return _arrange(main, _inner_bits(nodes, unit), unit, log2(rows), log2(run), log2(threads)), habits


def _habits(nodes: Sequence[Node], main: Access, unit: Unit) -> Habits:
    is_narrow, is_skewed = main.at.bits < 8, main.piece(len(main.vector(VECTOR_BYTES))) < 4
    rows_in_a_line = max((2 << bit.level for bit in main.run(LINE_BYTES) if bit.axis == ROWS), default=1)
    if not unit.variant.few_tokens:
        # Left alone, the compiler spends registers on a busy kernel until too few waves hide the latency.
        if rows_in_a_line > 32:
            return Habits(rows=_MOST_ROWS, registers=256)
        return Habits(waves=8 if is_skewed else 4, registers=128 if is_narrow else 256)
    if any(isinstance(node, Tabulate) for node in nodes):
        return Habits(run=64, turns=2)
    if is_narrow or is_skewed:  # these are bound by decoding, and want many waves
        return Habits(waves=8, turns=2 if rows_in_a_line > 1 else 1)
    return Habits(turns=2, registers=128)  # given no number, the compiler saves registers by loading late


def _is_simple(nodes: Sequence[Node], reads: Mapping[Node, Access]) -> bool:
    """Whether decoding holds little more than the codes, a scale and a zero point."""
    return len(reads) <= 3 and not any(isinstance(node, Gather | Join | Lookup | Pick) for node in nodes)


def _arrange(main: Access, inner: list[Bit], unit: Unit, rows: int, run: int, threads: int) -> Tile:
    """Registers take a vector of activations and then one of weights; lanes take what is next in memory.

    The sizes are logarithms.
    """
    matrix = unit.target.matrix_unit
    lane_cols = matrix.lanes.count("k")
    own_row_bits = rows - (len(matrix.lanes) - lane_cols)
    run = max(3, len(inner), min(run, log2(_MOST_VALUES) - own_row_bits))
    if own_row_bits + run > log2(_MOST_VALUES) or any(bit.axis == ROWS for bit in inner):
        raise UntiledError("its decoding combines more values than a thread holds")

    def in_memory_order(axis: int, levels: int) -> list[Bit]:
        bits = [Bit(axis, level) for level in range(levels)]
        return [bit for bit in dict.fromkeys([*main.order.bits, *bits]) if bit in bits]

    vector = (Bit(COLS, level) for level in range(3))
    cols = list(dict.fromkeys([*inner, *vector, *in_memory_order(COLS, run + lane_cols)]))
    own_rows, shared_rows = _split_rows(in_memory_order(ROWS, rows), own_row_bits, main)
    free = {"k": iter(cols[run:]), "w": iter(shared_rows)}
    lanes = [next(free[role[0]]) for role in matrix.lanes]
    waves = [Bit(COLS, run + lane_cols + k) for k in range(threads - len(lanes))]
    fragment = Fragment(Order((*sorted(cols[:run]), *own_rows)), Order((*lanes, *waves)))
    return Tile(Block(1 << rows, 1 << run + lane_cols + len(waves)), fragment, skipped=Order(()))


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
