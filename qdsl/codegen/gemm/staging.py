"""A stage's part of a grid in shared memory: how it is laid out, copied there and read back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import gcd

from qdsl.codegen import ir
from qdsl.codegen.buffers import MATRICES, MATRIX
from qdsl.codegen.builder import Builder
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.heuristics import COPIES_IN_FLIGHT
from qdsl.codegen.index import Index, index, lesser, symbol, total, weigh
from qdsl.codegen.layout import LOOP, THREAD, Bit, Fragment, LinearLayout, Order, leading, log2
from qdsl.codegen.shared import BANK_BYTES, Parts
from qdsl.codegen.targets import Target
from qdsl.codegen.text import Text, address, call, subscript
from qdsl.codegen.tiled import loads
from qdsl.codegen.tiled.access import Access
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.values import Entries, Words, pack
from qdsl.model.calls import SCRATCH, VECTOR_BYTES
from qdsl.model.grids import AXES, COLS, ROWS, round_up

DEPTH = 128  # the columns of a stage
STAGE = "stage"  # the pointer to its weights
TURN = symbol("turn")  # of a loop of the producer's


@dataclass(frozen=True)
class Staged:
    """Codes in a stage. A bit of the tile that has no stride does not change them."""

    at: int  # in bytes
    bits: int  # of a code
    order: Order  # fastest first
    strides: dict[Bit, int]  # in bits
    vector_bits: int  # the leading bits, which the producer moves together
    swizzle: dict[Bit, Bit] = field(default_factory=dict)  # each key also flips its value's bit of an address

    @classmethod
    def dense(cls, at: int, bits: int, order: Order, vector_bits: int) -> "Staged":
        return cls(at, bits, order, {bit: bits << k for k, bit in enumerate(order.bits)}, vector_bits)

    @classmethod
    def spread(
        cls, at: int, bits: int, vector: Order, others: Iterable[Bit], readers: Order, writers: Sequence[Bit]
    ) -> "Staged":
        """A layout in which neither the lanes that read at once, nor those that write, share a bank."""
        step, others = bits << len(vector.bits), list(others)
        count = _bank_bits(step)
        ranked = [bit for bit in dict.fromkeys([*readers.bits, *writers, *others]) if bit in others]
        banks, together = ranked[:count], [bit for bit in writers[:count] if bit in others]
        spare = [step << k for k, bit in enumerate(banks) if bit not in together]
        # These come last, where their padding is not repeated.
        padded = dict(zip((bit for bit in together if bit not in banks), spare, strict=False))
        order = Order([*vector.bits, *(bit for bit in ranked if bit not in padded), *padded], vector.flipped)
        strides, extent = {}, bits
        for bit in order.bits:
            strides[bit] = round_up(extent, 8 * BANK_BYTES) + padded[bit] if bit in padded else extent
            extent += strides[bit]
        return cls(at, bits, order, strides, len(vector.bits))

    @classmethod
    def swizzled(cls, at: int, bits: int, order: Order, vector_bits: int, readers: Order) -> "Staged":
        """Global memory's order, in which the lanes that read at once share no bank.

        Padding would do that too, but lanes' copies of one line take a request each unless they stay in one.
        """
        banks, rest = order.split(vector_bits)[1].split(_bank_bits(bits << vector_bits))
        spare = (bit for bit in banks.bits if bit not in readers.bits)
        swizzle = dict(zip((bit for bit in readers.bits if bit in rest.bits), spare, strict=False))
        return replace(cls.dense(at, bits, order, vector_bits), swizzle=swizzle)

    @classmethod
    def boxed(cls, at: int, bits: int, order: Order) -> "Staged":
        """The TMA's layout, in which the number of each 128 bytes is XORed into that of a row's vector."""
        vector, line = log2(8 * VECTOR_BYTES // bits), log2(8 * BANK_BYTES // bits)
        across = [bit for bit in order.bits[vector:] if bit.axis == COLS]
        swizzle = dict(zip(order.bits[line:], across, strict=False))
        return replace(
            cls.dense(round_up(at, BANK_BYTES << len(across)), bits, order, vector), swizzle=swizzle
        )

    @property
    def end(self) -> int:
        """Where the next grid may begin. A shifted load reads a few words too many."""
        slack = 32 if 32 % self.bits else 0
        return round_up(self.at + (self.bits + sum(self.strides.values()) + 7) // 8 + slack, BANK_BYTES)

    def offset(self, parts: Parts, keep: Callable[[Bit], bool] = lambda _: True) -> Index:
        """The bits that entries of other layouts add to an address, counting only some bits of the tile."""
        return total(
            weigh(
                part.unflipped(n, self.order.flipped), [self.strides.get(b, 0) * keep(b) for b in part.bits]
            )
            for part, n in parts
        )

    def byte(self, parts: Parts, vector: Order, start: Index | int = 0) -> Index:
        """The first byte of a vector, where other parts have given `start` and hold the swizzle's keys.

        Only the bits that are swizzled go through XOR, so that the rest can be an instruction's own offset.
        """
        flipped = set(self.swizzle.values())
        flips = replace(self, strides={key: self.strides[bit] for key, bit in self.swizzle.items()})
        for term in (self.offset(parts, flipped.__contains__) // 8, flips.offset(parts) // 8):
            start = term if start == 0 else start if term == 0 else index(start) ^ term
        return self.offset(parts, lambda bit: bit not in flipped and bit not in vector.bits) // 8 + start

    def address(self, parts: Parts) -> str:
        """The address of one of the producer's vectors."""
        return address(STAGE, self.byte(parts, self.order.split(self.vector_bits)[0]) + self.at)


