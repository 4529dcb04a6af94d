"""Stores. One that the fragment suits badly goes through shared memory, if there is room."""

from collections.abc import Callable

from qdsl.codegen.index import Index, index, symbol, weigh
from qdsl.codegen.tiled.access import LINE_BYTES, Access
from qdsl.codegen.tiled.bits import LOOP, THREAD, Fragment, Order, leading, log2
from qdsl.codegen.tiled.builder import SHARED_BYTES, Builder, Cursor
from qdsl.codegen.tiled.strips import Strip
from qdsl.codegen.tiled.words import Words, byte_offset, held, pack
from qdsl.codegen.variant import ceil_pow2, is_pow2
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.grids import AXES, COLS, WHOLE, Grid, ceil_div

# Writes the statements that fill an array of vectors with a field's codes.
Fill = Callable[[Words], None]


def wasted_bits(builder: Builder, access: Access) -> float:
    """For each element, the traffic that staging would save by filling sectors."""
    fragment, wave = builder.cursor.fragment, log2(builder.scope.unit.target.wave)
    lanes, registers = fragment.threads.bits[:wave], fragment.registers.bits
    direct = {*lanes, *(bit for bit in access.run(VECTOR_BYTES) if bit in registers)}
    return access.weight * (access.sectors(direct) - access.sectors({*fragment.threads.bits, *registers}))


def store(builder: Builder, access: Access, name: str, fill: Fill, staged: bool, strip: Strip | None) -> None:
    """To the tensor, or to its strip if it has one."""
    cursor, (order, vector_bits) = builder.cursor, held(access, builder.cursor)
    image, slot = _image(builder, access)
    has_room = builder.shared_bytes + image.size * slot // 8 <= SHARED_BYTES
    if (staged and has_room and not strip) or vector_bits < len(access.byte_bits):
        cursor, words, conditions = _through_shared(builder, access, name, fill, image, slot)
    else:
        words, conditions = (
            Words(builder.scope.names.fresh(f"{name}_words"), access.at.bits, order, vector_bits),
            [],
        )
        fill(words)
    conditions += _at_corner(cursor, access.at.grid)
    (strip.put if strip else _put)(builder, access, cursor, words, conditions)


def _at_corner(cursor: Cursor, grid: Grid) -> list[str]:
    """Of the threads that hold a block's value, the one at its corner stores it."""
    coordinates = (cursor.place(Order(())).along(grid, axis) for axis in AXES)
    offsets = (n if side == WHOLE else n % side for n, side in zip(coordinates, grid.block, strict=True))
    return [f"{offset} == 0" for offset in offsets if offset != 0]


def _put(builder: Builder, access: Access, cursor: Cursor, words: Words, conditions: list[str]) -> None:
    at, place = access.at, cursor.place(words.vectors)
    left = ceil_div(at.extent[COLS] * at.bits, 8) - place.cell(at.grid)[COLS] * at.bits // 8
    builder.emit(
        "store",
        words=words,
        piece=access.piece(words.vector_bits),
        room=left if access.is_clipped else None,
        conditions=conditions + place.inside(at.grid, at.extent),
        address=f"{builder.scope.pointer(at.buffer, written=True)} + {byte_offset(access, cursor, words)}",
    )


def _image(builder: Builder, access: Access) -> tuple[Order, int]:
    """The tile's codes in memory order, and the bits that each would take in shared memory."""
    bits, fragment = access.at.bits, builder.cursor.fragment
    image = access.order.only({*fragment.registers.bits, *fragment.threads.bits}.__contains__)
    in_registers = leading(image.bits, fragment.registers.bits.__contains__)
    return image, bits if is_pow2(bits) and bits << in_registers >= 8 else max(ceil_pow2(bits), 8)


def _through_shared(
    builder: Builder, access: Access, name: str, fill: Fill, image: Order, slot: int
) -> tuple[Cursor, Words, list[str]]:
    """Lays the tile's codes out in memory order; threads then take consecutive vectors of that image."""
    fresh, bits, fragment = builder.scope.names.fresh, access.at.bits, builder.cursor.fragment
    in_registers = leading(image.bits, fragment.registers.bits.__contains__)
    widest = log2(8 * VECTOR_BYTES // slot)

    order = image.only(fragment.registers.bits.__contains__)
    written = Words(fresh(f"{name}_words"), slot, order, min(in_registers, widest))
    fill(written)
    whole_tile = Cursor(Fragment(image, Order(())), builder.cursor.origin, builder.cursor.bounds)
    vector_bits = min(held(access, whole_tile)[1], max(widest, len(access.byte_bits)))
    vector, rest = image.split(vector_bits)
    threads, vectors = rest.split(len(fragment.threads.bits))
    read = Words(fresh(f"{name}_staged"), slot, Order(vector.bits + vectors.bits, image.flipped), vector_bits)

    def place(order: Order, number: Index) -> Index:
        return order.within(image, number) * slot // 8

    repeats = fragment.threads.mask(bit for bit in fragment.threads.bits if bit not in image.bits)
    readers = [f"thread < {threads.size}"] * (threads.size < fragment.threads.size)
    builder.emit(
        "stage",
        image=builder.share(f"{name}_image", image.size * slot // 8),
        nbytes=image.size * slot // 8,
        swizzle=fresh(f"{name}_swizzle"),
        swizzled=_swizzled(fragment.threads, image, written, read),
        written=written,
        writers=[f"(thread & {repeats}) == 0"] * bool(repeats),
        written_at=(place(fragment.threads, THREAD), place(written.vectors, LOOP)),
        read=read,
        piece=min(read.nbytes, VECTOR_BYTES),
        readers=readers,
        read_at=(place(threads, THREAD), place(vectors, LOOP)),
    )
    if slot != bits:
        codes, read = read.codes, Words(fresh(f"{name}_packed"), bits, read.order, vector_bits)
        pack(builder, read, codes, lambda _: ())
    cursor = builder.locate(Fragment(read.order, threads), (fresh(f"{name}_row"), fresh(f"{name}_col")))
    return cursor, read, readers


def _swizzled(threads: Order, image: Order, written: Words, read: Words) -> Index:
    """Moves the image's byte `n` so that the lanes that write together meet different banks."""
    together = threads.bits[: log2(LINE_BYTES // max(written.nbytes, 4))]
    levels = [log2(image.mask([bit]) * written.bits // 8) for bit in together if bit in image.bits]
    unbroken = max(VECTOR_BYTES, read.nbytes)
    spare = [level for level in range(log2(unbroken), log2(LINE_BYTES)) if level not in levels]
    moves = dict(zip((level for level in levels if level >= log2(LINE_BYTES)), spare, strict=False))
    weights = [
        index(1 << moves[level] if level in moves else 0) for level in range(max(moves, default=0) + 1)
    ]
    return symbol("n") ^ weigh(symbol("n"), weights, bounded=False)
