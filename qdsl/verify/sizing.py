"""Keeps the cases of any legal format within memory and time."""

from dataclasses import replace
from functools import lru_cache
from math import prod

from qdsl.lang import Definition
from qdsl.model.calls import Stacking
from qdsl.model.grids import ceil_div
from qdsl.verify.cases import Setup, Verb, fitted, footprint
from qdsl.verify.evidence import Inconclusive
from qdsl.verify.footprints import Footprint
from qdsl.verify.input_limits import Limits

# In elements of one matrix.
_MOST_STACKED = 1 << 15
MOST_REPEATED = 1 << 18  # a larger setup gets one input
_MOST_ASKED = 1 << 22  # by --multiple, beyond which the bound on a case grows with it

# Of a format's smallest input: beyond the first it gets fewer and smaller cases, and beyond the second none.
ORDINARY, _MOST_SMALLEST = Footprint(1 << 17, 1 << 20), Footprint(1 << 22, 1 << 26)
# Of a case, for an ordinary format and for another. They allow about a gigabyte and a few seconds.
_MOST_DRAWN, _MOST_DRAWN_OTHERWISE = Footprint(1 << 24, 1 << 27), Footprint(1 << 21, 1 << 25)


@lru_cache(maxsize=16)
def least_footprint(definition: Definition) -> Footprint:
    """The footprint of the smallest input. Raises `Inconclusive` if even that is too large to run."""
    setups = (fitted(definition, Setup(1, 1, verb, "f32")) for verb in (Verb.QUANTIZE, Verb.DEQUANTIZE))
    least = Footprint(*map(max, *(footprint(definition, setup) for setup in setups)))
    if not least.within(_MOST_SMALLEST):
        raise Inconclusive(f"it is too large to run: {least.excess(_MOST_SMALLEST)}")
    return least


def sized(definition: Definition, setup: Setup, limits: Limits) -> Setup:
    """The setup, fitted to the format, and made smaller or plainer while padding makes it huge."""
    rows, cols = setup.rows, setup.cols
    found = fitted(definition, limits.shaped(setup))
    size = found.rows * found.cols
    if size > _MOST_STACKED:
        found = replace(found, stacking=Stacking.SINGLE)
    fits = footprint(definition, found).within(_bound(definition, limits))
    if (size > max(MOST_REPEATED, 4 * rows * cols) or not fits) and max(rows, cols) > 1:
        half = replace(setup, rows=rows // 2) if rows > cols else replace(setup, cols=cols // 2)
        return sized(definition, half, limits)
    if fits:
        return found
    if setup == (plain := plainest(replace(setup, rows=1, cols=1))):
        raise Inconclusive(f"it is too large to run on multiples of {limits.multiple}")
    return sized(definition, plain, limits)


def plainest(setup: Setup) -> Setup:
    """The setup as one contiguous matrix in one direction. A dual and a stack each multiply the padding."""
    verb = Verb.QUANTIZE if setup.verb is Verb.DUAL else setup.verb
    return Setup(setup.rows, setup.cols, verb, setup.dtype)


def _bound(definition: Definition, limits: Limits) -> Footprint:
    """The most that a case may take. A user who asks for large shapes gets them."""
    least = least_footprint(definition)
    if least.within(ORDINARY):
        return _MOST_DRAWN.times(ceil_div(prod(limits.multiple or ()), _MOST_ASKED))
    return _MOST_DRAWN if limits.multiple else Footprint(*map(max, _MOST_DRAWN_OTHERWISE, least))
