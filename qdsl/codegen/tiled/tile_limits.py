"""How much a tile takes on. What it leaves is finished by later passes."""

from collections.abc import Callable, Iterator
from functools import partial

from qdsl.codegen import heuristics
from qdsl.codegen.heuristics import LARGEST_SQUARE, LARGEST_TILE, SQUARE
from qdsl.codegen.layout import ceil_pow2, is_pow2
from qdsl.codegen.nodes import is_in_memory
from qdsl.codegen.rewrites import ORDERED
from qdsl.codegen.schedule import TileLimits
from qdsl.codegen.tiled.odd_sides import along_x, odd_sides
from qdsl.codegen.variant import Variant
from qdsl.model.graph import Pick, Reduce, Reduction, walk
from qdsl.model.grids import COLS, ROWS, WHOLE, Block, Frame
from qdsl.model.jobs import Job


def tile_limits(job: Job, variant: Variant) -> Iterator[TileLimits]:
    """The limits to try in turn: whole rows on chip, and then squares, which suit any orientation."""
    picks = partial(_picks_in_registers, variant)
    sides = (_spanned(node, variant) for node in job.nodes if isinstance(node, Reduce))
    longest = max((side.cols for side in sides if side.rows == 1 and side.cols <= LARGEST_TILE), default=1)
    totals = variant.small and not variant.rows_on_device and not any(node.loops for node in job.nodes)
    flat = partial(_flat, variant, longest)
    for limit in dict.fromkeys((_longest_row(job, variant), LARGEST_TILE)):
        yield TileLimits(partial(_block, variant, Block(LARGEST_TILE, limit), flat), picks, True, totals)
    yield TileLimits(partial(_block, variant, LARGEST_SQUARE, lambda _: SQUARE), picks, True, totals)


def _longest_row(job: Job, variant: Variant) -> int:
    """The widest tile to try. A longer row has no registers for a loop, nor room to stage an odd width."""
    is_plain = variant.col_multiple >= heuristics.FEWEST_NEIGHBOURS and not any(n.loops for n in job.nodes)
    is_long = variant.reach > LARGEST_TILE and not job.product
    return heuristics.LONGEST_ROW if is_plain and is_long else LARGEST_TILE


def _flat(variant: Variant, longest: int, frame: Frame) -> Block:
    """A tile that holds the longest rows that are reduced on chip, and leaves few lanes idle at the edge."""
    size = max(longest, heuristics.FLAT_TILE_WHEN_SMALL if variant.small else heuristics.FLAT_TILE)
    cols = max(
        longest,
        min(size, variant.width_of(frame), max(variant.multiple_of(frame), heuristics.FLAT_TILE_COLS)),
    )
    return Block(size // cols, cols)


def _spanned(node: Reduce, variant: Variant) -> Block:
    """The rows and columns of `x` that a tile needs for a reduction."""
    inner, outer = (along_x(n.grid, n.grid.block) for n in (node.args[0], node))
    rows, cols = (outer[axis] if inner[axis] < outer[axis] else 1 for axis in (ROWS, COLS))
    return Block(rows, variant.width_of(node.grid.frame) if cols == WHOLE else cols)


def _block(variant: Variant, limit: Block, flat: Callable[[Frame], Block], node: Reduce) -> Block:
    """The part of a reduction's block that one tile reduces."""
    span = _spanned(node, variant)
    if node.kind is Reduction.SUM_IN_ORDER:  # which has no partial results
        fits = span.finest(limit) == span and span.rows * span.cols <= heuristics.LONGEST_SUM_IN_ORDER
        return node.grid.block if fits else node.args[0].grid.block
    if span.finest(limit) == span and (span.rows == 1 or span.rows * span.cols <= LARGEST_TILE):
        return node.grid.block
    if node.kind in ORDERED and node.args[0].grid.block.cols == WHOLE:
        return node.args[0].grid.block  # the rows' results, which are too few to fill tiles
    is_narrow = span.cols == 1 or along_x(node.grid, node.grid.block).cols <= SQUARE.cols
    part = SQUARE if is_narrow else flat(node.grid.frame)
    # A tile that holds only scales has room for more rows.
    finest = min(n.grid.block.rows * n.grid.block.cols for n in walk(node.args))
    part = Block(part.rows * (finest if finest < WHOLE and is_pow2(finest) else 1), part.cols)
    part = Block(*map(_whole_runs, part, odd_sides(walk([node]))))
    part = along_x(node.grid, part).finest(node.grid.block).coarsest(node.args[0].grid.block)
    divides = all(side == WHOLE or side % own == 0 for side, own in zip(node.grid.block, part, strict=True))
    return part if divides else node.args[0].grid.block


def _whole_runs(side: int, odd: int) -> int:
    """The elements that a tile's side holds, if each run of an odd side takes a power of two."""
    return max(side // ceil_pow2(odd), 1) * odd


def _picks_in_registers(variant: Variant, node: Pick) -> bool:
    source = node.args[0]
    cells = source.grid.cells(node.block)
    whole_blocks = source.grid.shape(*variant.live)[COLS].multiple % cells.cols == 0
    few = cells.rows == 1 and 1 < cells.cols <= heuristics.MOST_CHOICES and is_pow2(cells.cols)
    return few and whole_blocks and not is_in_memory(source)
