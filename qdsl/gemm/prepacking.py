"""Prepacking: the same weights in the layouts that the generated GEMM reads fastest."""

from functools import lru_cache

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.codegen.targets import TARGETS, Target
from qdsl.dispatch.backends import find_backend
from qdsl.errors import QdslError
from qdsl.gemm import scalings
from qdsl.gemm.operands import PER_ROW, row_major_factors
from qdsl.model.numbers import BF16, TYPES
from qdsl.transforms import prepacking


def prepack(w: Quantized, *, backend: str | None = None) -> Quantized:
    """The same values, in a format that is derived from theirs and that `matmul` reads fastest.

    `repack(w.format)` leads back. Weights that are best as they are come back themselves.
    """
    if not isinstance(w, Quantized):
        raise QdslError(f"prepack takes a Quantized, and not a {type(w).__name__}")
    chosen = find_backend(backend, w.device)
    on_gpu = chosen.on_gpu and w.device.type != "meta"
    target = chosen.simulated or (chosen.gpu(w.device).target if on_gpu else TARGETS["sm_90"])
    if w.offsets is not None or w.counts is not None or len(w.shape) < 2:
        return w
    if len(w.shape) == 2 and _suits_torch(w.format, target):
        return w
    format = prepacked(w.format, target)
    return w if format == w.format else w.repack(format, backend=backend)


@lru_cache(maxsize=256)
def prepacked(format: Format, target: Target) -> Format:
    return Format(prepacking.prepacked(format.definition, target))


@lru_cache(maxsize=256)
def _suits_torch(format: Format, target: Target) -> bool:
    """Whether torch's 8-bit or 4-bit kernels take such weights, which they do only row by row."""
    found = row_major_factors(format.definition.recipe(BF16))
    if not found:
        return False
    element, scale = found
    if element == TYPES["i8"]:
        return not target.warpgroups and PER_ROW.holds(scale)
    return element in target.native and any(
        s.takes_weights(target, element, scale) for s in scalings.SCALINGS
    )
