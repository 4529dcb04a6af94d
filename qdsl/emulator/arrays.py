"""The shapes and widths of the arrays that hold grids."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Values = NDArray[Any]

_PIECE = 1 << 14


def unsigned(bits: int) -> np.dtype[Any]:
    """The narrowest unsigned integer that holds so many bits."""
    return np.min_scalar_type((1 << bits) - 1)


def resize(values: Values, shape: tuple[int, ...], fill: float = 0) -> Values:
    """Crops each axis at its end, or extends it with `fill`."""
    kept = values[tuple(map(slice, shape))]
    if kept.shape == shape:
        return kept
    resized = np.full(shape, fill, values.dtype)
    resized[tuple(map(slice, kept.shape))] = kept
    return resized


def in_pieces(function: Callable[..., Values], dtype: DTypeLike, *arrays: Values) -> Values:
    """An elementwise function of arrays of one shape, a piece at a time so that temporaries stay in cache."""
    flat = [array.reshape(-1) for array in arrays]
    result = np.empty(flat[0].size, dtype)
    for start in range(0, result.size, _PIECE):
        piece = slice(start, start + _PIECE)
        result[piece] = function(*(array[piece] for array in flat))
    return result.reshape(arrays[0].shape)
