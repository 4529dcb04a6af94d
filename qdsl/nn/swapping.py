"""Putting qdsl's layers in place of a model's own. A model changes only once every new layer is made."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from qdsl import checkpoints
from qdsl.api.quantized import Quantized
from qdsl.checkpoints.layers import check_layers
from qdsl.errors import QdslError
from qdsl.nn.linear import Linear, Spec, as_format
from qdsl.nn.recipes import Recipe
from qdsl.nn.training import TrainingLinear

Model = TypeVar("Model", bound=Module)


def swap(
    model: Model,
    weights: Spec | Recipe,
    activations: Spec | None = None,
    *,
    skip: Sequence[str] = (),
    backend: str | None = None,
) -> Model:
    """Give the model's linear layers quantized weights, or with a recipe quantized training, in place.

    The layers are those that `qdsl convert` takes, or all in a model without numbered blocks, less those
    whose names match a glob in `skip`.
    """
    layers = _chosen(_linear_layers(model), [skip] if isinstance(skip, str) else skip)
    if isinstance(weights, Recipe):
        if activations is not None:
            raise QdslError("a recipe has its own format for activations")
        return _replace(model, {old: _trainable(name, old, weights, backend) for name, old in layers.items()})
    format, inputs = as_format(weights), None if activations is None else as_format(activations)
    matrices = {name: _weight_of(old) for name, old in layers.items()}
    for role, each in (("weights", format), ("inputs", inputs)):
        if each:
            heading = f"{each.name} cannot hold the {role} of these layers"
            check_layers(matrices, partial(checkpoints.quantize_weight, each), heading)
    quantized = ((old, checkpoints.quantize_weight(format, matrices[name])) for name, old in layers.items())
    return _replace(model, {old: Linear(q, old.bias, inputs, backend) for old, q in quantized})


def load(
    model: Model, folder: str | Path, activations: Spec | None = None, *, backend: str | None = None
) -> Model:
    """Fill the model, in place, from a folder that `qdsl convert` wrote. Its weights stay quantized.

    Parameters on the meta device arrive on the CPU, so the full-size weights need never exist.
    """
    layers, own = _linear_layers(model), model.state_dict(keep_vars=True)
    inputs = None if activations is None else as_format(activations)
    # transformers saves some models without the name of their trunk.
    trunk = f"{getattr(model, 'base_model_prefix', '')}."
    saved = {n if n in own else trunk + n: value for n, value in checkpoints.load_folder(folder).items()}
    _check_fit(own, saved, {f"{name}.weight": _weight_of(old) for name, old in layers.items()}, folder)
    new = {}
    for name, old in layers.items():
        if isinstance(q := saved.get(f"{name}.weight"), Quantized):
            new[old] = Linear(q if old.weight.is_meta else q.to(old.weight.device), old.bias, inputs, backend)
    for name, value in saved.items():
        if name in own and isinstance(value, Tensor):
            _fill(own[name], value)
    return _replace(model, new)


def _linear_layers(model: Module) -> dict[str, Any]:
    """A subclass of torch's layer is left alone: it does more, or its parent reads its weight."""
    if not isinstance(model, Module):
        raise QdslError(f"the model must be a torch.nn.Module, and not a {type(model).__name__}")
    found = {n: m for n, m in model.named_modules() if n and (type(m) is torch.nn.Linear or _is_conv1d(m))}
    if not found:
        raise QdslError(f"this {type(model).__name__} contains no torch.nn.Linear to replace")
    return found


def _is_conv1d(layer: Module) -> bool:
    """transformers' name for a linear layer whose weight is [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _weight_of(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    return weight.T if _is_conv1d(layer) else weight


def _chosen(layers: dict[str, Any], skip: Sequence[str]) -> dict[str, Any]:
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise QdslError(f"no layer matches '{pattern}'; the first is '{next(iter(layers))}'")
    try:
        names = checkpoints.choose_layers({f"{name}.weight": old.weight for name, old in layers.items()})
    except QdslError:
        names = list(layers)
    return {name: layers[name] for name in names if not any(fnmatchcase(name, pattern) for pattern in skip)}


def _trainable(name: str, old: Any, recipe: Recipe, backend: str | None) -> TrainingLinear:
    """It takes over the parameters themselves, so an optimizer that holds them goes on working."""
    if _is_conv1d(old):
        raise QdslError(f"'{name}' stores its weight transposed, and a recipe needs a torch.nn.Linear")
    new = TrainingLinear(old.in_features, old.out_features, recipe=recipe, backend=backend, device="meta")
    new.weight, new.bias = old.weight, old.bias
    return new


def _replace(model: Model, new: Mapping[Any, Module]) -> Model:
    """A layer that is used in several places stays one layer."""
    for name, old in list(model.named_modules(remove_duplicate=False)):
        if old in new:
            model.set_submodule(name, new[old].train(old.training))
    return model


def _check_fit(
    own: Mapping[str, Tensor],
    saved: Mapping[str, Tensor | Quantized],
    weights: Mapping[str, Tensor],
    at: object,
) -> None:
    misfit = f"{at} does not fit the model"
    for name, value in saved.items():
        target = (weights if isinstance(value, Quantized) else own).get(name)
        if target is None and isinstance(value, Quantized):
            raise QdslError(f"{misfit}: '{name}' is not the weight of one of its linear layers")
        if target is not None and target.shape != value.shape:
            raise QdslError(f"{misfit}: '{name}' is {list(value.shape)}, and not {list(target.shape)}")
    # Tied parameters are saved under one of their names.
    filled = {id(own[name]) for name in saved if name in own}
    for name, tensor in own.items():
        if id(tensor) not in filled:
            raise QdslError(f"{misfit}: it lacks '{name}'")


def _fill(target: Tensor, value: Tensor) -> None:
    if not target.is_meta:
        target.detach().copy_(value)
    elif isinstance(target, torch.nn.Parameter):
        torch.utils.swap_tensors(target, torch.nn.Parameter(value.to(target.dtype), target.requires_grad))
    else:
        torch.utils.swap_tensors(target, value.to(target.dtype))
