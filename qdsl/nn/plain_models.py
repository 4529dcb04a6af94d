"""A model as it was before adapters and qdsl's layers were put in, so that its layers can be chosen anew."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import architectures, modules
from qdsl.checkpoints.layers import Layer, replaceable
from qdsl.errors import QdslError
from qdsl.nn.adaptable import AdaptableLinear
from qdsl.nn.experts import Experts
from qdsl.nn.holders import QuantizedWeight
from qdsl.nn.inheriting import inherit, replace
from qdsl.nn.linear import Linear
from qdsl.nn.recipes import Recipe
from qdsl.nn.training import TrainingConv1D, TrainingLinear

# The parts of each layer's quantized weight. A layer that trains has none.
Weights = dict[Layer, Sequence[Quantized]]

# The attribute in which one of qdsl's layers remembers the class that it replaced.
_ORIGIN = "plain_class"

_OURS = Linear, AdaptableLinear, Experts, TrainingLinear, TrainingConv1D  # any other subclass does more


class PlainModel:
    """A real model, and as `plain` a view of it that has only the host's own modules.

    The view shares the real model's parameters, and its quantized weights are on the meta device. `unwraps`
    is asked, with the names of an adapter's wrapper and of the layer in it, whether to look inside.
    """

    def __init__(self, model: Module, unwraps: Callable[[str, str], bool] = lambda *_: True) -> None:
        if not isinstance(model, Module):
            raise QdslError(f"the model must be a torch.nn.Module, and not a {type(model).__name__}")
        self.real, self._unwraps = model, unwraps
        self._views: dict[Module, Module] = {}
        self._reals: dict[Module, Module] = {}
        # PEFT and torch.compile wrap a whole model.
        inner: Any = getattr(model, "_orig_mod", model)
        self.plain = self._view(inner.get_base_model() if hasattr(inner, "get_base_model") else inner, "")
        self.parameters = sum(each.numel() for each in self.plain.parameters())

    def real_module(self, layer: Layer) -> Module:
        return self._reals[self.plain.get_submodule(layer.module)]

    def aliases(self, layers: Sequence[Layer]) -> dict[str, list[str]]:
        """Each layer's key in the real model."""
        names = {module: name for name, module in self.real.named_modules()}
        return {layer.key: [f"{names[self.real_module(layer)]}.{layer.attribute}"] for layer in layers}

    def holders(self, layer: Layer) -> list[QuantizedWeight]:
        """The parts of the layer's weight, if it is quantized already."""
        return _holders(self.real_module(layer), layer.attribute)

    def inputs(self, layer: Layer) -> Any:
        """The format for the inputs of a layer that is quantized already."""
        real = self.real_module(layer)
        return real.inputs.get(layer.attribute) if isinstance(real, Experts) else real.activations

    def device(self, key: str) -> torch.device:
        module, _, attribute = key.rpartition(".")
        holders = _holders(self._reals[self.plain.get_submodule(module)], attribute)
        return holders[0].held.device if holders else self.plain.get_parameter(key).device

    def weight(self, layer: Layer) -> Tensor:
        """The layer's values, as [outputs, inputs]."""
        if not (holders := self.holders(layer)):
            return layer.oriented(self.plain.get_parameter(layer.key))
        if holders[0].is_rotated:
            raise QdslError(
                f"{layer.name} is rotated by {holders[0].format.name}, so its weight is not known"
            )
        return torch.cat([holder.held.dequantize(layer.dtype) for holder in holders], -2)

    def new_layers(
        self, weights: Weights, inputs: Format | Recipe | None, backend: str | None
    ) -> dict[str, Module]:
        """qdsl's layers for these weights, by name. A module's other weights stay as they really are.

        The parts are taken out of `weights`, so that each is freed as soon as its layer has prepacked it.
        """
        by_module: dict[str, dict[str, Sequence[Quantized]]] = defaultdict(dict)
        for layer in weights:
            by_module[layer.module][layer.attribute], weights[layer] = weights[layer], ()
        return {name: self._new_layer(name, by_module.pop(name), inputs, backend) for name in list(by_module)}

    def commit(self, new: Mapping[str, Module]) -> None:
        """Puts modules into the real model, by the names that their places have in `plain`."""
        replace(self.real, {self._reals[self.plain.get_submodule(name)]: each for name, each in new.items()})

    def enable_saving(self) -> None:
        """Gives one of transformers' models the quantizer that saves its quantized weights."""
        formats = [each.format for each in self.real.modules() if isinstance(each, QuantizedWeight)]
        if formats and architectures.is_known(self.plain):  # qdsl.hf builds on this package
            import_module("qdsl.hf").QdslQuantizer.adopt(self._reals[self.plain], formats[0])

    def decode(self, layer: Layer) -> None:
        """Gives the view the values of a quantized layer, as a parameter."""
        decoded = layer.oriented(self.weight(layer)).contiguous()
        setattr(self.plain.get_submodule(layer.module), layer.attribute, Parameter(decoded))

    def dequantize(self) -> dict[str, list[Quantized]]:
        """Gives the real model its own layers again. Returns the parts of the weights that they had."""
        found = [layer for layer in replaceable(self.plain) if self.holders(layer)]
        held = {layer.key: [each.quantized for each in self.holders(layer)] for layer in found}
        for layer in found:
            self.decode(layer)
        self.commit({layer.module: self.plain.get_submodule(layer.module) for layer in found})
        return held

    def _new_layer(
        self, name: str, chosen: Mapping[str, Sequence[Quantized]], inputs: Any, backend: str | None
    ) -> Module:
        old: Any = self.plain.get_submodule(name)
        real, weights = self._reals[old], {attribute: parts for attribute, parts in chosen.items() if parts}
        new: Module
        if modules.routing_of(old):
            for attribute in modules.weights_of(old).keys() - chosen.keys():
                if getattr(old, attribute).is_meta and (holders := _holders(real, attribute)):
                    weights[attribute] = [holder.quantized for holder in holders]
            earlier = real.inputs if isinstance(real, Experts) else {}
            kept = {key: each for key, each in earlier.items() if key in weights or isinstance(each, Recipe)}
            new = Experts(old, weights, kept | dict.fromkeys(chosen, inputs), backend)
        elif weights:
            linear = AdaptableLinear if architectures.is_known(self.plain) else Linear
            new = linear(weights["weight"][0], old.bias, inputs, backend)
            inherit(new, old, without=weights)
        else:
            inherit(new := _trainable(old, inputs, backend), old)
        setattr(new, _ORIGIN, type(old))
        for attribute in weights:
            for holder in _holders(new, attribute):
                holder.label, holder.plain_dtype = f"'{name}'", getattr(old, attribute).dtype
        return new

    def _view(self, module: Module, name: str) -> Module:
        if module not in self._views:
            base = modules.adapted(module) if name else None
            if base and self._unwraps(name, base):
                self._views[module] = self._view(module.get_submodule(base), name)
            else:
                is_ours = name and type(module) in _OURS
                self._views[module] = (
                    _restored(module) if is_ours else self._with_viewed_children(module, name)
                )
                self._reals[self._views[module]] = module
        return self._views[module]

    def _with_viewed_children(self, module: Module, name: str) -> Module:
        children: dict[str, Any] = vars(module)["_modules"]
        viewed = {
            key: None if each is None else self._view(each, f"{name}.{key}".lstrip("."))
            for key, each in children.items()
        }
        if viewed == children:
            return module
        twin = object.__new__(type(module))
        vars(twin).update(vars(module) | {"_modules": viewed})
        return twin


