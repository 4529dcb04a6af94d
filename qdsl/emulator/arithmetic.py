"""The operations on single values: IEEE float32, with one rounding each."""

from collections.abc import Callable
from functools import partial
from math import log

import numpy as np
from numpy.typing import ArrayLike

from qdsl.emulator.arrays import Values, in_pieces
from qdsl.model.graph import Op

# Of r^2 to r^6: a minimax fit of the relative error of exp(r) for |r| <= ln(2) / 2.
EXP_COEFFICIENTS = tuple(
    float(np.float32(c)) for c in (0.49999994, 0.16666521, 0.041668262, 0.00836867, 0.0013820911)
)

# Of f^0 to f^9: the same for log2(1 + f) / f, where 1 + f lies within a factor of sqrt(2) of 1.
_LOG2_COEFFICIENTS = (
    *(1.442695, -0.7213475, 0.48090374, -0.3606826, 0.2883056),
    *(-0.23979017, 0.20885016, -0.19328612, 0.1635261, -0.07997227),
)

_ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction


def maximum(a: Values, b: Values) -> Values:
    """The larger values, with -0 below +0, which NumPy's own maximum does not order."""
    return np.where((a == b) & (np.signbit(a) != np.signbit(b)), np.float32(0), np.maximum(a, b))


def minimum(a: Values, b: Values) -> Values:
    return -maximum(-a, -b)


def pow2_floor(values: Values) -> Values:
    half, exponent = np.frexp(np.abs(values))  # 0, Inf and NaN come back as they are
    return np.ldexp(np.floor(2 * half), exponent - 1)


def pow2_ceil(values: Values) -> Values:
    half, exponent = np.frexp(np.abs(values))
    return np.ldexp(np.ceil(2 * half), exponent - 1)


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Values:
    """a * b + c of finite float32, with one rounding.

    The product is exact in float64 but the sum is not, and rounding it twice could make a tie where there
    was none. So an inexact sum goes to its odd neighbour first, which is never a tie.
    """
    x, y, addend = (np.asarray(v, np.float32).astype(np.float64) for v in (a, b, c))
    product = x * y
    total = product + addend
    absorbed = total - product
    error = (product - (total - absorbed)) + (addend - absorbed)
    truncated = total.view(np.int64) - (error * total < 0)
    return (truncated | (error != 0)).view(np.float64).astype(np.float32)


def exp(values: Values) -> Values:
    t = np.clip(np.nan_to_num(values), -104, 89)
    n = fma(t, 1 / log(2), _ROUNDER) - np.float32(_ROUNDER)
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, t))  # t - n ln 2, with ln 2 in two parts
    p = np.full_like(r, EXP_COEFFICIENTS[-1])
    for coefficient in reversed((1, 1, *EXP_COEFFICIENTS[:-1])):
        p = fma(p, r, coefficient)
    power = n.astype(np.int32)
    one = np.float32(1)
    result = p * np.ldexp(one, power // 2) * np.ldexp(one, power - power // 2)
    return np.where(np.isnan(values), values, result)


def log2(values: Values) -> Values:
    ordinary = np.isfinite(values) & (values > 0)
    half, exponent = np.frexp(np.where(ordinary, values, np.float32(1)))
    is_low = half < np.float32(0.70710677)
    f = np.ldexp(half, is_low) - np.float32(1)
    p = np.full_like(f, _LOG2_COEFFICIENTS[-1])
    for coefficient in reversed(_LOG2_COEFFICIENTS[:-1]):
        p = fma(p, f, coefficient)
    return np.where(ordinary, fma(p, f, exponent - is_low), np.log2(values))


def _piecewise(function: Callable[..., Values]) -> Callable[..., Values]:
    return partial(in_pieces, function, np.float32)


OPERATIONS: dict[Op, Callable[..., Values]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.EQUAL: np.equal,
    Op.UNEQUAL: np.not_equal,
    Op.LESS: np.less,
    Op.AT_MOST: np.less_equal,
    Op.GREATER: np.greater,
    Op.AT_LEAST: np.greater_equal,
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
    Op.WHERE: np.where,
    Op.NEGATE: np.negative,
    Op.ABS: np.abs,
    Op.SQRT: np.sqrt,
    Op.EXP: _piecewise(exp),
    Op.LOG2: _piecewise(log2),
    Op.RINT: np.rint,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.MIN: _piecewise(minimum),
    Op.MAX: _piecewise(maximum),
    Op.POW2_FLOOR: _piecewise(pow2_floor),
    Op.POW2_CEIL: _piecewise(pow2_ceil),
}
