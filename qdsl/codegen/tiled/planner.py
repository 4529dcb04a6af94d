"""Chooses a pass's tile, and which of its bits go to registers, lanes and warps."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import UnionType

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Unit, UntiledError
from qdsl.codegen.layout import Bit, Fragment, Order, bits_for, leading, log2
from qdsl.codegen.nodes import Reframed, operands
from qdsl.codegen.schedule import needs_a_tile
from qdsl.codegen.targets import Target
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.cursor import Tile
from qdsl.codegen.tiled.effort import is_busy_decoder, is_busy_encoder, is_busy_row, is_plain_decoder
from qdsl.codegen.tiled.odd_sides import along_x, require_nesting
from qdsl.codegen.tuning import Tuning
from qdsl.model.calls import VECTOR_BYTES, Stacking
from qdsl.model.graph import Apply, Butterfly, Node, Op, Pick, Reduce, Reduction, walk
from qdsl.model.grids import AXES, COLS, ELEMENT, ROW, ROWS, WHOLE, Block, Grid, ceil_div


def plan(nodes: Sequence[Node], accesses: Sequence[Access], unit: Unit, tuning: Tuning, odd: Block) -> Tile:
    floor, heavy, target = lowest_bits(nodes, odd), heaviest(accesses), unit.target
    picked, reduced, paired = (combined_bits(nodes, kind, unit, odd) for kind in (Pick, Reduce, Butterfly))
    reduced += _reframed_bits(nodes, unit, odd)
    is_costly = _is_costly(nodes, reduced, unit, odd) or is_busy_encoder(nodes, accesses, reduced, target)
    is_costly = is_costly or is_busy_row(nodes, unit)
    is_plain = is_plain_decoder(nodes, accesses, heavy, unit)
    elements = log2(tuning.elements or _default_elements(nodes, heavy, unit, is_costly, is_plain))
    if not tuning.run and sorted(access.written for access in accesses if access.overhangs) == [False, True]:
        tuning = replace(tuning, run=heuristics.RUN_WHEN_OVERHANGING)
    has_choice = odd == ELEMENT and not (tuning.elements or picked)
    if serial := _serial_bits(nodes, unit, odd):
        registers = _own_block(serial, heavy, elements, tuning)
        paired += [bit for bit in (*_in_order_bits(nodes, unit, odd), *picked) if bit not in registers]
    elif has_choice and (ends := _row_ends(reduced, heavy[0], unit)):
        registers = _vectors(ends, heavy, log2(heuristics.ELEMENTS_OF_SHORT_ROWS), tuning)
    elif has_choice and not unit.variant.small and (rows := _sharing_rows(nodes, reduced, heavy)):
        registers = _vectors(rows, heavy, log2(heuristics.ELEMENTS_WHEN_COSTLY), tuning)
    else:
        registers = _vectors(picked, heavy, elements, tuning)
    whole_bytes = [bit for access in accesses if access.written for bit in access.byte_bits]
    needed = {*registers, *reduced, *paired, *whole_bytes, *heavy[0].run(target.sector_bytes)}
    needed |= {Bit(axis, level) for axis in AXES for level in range(floor[axis], bits_for(odd[axis]))}
    least, skipped = _smallest(_with_sectors(needed, reduced, floor, heavy, target), floor)

    elements = max(elements, len(registers))
    threads = log2(max(tuning.threads or _default_warps(heavy) * target.wave, target.wave))
    size = max(threads + elements, sum(least) - sum(floor) - len(skipped))
    is_a_row = unit.relies_on_width and least[ROWS] == floor[ROWS] and not serial
    if 1 << size > (heuristics.LONGEST_ROW if is_a_row else heuristics.LARGEST_TILE):
        raise UntiledError(f"it needs a tile of {Block(*(1 << level for level in least))}")
    most_threads = log2(heuristics.MOST_THREADS) + max(size - log2(heuristics.LARGEST_TILE), 0)
    threads = min(size - elements, max(threads, most_threads))
    shares_sectors = _stores_records(accesses) and not serial  # a search hides it
    levels = _shape(floor, least, size + len(skipped), accesses, unit, tuning, shares_sectors)
    bits = [Bit(axis, level) for axis in (COLS, ROWS) for level in range(floor[axis], levels[axis])]

    free = _ranked([paired, *_by_sectors(heavy, target), bits], set(bits) - registers - set(skipped))
    lanes, rest = free[: target.lane_bits], free[target.lane_bits :]
    rest.sort(key=lambda bit: (bit not in paired, bit not in reduced))
    spare = size - threads - len(registers)
    if set(paired) & set(rest[spare:]):
        what = "search or sum in order" if serial else "hadamard"
        raise UntiledError(f"its {what} is wider than a warp holds")
    held = _ranked([heavy[0].order.bits, bits], {*registers, *rest[:spare]})
    fragment = Fragment(Order(held), Order((*lanes, *rest[spare:])))
    if odd.rows > 1 and (skipped or unit.buffers.row_map):
        raise UntiledError(f"its rows lie apart, and its side of {odd.rows} rows is not a power of two")
    shape = Block(*(side << level - bits_for(side) for side, level in zip(odd, levels, strict=True)))
    return Tile(shape, fragment, Order(skipped), odd)


def _levels(bits: set[Bit], floor: Sequence[int]) -> list[int]:
    return [max([floor[axis], *(bit.level + 1 for bit in bits if bit.axis == axis)]) for axis in AXES]


def _with_sectors(
    needed: set[Bit], reduced: Sequence[Bit], floor: Sequence[int], heavy: Sequence[Access], target: Target
) -> set[Bit]:
    """The needed bits, with those that let the stores fill their sectors if the tile can afford them."""

    def size(bits: set[Bit]) -> int:
        least, skipped = _smallest(bits, floor)
        return 1 << sum(least) - sum(floor) - len(skipped)

    stores = [access for access in heavy if access.written]
    filled = needed.union(*(access.run(target.sector_bytes) for access in stores))
    most = heuristics.LARGEST_TILE if _smallest(needed, floor)[1] else heuristics.SECTOR_FILLING_TILE
    if size(filled) > most:
        return needed
    runs = (a.run(heuristics.STRADDLING_RUN * a.at.bits // 8) for a in stores if a.straddles)
    wider, has_tall_blocks = filled.union(*runs), any(bit.axis == ROWS for bit in reduced)
    return wider if has_tall_blocks and size(wider) <= heuristics.STRADDLING_TILE else filled


def _smallest(needed: set[Bit], floor: Sequence[int]) -> tuple[list[int], tuple[Bit, ...]]:
    """The levels of a tile with those bits, and the rows between that it skips if it would be too large."""
    least = _levels(needed, floor)
    rows = (Bit(ROWS, level) for level in range(floor[ROWS], least[ROWS]))
    too_large = 1 << sum(least) - sum(floor) > heuristics.LARGEST_TILE
    return least, tuple(bit for bit in rows if too_large and bit not in needed)


def combined_bits(
    nodes: Sequence[Node], kind: type | UnionType, unit: Unit, odd: Block = ELEMENT
) -> list[Bit]:
    """The bits across which nodes of a kind combine values."""
    bits = []
    for node in (node for node in nodes if isinstance(node, kind)):
        match node:
            case Butterfly(stride=stride):
                bits.append(Bit(COLS ^ node.grid.frame.flipped, log2(stride)))
            case Pick(block=block) | Reduce(grid=Grid(block=block)):
                bits += _bits_within(node.args[0].grid, block, unit, odd)
    return bits


def _reframed_bits(nodes: Sequence[Node], unit: Unit, odd: Block) -> list[Bit]:
    """The bits of a whole row, if a range's reduction is needed there. Only the first tile has the range."""
    moved = [node for node in nodes if isinstance(node, Reframed) and needs_a_tile(walk([node], operands))]
    return [bit for node in moved for bit in _bits_within(Grid(node.grid.frame), ROW, unit, odd)]


