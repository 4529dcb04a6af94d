"""Where a kernel takes a shorter way than the language, it is held to the emulator on every 16-bit value."""

import itertools

import pytest
import torch

import qdsl
from tests.support.comparing import assert_same
from tests.support.sweeps import EVERY, EVERYWHERE, HOPPER, NVIDIA, assert_same_on, with_neighbours

MODES = "even", "away", "toward"


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("type", ["i8", "u4", "e4m3", "e2m1"])
def test_ties_are_moved_off_before_rounding_to_even(type, mode):
    assert_same(f"data: {type} round {mode} = x", with_neighbours(torch.float16))


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("x", [EVERY.view(torch.float16), with_neighbours(torch.float16)], ids=["f16", "f32"])
def test_a_cast_to_a_fields_own_type_is_its_rounding(x, backend):
    casts = " ".join(f"{mode}_cast: e2m1 = e2m1(x, {mode}) + 0" for mode in MODES)
    assert_same_on(backend, f"{casts} half: f16 round toward = x  data: i8 round away = x", x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("type", ["e2m1", "e3m2"])
def test_a_cast_that_is_not_stored_needs_no_code(type, mode):
    assert_same(f"data: f32 = {type}(x, {mode})", with_neighbours(torch.bfloat16))


TYPES = """
type e3m3 = float(exp = 3, man = 3)
type e2m2 = float(exp = 2, man = 2, bias = 0)
type e4m2 = float(exp = 4, man = 2, bias = 20)
type e1m1 = float(exp = 1, man = 1, bias = 0)
type e1m2 = float(exp = 1, man = 2, bias = 4)
type e1m6 = float(exp = 1, man = 6, bias = 1)
type e3m4 = float(exp = 3, man = 4)
type e3m1 = float(exp = 3, man = 1, bias = 6)
type e5m2n = float(exp = 5, man = 2)
type e2m5 = float(exp = 2, man = 5, bias = 0)
type shuffled = table(3, -1, 0.5, 0, -7)
"""


@pytest.mark.parametrize("backend", NVIDIA)
@pytest.mark.parametrize(
    ("types", "mode"),
    [
        ("i8 u8 i4 u4 i2 u2 i3 u3 i5 u6 i7 u7 nf4_level shuffled", ""),
        ("e2m1 e3m2 e2m3 e3m3 e2m2 e4m2 e1m1 e1m2 e1m6 e4m3fnuz", ""),
        ("e3m4 e3m1 e5m2n e2m5", ""),
        ("i8 u8 i4 u4 u2 i3 u5", "round zero"),
        ("e2m1 e3m2 e1m1 e1m6 e4m3 e5m2 e4m3fnuz", "round stochastic"),
    ],
)
def test_codes_that_are_made_a_word_at_a_time(types, mode, backend):
    """Every tie of these types is an f16, or for the smallest a bf16."""
    statements = " ".join(f"as_{type}: {type} {mode} = x" for type in types.split())
    x = torch.cat([with_neighbours(torch.float16), with_neighbours(torch.bfloat16)])
    assert_same_on(backend, f"{statements} data: u1 = 0 * x", x, TYPES)


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_a_directed_rounding_starts_from_the_nearest(backend):
    fields = itertools.product(("f16", "bf16", "e4m3", "e5m2"), ("up", "down", "zero"))
    statements = " ".join(f"{type}_{mode}: {type} round {mode} = x" for type, mode in fields)
    x = torch.cat([with_neighbours(torch.float16), with_neighbours(torch.bfloat16)])
    assert_same_on(backend, f"{statements} data: u1 = 0 * x", x)


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_a_zero_point_is_added_while_encoding(backend):
    """An odd one must not move a tie. Each row has another, and some are negative."""
    zeros = {"even": "6", "odd": "3", "negative": "-2", "given": "z", "constant": "(c + 1)"}
    fields = itertools.product(("u3", "u4", "u8"), zeros)
    statements = " ".join(f"{type}_{name}: {type} = rint(x) + {zeros[name]}" for type, name in fields)
    x = with_neighbours(torch.float16)
    z = torch.arange(len(x))[:, None] % 13 - 4.0
    assert_same_on(backend, f"z: i8 per row  c: u4 per row = 7  {statements} data: i4 = x + 0", x, z=z)


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_one_plus_exp_and_casts_in_groups(backend):
    x = torch.cat([with_neighbours(torch.float16), with_neighbours(torch.bfloat16)])
    casts = " ".join(f"as_{type}: f32 = {type}(x)" for type in ("f16", "e4m3", "e5m2"))
    assert_same_on(backend, f"{casts} data: f32 = 1 + exp(x)", x)


@pytest.mark.parametrize("backend", NVIDIA)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_arithmetic_and_extremes_of_16_bit_floats_in_pairs(dtype, backend):
    """Each value meets itself, its opposite, its neighbour and others that are drawn."""
    random = torch.Generator().manual_seed(0)
    drawn = torch.randint(-(1 << 15), 1 << 15, (256 * (64 if backend == "gpu" else 2), 256), generator=random)
    other = torch.cat([EVERY, EVERY ^ -(1 << 15), EVERY + 1, drawn.short()]).view(dtype)
    statements = """
      input other
      total: dtype = x + other
      difference: dtype = x - other
      data: f32 = dtype(dtype(x * 1.001) * other)
      size: f32 per 1x8 = amax(total)
      top: f32 per 1x8 = highest(difference)
      bottom: f32 per 1x8 = lowest(other)
    """
    assert_same_on(backend, statements, EVERY.view(dtype).repeat(len(other) // 256, 1), other=other)


@pytest.mark.parametrize("backend", NVIDIA)
def test_extremes_in_pairs_tell_the_zeros_apart(backend):
    signs = torch.arange(256)[:, None] >> torch.arange(8) & 1
    x = (0.0 * (1 - 2 * signs)).bfloat16().repeat(1, 4)
    assert_same_on(backend, "data: f32 per 1x8 = highest(x)  bottom: f32 per 1x8 = lowest(x)", x)


@pytest.mark.parametrize("type", ["u1", "u3", "u8", "u16"])
def test_a_whole_number_is_clamped_by_saturating(type):
    assert_same(
        f"data: {type} = rint(x) + 3", torch.cat([EVERY.view(torch.float16).float(), EVERY + 32765.0])
    )


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("element", ["u4", "i4"])
@pytest.mark.parametrize(("scale", "dtype"), [("f16", "bfloat16"), ("bf16", "bfloat16"), ("f16", "float16")])
def test_integers_that_are_scaled_in_pairs_equal_the_decoded_weights(scale, dtype, element, backend):
    """Each row has every code, and a scale and a zero point of its own."""
    statements = f"s: {scale} per row  z: u4 per row  data: {element} = x  decode = (data - (z + 1)) * s"
    format, dtype = qdsl.parse(f"format f {{ {statements} }}"), getattr(torch, dtype)
    scales = EVERY.view(torch.float16 if scale == "f16" else torch.bfloat16).flatten()
    scales = scales[scales.abs() < 2048][:: 1 if backend == "gpu" else 61, None]
    codes = (torch.arange(16.0) - 8 * (element == "i4")).expand(len(scales), 16)
    w = format.quantize(codes, s=scales, z=torch.arange(len(scales))[:, None].float() % 16)
    device = "cuda" if backend == "gpu" else "cpu"
    found = qdsl.matmul(torch.eye(16, dtype=dtype, device=device), w.to(device), backend=backend)
    assert torch.equal(found.cpu(), w.dequantize(dtype).T)


@pytest.mark.parametrize("backend", ["sim:sm_90", "sim:sm_90+general"])
@pytest.mark.parametrize("cols", [96, 70])
def test_a_pick_that_counts_along_its_block_is_an_address(cols, backend):
    """A block that is cut short clamps its index. The last two do not count evenly."""
    statements = """
      data: f32 = pick(x, 5 + pos(8), 1x32)
      coarse: f32 per 1x4 = pick(x, 20 + lowest(pos(32)) / 4, 1x32)
      one: f32 per 1x32 = pick(x, 99, 1x32)
      clamped: f32 = pick(x, 28 + pos(8), 1x32)
      backwards: f32 = pick(x, 7 - pos(8), 1x32)
    """
    assert_same(statements, torch.arange(3.0 * cols).view(3, cols), backend=backend)
