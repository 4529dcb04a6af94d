"""The layouts in which the GEMM reads a format's fields fastest."""

from collections.abc import Sequence

from qdsl.codegen.gemm.decoding import tile_bits
from qdsl.codegen.gemm.odd_blocks import dividing
from qdsl.codegen.gemm.staging import DEPTH
from qdsl.codegen.heuristics import COARSE_COLS
from qdsl.codegen.layout import Bit, is_pow2, log2
from qdsl.codegen.targets import Target
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Encode, Node, Pick, walk
from qdsl.model.grids import COLS, ROWS, WHOLE, Grid
from qdsl.model.numbers import TYPES
from qdsl.model.recipe import Recipe

_STRIP = 16  # the rows of a warp's operand
_PRODUCER_ROWS = 8  # the most that a lane of the producer has


def fastest_layouts(recipe: Recipe, target: Target) -> dict[str, str] | None:
    """The fields' layouts in a spec's words, or None if the tensor cores cannot take the format."""
    fields = {field.name: field.codes for field in recipe.fields}
    if not target.tensor_cores.types:
        return None
    along_rows = {
        name: c for name, c in fields.items() if c.grid.block.rows == 1 and c.grid.block.cols < WHOLE
    }
    odd = {codes for codes in fields.values() if dividing(codes.grid.block) != codes.grid.block}
    if odd:  # the tiles of `dequantize` could not follow a stage's order, which cuts through those blocks
        return {name: _coarse(codes.grid, True) for name, codes in along_rows.items() if codes in odd}
    sources = (node.args[0] for node in walk([recipe.decode], _until_codes) if isinstance(node, Pick))
    picked = set(walk(sources, _until_codes))
    return {
        name: _coarse(codes.grid, codes in picked)
        if codes.grid.block.cols >= COARSE_COLS[-1]
        else fine_layout(codes.grid, codes.type.bits, target)
        for name, codes in along_rows.items()
    }


def _until_codes(node: Node) -> Sequence[Node]:
    return () if isinstance(node, Encode) else node.args


def _coarse(grid: Grid, is_gathered: bool) -> str:
    """A coarse field's layout: a stage's cells row by row, or if gathered by columns, to load as vectors."""
    cells = 1 if is_gathered else max(DEPTH // grid.block.cols, 1)
    return f"(N r:{_PRODUCER_ROWS}) (K k:{cells}) -> K (N r k)"


def fine_layout(grid: Grid, bits: int, target: Target) -> str:
    """A fine field's layout: one copy brings a stage's codes in, and a lane's own are whole vectors.

    Two codes that share a register lie at the same bit of a word's halves, so one mask takes both.
    """
    operand, strip = target.operand(TYPES["i8" if bits == 8 else "f16"]), tile_bits(_STRIP).bits
    lanes = [bit for bit in operand.threads.bits if bit.changes(grid)]
    own = [
        bit
        for bit in dict.fromkeys([*operand.registers.bits, *strip])
        if bit.changes(grid) and bit not in lanes
    ]
    if bits < 8 and own[0] == Bit(COLS, 0):
        own.insert(log2(16 // bits) if is_pow2(bits) else len(own), own.pop(0))
    inner = log2(8 * VECTOR_BYTES // bits) if is_pow2(bits) else len(own)

    def spelled(order: list[Bit], size: str = "") -> str:
        return " ".join(f"{'rk'[bit.axis]}{bit.level}{size}" for bit in reversed(order))

    rows, cols = (
        spelled([b for b in strip if b.axis == axis and b.changes(grid)], ":2") for axis in (ROWS, COLS)
    )
    return f"(N {rows}) (K {cols}) -> K N ({spelled([*own[:inner], *lanes, *own[inner:]])})"
