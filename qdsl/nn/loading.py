"""Filling a model from a converted folder. The model changes only once all of the folder is known to fit."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from qdsl.api.cutting import stack
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import architectures, layers, load_folder, modules, weights
from qdsl.checkpoints.disk import read_json
from qdsl.checkpoints.files import Tensors
from qdsl.checkpoints.layers import Layer, some
from qdsl.checkpoints.routes import Route, find_routes
from qdsl.checkpoints.schemes import find_scheme
from qdsl.checkpoints.sources import CONFIG
from qdsl.errors import QdslError
from qdsl.nn.linear import Spec, as_format
from qdsl.nn.plain_models import PlainModel, Weights
from qdsl.nn.swapping import LOG, Model

_DRAFT = re.compile(r"(^|\.)(mtp|nextn)[._]")
_BLOCK_NUMBER = re.compile(r"\blayers\.(\d+)\.")


class _Misfit(QdslError):
    """The folder is not of this model."""


def load(
    model: Model,
    folder: str | Path,
    activations: Spec | None = None,
    *,
    drop: Sequence[str] = (),
    backend: str | None = None,
) -> Model:
    """Fill the model, in place, from a folder that `qdsl convert` wrote. Its weights stay quantized.

    Tensors on the meta device arrive on the CPU, so the full-size weights need never exist. A stored tensor
    that the model has no place for is refused, unless its key matches a glob in `drop`.
    """
    inputs = None if activations is None else as_format(activations)
    saved = load_folder(folder)
    endings = {".".join(key.split(".")[-3:-1]) for key in saved}
    view = PlainModel(model, lambda wrapper, base: f"{wrapper.rpartition('.')[2]}.{base}" not in endings)
    try:
        routes, strays = find_routes(view.plain, saved)
        _refuse_strays(view.plain, strays, [drop] if isinstance(drop, str) else drop, Path(folder))
        quantized, plain = _assemble(view, routes, saved)
        _refuse_broken_ties(view.plain, plain)
        plain |= _unsaved(view.plain, {*plain, *(layer.key for layer in quantized)})
    except _Misfit as error:
        raise QdslError(f"{folder} does not fit the model: {error}") from None
    _check_formats(quantized, inputs)
    # Layers that are quantized in the model, and plain in the folder, become what they were.
    restored = [
        layer for layer in layers.replaceable(view.plain) if layer.key in plain and view.holders(layer)
    ]
    plain |= {layer.key: plain[layer.key].to(_device_for(view, layer)) for layer in restored}
    _fill(view.plain, plain)
    new = {layer.module: view.plain.get_submodule(layer.module) for layer in restored}
    view.commit(new | view.new_layers(quantized, inputs, backend))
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
        raise _Misfit(f"it has no place for {some(strays)}; if that is meant, name them in drop=")


def _is_draft(key: str, config: Mapping[str, Any]) -> bool:
    """Whether a tensor is of the layers for speculative decoding, which may be numbered after the others."""
    count, number = (config.get("text_config") or config).get("num_hidden_layers"), _BLOCK_NUMBER.search(key)
    return bool(_DRAFT.search(key) or (number and isinstance(count, int) and int(number[1]) >= count))


def _assemble(view: PlainModel, routes: list[Route], saved: Tensors) -> tuple[Weights, dict[str, Tensor]]:
    """The weights that stay quantized, and the model's other tensors by key."""
    own = view.plain.state_dict()
    places = {layer.key: layer for layer in layers.replaceable(view.plain)}
    quantized: dict[Layer, Sequence[Quantized]] = {}
    plain: dict[str, Tensor] = {}
    for route in routes:
        if found := dict(_kept_quantized(route, places, saved)):
            for layer, parts in found.items():
                quantized[layer] = [part.to(_device_for(view, layer)) for part in parts]
            continue
        try:
            plain |= route.apply(lambda key: _values(view.plain, route, key, saved[key]))  # noqa: B023
        except (RuntimeError, ValueError, LookupError) as error:
            raise _Misfit(f"{some(route.keys)} do not make up '{route.target}' ({error})") from error
    shapes = [(key, value.shape, own[key].shape) for key, value in plain.items()]
    shapes += [(layer.key, _joined_shape(each), layer.shape) for layer, each in quantized.items()]
    for key, found_shape, shape in shapes:
        if found_shape != shape:
            raise _Misfit(f"'{key}' is {list(found_shape)}, and not {list(shape)}")
    return quantized, plain