def _row_ends(reduced: Sequence[Bit], main: Access, unit: Unit) -> list[Bit]:
    """The high bits that say whether a column lies beyond a short row, if a tile holds rows whole.

    In registers they cost nothing where it does, since the compiler knows. In lanes they would idle.
    """
    reach, top = unit.variant.reach_of(main.at.grid.frame), unit.variant.width_of(main.at.grid.frame)
    ends = [Bit(COLS, level) for level in range(log2(reach & -reach), log2(top))]
    is_short = top in heuristics.SHORT_ROWS and len(ends) <= log2(heuristics.WIDTH_STEPS)
    is_along_rows = all(bit.axis == COLS for bit in (*reduced, *main.vector(VECTOR_BYTES)))
    return ends if is_short and is_along_rows and set(ends) <= set(reduced) and not unit.variant.small else []


def _sharing_rows(nodes: Sequence[Node], reduced: Sequence[Bit], heavy: Sequence[Access]) -> list[Bit]:
    """The low bits of the row, if the pass only reduces columns, or divides by a value for each column."""
    rows = [Bit(ROWS, level) for level in range(log2(heuristics.ROWS_FOR_A_COLUMN))]
    if reduced:
        shares = all(bit.axis == ROWS for bit in reduced) and not any(access.written for access in heavy)
    else:
        divisors = (node.args[1].grid for node in nodes if isinstance(node, Apply) and node.op is Op.DIVIDE)
        shares = any(along_x(grid, grid.block) == (WHOLE, 1) for grid in divisors)
    bits = heavy[0].order.bits
    return rows if shares and set(rows) <= set(bits) and bits[0].axis == COLS else []


