"""Stores of a thread's codes. One that the fragment suits badly is staged: converted to memory order."""

from collections.abc import Callable

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.conversion import convert, takes_part
from qdsl.codegen.layout import Fragment, Order, ceil_pow2, is_pow2, leading, log2
from qdsl.codegen.targets import Target
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.tiled.record_stores import RecordBuffer
from qdsl.codegen.values import Words, pack
from qdsl.model.calls import VECTOR_BYTES

# Emits the statements that declare an array of vectors, and fill it with a field's codes.
Fill = Callable[[Words], None]


def wasted_bits(fragment: Fragment, access: Access, target: Target) -> float:
    """The traffic for each element that staging would save by filling sectors."""
    lanes, registers = fragment.threads.bits[: target.lane_bits], fragment.registers.bits
    direct = {*lanes, *(bit for bit in access.run(VECTOR_BYTES) if bit in registers)}
    staged, sector = {*fragment.threads.bits, *registers}, target.sector_bytes
    return access.weight * (access.sectors(direct, sector) - access.sectors(staged, sector))


def store(
    builder: Builder,
    cursor: Cursor,
    access: Access,
    name: str,
    fill: Fill,
    staged: bool,
    records: RecordBuffer | None,
) -> None:
    """Stores a plane to its tensor, or to that tensor's buffer of records if it has one."""
    order, vector_bits = access.held(cursor.fragment.registers)
    image, slot = _image(cursor.fragment, access)
    has_room = builder.shared_bytes + image.size * slot // 8 <= heuristics.SHARED_BYTES
    block = cursor.fragment.threads
    if (staged and has_room and not records) or vector_bits < len(access.byte_bits):
        cursor, words = _staged(builder, cursor, access, name, fill, image, slot)
    else:
        words = Words(builder.fresh(f"{name}_words"), access.at.bits, order, vector_bits)
        fill(words)
    conditions = takes_part(cursor.fragment.threads, block) + cursor.place(Order()).at_corner(access.at.grid)
    (records.put if records else _put)(builder, cursor, access, words, conditions)


def _put(builder: Builder, cursor: Cursor, access: Access, words: Words, conditions: list[str]) -> None:
    at, place = access.at, cursor.place(words.vectors)
    address = f"{builder.pointer(at.buffer, written=True)} + {access.byte_offset(cursor, words)}"
    piece = access.piece(words.vector_bits)
    statement: ir.Statement = ir.Store(ir.Space.GLOBAL, address, words.vector, words.nbytes, piece)
    if words.vector_bits > access.whole:
        before, length = access.in_line(place)
        statement = ir.StoreClipped(address, words.vector, words.nbytes, length - before)
    builder.emit(ir.Each(words.vectors.size, statement, conditions + place.in_memory(at)))


def _image(fragment: Fragment, access: Access) -> tuple[Order, int]:
    """The tile's codes in memory order, and the bits that each would take in shared memory."""
    bits = access.at.bits
    image = access.order.only({*fragment.registers.bits, *fragment.threads.bits}.__contains__)
    in_registers = leading(image.bits, fragment.registers.bits.__contains__)
    return image, bits if is_pow2(bits) and bits << in_registers >= 8 else max(ceil_pow2(bits), 8)


def _staged(
    builder: Builder, cursor: Cursor, access: Access, name: str, fill: Fill, image: Order, slot: int
) -> tuple[Cursor, Words]:
    """The codes, and their cursor, in a fragment whose threads hold consecutive vectors of the image."""
    fragment, bits, widest = cursor.fragment, access.at.bits, log2(8 * VECTOR_BYTES // slot)
    is_held = fragment.registers.bits.__contains__
    vector_bits = min(leading(image.bits, is_held), widest)
    builder.needs_every_warp = True
    codes = Words(builder.fresh(f"{name}_words"), slot, image.only(is_held), vector_bits)
    fill(codes)

    vector, rest = image.split(min(access.held(image)[1], max(widest, len(access.byte_bits))))
    threads, vectors = rest.split(len(fragment.threads.bases))
    target = Fragment(Order(vector.bits + vectors.bits, image.flipped), threads)
    words = convert(builder, name, codes, fragment.threads.keeping(image.bits.__contains__), target, image)
    if slot != bits:
        wide, words = words, Words(builder.fresh(f"{name}_packed"), bits, words.order, words.vector_bits)
        pack(builder, words, wide.extract)
    return cursor.moved(builder, target, builder.fresh(f"{name}_row"), builder.fresh(f"{name}_col")), words
