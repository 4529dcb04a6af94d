"""Values to codes and back. Values are float32, and codes are unsigned integers."""

from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from qdsl.emulator.arrays import Values, in_pieces, unsigned
from qdsl.emulator.rounding import locate, round_rank, truncates
from qdsl.model.numbers import I64, Exponent, Float, Integer, Mode, Number, Specials, Table

_EXPONENT_NAN = 255


@np.errstate(all="ignore")
def encode(type: Number, values: ArrayLike, mode: Mode = Mode.EVEN, noise: Values | None = None) -> Values:
    """The codes of the values. Stochastic rounding takes `noise` of their shape, from `draw_noise`."""
    if type == I64:
        whole = np.clip(np.nan_to_num(np.rint(np.asarray(values, np.float32))), -(2.0**62), 2.0**62)
        return np.asarray(whole.astype(np.int64).view(np.uint64))
    arrays = [np.asarray(values, np.float32), *([] if noise is None else [noise])]
    return in_pieces(partial(_encode, type, mode), unsigned(type.bits), *arrays)


def _encode(type: Number, mode: Mode, values: Values, noise: Values | None = None) -> Values:
    nan = np.isnan(values)
    numbers = np.where(nan, np.float32(0), values)
    if isinstance(type, Table):
        return _nearest_entry(type, numbers)
    negative = np.signbit(numbers)
    # Any magnitude beyond the range of every type will do for Inf.
    beyond = 2.0**32 if isinstance(type, Integer) else 2.0**128
    magnitudes = np.minimum(np.abs(numbers).astype(np.float64), beyond)
    rank = round_rank(locate(type, magnitudes), mode, negative, noise)
    match type:
        case Integer():
            return np.clip(rank * (1 - 2 * negative), type.lowest, type.largest) & (1 << type.bits) - 1
        case Exponent():
            return np.where(nan, _EXPONENT_NAN, np.minimum(rank, _EXPONENT_NAN - 1) * ~negative)
        case Float():
            top: Values | int = type.largest_code
            if not type.saturates:
                top = top + (np.isinf(numbers) | ~truncates(mode, negative))
            return np.where(nan, type.nan_code, _with_sign(type, np.minimum(rank, top), negative))


def _with_sign(type: Float, rank: Values, negative: Values) -> Values:
    if not type.signed:
        return rank * ~negative
    if type.specials is Specials.FNUZ:
        negative = negative & (rank > 0)
    return rank + negative * (type.magnitude_mask + 1)


def _nearest_entry(type: Table, values: Values) -> Values:
    order = np.argsort(type.values)
    ascending = np.array(type.values)[order]
    midpoints = ((ascending[:-1] + ascending[1:]) / 2).astype(np.float32)
    return order[np.searchsorted(midpoints, values, side="left")]


def decode(type: Number, codes: ArrayLike) -> Values:
    codes = np.asarray(codes)
    if type.bits < 32:
        return in_pieces(_every_value(type).take, np.float32, codes)
    if type == I64:
        return codes.astype(np.uint64).view(np.int64).astype(np.float32)
    words = codes.astype(np.uint32)
    return words.view(np.float32) if isinstance(type, Float) else words.view(np.int32).astype(np.float32)


def _every_value(type: Number) -> Values:
    """The value of each code of a type of up to 16 bits."""
    if isinstance(type, Table):  # not cached, since tables that differ in the sign of a zero compare equal
        return np.array(type.values, np.float32).take(np.arange(1 << type.bits), mode="clip")
    return _computed_values(type)


@lru_cache(maxsize=64)
def _computed_values(type: Float | Exponent | Integer) -> Values:
    codes = np.arange(1 << type.bits)
    match type:
        case Integer():
            values = np.where(codes > type.largest, codes - (1 << type.bits), codes)
        case Exponent():
            values = np.where(codes == _EXPONENT_NAN, np.nan, np.ldexp(1.0, codes - 127))
        case Float():
            values = _float_values(type, codes)
    return values.astype(np.float32)


def _float_values(type: Float, codes: Values) -> Values:
    rank = codes & type.magnitude_mask
    exponent, mantissa = np.divmod(rank, 1 << type.man)
    significand = mantissa + (exponent > 0) * 2.0**type.man
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - type.bias - type.man)
    magnitudes[rank > type.largest_code] = np.nan
    if type.specials is Specials.IEEE:
        magnitudes[rank == type.largest_code + 1] = np.inf
    if type.specials is Specials.FNUZ:
        magnitudes[codes == type.nan_code] = np.nan
    return np.where(codes > type.magnitude_mask, -magnitudes, magnitudes)
