"""One pass as a tiled kernel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import inf

from qdsl.codegen import heuristics, ir
from qdsl.codegen.addressing import KernelBuffer
from qdsl.codegen.builder import Builder, KernelBody, Unit
from qdsl.codegen.index import Index, greater, index
from qdsl.codegen.layout import THREAD
from qdsl.codegen.nodes import Read, Write, operands
from qdsl.codegen.text import bit_slice
from qdsl.codegen.tiled import loads, record_stores, stores
from qdsl.codegen.tiled.access import Access, analyse, is_irregular, overhanging, reads_of
from qdsl.codegen.tiled.cursor import TILE_COL, TILE_ROW, Cursor, Tile
from qdsl.codegen.tiled.effort import has_spare_registers, register_limit
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.codegen.tiled.odd_sides import odd_sides
from qdsl.codegen.tiled.planner import plan
from qdsl.codegen.tuning import Tuning
from qdsl.codegen.values import Words
from qdsl.model.graph import Node, Reduce, walk
from qdsl.model.grids import AXES, COLS, ELEMENT, ROW, ROWS, WHOLE, Frame, ceil_div, round_up


def tiled(writes: Sequence[Write], unit: Unit, tuning: Tuning, backwards: bool = False) -> KernelBody:
    """The kernel. If its tiles go `backwards`, a later pass finds the first ones still in the cache."""
    nodes = walk((write.codes for write in writes), operands)
    planes = [n.at for n in nodes if isinstance(n, Read) and not is_irregular(n.at, written=False)]
    odd = odd_sides(nodes, [*planes, *(write.at for write in writes)])
    reads, targets = reads_of(nodes, odd), {w: analyse(w.at, written=True, odd=odd) for w in writes}
    if odd == ELEMENT and not unit.variant.small:
        reads = {node: overhanging(access) for node, access in reads.items()}
        targets = {write: overhanging(access) for write, access in targets.items()}
    accesses = [*reads.values(), *targets.values()]
    tile = plan(nodes, accesses, unit, tuning, odd)
    down, across = (_count_tiles(writes, nodes, axis, tile.shape[axis], unit) for axis in AXES)
    bounds = down * tile.shape.rows, across * tile.shape.cols
    if _one_tile_across(writes, nodes, tile.shape.cols, unit):
        across, tile = index(1), _trimmed(tile, writes, nodes, unit)

    builder, blocks = Builder(unit), down * tile.skipped.size * across
    corner = tile.corner(TILE_ROW, 0 if across == 1 else TILE_COL)
    opening = list(_find_tile(builder, blocks, across, backwards))
    cursor = Cursor.locate(builder, tile, corner, bounds)
    waits_long = _is_alone(tile) or _waits_twice(nodes)
    if unit.target.prefetch_bytes and waits_long and not (backwards or unit.variant.small):
        loads.prefetch(builder, cursor, reads.values())
    lowering = Lowering(builder, cursor, nodes, reads, ends_in_codes=True)
    fenced = unit.target.dependent_launch and has_spare_registers(nodes)
    _compute_and_store(builder, lowering, targets, tuning.staged, _tolerated_waste(accesses, tuning), fenced)

    tile = replace(tile, idle_threads=0) if builder.needs_every_warp else tile
    summary = f"{', '.join(dict.fromkeys(write.name for write in writes))}: {tile}"
    registers = tuning.registers or register_limit(nodes, unit.target)
    body = builder.finish(writes[-1].name, summary, tile.live_threads, blocks, registers)
    if unit.variant.small and odd == ELEMENT and not body.shared_bytes:
        opening += _leave_if_idle(cursor, writes, unit.target.lane_bits)
    return replace(body, statements=[*opening, *body.statements])


def _find_tile(builder: Builder, blocks: Index, across: Index, backwards: bool) -> Iterator[ir.Statement]:
    own = builder.fresh("from_last") if backwards else "workgroup"
    if backwards:
        yield ir.let("u32", own, f"{blocks} - 1 - workgroup")
    if across == 1:
        yield ir.let("u64", "tile_row", own)
    else:
        yield ir.Define("u64", {"tile_row": f"{own} / u32({across})", "tile_col": f"{own} % u32({across})"})


def _leave_if_idle(cursor: Cursor, writes: Sequence[Write], lane_bits: int) -> Iterator[ir.Statement]:
    """Ends the warps that have nothing to store. Their zeros would take the slow way of a division."""
    threads = cursor.fragment.threads
    warps = threads.keeping(threads.bits[lane_bits:].__contains__)
    for axis in sorted({bit.axis for bit in warps.bits}):
        owns = ((write.at, axis ^ write.at.grid.frame.flipped) for write in writes)
        ends = (
            index(1) if at.grid.block[own] == WHOLE else at.extent[own] * at.grid.block[own]
            for at, own in owns
        )
        end = reduce(greater, dict.fromkeys(ends))
        if end != cursor.bounds[axis]:
            yield ir.If([f"{cursor.corner[axis] + warps.coordinate(axis, THREAD)} >= {end}"], ir.Return())


def _is_alone(tile: Tile) -> bool:
    """Whether a few whole rows leave a thread block alone on its multiprocessor."""
    values = tile.fragment.threads.size * tile.fragment.registers.size
    return bool(tile.skipped.bits) and values >= heuristics.LARGEST_TILE


def _waits_twice(nodes: Sequence[Node]) -> bool:
    """Whether one reduction needs that of a whole row, so that a thread block long has no load in flight."""
    inner = walk((node.args[0] for node in nodes if isinstance(node, Reduce)), operands)
    return any(isinstance(node, Reduce) and node.grid.block == ROW for node in inner)


def _compute_and_store(
    builder: Builder,
    lowering: Lowering,
    targets: Mapping[Write, Access],
    staged: bool | None,
    tolerated: float,
    fenced: bool,
) -> None:
    """Emits the pass. Each field is stored as soon as it is known, which frees its registers."""
    cursor, planes = lowering.values.cursor, defaultdict[KernelBuffer, list[Access]](list)
    for access in targets.values():
        planes[access.at.buffer].append(access)
    records = {
        key: record_stores.buffer_for(builder, cursor.tile, each, staged) for key, each in planes.items()
    }
    for node in lowering.run(fenced):
        for write, access in ((write, access) for write, access in targets.items() if write.codes is node):
            fill = partial(_fill, lowering, write, access, builder.unit)
            with lowering.values.storing(node, access.at.bits) as at:
                wasteful = stores.wasted_bits(at.fragment, access, builder.target) > tolerated
                stores.store(builder, at, access, write.name, fill, wasteful, records[write.at.buffer])
    for buffer in filter(None, records.values()):
        buffer.copy_out(builder, cursor)


def _tolerated_waste(accesses: Sequence[Access], tuning: Tuning) -> float:
    """The bits for each element that a store may waste before it is staged."""
    if tuning.staged is None:
        return sum(access.weight for access in accesses) * heuristics.STAGING_GAIN
    return 0 if tuning.staged else inf


def _fill(lowering: Lowering, write: Write, access: Access, unit: Unit, words: Words) -> None:
    at = write.at
    shape = at.grid.shape(*unit.variant.live)
    padded = [axis for axis in AXES if shape[axis] != at.extent[axis] or access.is_clipped]
    is_whole = (write.low, at.bits) == (0, write.width)
    part = None if is_whole else partial(bit_slice, low=write.low, bits=at.bits, width=write.width)
    lowering.pack(write.codes, words, padded, part)


def _covered(writes: Sequence[Write], nodes: Sequence[Node], axis: int) -> Iterator[tuple[Frame, int]]:
    """The frames that the tiles must cover on an axis, and the multiple to which each is padded."""
    for write in writes:
        grid, own = write.at.grid, axis ^ write.at.grid.frame.flipped
        if grid.block[own] != WHOLE:
            yield grid.frame, grid.block[own] * write.at.tile[own]
    for node in (node for node in nodes if isinstance(node, Reduce)):
        own = axis ^ node.grid.frame.flipped
        if node.args[0].grid.block[own] < node.grid.block[own] == WHOLE:
            yield node.grid.frame, 1


def _count_tiles(writes: Sequence[Write], nodes: Sequence[Node], axis: int, side: int, unit: Unit) -> Index:
    periods: dict[Index, int] = {}
    for frame, period in _covered(writes, nodes, axis):
        size = frame.shape(*unit.variant.room)[axis ^ frame.flipped]
        periods[size] = max(periods.get(size, side), period)
    counts = [ceil_div(size, period) * (period // side) for size, period in periods.items()]
    spanning = any(write.at.grid.block[axis ^ write.at.grid.frame.flipped] == WHOLE for write in writes)
    if not counts or (spanning and axis == ROWS and unit.variant.rows_on_device):
        counts.append(index(1))
    return reduce(greater, dict.fromkeys(counts))


def _one_tile_across(writes: Sequence[Write], nodes: Sequence[Node], side: int, unit: Unit) -> bool:
    widths = (
        round_up(unit.variant.reach_of(frame), period) for frame, period in _covered(writes, nodes, COLS)
    )
    return unit.relies_on_width and all(width <= side for width in widths)


def _trimmed(tile: Tile, writes: Sequence[Write], nodes: Sequence[Node], unit: Unit) -> Tile:
    """A tile that holds whole rows, less the registers and the last warps that lie beyond their end."""
    padded = [*_covered(writes, nodes, COLS), *((node.grid.frame, 1) for node in nodes)]
    needed = max(round_up(unit.variant.reach_of(frame), period) for frame, period in padded)
    threads, span = tile.fragment.threads, tile.shape.cols
    for bit in reversed(threads.bits[unit.target.lane_bits :]):
        if bit.axis != COLS or 2 << bit.level != span:
            break
        span //= 2
    idle = max(tile.shape.cols - needed, 0) // span * (threads.size * span // tile.shape.cols)
    return replace(tile, live_cols=needed, idle_threads=idle)
