"""Layouts and their conversion. Elements are numbered as integers here, and XORed by Python."""

from functools import reduce
from operator import xor
from random import Random

import numpy as np
import pytest

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder, Unit, UntiledError
from qdsl.codegen.conversion import convert
from qdsl.codegen.index import index
from qdsl.codegen.layout import LOOP, THREAD, Bit, Fragment, LinearLayout, Order
from qdsl.codegen.printer import print_unit
from qdsl.codegen.shared import SharedCodes, without_conflicts
from qdsl.codegen.targets import TARGETS
from qdsl.codegen.values import Words, define, pack
from qdsl.codegen.variant import classify
from qdsl.model.calls import Call
from qdsl.model.grids import COLS
from qdsl.model.jobs import Job
from qdsl.model.numbers import BF16
from tests.support.toys import launch, program, simulate

THREAD_BITS = 7


def element(number):
    return frozenset(Bit(COLS, level) for level in range(number.bit_length()) if number >> level & 1)


def layout(bases):
    return LinearLayout(tuple(map(element, bases)))


def order(bases, flipped=0):
    return Order((Bit(COLS, basis.bit_length() - 1) for basis in bases), element(flipped))


def entries(bases):
    return np.array(
        [reduce(xor, (b for k, b in enumerate(bases) if n >> k & 1), 0) for n in range(1 << len(bases))]
    )


def powers(*levels):
    return [1 << level for level in levels]


def mixed(bases, others, random):
    """The bases, with some of the others and of the earlier ones XORed in. Together they span the same."""
    return [
        reduce(xor, (b for b in [*others, *bases[:k]] if random.random() < 0.15), basis)
        for k, basis in enumerate(bases)
    ]


def new_builder(target):
    return Builder(Unit(TARGETS[target], classify(Job("toy", ()), Call(1, 1))))


def numbered(threads):
    """Entries whose value is the number of their element."""
    return lambda loop: layout(powers(*range(16))).find((threads, THREAD), (loop, LOOP))


def run(builder, outputs):
    """Each output's entries, as an array of threads by registers. An output is an order and its entries."""
    sizes = [registers.size for registers, _ in outputs]
    for start, (registers, at) in zip(np.cumsum([0, *sizes]), outputs, strict=False):
        place = f"out[{THREAD * sum(sizes) + int(start) + registers.within(registers)}]"
        builder.emit(ir.Each(registers.size, ir.Assign(place, at(registers))))
    body = builder.finish("", "", 1 << THREAD_BITS, index(1))
    statements = [ir.let("u32", "thread", "thread_index()"), *body.statements]
    kernel = ir.KernelFunction("toy", "", [("u32*", "out")], body.threads, None, statements)
    text, out = (
        print_unit(ir.TranslationUnit((), ["kernel.h"], (), {}, [kernel])),
        np.zeros((128, sum(sizes)), "u4"),
    )
    simulate(program(builder.target, text, launch("toy", "out", threads=body.threads)), out=out)
    return np.split(out, np.cumsum(sizes)[:-1], axis=1), text


def random_conversion(random, route, lane_bits):
    """The bases of the registers and the threads of two fragments, between which `route` suffices."""
    bits = random.sample(powers(*range(10)), 10)
    registers, threads = bits[:3], [0 if random.random() < 0.25 else bit for bit in bits[3:]]
    if route == "own":
        return registers, threads, registers[1:], [b ^ random.choice([0, *registers]) for b in threads]
    if route == "all":
        lanes = random.sample(threads[:lane_bits], lane_bits)
        wanted = [*registers[::-1], *filter(None, lanes[:1])]
        source = mixed(threads[:lane_bits], [], random) + threads[lane_bits:]
        return registers, source, wanted, mixed([0, *lanes[1:]], lanes[:1], random) + threads[lane_bits:]
    moved = random.sample([*registers, *threads], 10)
    wanted = list(filter(None, moved[THREAD_BITS:]))
    return registers, mixed(threads, registers, random), wanted, mixed(moved[:THREAD_BITS], wanted, random)


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
@pytest.mark.parametrize(
    ("route", "steps"), [("own", {"own_share"}), ("all", {"from_lane"}), ("shared", {"barrier"})]
)
def test_values_arrive_where_the_target_wants_them_by_the_cheapest_route(route, steps, target):
    random, builder, outputs, expected = Random(target), new_builder(target), [], []
    for _ in range(12):
        registers, threads, wanted, wanting = random_conversion(random, route, builder.target.lane_bits)
        value = define(builder, "v", order(registers), numbered(layout(threads)))
        value = define(builder, "v", order(registers, flipped=random.choice([0, *registers])), value.at)
        result = convert(builder, "v", value, layout(threads), Fragment(order(wanted), layout(wanting)))
        outputs.append((order(wanted), result.at))
        expected.append(entries(wanting)[:, None] ^ entries(wanted))
    found, text = run(builder, outputs)
    assert {step for step in ("own_share", "from_lane", "barrier") if step in text} == steps
    for number, pair in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_array_equal(*pair, err_msg=f"conversion {number} of\n{text}")


