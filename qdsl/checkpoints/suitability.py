"""Whether formats suit a model's layers and each other, as far as shapes and graphs tell."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.checkpoints.chunked import quantize_weight
from qdsl.checkpoints.layers import Layer, some
from qdsl.checkpoints.weights import importance
from qdsl.errors import QdslError
from qdsl.model.numbers import BF16
from qdsl.transforms import rotations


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


def require_cancelling(activations: Format | None, weights: Format | None, width: int) -> None:
    a, w = (format.definition.recipe(BF16) if format else None for format in (activations, weights))
    rotations.require_cancelling(a, w, width)


def is_rotated(format: Format) -> bool:
    return rotations.is_rotated(format.definition.recipe(BF16))


def keeps_values(format: Format) -> bool:
    """Whether the format decodes to the weight itself, and not to a rotation or other function of it."""
    return rotations.keeps_values(format.definition.recipe(BF16))