def _in_order_bits(nodes: Sequence[Node], unit: Unit, odd: Block) -> list[Bit]:
    in_order = [node for node in nodes if isinstance(node, Reduce) and node.kind is Reduction.SUM_IN_ORDER]
    return combined_bits(in_order, Reduce, unit, odd)


def _serial_bits(nodes: Sequence[Node], unit: Unit, odd: Block) -> list[Bit]:
    """The bits that are combined one value at a time, or again in each turn of a loop; the lowest first."""
    repeated = combined_bits([node for node in nodes if node.loops], Reduce, unit, odd)
    return sorted({*repeated, *_in_order_bits(nodes, unit, odd)}, key=lambda bit: (bit.level, -bit.axis))


def _own_block(serial: Sequence[Bit], heavy: Sequence[Access], budget: int, tuning: Tuning) -> set[Bit]:
    """Registers for a thread that owns a block, or as much of one as it can, which spares it shuffles."""
    most, main = log2(heuristics.ELEMENTS_WHEN_SEARCHING), heavy[0]
    own = list(dict.fromkeys((*main.vector(VECTOR_BYTES if main.at.bits >= 8 else 4), *serial)))[:most]
    chosen = _vectors(own, heavy, min(budget, most), tuning)
    return chosen if len(chosen) <= most else set(own)


def lowest_bits(nodes: Sequence[Node], odd: Block = ELEMENT) -> list[int]:
    """The lowest bit of each axis that anything depends on."""
    require_nesting(nodes, odd)
    sides = [min(node.grid.block[axis ^ node.grid.frame.flipped] for node in nodes) for axis in AXES]
    if WHOLE in sides:
        raise UntiledError("it has only one value for each row or column")
    return [bits_for(side) for side in sides]


