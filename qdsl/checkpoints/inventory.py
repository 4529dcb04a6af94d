"""The layers of a checkpoint on disk, and where each one's weight is stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from qdsl.checkpoints import architectures, layers
from qdsl.checkpoints.layers import Aliases, Layer
from qdsl.checkpoints.routes import Parts, Route, find_routes
from qdsl.checkpoints.sources import SourceModel

# Without transformers to ask, these are the models whose layers are Conv1D, with transposed weights.
_TRANSPOSING_MODELS = "gpt2", "openai-gpt", "imagegpt", "decision_transformer"


@dataclass(frozen=True)
class Inventory:
    """A checkpoint's layers, and the routes by which its tensors become their weights."""

    layers: list[Layer]  # those to quantize, by the model's keys, in the dtype that they are stored in
    skipped: list[Layer]
    parameters: int  # of the whole model
    routes: Mapping[str, Route]  # by the model's keys
    parts: Mapping[str, Parts] = field(default_factory=dict)  # of the stacks that are stored apart
    model: Any = None  # transformers' model, or None if the names of the tensors decided
    doubt: str = ""  # why they did

    @property
    def aliases(self) -> Aliases:
        """The keys of the stored tensors that make up each layer."""
        return {layer.key: self.routes[layer.key].keys for layer in self.layers}

    def stored_key(self, layer: Layer) -> str | None:
        """The key of the tensor that is the layer's weight as it stands, if there is one."""
        route = self.routes[layer.key]
        return None if route.converter else route.keys[0]


def take_inventory(source: SourceModel, skip: Sequence[str]) -> Inventory:
    """The checkpoint's layers, from the model that transformers builds, or else by their names."""
    try:
        return inventory_of(architectures.build(source.config, source.dtype), source, skip)
    except architectures.Unknown as reason:
        transposed = source.config.get("model_type") in _TRANSPOSING_MODELS
        flipped = source.oriented if transposed else {}
        tensors = {key: each.mT if key in flipped else each for key, each in source.tensors.items()}
        found = layers.by_names(tensors, transposed)
        chosen = layers.require_some(layers.skipping(found, skip, source.tensors))
        parameters = sum(tensor.numel() for tensor in source.tensors.values() if tensor.is_floating_point())
        routes = {key: Route(None, key, None, {key: key}, key in flipped) for key in source.tensors}
        return Inventory(chosen, _others(found, chosen), parameters, routes, doubt=str(reason))


def inventory_of(model: Any, source: SourceModel, skip: Sequence[str], transforms: Any = None) -> Inventory:
    """The layers of one of transformers' models in the checkpoint, which must hold them all."""
    stored = source.tensors
    routes: dict[str, Route] = {}
    tensors: dict[str, Tensor] = {}
    for route in find_routes(model, stored, source.oriented, transforms)[0]:
        try:
            made = route.apply(stored.__getitem__)
        except (RuntimeError, ValueError, LookupError) as error:
            raise architectures.Unknown(f"transformers cannot assemble '{route.target}' ({error})") from error
        routes |= dict.fromkeys(made, route)
        tensors |= made
    found = []
    for layer in layers.of_model(model):
        tensor = tensors.get(layer.key)
        if tensor is None or tensor.dim() != len(layer.shape) or layer.oriented(tensor).shape != layer.shape:
            if architectures.may_lack(model, layer.key):
                continue
            raise architectures.Unknown(f"it lacks the '{layer.key}' of a {type(model).__name__}")
        if tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
            found.append(replace(layer, dtype=tensor.dtype))
    aliases = {layer.key: routes[layer.key].keys for layer in found}
    chosen = layers.require_some(layers.skipping(found, skip, [*stored, *model.state_dict()], aliases))
    places = {layer.key: layer for layer in found}
    stacks = (routes[key].stacks(places) for key in places if routes[key].target == key)
    parts = {layer.key: apart for each in stacks for layer, apart in each.items()}
    return Inventory(chosen, _others(found, chosen), model.num_parameters(), routes, parts, model)


def _others(found: Sequence[Layer], chosen: Sequence[Layer]) -> list[Layer]:
    taken = set(chosen)
    return [layer for layer in found if layer not in taken]
