"""Layers that are quantized already: repacking them where the new format holds the same values."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import foreign
from qdsl.errors import QdslError


def repack_layer(format: Format, q: Quantized) -> Quantized | None:
    """A weight that is quantized already in another format, if that can hold the very same values."""
    if q.format == format:
        return q
    for each in chain([q], foreign.with_other_scales(q)):
        with suppress(QdslError):
            return each.repack(format)
    return None


def repack_parts(format: Format, parts: Iterable[Quantized]) -> list[Quantized]:
    """All the parts of a layer as `repack_layer` gives them, or else none."""
    repacked = [repack_layer(format, part) for part in parts]
    return [] if any(q is None for q in repacked) else [q for q in repacked if q is not None]


def history(repacked: int, twice: int) -> list[str]:
    """What `convert` says of the layers that were quantized already."""
    lines = {
        f"{repacked} layers were repacked, and have the same values as in the source": repacked,
        f"{twice} layers were quantized a second time, as the format cannot hold their values": twice,
    }
    return [line for line, count in lines.items() if count]