def _trainable(old: Any, recipe: Recipe, backend: str | None) -> Module:
    """A layer that takes over the parameters themselves, so an optimizer that holds them goes on working."""
    if not isinstance(old, torch.nn.Linear):
        return TrainingConv1D(old.weight, old.bias, recipe, backend)
    new = TrainingLinear(old.in_features, old.out_features, recipe=recipe, backend=backend, device="meta")
    new.weight, new.bias = old.weight, old.bias
    return new


def _holders(module: Module, attribute: str) -> list[QuantizedWeight]:
    if isinstance(module, Experts):
        return module.holders(attribute)
    return [module] if isinstance(module, QuantizedWeight) else []


def _restored(layer: Any) -> Module:
    """The module that one of qdsl's layers replaced."""
    plain: Module = object.__new__(getattr(layer, _ORIGIN, torch.nn.Linear))
    Module.__init__(plain)
    transposed = layer.transposed if isinstance(layer, Experts) else {"weight": hasattr(layer, "nf")}
    for attribute, is_transposed in transposed.items():
        if holders := _holders(layer, attribute):
            parts = [
                torch.empty(each.weight_shape, dtype=each.plain_dtype, device="meta") for each in holders
            ]
            weight = torch.cat(parts, -2)
            plain.register_parameter(
                attribute, Parameter(weight.mT.contiguous() if is_transposed else weight)
            )
    inherit(plain, layer, without=layer.own_members() if isinstance(layer, Linear | Experts) else ())
    return plain
