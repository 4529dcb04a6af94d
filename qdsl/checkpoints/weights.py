"""Quantizing layers' weights: with one tensor-wide scale for fused layers, and refusing what is ruined."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from math import prod

import torch
from torch import Tensor
from torch.linalg import vector_norm

from qdsl.api.cutting import stack
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import foreign
from qdsl.checkpoints.chunked import Shared, quantize_as, quantize_weight, share_reductions, unshared
from qdsl.checkpoints.layers import Layer, fused, some
from qdsl.dispatch.tasks import Operands
from qdsl.errors import QdslError
from qdsl.model.grids import WHOLE
from qdsl.model.numbers import BF16
from qdsl.transforms import rotations

# Zeros have a relative error of 1. Ternary codes have 0.5 to 0.95, and keep 4% or more of the weights.
WORST_ERROR, FEWEST_SURVIVORS = 0.99, 0.01
# With fewer bits and no finer scale, a small matrix would round to zero under its large neighbour's scale.
FEWEST_BITS_TO_SHARE = 4
TALLIED_ELEMENTS = 1 << 16
IMPORTANCE = "importance"


class Ruined(QdslError):
    """A layer's weight came back from its format as no model could use it."""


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
    q = quantize_as(format, weight.detach(), target or format, shared, partial(_tally, tallies))
    _refuse_faults(format, name, tallies)
    return q


def require_usable(name: str, weight: Tensor, q: Quantized) -> None:
    """Refuses a matrix that was quantized elsewhere, if `quantize_layer` would have."""
    tallies: list[list[float]] = []
    _tally(tallies, weight, q)
    _refuse_faults(q.format, name, tallies)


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


def census(counts: Mapping[Format, int]) -> str:
    """What `convert` says of the number of layers in each format."""
    (first, count), *others = counts.items()
    return ", ".join([f"{count} layers in {first.name}", *(f"{n} in {each.name}" for each, n in others)])


def history(repacked: int, twice: int) -> list[str]:
    """What `convert` says of the layers that were quantized already."""
    lines = {
        f"{repacked} layers were repacked, and have the same values as in the source": repacked,
        f"{twice} layers were quantized a second time, as the format cannot hold their values": twice,
    }
    return [line for line, count in lines.items() if count]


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


def check_shapes(
    weights: Mapping[str, Tensor | Layer], attempt: Callable[[Tensor], object], heading: str
) -> None:
    """Runs `attempt` on the meta device, and refuses with the names of the layers on which it fails."""
    alike = defaultdict(list)
    for name, weight in weights.items():
        alike[weight.shape[-2:], weight.dtype].append(name)
    refused: dict[str, list[str]] = defaultdict(list)
    for (shape, dtype), names in alike.items():
        try:
            attempt(torch.empty(shape, dtype=dtype, device="meta"))
        except QdslError as error:
            refused[str(error)] += names
    if refused:
        lines = (f"  {some(names)}:\n    {reason}" for reason, names in refused.items())
        raise QdslError("\n".join([f"{heading}:", *lines]))


def check_formats(
    layers: Sequence[Layer], weights: Format, activations: Format | None, calibrated: bool = False
) -> None:
    """Refuses formats that do not fit the layers, or each other."""

    def attempt(weight: Tensor) -> None:
        quantize_weight(weights, weight, importance(weights, weight) if calibrated else {})

    heading = f"{weights.name} cannot hold the weights of these layers"
    check_shapes({layer.name: layer for layer in layers}, attempt, heading)
    check_activations(layers, weights, activations)


def check_activations(layers: Sequence[Layer], weights: Format | None, activations: Format | None) -> None:
    """Refuses a format for the layers' inputs, or the lack of one, that would not go with their weights."""
    named = {layer.name: layer for layer in layers}
    if activations:  # an input has the width of its layer's weight, so the weight stands in for it
        heading = f"{activations.name} cannot hold the inputs of these layers"
        check_shapes(named, partial(quantize_weight, activations), heading)
    heading = "these layers would give wrong results"
    check_shapes(named, lambda weight: require_cancelling(activations, weights, weight.shape[1]), heading)


def require_cancelling(activations: Format | None, weights: Format | None, width: int) -> None:
    a, w = (format.definition.recipe(BF16) if format else None for format in (activations, weights))
    rotations.require_cancelling(a, w, width)


def is_rotated(format: Format) -> bool:
    return rotations.is_rotated(format.definition.recipe(BF16))


def keeps_values(format: Format) -> bool:
    """Whether the format decodes to the weight itself, and not to a rotation or other function of it."""
    return rotations.keeps_values(format.definition.recipe(BF16))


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


def _tally(tallies: list[list[float]], weight: Tensor, q: Quantized) -> None:
    """Adds the energies of a strip and of its error, and counts its non-zero values before and after."""
    # In pieces on the CPU, where large temporaries would stay in the process's heap.
    height = max(TALLIED_ELEMENTS // max(weight.shape[1], 1) if weight.is_cpu else len(weight), 1)
    for before, after in zip(weight.split(height), q.dequantize().split(height), strict=True):
        energies = [
            vector_norm(each, dtype=torch.float64).item() ** 2 for each in (before, before.float() - after)
        ]
        tallies.append(
            [*energies, before.count_nonzero().item(), before.logical_and(after).count_nonzero().item()]
        )


def _refuse_faults(format: Format, name: str, tallies: list[list[float]]) -> None:
    if fault := _fault([sum(each) for each in zip(*tallies, strict=True)]):
        raise Ruined(f"{format.name} cannot hold {name}: {fault}; skip that layer, or choose another format")


def _fault(tally: list[float]) -> str | None:
    signal, noise, nonzero, survivors = tally
    if not signal < float("inf"):
        return "its weights are not finite to begin with"
    if not noise < float("inf"):
        return "its weights come back not finite"
    if survivors < FEWEST_SURVIVORS * nonzero:
        return f"its weights are wiped out, as {1 - survivors / nonzero:.1%} of them come back as zero"
    if signal and noise >= WORST_ERROR**2 * signal:
        return f"its weights are wiped out, with an error of {(noise / signal) ** 0.5:.3g} times their size"
    return None
