"""One pass as a tiled kernel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from math import inf

from qdsl.codegen.addressing import Buffer
from qdsl.codegen.expressions import bit_slice
from qdsl.codegen.index import Index, greater, index, symbol
from qdsl.codegen.nodes import Write, operands
from qdsl.codegen.scope import Body, Scope, Unit
from qdsl.codegen.templates import macro
from qdsl.codegen.tiled import stores, strips
from qdsl.codegen.tiled.access import Access, analyse, reads_of
from qdsl.codegen.tiled.builder import Builder
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.codegen.tiled.planner import plan
from qdsl.codegen.tiled.words import Words
from qdsl.codegen.tuning import Tuning
from qdsl.model.graph import Node, Reduce, walk
from qdsl.model.grids import AXES, COLS, ROWS, WHOLE, Frame, ceil_div


def tiled(writes: Sequence[Write], unit: Unit, tuning: Tuning) -> Body:
    nodes = walk((write.codes for write in writes), operands)
    reads, targets = reads_of(nodes), {write: analyse(write.at, written=True) for write in writes}
    tile = plan(nodes, [*reads.values(), *targets.values()], unit, tuning)
    down, across = (_count_tiles(writes, nodes, axis, tile.shape[axis], unit) for axis in AXES)
    bounds = down * tile.shape.rows, across * tile.shape.cols
    if _one_tile_across(writes, nodes, tile.shape.cols, unit):
        across = index(1)
    builder = Builder(
        Scope(unit), tile, tile.corner(symbol("tile_row"), 0 if across == 1 else symbol("tile_col")), bounds
    )
    _compute(builder, Lowering(builder, nodes, reads), targets, tuning)
    threads = tile.fragment.threads.size
    return Body(
        writes[-1].name,
        f"{', '.join(dict.fromkeys(write.name for write in writes))}: {tile}",
        builder.scope,
        threads,
        down * tile.skipped.size * across,
        "\n".join([macro("tiled.j2", "corner", across=across).rstrip(), *builder.lines]),
        tuning.resident(threads),
    )


def _compute(builder: Builder, lowering: Lowering, targets: Mapping[Write, Access], tuning: Tuning) -> None:
    """Each field is stored as soon as it is known, which frees its registers."""
    planes: dict[Buffer, list[Access]] = defaultdict(list)
    for access in targets.values():
        planes[access.at.buffer].append(access)
    allowance = _tolerated_waste([*lowering.reads.values(), *targets.values()], tuning)
    begun = {buffer: strips.begin(builder, accesses, tuning.staged) for buffer, accesses in planes.items()}
    for node in lowering.run():
        for write, access in ((write, access) for write, access in targets.items() if write.codes is node):
            fill = partial(_fill, lowering, write, access, builder.scope.unit)
            with lowering.values.storing(node, access.at.bits):
                staged = stores.wasted_bits(builder, access) > allowance
                stores.store(builder, access, write.name, fill, staged, begun[write.at.buffer])
    for strip in filter(None, begun.values()):
        strip.copy_out(builder)


def _tolerated_waste(accesses: Sequence[Access], tuning: Tuning) -> float:
    """Staging costs a barrier, so it has to save a twentieth of the traffic."""
    if tuning.staged is None:
        return sum(access.weight for access in accesses) / 20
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
    widths = (max(unit.variant.width_of(frame), period) for frame, period in _covered(writes, nodes, COLS))
    return unit.relies_on_width and all(width <= side for width in widths)
