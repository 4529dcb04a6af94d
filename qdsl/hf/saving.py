"""qdsl's part of `save_pretrained`: the model's tensors as a checkpoint of qdsl's own kind has them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import core_model_loading, modeling_utils
from transformers.integrations.accelerate import load_offloaded_parameter

from qdsl.api.quantized import Quantized
from qdsl.checkpoints import layers
from qdsl.checkpoints.files import Contents
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.own_kind import Settings, plain_layers
from qdsl.checkpoints.standins import StandIn, join
from qdsl.errors import QdslError
from qdsl.nn.plain_models import PlainModel

# A weight, and whether the plain checkpoint has it transposed.
Stored = tuple[Quantized, bool]


def stored_form(model: Any) -> tuple[dict[str, Tensor], Settings]:
    view = PlainModel(model)
    held = {
        layer: [each.quantized.cpu() for each in found]
        for layer in layers.replaceable(view.plain)
        if (found := view.holders(layer))
    }
    if len(inputs := {view.inputs(layer) for layer in held}) > 1:
        raise QdslError(
            "a checkpoint has one format for activations, and the layers of this model differ in that"
        )
    left_out = {*(layer.key for layer in held), *(model._keys_to_ignore_on_save or ())}
    state = {key: each for key, each in view.plain.state_dict().items() if key not in left_out}
    state = modeling_utils.remove_tied_weights_from_state_dict(state, cast(Any, view.plain))
    state |= {key: load_offloaded_parameter(model, key) for key, each in state.items() if each.is_meta}
    plain, quantized = _under_first_keys(view.plain, state, held) or (state, _as_held(held))
    formats = list(dict.fromkeys(q.format for q, _ in quantized.values()))
    settings = Settings(formats, next(iter(inputs), None), plain_layers(plain, quantized))
    contents = Contents()
    for key, tensor in plain.items():
        contents.store(key, tensor)
    for key, (q, transposed) in quantized.items():
        contents.add(key, q)
        contents.store(key, settings.describe(q, transposed))
    return contents.stored, settings


def _under_first_keys(
    model: Any, state: Mapping[str, Tensor], held: Mapping[Layer, Sequence[Quantized]]
) -> tuple[dict[str, Tensor], dict[str, Stored]] | None:
    """The tensors as the model's first checkpoint had them, which vLLM wants, if that keeps their values."""
    stand_ins = {layer.key: layer.oriented(join([*map(StandIn.of, parts)])) for layer, parts in held.items()}
    reverted = core_model_loading.revert_weight_conversion(model, {**state, **stand_ins})
    plain = {key: each for key, each in reverted.items() if not isinstance(each, StandIn)}
    quantized = {}
    for key in reverted.keys() - plain.keys():
        weight = reverted[key].mT if reverted[key].is_transposed else reverted[key]
        # A stack is loaded without its converter, so that must not have reordered it.
        is_moved = weight.dim() == 3 and (np.diff(weight.row_numbers()[1]) != 1).any()
        if is_moved or (q := weight.quantized(torch.device("cpu"))) is None:
            return None
        quantized[key] = q, weight is not reverted[key]
    is_whole = sum(q.shape.numel() for q, _ in quantized.values()) == sum(
        layer.shape.numel() for layer in held
    )
    return (plain, dict(sorted(quantized.items()))) if is_whole else None


def _as_held(held: Mapping[Layer, Sequence[Quantized]]) -> dict[str, Stored]:
    return {layer.key: (join(parts), layer.transposed) for layer, parts in held.items()}
