"""Where a kernel takes a shorter way than the language, it is held to the emulator on every 16-bit value."""

import pytest
import torch

import qdsl
from tests.support.comparing import assert_same
from tests.support.tensors import stored

EVERY = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).reshape(256, 256)
MODES = "even", "away", "toward"


def with_neighbours(dtype):
    """Every tie of a narrow type, and the float32 on either side of it."""
    bits = EVERY.view(dtype).float().view(torch.int32)
    return torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("type", ["f32", "e4m3"])
def test_a_corrected_reciprocal_is_the_quotient(type, dtype):
    """Each row's divisor is another: tame or not, and with all ones in its significand."""
    awkward = torch.tensor([0x3FFFFFFF, 0x3F800001, 0x21800000, 0x217FFFFF, 0x5D800000, 0x5D800001, 1, 0])
    drawn = torch.randint(0x30000000, 0x50000000, (8,), generator=torch.Generator().manual_seed(0))
    divisors = torch.cat([awkward, drawn]).int().view(torch.float32).repeat_interleave(len(EVERY))[:, None]
    assert_same(f"d: f32 per row  data: {type} = x / d", EVERY.view(dtype).repeat(16, 1), d=divisors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["sim:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_rough_reciprocal_serves_operands_of_few_digits(backend, dtype):
    """torch's division is IEEE's. A GPU takes every pair, and a large quotient shows all of its bits."""
    format = qdsl.parse("format f { d: f16  data: f32 = rint(x / d)  decode = data }")
    x = EVERY.view(dtype).flatten().to("cuda" if backend == "gpu" else "cpu")
    divisors = EVERY.view(torch.float16).flatten().to(x.device)
    if backend != "gpu":
        divisors = torch.cat([divisors[::1024], divisors[1::997]])
    for d in divisors.split(1024):
        q = format.quantize(x.repeat(len(d), 1), d=d[:, None].repeat(1, len(x)), backend=backend)
        expected = (x.float() / d[:, None].float()).round()
        same = q["data"].view(torch.int32) == expected.view(torch.int32)
        assert (same | q["data"].isnan() & expected.isnan()).all()


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("type", ["i8", "u4", "e4m3", "e2m1"])
def test_ties_are_moved_off_before_rounding_to_even(type, mode):
    assert_same(f"data: {type} round {mode} = x", with_neighbours(torch.float16))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("type", ["e2m1", "e3m2"])
def test_a_cast_that_is_not_stored_needs_no_code(type, mode):
    assert_same(f"data: f32 = {type}(x, {mode})", with_neighbours(torch.bfloat16))


NVIDIA = [
    "sim:sm_90",
    pytest.param("sim:sm_80", marks=pytest.mark.full),
    pytest.param("gpu", marks=pytest.mark.gpu),
]
TYPES = """
type e3m3 = float(exp = 3, man = 3)
type e2m2 = float(exp = 2, man = 2, bias = 0)
type e4m2 = float(exp = 4, man = 2, bias = 20)
type shuffled = table(3, -1, 0.5, 0, -7)
"""


def assert_same_on(backend, statements, x, **given):
    device = "cuda" if backend == "gpu" else "cpu"
    format = qdsl.parse(f"{TYPES} format f {{ {statements}  decode = data }}")
    found = format.quantize(x.to(device), backend=backend, **{n: v.to(device) for n, v in given.items()})
    assert stored(found.to("cpu")) == stored(format.quantize(x, **given))


@pytest.mark.parametrize("backend", NVIDIA)
def test_codes_that_are_made_a_word_at_a_time(backend):
    """Every tie of these types is an f16, or for the smallest a bf16."""
    types = [
        "i8",
        "u8",
        "i4",
        "u4",
        "i2",
        "u2",
        "e2m1",
        "e3m2",
        "e2m3",
        "e3m3",
        "e2m2",
        "e4m2",
        "e4m3fnuz",
        "nf4_level",
        "shuffled",
    ]
    statements = " ".join(f"as_{type}: {type} = x" for type in types)
    x = torch.cat([with_neighbours(torch.float16), with_neighbours(torch.bfloat16)])
    assert_same_on(backend, f"{statements} data: u1 = 0 * x", x)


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


@pytest.mark.parametrize("then", ["rint(bf16(x / d))", "e4m3(clamp(x / d, -224, 224))"])
def test_a_tiny_quotient_may_be_inexact_before_it_is_flushed(then):
    divisors = torch.tensor([3.0, 1.1e18, 1.9999999]).repeat_interleave(len(EVERY))[:, None]
    assert_same(f"d: f32 per row  data: f32 = {then}", EVERY.view(torch.bfloat16).repeat(3, 1), d=divisors)


@pytest.mark.parametrize("type", ["u1", "u3", "u8", "u16"])
def test_a_whole_number_is_clamped_by_saturating(type):
    assert_same(
        f"data: {type} = rint(x) + 3", torch.cat([EVERY.view(torch.float16).float(), EVERY + 32765.0])
    )


@pytest.mark.parametrize("backend", ["sim:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)])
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