def _bits_within(grid: Grid, block: Block, unit: Unit, odd: Block) -> list[Bit]:
    """The bits that tell a grid's cells apart within a block."""
    bits = []
    for axis in AXES:
        own, top = axis ^ grid.frame.flipped, bits_for(block[axis])
        if block[axis] == WHOLE and grid.block[axis] != WHOLE:
            runs, unit.relies_on_width = ceil_div(unit.variant.reach_of(grid.frame), odd[own]), True
            top = bits_for(runs) + bits_for(odd[own])
        bits += [Bit(own, level) for level in range(bits_for(grid.block[axis]), top)]
    return bits


def heaviest(accesses: Sequence[Access]) -> list[Access]:
    """The accesses that carry most of the traffic, the heaviest first."""
    ranked = sorted(accesses, key=lambda access: -access.weight)
    return [access for access in ranked if access.cells >= ranked[0].cells * heuristics.HEAVY_SHARE]


def _is_costly(nodes: Sequence[Node], reduced: Sequence[Bit], unit: Unit, odd: Block) -> bool:
    """Whether a thread block costs much besides its values. A whole row decides its tile's size itself."""
    if 1 << len(set(reduced)) >= heuristics.COSTLY_TILE:
        return True
    has_whole_rows = any(isinstance(node, Reduce) and node.grid.block == ROW for node in nodes)
    return (odd != ELEMENT or unit.variant.stacking is Stacking.OFFSETS) and not has_whole_rows


def _default_elements(
    nodes: Sequence[Node], heavy: Sequence[Access], unit: Unit, is_costly: bool, is_plain_decoder: bool
) -> int:
    """Elements per thread. A transposing access needs a square of registers, unless an encoder gathers."""
    if _transposes(heavy) and (heavy[0].written or not _gathers_beside_narrow_codes(heavy)):
        return heuristics.ELEMENTS_WHEN_TRANSPOSING
    if unit.variant.small:
        return heuristics.ELEMENTS_WHEN_SMALL
    if is_busy_decoder(nodes, heavy):
        return heuristics.ELEMENTS_WHEN_COSTLY
    if is_plain_decoder and not is_costly:
        return heuristics.ELEMENTS_WHEN_DECODING
    has_room = sum(not access.written for access in heavy) == 1
    return heuristics.ELEMENTS_WHEN_COSTLY if is_costly and has_room else heuristics.ELEMENTS


def _default_warps(heavy: Sequence[Access]) -> int:
    """Warps per thread block."""
    axes = {access.order.bits[0].axis for access in heavy if access.written and access.at.bits >= 8}
    if len(axes) > 1:
        return heuristics.WARPS_WHEN_TRANSPOSING
    gathers = any(access.gathered for access in heavy)
    if gathers and any(access.written and access.straddles for access in heavy):
        return heuristics.WARPS_WHEN_STRADDLING
    if gathers and heavy[0].written:
        return heuristics.WARPS_WHEN_GATHERING if _gathers_beside_narrow_codes(heavy) else heuristics.WARPS
    runs = (access.run(VECTOR_BYTES) for access in heavy if access.at.bits < 8 and not access.written)
    lies_across = any({bit.axis for bit in run} == {1 - axis} for run in runs for axis in axes)
    is_decoder = heavy[0].written and heavy[0].at.bits >= 16
    return heuristics.WARPS_WHEN_DECODING_ACROSS if is_decoder and lies_across else heuristics.WARPS


def _gathers_beside_narrow_codes(heavy: Sequence[Access]) -> bool:
    """Whether a word holds eight or more whole codes, each of which has gathers of its own."""
    codes = [access for access in heavy if access.at.bits < 8 and not access.gathered]
    return any(access.gathered for access in heavy) and any(not access.straddles for access in codes)


def _transposes(heavy: Sequence[Access]) -> bool:
    """Whether a word of some access lies across those of the heaviest."""
    along = heavy[0].order.bits[: log2(heuristics.ELEMENTS)]
    return any(bit.axis != along[0].axis and bit not in along for a in heavy for bit in a.vector(4))


