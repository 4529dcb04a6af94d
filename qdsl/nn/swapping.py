"""Putting qdsl's layers in place of a model's own. A model changes only once every new layer is made."""

import logging
from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch.nn import Module

from qdsl.api.formats import Format
from qdsl.checkpoints import weights as quantizing
from qdsl.checkpoints.layers import Layer, by_format, of_model, share, skipping
from qdsl.errors import QdslError
from qdsl.nn.linear import Spec, as_format, as_formats
from qdsl.nn.plain_models import PlainModel, Weights
from qdsl.nn.recipes import Recipe

Model = TypeVar("Model", bound=Module)

LOG = logging.getLogger("qdsl.nn")


def swap(
    model: Model,
    weights: Spec | Recipe,
    activations: Spec | None = None,
    *,
    skip: Sequence[str] = (),
    layers: Mapping[str, Spec] | None = None,
    backend: str | None = None,
) -> Model:
    """Give the model's layers quantized weights, or with a recipe quantized training, in place.

    The layers are those that `qdsl convert` takes, less those whose names match a glob in `skip`.
    `layers` has other formats for some of them, by such globs.
    """
    view = PlainModel(model)
    found = of_model(view.plain)
    if not found:
        raise QdslError(f"this {type(model).__name__} contains no torch.nn.Linear to replace")
    keys = [*view.plain.state_dict(), *model.state_dict()]
    aliases = view.aliases(found)
    chosen = skipping(found, skip, keys, aliases)
    if isinstance(weights, Recipe):
        if activations is not None:
            raise QdslError("a recipe has its own format for activations")
        if layers:
            raise QdslError("a recipe takes no layers=; swap once for each recipe, with skip")
        inputs: Format | Recipe | None = weights
        quantized = _make_trainable(view, chosen)
    else:
        inputs = None if activations is None else as_format(activations)
        groups = by_format(chosen, as_format(weights), as_formats(layers), aliases)
        check_swap(groups, inputs)
        quantized = {
            layer: parts
            for format in groups
            for layer, parts in _quantize(view, groups[format], format).items()
        }
    view.commit(view.new_layers(quantized, inputs, backend))
    view.enable_saving(quantized)
    LOG.info("swap: %s", share(chosen, view.parameters))
    return model


def check_swap(groups: Mapping[Format, Sequence[Layer]], inputs: Format | None) -> None:
    """Refuses a format that cannot hold its layers, or does not go with that of their inputs."""
    for format, chosen in groups.items():
        quantizing.check_formats(chosen, format, inputs)
        if not quantizing.keeps_values(format) and inputs is None:
            raise QdslError(
                f"a stage of {format.name} transforms the weights, and no format for activations undoes that"
            )


def _quantize(view: PlainModel, chosen: list[Layer], format: Format) -> Weights:
    # Weights that are in this format already would only lose by a second rounding.
    same = {layer: held for layer in chosen if (held := view.holders(layer)) and held[0].format == format}
    fresh = quantizing.quantize_layers(
        format,
        [each for each in chosen if each not in same],
        view.weight,
        checked=quantizing.keeps_values(format),
    )
    return {layer: [each.quantized for each in held] for layer, held in same.items()} | dict(fresh)


def _make_trainable(view: PlainModel, chosen: list[Layer]) -> Weights:
    """Gives the view's quantized layers their decoded weights as parameters."""
    for layer in chosen:
        if layer.transposed and not layer.is_stack:
            raise QdslError(
                f"'{layer.name}' stores its weight transposed, and a recipe needs a torch.nn.Linear"
            )
        if view.holders(layer):
            view.decode(layer)
    return dict.fromkeys(chosen, ())
