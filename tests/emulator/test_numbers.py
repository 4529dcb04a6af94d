import numpy as np
import pytest

from qdsl.emulator import decode, encode
from qdsl.model.numbers import TYPES, Float, Integer, Mode, Specials, Table
from tests.support.dtypes import ML_DTYPES
from tests.support.emulation import assert_same_bits

gfloat = pytest.importorskip("gfloat")
formats = pytest.importorskip("gfloat.formats")

GFLOAT_MODES = {
    Mode.EVEN: gfloat.RoundMode.TiesToEven,
    Mode.AWAY: gfloat.RoundMode.TiesToAway,
    Mode.ZERO: gfloat.RoundMode.TowardZero,
    Mode.DOWN: gfloat.RoundMode.TowardNegative,
    Mode.UP: gfloat.RoundMode.TowardPositive,
}
FLOATS = [
    *(type for type in TYPES.values() if isinstance(type, Float) and type.bits <= 16),
    Float("ue5m3", 5, 3, 15, Specials.FN, signed=False),
    Float("e1m1", 1, 1, 0),
    Float("e3m0", 3, 0, 3),
    Float("e3m4", 3, 4, 3, Specials.IEEE),
    Float("e5m6", 5, 6, 20, Specials.FN),
]
INTEGERS = [type for type in TYPES.values() if isinstance(type, Integer)]
E8M0 = TYPES["e8m0"]


def described(type):
    ieee = type.specials is Specials.IEEE
    return gfloat.FormatInfo(
        type.name,
        type.bits,
        type.man + 1,
        bias=type.bias,
        is_signed=type.signed,
        domain=gfloat.Domain.Extended if ieee else gfloat.Domain.Finite,
        has_nz=type.signed and type.specials is not Specials.FNUZ,
        num_high_nans=2**type.man - 1 if ieee else int(type.specials is Specials.FN),
        has_subnormals=True,
        is_twos_complement=False,
    )


@np.errstate(over="ignore")
def probes(ladder):
    """Each value and midpoint of an ascending ladder, and the float32 on both sides of each."""
    ladder = np.asarray(ladder, np.float64)
    points = np.concatenate([ladder, (ladder[1:] + ladder[:-1]) / 2]).astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return points[np.isfinite(points)]


def float_probes(type):
    values = gfloat.decode_ndarray(described(type), np.arange(type.largest_code + 1))
    magnitudes = np.abs(probes([*values, 2 * values[-1] - values[-2], 4 * values[-1]]))
    return np.concatenate([magnitudes, -magnitudes]) if type.signed else magnitudes


@np.errstate(all="ignore")
def rounded_by_gfloat(info, values, mode, saturates=True):
    wide = values.astype(np.float64)
    if mode is Mode.TOWARD:  # only a tie is within one float64 of a midpoint
        wide, mode = np.nextafter(wide, np.copysign(0, wide)), Mode.AWAY
    return gfloat.round_ndarray(info, wide, GFLOAT_MODES[mode], sat=saturates)


@pytest.mark.parametrize("name", ML_DTYPES)
@np.errstate(invalid="ignore")
def test_every_code_decodes_as_in_ml_dtypes(name):
    type = TYPES[name]
    codes = np.arange(2**type.bits).astype(np.uint8 if type.bits <= 8 else np.uint16)
    assert_same_bits(decode(type, codes), codes.view(ML_DTYPES[name]).astype(np.float32))


@pytest.mark.parametrize("name", sorted(ML_DTYPES.keys() - {"e8m0"}))
@np.errstate(over="ignore")
def test_codes_equal_those_of_ml_dtypes(name):
    type = TYPES[name]
    values = float_probes(type)
    in_range = np.clip(values, -type.largest, type.largest) if type.saturates else values
    codes = encode(type, values)
    np.testing.assert_array_equal(codes, in_range.astype(ML_DTYPES[name]).view(codes.dtype))


@pytest.mark.parametrize("type", FLOATS, ids=str)
def test_every_code_decodes_as_in_gfloat(type):
    codes = np.arange(2**type.bits)
    assert_same_bits(decode(type, codes), gfloat.decode_ndarray(described(type), codes))


