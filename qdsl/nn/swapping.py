"""Putting qdsl's layers in place of a model's own. A model changes only once every new layer is made."""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TypeVar

from torch.nn import Module

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import suitability
from qdsl.checkpoints import weights as quantizing
from qdsl.checkpoints.calibrated import Gptq, Method, as_calibration, calibration_package, unreached_note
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
    calibrate: Method = None,
    backend: str | None = None,
) -> Model:
    """Give the model's layers quantized weights, or with a recipe quantized training, in place.

    The layers are those that `qdsl convert` takes, less those whose names match a glob in `skip`.
    `layers` has other formats for some of them, by such globs. `calibrate` is "gptq", or its settings.
    """
    view, calibration = PlainModel(model), as_calibration(calibrate)
    found = of_model(view.plain)
    if not found:
        raise QdslError(f"this {type(model).__name__} contains no torch.nn.Linear to replace")
    keys = [
        *view.plain.state_dict(),
        *(key for key, _ in chain(model.named_parameters(), model.named_buffers())),
    ]
    aliases = view.aliases(found)
    chosen = skipping(found, skip, keys, aliases)
    if isinstance(weights, Recipe):
        if activations is not None:
            raise QdslError("a recipe has its own format for activations")
        if calibration:
            raise QdslError("a recipe trains the weights, and takes no calibrate=")
        if layers:
            raise QdslError("a recipe takes no layers=; swap once for each recipe, with skip")
        inputs: Format | Recipe | None = weights
        quantized = _make_trainable(view, chosen)
    else:
        inputs = None if activations is None else as_format(activations)
        groups = by_format(chosen, as_format(weights), as_formats(layers), aliases)
        check_swap(groups, inputs, calibrated=bool(calibration))
        quantized = _quantize(view, groups, calibration)
    view.commit(view.new_layers(quantized, inputs, backend))
    view.enable_saving()
    LOG.info("swap: %s", share(chosen, view.parameters))
    return model


def check_swap(
    groups: Mapping[Format, Sequence[Layer]], inputs: Format | None, calibrated: bool = False
) -> None:
    """Refuses a format that cannot hold its layers, or does not go with that of their inputs."""
    for format, chosen in groups.items():
        suitability.check_formats(chosen, format, inputs, calibrated)
        if not suitability.keeps_values(format) and inputs is None:
            raise QdslError(
                f"a stage of {format.name} transforms the weights, and no format for activations undoes that"
            )


def _quantize(view: PlainModel, groups: Mapping[Format, list[Layer]], calibration: Gptq | None) -> Weights:
    found: dict[Layer, Sequence[Quantized]] = {}
    for format, chosen in groups.items():
        # Weights that are in this format already would only lose by a second rounding.
        same = {layer: held for layer in chosen if (held := view.holders(layer)) and held[0].format == format}
        found |= {layer: [each.quantized for each in held] for layer, held in same.items()}
        if not calibration:
            fresh = [layer for layer in chosen if layer not in same]
            checked = suitability.keeps_values(format)
            found |= quantizing.quantize_layers(format, fresh, view.weight, checked=checked)
    left = {layer: format for format, chosen in groups.items() for layer in chosen if layer not in found}
    return found | _calibrate(view, left, calibration) if calibration and left else found


def _calibrate(
    view: PlainModel, formats: Mapping[Layer, Format], settings: Gptq
) -> dict[Layer, list[Quantized]]:
    found, unreached = calibration_package().calibrate_model(view.real, formats, settings)
    for note in unreached_note([layer.name for layer in unreached]):
        LOG.warning("swap: %s", note)
    return {layer: [part.to(view.device(layer.key)) for part in parts] for layer, parts in found.items()}


def _make_trainable(view: PlainModel, chosen: list[Layer]) -> Weights:
    """Gives the view's quantized layers their decoded weights as parameters."""
    for layer in chosen:
        if view.holders(layer):
            view.decode(layer)
    return dict.fromkeys(chosen, ())
