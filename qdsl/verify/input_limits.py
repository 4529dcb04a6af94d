"""What a kernel under test supports."""

from dataclasses import dataclass, replace

import numpy as np

from qdsl.emulator.arrays import Values
from qdsl.errors import QdslError
from qdsl.model.grids import round_up
from qdsl.model.numbers import DTYPES, Float
from qdsl.verify.cases import Setup, Verb
from qdsl.verify.textures import rounded

DTYPE_NAMES = tuple(type.name for type in DTYPES)


@dataclass(frozen=True)
class Limits:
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
        if self.magnitudes and not 0 <= self.magnitudes[0] < self.magnitudes[1]:
            raise QdslError(f"magnitudes must be a least and a larger one, and are {self.magnitudes}")

    def shaped(self, setup: Setup) -> Setup:
        if not self.multiple:
            return setup
        down, across = self.multiple
        return replace(setup, rows=round_up(setup.rows or 1, down), cols=round_up(setup.cols or 1, across))

    def confined(self, values: Values, type: Float) -> Values:
        """The nearest values that are supported."""
        if not self.finite and not self.magnitudes:
            return values
        low, high = self.magnitudes or (0, np.inf)
        sizes = np.clip(np.nan_to_num(np.abs(values), nan=1), low, high)
        return rounded(type, np.copysign(sizes, values))