def _bank_bits(step: int) -> int:
    """The bits that number the vectors of so many bits in one line of the banks, if it has whole words."""
    return log2(8 * BANK_BYTES // step) if step in (32, 64, 128) else 0


def vector_of(access: Access, tile: Order) -> Order | None:
    """The codes that one copy brings in, or None if no whole bytes lie inside the tile."""
    most = min(access.whole, log2(8 * VECTOR_BYTES // gcd(access.at.bits, 8 * VECTOR_BYTES)))
    count = leading(access.order.bits[:most], tile.bits.__contains__)
    return access.order.split(count)[0] if access.piece(count) else None


def is_one_run(access: Access, tile: Order) -> bool:
    """Whether a stage's codes are one run of whole vectors, which only the matrix's last rows cut short."""
    own = access.order.only(tile.bits.__contains__).bits
    whole = min(access.whole, len(own))
    last = [Bit(ROWS, level) for level in range(sum(bit.axis == ROWS for bit in tile.bits))]
    return (
        own == access.order.bits[: min(len(own), access.adjacent)]
        and list(own[whole:]) == last[len(last) + whole - len(own) :]
        and access.order.flipped.isdisjoint(own)
        and access.piece(whole) == VECTOR_BYTES
    )


def is_box(access: Access, tile: Order, target: Target) -> bool:
    """Whether the TMA can copy a stage's codes as a box: each row's lie together, at a steady stride."""
    at, own = access.at, access.order.only(tile.bits.__contains__)
    rows, cols = at.along(ROWS), own.only(lambda bit: bit.axis == COLS)
    return (
        target.warpgroups
        and len(rows) == 1
        and at.digits[0] == rows[0]
        and at.grid.block.rows == 1
        and at.bits * cols.size in (256, 512, 1024)
        and cols.bits == access.order.bits[: min(len(cols.bits), access.adjacent)]
        and access.alignment(len(cols.bits)) == 8 * VECTOR_BYTES
        and at.buffer.advance in (index(0), rows[0].size * rows[0].stride // 8 * MATRIX)
        and not (access.order.flipped or at.first or at.start != 0 or at.buffer.key == SCRATCH)
    )


def lay_out(at: int, access: Access, tile: Order, readers: Order, target: Target) -> Staged:
    """The place in a stage of a read's codes."""
    own, vector = access.order.only(tile.bits.__contains__), vector_of(access, tile)
    assert vector
    if is_one_run(access, tile):
        return Staged.dense(at, access.at.bits, own, len(own.bits))
    if is_box(access, tile, target):
        return Staged.boxed(at, access.at.bits, own)
    if _bank_bits(access.at.bits << len(vector.bits)):
        order = Order(own.bits, vector.flipped)
        return Staged.swizzled(at, access.at.bits, order, len(vector.bits), readers)
    others = own.bits[len(vector.bits) :]
    return Staged.spread(at, access.at.bits, vector, others, readers, others)


def run_of(builder: Builder, access: Access, staged: Staged, cursor: Cursor) -> ir.Statement:
    """The call of `copy` that fetches a stage's one run, if the field reaches those columns."""
    at, corner = access.at, Coordinates(cursor.corner, cursor.bounds)
    first = corner.cell(at.grid)
    nbytes = index(at.bits * staged.order.size // 8)
    if access.whole < len(staged.order.bits):
        height, unit = (
            cursor.tile.shape.rows // at.grid.block.rows,
            1 << len(staged.order.bits) - access.whole,
        )
        nbytes = lesser(unit, (at.extent[ROWS] - first[ROWS]) // (height // unit)) * (nbytes // unit)
    copy = call("copy", staged.at, address(builder.pointer(at.buffer), at.offset(first) // 8), nbytes)
    return ir.Each(1, ir.Evaluate(copy), corner.in_memory(at, [COLS]))


def box_of(access: Access, staged: Staged, cursor: Cursor, name: str) -> tuple[ir.Statement, list[Index]]:
    """The call of `copy` that fetches a stage's box, and the sizes of the map that has the name."""
    at, (rows,), height = access.at, access.at.along(ROWS), cursor.tile.shape.rows
    (row, col), is_stack = Coordinates(cursor.corner).cell(at.grid), at.buffer.advance != 0
    byte, nbytes = at.offset((index(0), col)) // 8, at.bits * staged.order.size // 8
    box = f"Gemm::Box{{{name}, u32({byte}), u32({row + rows.size * MATRIX * is_stack})}}"
    sizes = [
        rows.stride // 8,
        rows.size * (MATRICES if is_stack else 1),
        index(nbytes // height),
        index(height),
    ]
    return ir.Evaluate(call("copy", staged.at, box, nbytes)), sizes


def copy_by_lanes(builder: Builder, access: Access, staged: Staged, cursor: Cursor, name: str) -> bool:
    """Emits a warp's copy of a stage's codes, and returns whether it lands later."""
    vector, lane_bits = staged.order.bits[: staged.vector_bits], builder.target.lane_bits
    others = [bit for bit in access.order.bits if bit in staged.strides and bit not in vector]
    lanes, rest = Order(others).split(lane_bits)
    piece = access.piece(staged.vector_bits)
    is_async = piece >= 4 and builder.target.copies_in_background
    own, turns = rest.split(log2(COPIES_IN_FLIGHT if is_async else COPIES_IN_FLIGHT // 2))
    words = Words(name, staged.bits, Order(vector + own.bits, access.order.flipped), staged.vector_bits)
    idle = [f"{THREAD} < {lanes.size}"] * (len(lanes.bits) < lane_bits)
    with builder.inside(ir.For("u32", "turn", 0, [f"turn < {turns.size}", *idle], unroll=1)):
        down, across = (cursor.corner[axis] + turns.coordinate(axis, TURN) for axis in AXES)
        cursor = replace(cursor, corner=(down, across))
        cursor = cursor.moved(builder, Fragment(Order(words.order.bits), lanes), "row", "col")
        to = staged.address([(lanes, THREAD), (turns, TURN), (words.vectors, LOOP)])
        if is_async:
            inside = cursor.place(words.vectors).in_memory(access.at)
            start = address(builder.pointer(access.at.buffer), access.byte_offset(cursor, words))
            copy = call(f"Gemm::copy_later<{words.nbytes}, {piece}>", to, start)
            builder.emit(ir.Each(own.size, ir.Evaluate(copy), inside))
        else:
            loaded = loads.load(builder, cursor, replace(access, whole=staged.vector_bits), name)
            assert loaded
            store = ir.Store(
                ir.Space.SHARED, to, loaded.vector, words.nbytes, gcd(words.nbytes, VECTOR_BYTES)
            )
            builder.emit(ir.Each(own.size, store))
    return is_async


def write(
    builder: Builder, fragment: Fragment, turns: Order, staged: Staged, name: str, values: Entries
) -> Words:
    """Emits a warp's store of a word for each cell."""
    words = Words(
        builder.fresh(name), 32, staged.order.only(fragment.registers.bits.__contains__), staged.vector_bits
    )
    pack(builder, words, values)
    to = staged.address([(fragment.threads, THREAD), (turns, TURN), (words.vectors, LOOP)])
    copies = fragment.threads.keeping(staged.strides.__contains__).copies
    store = ir.Store(ir.Space.SHARED, to, words.vector, words.nbytes, words.nbytes)
    builder.emit(ir.Each(words.vectors.size, store, [f"({THREAD} & {copies}) == 0"] * bool(copies)))
    return words


@dataclass(frozen=True)
class Window(Words):
    """The words that hold a consumer's codes, among others'. `order` has a batch's own."""

    numbering: Order = field(default_factory=Order)  # of all the codes in the words
    counters: Parts = ()  # the loops over batches, whose counters are constants once they are unrolled
    own: str | None = None  # the bytes by which the lane's lie further into each word, times 0x1111

    def place(self, *parts: tuple[LinearLayout, Index]) -> Index:
        """The first bit of a code."""
        return self.numbering.find(*parts, *self.counters) * self.bits

    def slot(self, loop: LinearLayout, group_bits: int = 0) -> tuple[Text, str]:
        return Text(self.name), str(self.place((loop, LOOP)) // self.bits)

    def word(self, loop: LinearLayout) -> Text:
        """A code of 32 bits."""
        return subscript(self.name, self.slot(loop)[1])


class Reader:
    """A consumer's loads. What is the same in every stage goes to `constants`, for the kernel's start."""

    def __init__(self, builder: Builder, batch: Fragment, counters: Parts) -> None:
        self._builder, self._batch, self._counters = builder, batch, counters
        self.constants: list[ir.Statement] = []

    def count_words(self, staged: Staged) -> int:
        """How many words hold a lane's codes of a whole stage."""
        return staged.bits * self._numbering(staged, self._counters)[0].size // 32

    def load(self, staged: Staged, name: str, whole_stage: bool, by_bytes: bool = False) -> Window:
        """The codes of a stage, or of a batch. With `by_bytes`, the caller picks the lane's own bytes."""
        counted, stepped = (self._counters, ()) if whole_stage else ((), self._counters)
        numbering, vector_bits = self._numbering(staged, counted)
        vector, vectors = numbering.split(vector_bits)
        words, name = max(staged.bits * vector.size // 32, 1), self._builder.fresh(f"{name}_words")

        def offset(word: str, keep: Callable[[Bit], bool], unit: int, times: int = 1) -> Index:
            """What the thread and the loops add, in units of bits."""
            own = staged.offset([(self._batch.threads, THREAD)], keep) // unit * times
            return self.keep(f"{name}_{word}", own) + staged.offset(stepped, keep) // unit * times

        start = self.keep(f"{name}_at", staged.byte([(self._batch.threads, THREAD)], vector))
        source = address(STAGE, staged.byte([*stepped, (vectors, LOOP)], vector, start) + staged.at)
        target, is_regular = address(name, LOOP * words if vectors.bits else index(0)), 32 % staged.bits == 0
        in_bytes = [bit for bit in vector.bits if by_bytes and is_regular and staged.strides[bit] >= 8]
        shift = offset("shift", lambda bit: bit in vector.bits and bit not in in_bytes, 1)
        own = offset("own", in_bytes.__contains__, 8, 0x1111)
        self._builder.emit(ir.DefineArray("u32", name, (vectors.size * words,), zeroed=True))
        if is_regular or shift == 0:
            steps = (stride // 8 for bit, stride in staged.strides.items() if bit not in vector.bits)
            load = ir.Load(ir.Space.SHARED, target, source, 4 * words, gcd(VECTOR_BYTES, 4 * words, *steps))
            self._builder.emit(ir.Each(vectors.size, load))
            if shift != 0:
                size = vectors.size * words
                self._builder.emit(
                    ir.Each(size, ir.Assign(subscript(name, LOOP if size > 1 else 0), shift, ">>"))
                )
        else:
            shifted = call(f"Gemm::load_shifted<{words}>", target, source, shift)
            self._builder.emit(ir.Each(vectors.size, ir.Evaluate(shifted)))
        order = Order(bit for bit in numbering.bits if bit in self._batch.registers.bits)
        return Window(name, staged.bits, order, 0, numbering, counted, None if own == 0 else str(own))

    def keep(self, name: str, value: Index) -> Index:
        """A number that depends on the thread alone, as a register."""
        if value.constant is not None:
            return value
        name = self._builder.fresh(name)
        self.constants.append(ir.let("u32", name, call("Gemm::kept", value)))
        return symbol(name)

    def _numbering(self, staged: Staged, counted: Parts) -> tuple[Order, int]:
        """The codes that are loaded, and how many of the bits make a vector. A vector is whole words."""
        held = {*self._batch.registers.bits, *(bit for part, _ in counted for bit in part.bits)}
        bits, count = staged.order.bits, log2(32 // gcd(32, staged.bits))
        longest = bits[count : count + log2(VECTOR_BYTES // 4)]
        dense = (bit for k, bit in enumerate(bits) if staged.strides[bit] == staged.bits << k)
        count += leading(longest, (held.intersection(dense) - set(staged.swizzle.values())).__contains__)
        numbering = Order(
            [*bits[:count], *(bit for bit in bits[count:] if bit in held)], staged.order.flipped
        )
        return numbering, min(count, len(bits))