def _kept_quantized(
    route: Route, places: Mapping[str, Layer], saved: Tensors
) -> Iterator[tuple[Layer, list[Quantized]]]:
    """The route's layers, if it only renames, stacks or cuts quantized weights."""
    stored: dict[str, Any] = {key: saved[key] for key in route.keys}
    if route.target not in places or not all(isinstance(each, Quantized) for each in stored.values()):
        return
    # A stored stack is as the model has it: `convert` has done whatever the converter would.
    if route.converter is None or (len(stored) == 1 and stored[route.keys[0]].batched):
        yield places[route.target], list(stored.values())
        return
    first = stored[route.keys[0]]
    if (rows := route.rows(stored)) and rows.keys() <= places.keys() and _is_by_rows(first):
        joined = {
            name: torch.cat([each[name].view(torch.uint8) for each in stored.values()]) for name in first
        }
        for key, taken in rows.items():
            tensors: dict[str, Any] = {name: tensor[taken].flatten() for name, tensor in joined.items()}
            yield places[key], [first.format.wrap((len(taken), first.shape[1]), dtype=first.dtype, **tensors)]
    for layer, parts in route.stacks(places).items():
        if len({stored[key].flatten()[1] for part in parts for key in part}) != 1:
            raise _Misfit(f"the experts of '{layer.key}' differ in format, shape or dtype")
        yield layer, [stack([stored[key] for key in part]) for part in parts]


def _is_by_rows(q: Quantized) -> bool:
    scheme = find_scheme(q.format, {q.dtype})
    return scheme is not None and scheme.is_by_rows and scheme.format == q.format


def _joined_shape(parts: Sequence[Quantized]) -> torch.Size:
    *experts, _, cols = parts[0].shape
    return torch.Size((*experts, sum(part.shape[-2] for part in parts), cols))


def _device_for(view: PlainModel, layer: Layer) -> torch.device:
    device = view.device(layer)
    return torch.device("cpu") if device.type == "meta" else device


def _values(model: Module, route: Route, key: str, value: Tensor | Quantized) -> Tensor:
    """A stored tensor as the source had it. A weight is decoded where its layer cannot hold it quantized."""
    if isinstance(value, Tensor):
        return value
    if not weights.keeps_values(value.format):
        raise _Misfit(f"'{key}' is rotated by {value.format.name}, and its layer needs the weight itself")
    owner, _, attribute = route.target.rpartition(".")
    is_transposed = route.converter is None and modules.weights_of(model.get_submodule(owner)).get(attribute)
    return value.dequantize(torch.float32).mT if is_transposed else value.dequantize(torch.float32)


def _refuse_broken_ties(model: Module, values: Mapping[str, Tensor]) -> None:
    """Refuses different values for what is one tensor in the model, since one of them would be lost."""
    own = model.state_dict(keep_vars=True)
    firsts: dict[int, str] = {}
    for key, value in values.items():
        if (first := firsts.setdefault(id(own[key]), key)) != key and not torch.equal(values[first], value):
            raise _Misfit(f"'{first}' and '{key}' differ, and the model ties them")


def _unsaved(model: Module, filled: set[str]) -> dict[str, Tensor]:
    """The tensors on the meta device that no checkpoint holds. Refuses if one that it should is missing."""
    own, tensors = model.state_dict(keep_vars=True), architectures.all_tensors(model)
    # Tied parameters are saved under one of their names.
    known = {id(own[key]) for key in filled}
    missing = {key: tensor for key, tensor in tensors.items() if id(tensor) not in known}
    if lacking := [key for key in missing if key in own and not architectures.may_lack(model, key)]:
        raise _Misfit(f"it lacks '{lacking[0]}'")
    hollow = [key for key, tensor in missing.items() if tensor.is_meta]
    computed = architectures.computed_tensors(model, hollow)
    if unknown := [key for key in hollow if key not in computed]:
        raise _Misfit(f"no checkpoint holds {some(unknown)}, which must therefore not be on the meta device")
    return computed


def _check_formats(quantized: Weights, inputs: Format | None) -> None:
    by_format = defaultdict(list)
    for layer, parts in quantized.items():
        by_format[parts[0].format].append(layer)
    for format, alike in by_format.items():
        weights.check_activations(alike, format, inputs)


def _fill(model: Module, values: Mapping[str, Tensor]) -> None:
    """Each tensor keeps its identity, and with that its ties, and its dtype."""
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
