"""Where a kernel multiplies by a reciprocal, it is held to a true division, also nearest the ties."""

import pytest
import torch

import qdsl
from tests.support.comparing import assert_same
from tests.support.sweeps import EVERY, EVERYWHERE, HOPPER, assert_same_on

SIGNIFICANDS = torch.arange(1024.0, 2048.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("type", ["f32", "e4m3"])
def test_a_corrected_reciprocal_is_the_quotient(type, dtype):
    """Each row's divisor is another: tame or not, and with all ones in its significand."""
    awkward = torch.tensor([0x3FFFFFFF, 0x3F800001, 0x21800000, 0x217FFFFF, 0x5D800000, 0x5D800001, 1, 0])
    drawn = torch.randint(0x30000000, 0x50000000, (8,), generator=torch.Generator().manual_seed(0))
    divisors = torch.cat([awkward, drawn]).int().view(torch.float32).repeat_interleave(len(EVERY))[:, None]
    assert_same(f"d: f32 per row  data: {type} = x * 1.5 / d", EVERY.view(dtype).repeat(16, 1), d=divisors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", HOPPER)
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


@pytest.mark.parametrize(
    "then", ["rint(bf16(x / d))", "e4m3(clamp(x / d, -224, 224))", "rint(bf16(x * 3 / d))"]
)
def test_a_tiny_quotient_may_be_inexact_before_it_is_flushed(then):
    divisors = torch.tensor([3.0, 1.1e18, 1.9999999]).repeat_interleave(len(EVERY))[:, None]
    assert_same(f"d: f32 per row  data: f32 = {then}", EVERY.view(torch.bfloat16).repeat(3, 1), d=divisors)


@pytest.mark.parametrize("then", ["x * 1.5 / d", "rint(bf16(bf16(x / bf16(d)) + z)) + 8"])
def test_an_integer_hides_the_sign_of_a_zero_quotient(then):
    divisors = torch.tensor([-3.0, -1.1e18, 1.9999999]).repeat_interleave(len(EVERY))[:, None]
    z = torch.arange(len(divisors))[:, None] % 3 - 1.0
    assert_same(
        f"d: f32 per row  z: i4 per row  data: u4 = {then}",
        EVERY.view(torch.bfloat16).repeat(3, 1),
        d=divisors,
        z=z,
    )


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_a_split_reciprocal_finds_the_side_of_every_number_of_nine_digits(backend):
    """The divisors are all those that bring a dividend within two units of such a number."""
    step = 7 if backend == "sim:sm_90" else 1
    x, near = SIGNIFICANDS[::step, None, None], torch.arange(128, 256, 0.5)[:, None]
    divisors = ((x / near).view(torch.int32) + torch.arange(-2, 2 + 1).int()).view(torch.float32).flatten(1)
    statements = "d: f32 per 1x4  data: u8 = x / d  cut: u8 round zero = x / d  wide: f32 = rint(bf16(x / d))"
    assert_same_on(backend, statements, x.flatten(1).half().repeat(1, 4 * divisors.shape[1]), d=divisors)


@pytest.mark.parametrize("backend", EVERYWHERE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_split_reciprocal_takes_any_divisor(dtype, backend):
    sizes = [
        2 - 2.0**-23,
        0,
        1e-45,
        3e-42,
        1e-25,
        2.0**-32,
        2.3e-10,
        1e15,
        1e37,
        3.4e38,
        torch.inf,
        torch.nan,
    ]
    divisors = torch.tensor(sizes + [-size for size in sizes[::3]]).repeat_interleave(len(EVERY))[:, None]
    x = EVERY.view(dtype).repeat(len(divisors) // len(EVERY), 1)
    assert_same_on(backend, "d: f32 per row  data: e5m2 = x / d  whole: i8 = x / d", x, d=divisors)


def test_no_short_dividend_comes_nearer_to_those_ties_than_the_error():
    """The products are exact in float64. The exception is a power of two over all ones."""
    x, near = SIGNIFICANDS[:, None, None], torch.arange(128, 256, 0.5)[:, None]
    divisors = ((x / near).view(torch.int32) + torch.arange(-2, 2 + 1).int()).view(torch.float32)
    ties = torch.stack([(near.double() + near.nextafter(torch.tensor(to))) / 2 for to in (0.0, torch.inf)])
    close = ((x - ties[:, None] * divisors).abs() / x < 13 * 2.0**-45).any(0)
    assert divisors[close].tolist() == [8 - 2.0**-21]


CASTS = {"": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def assert_divides_as_torch(backend, cast, x, divisors):
    """A quotient shows all of its digits to `rint` if it is large."""
    type = {dtype: name for name, dtype in CASTS.items()}[divisors.dtype]
    format = qdsl.parse(f"format f {{ d: {type} per row  data: f32 = rint({cast}(x / d))  decode = data }}")
    for d in divisors[:, None].split(1024):
        found = format.quantize(x.repeat(len(d), 1), d=d, backend=backend)["data"]
        expected = (x.float() / d.float()).to(CASTS[cast]).float().round()
        same = found.view(torch.int32) == expected.view(torch.int32)
        assert (same | found.isnan() & expected.isnan()).all()


@pytest.mark.parametrize(("cast", "divisor"), [("", 2.0**-24), ("f16", 2.0**-12)])
def test_short_operands_are_divided_exactly_with_every_pair_of_significands(cast, divisor):
    assert_divides_as_torch("sim:sm_90", cast, SIGNIFICANDS.half() * 4, (SIGNIFICANDS * divisor).half())


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize(
    ("cast", "x", "d"),
    [
        ("", "bf16", "bf16"),
        ("", "f16", "f16"),
        ("f16", "f16", "f16"),
        ("f16", "bf16", "f16"),
        ("bf16", "bf16", "bf16"),
    ],
)
def test_short_operands_are_divided_exactly_in_every_binade(cast, x, d, backend):
    """A GPU takes every pair."""
    every = EVERY.flatten().to("cuda" if backend == "gpu" else "cpu")
    divisors = every if backend == "gpu" else torch.cat([every[::8192], every[1::5999], every[32640:32642]])
    assert_divides_as_torch(backend, cast, every.view(CASTS[x]), divisors.view(CASTS[d]))