def _vectors(picked: Iterable[Bit], heavy: Sequence[Access], budget: int, tuning: Tuning) -> set[Bit]:
    """The bits that belong in registers, so that threads move wide vectors.

    Storing two vectors in a row leaves each instruction half sectors, so wide outputs keep runs short.
    """
    main = heavy[0]
    wide_output = any(access.written and access.at.bits >= 16 for access in heavy)
    run = len(main.run(VECTOR_BYTES)) if wide_output or main.at.bits < 8 else log2(heuristics.RUN)
    run = log2(tuning.run) if tuning.run else run
    chosen = {*picked, *main.vector(VECTOR_BYTES if main.at.bits >= 8 else 4)}
    wishes = [access.byte_bits or access.vector(2) for access in heavy]
    wishes += [access.vector(nbytes) for nbytes in (4, 8, VECTOR_BYTES) for access in heavy]
    wishes.append(main.order.bits[: min(run, main.adjacent)] if tuning.run else ())
    for number, wish in enumerate(wishes):
        more = chosen.union(wish)
        before, after = (leading(main.order.bits, bits.__contains__) for bits in (chosen, more))
        for_bytes = number < len(heavy)  # without which each code is a load of its own
        most = max(budget, min(budget + for_bytes, log2(heuristics.ELEMENTS_WHEN_TRANSPOSING)))
        if (for_bytes or after <= max(run, before)) and len(more) <= most:
            chosen = more
    return chosen


def _shape(
    floor: Sequence[int],
    least: Sequence[int],
    size: int,
    accesses: Sequence[Access],
    unit: Unit,
    tuning: Tuning,
    shares_sectors: bool,
) -> tuple[int, int]:
    """The levels of the tile of 2^size values that wastes least of its sectors and its lanes."""
    frame, levels = heaviest(accesses)[0].at.grid.frame, size + sum(floor)
    width, multiple = unit.variant.width_of(frame), unit.variant.multiple_of(frame)

    def cost(rows: int) -> float:
        if tuning.tile_rows:
            return abs(rows - log2(tuning.tile_rows))
        cols = levels - rows
        bits = {Bit(axis, level) for axis, top in enumerate((rows, cols)) for level in range(top)}
        shared_bits = shares_sectors * 8 * unit.target.sector_bytes / min(1 << cols, heuristics.RECORD_COLS)
        traffic = shared_bits * heuristics.SHARED_SECTOR_COST
        for access in accesses:
            sectors = unit.target.sector_bytes / access.span(bits)
            each = heuristics.STORE_COST if access.written else 1
            traffic += access.weight * (max(1, sectors) * each + min(1, sectors) * heuristics.SHORT_RUN_COST)
        idle = 0 if 1 << cols <= multiple else (1 << cols) / width
        return traffic * (1 + idle * heuristics.IDLE_COST)

    rows = min(range(least[ROWS], levels - least[COLS] + 1), key=cost)
    return rows, levels - rows


def _stores_records(accesses: Sequence[Access]) -> bool:
    """Whether several planes go to one buffer, in rows that follow each other."""
    buffers = [access.at.buffer for access in accesses if access.written and not access.at.has_rows_apart]
    return len(set(buffers)) < len(buffers)


def _by_sectors(heavy: Sequence[Access], target: Target) -> list[tuple[Bit, ...]]:
    """The bits that lanes prefer: a sector of each large access, and then more of the heaviest.

    The L1 cache joins the loads of neighbouring warps but not their stores, so stores come first.
    """
    main, stores_first = heavy[0], sorted(heavy, key=lambda access: not access.written)
    sectors = [access.run(target.sector_bytes) for access in stores_first]
    return [main.run(target.line_bytes if main.written else target.sector_bytes), *sectors, main.order.bits]


def _ranked(preferences: Iterable[Iterable[Bit]], among: set[Bit]) -> list[Bit]:
    return [bit for bit in dict.fromkeys(bit for bits in preferences for bit in bits) if bit in among]
