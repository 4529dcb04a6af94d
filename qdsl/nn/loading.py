"""Filling a model from a quantized checkpoint. The model changes only once all of it is known to fit."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import architectures, layers, suitability
from qdsl.checkpoints.disk import read_json
from qdsl.checkpoints.files import Tensors
from qdsl.checkpoints.folders import read_folder
from qdsl.checkpoints.layers import Layer, some
from qdsl.checkpoints.methods import Read, without_settings
from qdsl.checkpoints.routes import Route, find_routes
from qdsl.checkpoints.sources import CONFIG
from qdsl.checkpoints.standins import StandIn, join, stand_in
from qdsl.errors import QdslError
from qdsl.nn.linear import Spec, as_format
from qdsl.nn.plain_models import PlainModel, Weights
from qdsl.nn.swapping import LOG, Model

_DRAFT = re.compile(r"(^|\.)(mtp|nextn)[._]")
_BLOCK_NUMBER = re.compile(r"\blayers\.(\d+)\.")

# Gives the device for a weight, by the model's key.
Place = Callable[[str], torch.device]


class Misfit(QdslError):
    """The folder is not of this model."""


def load(
    model: Model,
    folder: str | Path,
    activations: Spec | None = None,
    *,
    drop: Sequence[str] = (),
    backend: str | None = None,
) -> Model:
    """Fill the model, in place, from a quantized checkpoint. Its weights stay quantized.

    Tensors on the meta device arrive on the CPU, so the full-size weights need never exist. A stored tensor
    that the model has no place for is refused, unless its key matches a glob in `drop`.
    """
    inputs = None if activations is None else as_format(activations)
    saved, oriented, own_inputs = read_folder(Path(folder))
    inputs = inputs or own_inputs
    endings = {".".join(key.split(".")[-3:-1]) for key in saved}
    view = PlainModel(model, lambda wrapper, base: f"{wrapper.rpartition('.')[2]}.{base}" not in endings)
    try:
        routes, strays = find_routes(view.plain, saved, oriented)
        strays = _without_idle_biases(strays, saved, Path(folder))
        _refuse_strays(view.plain, strays, [drop] if isinstance(drop, str) else drop, Path(folder))
        quantized, plain = assemble(
            view, routes, lambda key: stand_in(saved[key]), partial(_device_for, view)
        )
        _refuse_broken_ties(view.plain, plain)
        plain |= _unsaved(view.plain, {*plain, *(layer.key for layer in quantized)})
    except Misfit as error:
        raise QdslError(f"{folder} does not fit the model: {error}") from None
    check_formats(quantized, inputs)
    # Layers that are quantized in the model, and plain in the folder, become what they were.
    restored = [
        layer for layer in layers.replaceable(view.plain) if layer.key in plain and view.holders(layer)
    ]
    plain |= {layer.key: plain[layer.key].to(_device_for(view, layer.key)) for layer in restored}
    _fill(view.plain, plain)
    new = {layer.module: view.plain.get_submodule(layer.module) for layer in restored}
    view.commit(new | view.new_layers(quantized, inputs, backend))
    view.enable_saving()
    LOG.info("load: %s", layers.share(quantized, view.parameters))
    return model


def _refuse_strays(model: Any, strays: list[str], drop: Sequence[str], folder: Path) -> None:
    """Passes what is no part of this model by design: stale buffers, other tasks' heads and draft layers."""
    strays = [key for key in strays if not any(fnmatchcase(key, glob) for glob in drop)]
    if strays and architectures.is_known(model):
        config = read_json(folder / CONFIG)
        strays = [key for key in architectures.without_spares(model, strays) if not _is_draft(key, config)]
        for relative in architectures.relatives(model) if strays else ():
            in_blocks = [key for key in strays if layers.IN_A_BLOCK.search(key)]
            strays = [*in_blocks, *find_routes(relative, set(strays) - set(in_blocks))[1]]
    if strays:
        raise Misfit(f"it has no place for {some(strays)}; if that is meant, name them in drop=")


def _is_draft(key: str, config: Mapping[str, Any]) -> bool:
    """Whether a tensor is of the layers for speculative decoding, which may be numbered after the others."""
    count, number = (config.get("text_config") or config).get("num_hidden_layers"), _BLOCK_NUMBER.search(key)
    return bool(_DRAFT.search(key) or (number and isinstance(count, int) and int(number[1]) >= count))


