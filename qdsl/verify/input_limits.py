"""The dtypes, shapes and values that a kernel under test supports."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from qdsl import emulator
from qdsl.emulator.arrays import Values
from qdsl.errors import QdslError
from qdsl.model.grids import round_up
from qdsl.model.numbers import DTYPES, Float
from qdsl.verify.cases import Setup, Verb
from qdsl.verify.textures import rounded

DTYPE_NAMES = tuple(type.name for type in DTYPES)


@dataclass(frozen=True)
class Limits:
    """The narrowing options of `qdsl fuzz`."""

    dtypes: tuple[str, ...] = DTYPE_NAMES
    multiple: tuple[int, int] | None = None  # of the rows and of the columns; then neither is 0
    finite: bool = False
    magnitudes: tuple[float, float] | None = None  # the least and the largest
    verbs: tuple[Verb, ...] = (Verb.QUANTIZE, Verb.DEQUANTIZE, Verb.DUAL, Verb.QUANTIZE)  # taken in turn

    def __post_init__(self) -> None:
        if not self.dtypes or not set(self.dtypes) <= set(DTYPE_NAMES):
            raise QdslError(f"the dtypes are {', '.join(DTYPE_NAMES)}, and not {', '.join(self.dtypes)}")
        if self.multiple and not all(0 < side <= 1 << 12 for side in self.multiple):
            raise QdslError(f"a shape's multiples must be from 1 to {1 << 12}, and are {self.multiple}")
        if missing := [name for name in self.dtypes if name not in _dtypes_with(self.magnitudes)]:
            raise QdslError(f"the magnitudes {self.magnitudes} hold no value of {' or '.join(missing)} but 0")

    @staticmethod
    def of(
        dtypes: Sequence[str] | None,
        multiple: tuple[int, int] | None,
        finite: bool,
        magnitudes: tuple[float, float] | None,
    ) -> "Limits":
        """A user's limits. Unless dtypes are named, they are those that have values of these magnitudes."""
        default = _dtypes_with(magnitudes) or DTYPE_NAMES
        return Limits(tuple(default if dtypes is None else dtypes), multiple, finite, magnitudes)

    def shaped(self, setup: Setup) -> Setup:
        """The setup with the nearest shape that is supported."""
        if not self.multiple:
            return setup
        down, across = self.multiple
        return replace(setup, rows=round_up(setup.rows or 1, down), cols=round_up(setup.cols or 1, across))

    def confined(self, values: Values, type: Float) -> Values:
        """The nearest values that are supported."""
        if not self.finite and not self.magnitudes:
            return values
        low, high = _ends(type, *self.magnitudes or (0, np.inf))
        sizes = np.clip(np.nan_to_num(np.abs(values), nan=1), low, high)
        return rounded(type, np.copysign(sizes, values))


def _dtypes_with(magnitudes: tuple[float, float] | None) -> tuple[str, ...]:
    """The dtypes that have a value other than 0 in this range."""
    low, high = magnitudes or (0, np.inf)
    if not 0 <= low < high:
        raise QdslError(f"magnitudes must be a least and a larger one, and are {magnitudes}")
    tops = {type.name: _ends(type, low, high)[1] for type in DTYPES}
    return tuple(name for name, top in tops.items() if top > 0 and top >= low)


@lru_cache(maxsize=64)
def _ends(type: Float, low: float, high: float) -> tuple[float, float]:
    """The ends of a range, rounded inward to finite values of the type."""
    nearest = emulator.encode(type, np.minimum([low, high], type.largest).astype(np.float32)).astype(np.int64)
    least, most = map(float, emulator.decode(type, nearest))
    codes = nearest + np.array([least < low, -(most > high)])
    least, most = map(float, emulator.decode(type, codes.clip(0, type.largest_code)))
    return least, most
