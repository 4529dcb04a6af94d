"""Quantizing layers' weights, with one tensor-wide scale for the layers that engines fuse."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import prod

import torch
from torch import Tensor

from qdsl.api.cutting import stack
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import damage
from qdsl.checkpoints.chunked import Shared, quantize_as, share_reductions, unshared
from qdsl.checkpoints.layers import Layer, fused
from qdsl.dispatch.tasks import Operands
from qdsl.model.grids import WHOLE
from qdsl.model.numbers import BF16

# With fewer bits and no finer scale, a small matrix would round to zero under its large neighbour's scale.
FEWEST_BITS_TO_SHARE = 4
IMPORTANCE = "importance"


def importance(format: Format, weight: Tensor, mean_squares: Tensor | None = None) -> Operands:
    """The input `importance`, if the format has one: the mean square of each column's inputs, or else 1."""
    if all(each.name != IMPORTANCE for each in format.definition.recipe(BF16).inputs):
        return {}
    values = weight.new_ones(weight.shape[-1], dtype=torch.float32) if mean_squares is None else mean_squares
    return {IMPORTANCE: values}


def with_equal_importance(format: Format, weight: Tensor) -> Shared | None:
    """What `quantize_layer` needs, if anything, for a weight that a calibration has no inputs of."""
    return unshared(format, given) if (given := importance(format, weight)) else None


def shared_scales(format: Format, matrices: Iterable[Tensor], given: Operands | None = None) -> Shared | None:
    """What gives matrices that engines fuse the same tensor-wide scale, if the format has one."""
    if not _shares_a_scale(format):
        return None
    parts = [matrix.detach() for matrix in matrices]
    return share_reductions(format, parts, given) if len(parts) > 1 and not parts[0].is_meta else None


def quantize_layer(
    format: Format,
    weight: Tensor,
    name: str | None,
    target: Format | None = None,
    shared: Shared | None = None,
) -> Quantized:
    """A matrix, or a stack of them, repacked to `target`. With a `name`, a ruined one is refused by it."""
    if weight.is_meta:
        return _on_meta(format, weight, target or format, shared)
    if weight.dim() == 3:
        return stack([quantize_layer(format, matrix, name, target, shared) for matrix in weight])
    if name is None:
        return quantize_as(format, weight.detach(), target or format, shared)
    tallies: list[list[float]] = []
    q = quantize_as(format, weight.detach(), target or format, shared, partial(damage.tally, tallies))
    damage.refuse_faults(format, name, tallies)
    return q


def quantize_layers(
    format: Format,
    layers: Iterable[Layer],
    weight_of: Callable[[Layer], Tensor],
    *,
    parts: Mapping[str, int] | None = None,
    checked: bool = True,
) -> Iterator[tuple[Layer, list[Quantized]]]:
    """Each layer in the format, one group of fused layers at a time.

    A stack whose key is in `parts` is cut into so many stacks of fewer rows, as a checkpoint has it.
    """
    for group in fused(layers):
        names = [layer.name if checked else None for layer in group]
        if not group[0].is_stack:
            yield from zip(group, ([q] for q in _together(format, map(weight_of, group), names)), strict=True)
        elif (count := (parts or {}).get(group[0].key, 1)) == 1:
            yield group[0], [quantize_layer(format, weight_of(group[0]), names[0])]
        else:
            experts = [_together(format, each.chunk(count), names * count) for each in weight_of(group[0])]
            yield group[0], [stack(part) for part in zip(*experts, strict=True)]


def _together(format: Format, matrices: Iterable[Tensor], names: Sequence[str | None]) -> list[Quantized]:
    shared = shared_scales(format, parts := list(matrices))
    return [
        quantize_layer(format, part, name, shared=shared) for part, name in zip(parts, names, strict=True)
    ]


def _on_meta(format: Format, weight: Tensor, target: Format, shared: Shared | None) -> Quantized:
    if weight.dim() == 3:
        return stack([_on_meta(format, weight[0], target, shared)] * len(weight))
    return quantize_as(format, weight.detach(), target, shared)


@lru_cache(maxsize=64)
def _shares_a_scale(format: Format) -> bool:
    codes = [field.codes for field in format.definition.recipe(BF16).fields]
    finer = [each for each in codes if each.grid.block != (WHOLE, WHOLE)]
    is_coarse = len(finer) == 1 and finer[0].type.bits < FEWEST_BITS_TO_SHARE * prod(finer[0].grid.block)
    return len(finer) < len(codes) and not is_coarse