def filled(builder, registers, threads, vector_bits):
    """Words of 16-bit codes, each the number of its element."""
    words = Words("written", 16, order(registers), vector_bits)
    pack(builder, words, numbered(layout(threads)))
    return words


def test_packed_codes_are_transposed_between_layouts_with_xor_bases():
    builder, random = new_builder("sm_90"), Random(0)
    registers, threads = powers(0, 1, 5), mixed(powers(6, 7, 8, 9, 2, 3, 4), [32], random)
    wanted, wanting = powers(0, 1, 2), mixed(powers(*range(3, 10)), [], random)
    words, target = filled(builder, registers, threads, 2), Fragment(order(wanted), layout(wanting))
    result = convert(builder, "codes", words, layout(threads), target, order(powers(*range(10))))
    (found,), _ = run(builder, [(result.order, result.extract)])
    np.testing.assert_array_equal(found, entries(wanting)[:, None] ^ entries(wanted))


# Rows of 64 16-bit values, with the 128-byte swizzle of NVIDIA's tensor cores.
SWIZZLED = order(powers(*range(12))).swizzled({Bit(COLS, 6 + k): Bit(COLS, 3 + k) for k in range(3)})


def test_a_swizzle_is_a_layout():
    """The PTX manual puts chunk c of row r at 128 r + 16 (c xor r % 8)."""
    for row, chunk in np.ndindex(64, 8):
        assert 2 * SWIZZLED.number(element(64 * row + 8 * chunk)) == 128 * row + 16 * (chunk ^ row % 8)


def test_a_tensor_cores_operand_is_read_from_a_swizzled_tile():
    """For mma.sync, lane 4 g + t has two rows, here 2 g + (0, 1), and the columns 2 t + (0, 1, 8, 9)."""
    builder, operand = new_builder("sm_90"), TARGETS["sm_90"].operand(BF16)
    lanes, registers = (
        [1 << bit.level + 6 * (bit.axis != COLS) for bit in part.bits]
        for part in (operand.threads, operand.registers)
    )
    shared, writers = SharedCodes.declare(builder, "tile", SWIZZLED, 16), powers(*range(3, 10))
    shared.write(builder, filled(builder, powers(0, 1, 2, 10, 11), writers, 3), layout(writers), ())
    builder.emit(ir.Barrier())
    words = Words("operand", 16, order(registers), 1)
    shared.read(builder, words, layout([*lanes, *powers(10, 11)]), ())
    (found,), _ = run(builder, [(words.order, words.extract)])
    for warp, g, t in np.ndindex(4, 8, 4):
        cells = [(2 * g + row, 2 * t + col + k) for col in (0, 8) for row in (0, 1) for k in (0, 1)]
        assert list(found[32 * warp + 4 * g + t]) == [64 * (16 * warp + r) + c for r, c in cells]


def test_lanes_that_write_a_column_of_vectors_meet_different_banks():
    """Eight lanes write 16 bytes at once, here each to a row of 128."""
    writers, image = powers(6, 7, 8, 3, 4), order(powers(*range(9)))
    swizzled = without_conflicts(image, layout(writers), Words("w", 16, order(powers(0, 1, 2)), 3), 16)
    starts = [2 * swizzled.number(element(int(n))) for n in entries(writers[:3])]
    assert sorted(start % 128 for start in starts) == list(range(0, 128, 16))


def test_too_much_shared_memory_is_refused_before_anything_is_printed():
    builder = new_builder("sm_90")
    builder.shared("first", "float", 12, 1024)
    assert builder.finish("", "", 32, index(1)).shared_bytes == 48 << 10
    with builder.inside(ir.If(["thread < 32"])):
        builder.shared("second", "u8", 1)
    with pytest.raises(UntiledError, match="48 KiB"):
        builder.finish("", "", 32, index(1))