@pytest.mark.parametrize("mode", [*GFLOAT_MODES, Mode.TOWARD])
@pytest.mark.parametrize("type", FLOATS, ids=str)
def test_floats_round_as_in_gfloat(type, mode):
    values = float_probes(type)
    expected = rounded_by_gfloat(described(type), values, mode, type.saturates)
    assert_same_bits(decode(type, encode(type, values, mode)), expected)


@pytest.mark.parametrize("mode", [*GFLOAT_MODES, Mode.TOWARD])
def test_e8m0_rounds_as_in_gfloat(mode):
    values = probes(2.0 ** np.arange(-127, 129))
    values = values[values >= 2.0**-127]
    expected = rounded_by_gfloat(formats.format_info_ocp_e8m0, values, mode)
    assert_same_bits(decode(E8M0, encode(E8M0, values, mode)), expected)


@pytest.mark.parametrize("mode", [*GFLOAT_MODES, Mode.TOWARD])
@pytest.mark.parametrize("type", INTEGERS, ids=str)
def test_integers_round_and_saturate(type, mode):
    ends = [np.arange(end - 40, end + 40) for end in (type.lowest, 0, type.largest)]
    values = probes(np.unique(np.concatenate(ends)))
    wide = values.astype(np.float64)
    whole = {
        Mode.EVEN: np.rint(wide),
        Mode.AWAY: np.sign(wide) * np.floor(np.abs(wide) + 0.5),
        Mode.TOWARD: np.sign(wide) * np.ceil(np.abs(wide) - 0.5),
        Mode.ZERO: np.trunc(wide),
        Mode.DOWN: np.floor(wide),
        Mode.UP: np.ceil(wide),
    }[mode]
    expected = np.clip(whole, type.lowest, type.largest).astype(np.int64)
    codes = encode(type, values, mode)
    np.testing.assert_array_equal(codes, expected % 2**type.bits)
    assert_same_bits(decode(type, codes), expected)


@pytest.mark.parametrize("mode", Mode)
def test_float32_is_stored_as_it_is(mode):
    words = np.random.default_rng(0).integers(2**32, size=20000, dtype=np.uint32)
    words[:6] = 0, 1, 0x80000000, 0x7F7FFFFF, 0x7F800000, 0xFF800000
    values = words.view(np.float32)
    codes = encode(TYPES["f32"], values, mode, np.zeros_like(words))
    np.testing.assert_array_equal(codes, np.where(np.isnan(values), 0x7FFFFFFF, words))


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("f16", [0x7FFF, 0x7FFF, 0x7C00, 0xFC00, 0x8000]),
        ("bf16", [0x7FFF, 0x7FFF, 0x7F80, 0xFF80, 0x8000]),
        ("e4m3", [0x7F, 0x7F, 0x7E, 0xFE, 0x80]),
        ("e5m2", [0x7F, 0x7F, 0x7B, 0xFB, 0x80]),
        ("e4m3fnuz", [0x80, 0x80, 0x7F, 0xFF, 0]),
        ("e2m1", [0, 0, 7, 15, 8]),
        ("e8m0", [255, 255, 254, 0, 0]),
        ("i4", [0, 0, 7, 8, 0]),
        ("u4", [0, 0, 15, 0, 0]),
        ("i32", [0, 0, 2**31 - 1, 2**31, 0]),
    ],
)
def test_nan_inf_and_negative_zero(name, codes, mode):
    values = [np.nan, -np.nan, np.inf, -np.inf, -0.0]
    assert encode(TYPES[name], values, mode, np.zeros(5, np.uint32)).tolist() == codes


def test_an_unsigned_float_stores_negative_values_as_code_0():
    unsigned = Float("ue5m3", 5, 3, 15, Specials.FN, signed=False)
    assert encode(unsigned, [-1, -np.inf, -0.0, -np.nan], Mode.DOWN).tolist() == [0, 0, 0, 255]


def test_a_table_takes_the_nearest_value_and_the_lower_at_a_midpoint():
    table = Table("t", (4.0, -2.0, 1.0, 0.5, 9.0))
    above = np.nextafter(np.float32(2.5), np.float32(3))
    assert encode(table, [2.5, above, -0.75, -np.inf, np.inf, np.nan]).tolist() == [2, 0, 1, 1, 4, 3]
    assert decode(table, range(8)).tolist() == [4, -2, 1, 0.5, 9, 9, 9, 9]