def assemble(
    view: PlainModel, routes: Sequence[Route], read: Read, place: Place
) -> tuple[Weights, dict[str, Tensor]]:
    """The weights that stay quantized, and the routes' other tensors by the model's keys.

    `read` gives a stand-in for a quantized tensor. That is decoded only where its layer cannot hold it.
    """
    own = view.plain.state_dict()
    places = {layer.key: layer for layer in layers.replaceable(view.plain)}
    quantized: dict[Layer, Sequence[Quantized]] = {}
    plain: dict[str, Tensor] = {}
    for route in routes:
        try:
            made = route.apply(read)
        except (RuntimeError, ValueError, LookupError) as error:
            raise Misfit(f"{some(route.keys)} do not make up '{route.target}' ({error})") from error
        for key, value in made.items():
            if value.shape != own[key].shape:
                raise Misfit(f"'{key}' is {list(value.shape)}, and not {list(own[key].shape)}")
            if not isinstance(value, StandIn):
                plain[key] = value
            elif key in places and (parts := _parts(places[key], value, place(key))):
                quantized[places[key]] = parts
            else:
                plain[key] = _decoded(key, value)
    return quantized, plain


def _parts(layer: Layer, value: Tensor, device: torch.device) -> list[Any]:
    """The quantized weight as its layer holds it: one matrix, or stacks whose outputs are joined."""
    weight: Any = layer.oriented(value)
    with suppress(QdslError):
        parts = weight.parts(device) if layer.is_stack else [join(weight.parts(device))]
        return parts if all(isinstance(part, Quantized) for part in parts) else []
    return []


def _decoded(key: str, value: StandIn) -> Tensor:
    for whole, _ in value.matrices.values():
        if isinstance(whole, Quantized) and not suitability.keeps_values(whole.format):
            raise Misfit(f"'{key}' is rotated by {whole.format.name}, and its layer needs the weight itself")
    return value.float().decode()  # type: ignore[attr-defined, no-any-return]


def _device_for(view: PlainModel, key: str) -> torch.device:
    device = view.device(key)
    return torch.device("cpu") if device.type == "meta" else device


def _without_idle_biases(strays: list[str], saved: Tensors, folder: Path) -> list[str]:
    """AutoGPTQ gives every layer a bias of zeros, for which the folder's own architecture has no place."""
    idle = {key for key in strays if _is_zero_bias(key, saved)}
    if idle and (folder / CONFIG).is_file():
        with suppress(architectures.Unknown):
            config = without_settings(read_json(folder / CONFIG))
            idle = set(find_routes(architectures.build(config, torch.float32), idle)[1])
    return [key for key in strays if key not in idle]


def _is_zero_bias(key: str, saved: Tensors) -> bool:
    weight, bias = saved.get(f"{key.removesuffix('bias')}weight"), saved[key]
    return (
        key.endswith(".bias")
        and isinstance(weight, Quantized)
        and isinstance(bias, Tensor)
        and not bias.any()
    )


def _refuse_broken_ties(model: Module, values: Mapping[str, Tensor]) -> None:
    """Refuses different values for what is one tensor in the model, since one of them would be lost."""
    own = model.state_dict(keep_vars=True)
    firsts: dict[int, str] = {}
    for key, value in values.items():
        if (first := firsts.setdefault(id(own[key]), key)) != key and not torch.equal(values[first], value):
            raise Misfit(f"'{first}' and '{key}' differ, and the model ties them")


def _unsaved(model: Module, filled: set[str]) -> dict[str, Tensor]:
    """The tensors on the meta device that no checkpoint holds. Refuses if one that it should is missing."""
    own, tensors = model.state_dict(keep_vars=True), architectures.all_tensors(model)
    # Tied parameters are saved under one of their names.
    known = {id(own[key]) for key in filled}
    missing = {key: tensor for key, tensor in tensors.items() if id(tensor) not in known}
    if lacking := [key for key in missing if key in own and not architectures.may_lack(model, key)]:
        raise Misfit(f"it lacks '{lacking[0]}'")
    hollow = [key for key, tensor in missing.items() if tensor.is_meta]
    computed = architectures.computed_tensors(model, hollow)
    if unknown := [key for key in hollow if key not in computed]:
        raise Misfit(f"no checkpoint holds {some(unknown)}, which must therefore not be on the meta device")
    return computed


def check_formats(quantized: Weights, inputs: Format | None) -> None:
    by_format = defaultdict(list)
    for layer, parts in quantized.items():
        by_format[parts[0].format].append(layer)
    for format, alike in by_format.items():
        suitability.check_activations(alike, format, inputs)


def _fill(model: Module, values: Mapping[str, Tensor]) -> None:
    """Puts values into the model's tensors. Each keeps its dtype and its identity, and so its ties."""
    tensors, wide = architectures.all_tensors(model), architectures.float32_keys(model)
    for key, value in values.items():
        target = tensors[key]
        if not target.is_meta:
            target.detach().copy_(value)
            continue
        value = value.to(
            torch.float32 if key in wide and target.is_floating_point() else target.dtype
        ).contiguous()
        is_parameter = isinstance(target, Parameter)
        torch.utils.swap_tensors(target, Parameter(value, target.requires_grad) if is_parameter else value)
