"""qdsl's part of `from_pretrained`.

transformers loads one plain tensor at a time, while a quantized weight has several parts, and layers that
engines fuse are quantized together. So the weights are withheld from it, and read here once it has given each
layer its device.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers.integrations.accelerate import get_device

from qdsl.api.formats import Format
from qdsl.checkpoints import architectures, layers, suitability, weights
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.routes import Route, find_routes
from qdsl.checkpoints.sources import Reader, open_shards
from qdsl.dispatch.requests import recipe_of
from qdsl.dispatch.tasks import FLOATS
from qdsl.errors import QdslError
from qdsl.hf.config import QdslConfig
from qdsl.nn import loading
from qdsl.nn.holders import QuantizedWeight
from qdsl.nn.inheriting import add_hook
from qdsl.nn.plain_models import PlainModel, Weights
from qdsl.nn.swapping import LOG, check_swap

# A withheld weight leaves a buffer of one byte under its key and this, which transformers sizes and places.
_STUB = "_stub"


class Loading:
    """One call of `from_pretrained`, from the model on the meta device to the quantized one."""

    def __init__(self, model: Any, config: QdslConfig, files: Sequence[str], pre_quantized: bool) -> None:
        self.model, self.config, self.pre_quantized = model, config, pre_quantized
        shards = [Path(each) for each in files if str(each).endswith(".safetensors")]
        settings = config.to_dict() if pre_quantized else None
        self.source = open_shards(Path(model.config.name_or_path), {}, settings, shards)
        if pre_quantized and not self.source.packed:
            raise QdslError(
                f"the configuration is of a quantized model, and {self.source.folder} has no such weights"
            )
        self.groups = {} if pre_quantized else self._choose()  # the layers to be quantized here
        self.chosen = {layer: format for format, alike in self.groups.items() for layer in alike}
        self.routes: dict[str, Route] = {}  # of the withheld tensors, by the model's keys
        self.parts: dict[str, int] = {}  # of each stack that is stored apart
        self.sizes: dict[str, int] = {}  # in bytes, by the keys of the stubs
        self._ignored = model._keys_to_ignore_on_load_unexpected

    def withhold(self, transforms: Sequence[Any]) -> None:
        model, source, own = self.model, self.source, self.model.state_dict()
        places = {layer.key: layer for layer in self.chosen}
        for route in find_routes(model, source.tensors, source.oriented, transforms)[0]:
            made = route.apply(source.tensors.__getitem__)
            fits = all(key in own and own[key].shape == tensor.shape for key, tensor in made.items())
            if stored := [source.outlines[key] for key in route.keys if key in source.packed]:
                size = sum(_nbytes(each.format, each.shape, each.dtype) for each in stored) // len(made)
                self.sizes |= dict.fromkeys((key + _STUB for key in made), size)
            elif fits and made.keys() & places.keys():
                self.sizes |= {key + _STUB: own[key].nbytes for key in made}
                for layer in (places[key] for key in made if key in places):
                    self.sizes[layer.key + _STUB] = _nbytes(self.chosen[layer], layer.shape, layer.dtype)
                if route.target in places:
                    self.parts |= {layer.key: len(parts) for layer, parts in route.stacks(places).items()}
            else:
                continue
            self.routes |= dict.fromkeys(made, route)
        for key in self.routes:
            module, name = self._place(key)
            blank = module._parameters.pop(name).detach()  # for parents that initialize it
            setattr(module, name, blank)
            module.register_buffer(name + _STUB, blank.new_empty(1, dtype=torch.uint8), persistent=False)
        stored_keys = [*self.routes, *(key for route in self._distinct_routes() for key in route.keys)]
        endings = {re.escape(".".join(key.split(".")[-2:])) for key in stored_keys}
        model._keys_to_ignore_on_load_unexpected = {
            *(self._ignored or ()),
            *(rf"{each}(:\w+)?$" for each in endings),
        }

    def finish(self) -> None:
        self.model._keys_to_ignore_on_load_unexpected = self._ignored
        devices, hooks = {}, {}
        for key in self.routes:
            module, name = self._place(key)
            devices[key] = module._buffers.pop(name + _STUB).device
            setattr(module, name, Parameter(getattr(module, name)))
        # accelerate's hooks come off for the while, as they would bring an offloaded weight to the GPU.
        for name in {key.rpartition(".")[0] for key in (*self.routes, *(layer.key for layer in self.chosen))}:
            if hook := vars(module := self.model.get_submodule(name)).pop("_hf_hook", None):
                hooks[name], hook.offload_buffers = hook, False
                del module.forward, module._old_forward
        view, wide = PlainModel(self.model), architectures.float32_keys(self.model)
        with Reader(self.source) as reader:
            read = self._read if self.pre_quantized else self._quantize
            quantized, plain = read(view, reader, devices)
            for key, value in plain.items():
                module, name = self._place(key)
                dtype = torch.float32 if key in wide else getattr(module, name).dtype
                setattr(module, name, Parameter(value.to(devices[key], dtype, copy=True)))
        new = view.new_layers(quantized, self.config.activations, None)
        view.commit(new)
        for name in {*new, *hooks}:
            module = self.model.get_submodule(name)
            if name in hooks:
                add_hook(module, hooks[name])
            for holder in module.modules() if self._is_offloaded(f"{name}.") else ():
                if isinstance(holder, QuantizedWeight):
                    holder.offload()
        LOG.info("from_pretrained: %s", layers.share(quantized, view.parameters))

    def _choose(self) -> dict[Format, list[Layer]]:
        """The layers of each format. As in `convert`, a glob may also name a layer by its stored keys."""
        model, config, stored = self.model, self.config, self.source.tensors
        routes = find_routes(model, stored)[0]
        aliases = {key: route.keys for route in routes for key in route.apply(stored.__getitem__)}
        chosen = layers.skipping(layers.of_model(model), config.skip, [*model.state_dict(), *stored], aliases)
        groups = layers.by_format(layers.require_some(chosen), config.weights, config.layers, aliases)
        check_swap(groups, config.activations)
        return groups

    def _read(self, view: PlainModel, reader: Reader, devices: Mapping[str, torch.device]) -> Any:
        quantized, plain = loading.assemble(
            view, self._distinct_routes(), reader.read_copy, lambda key: self._home(key, devices[key])
        )
        loading.check_formats(quantized, self.config.activations)
        return quantized, plain

    def _quantize(
        self, view: PlainModel, reader: Reader, devices: Mapping[str, torch.device]
    ) -> tuple[Weights, dict[str, Tensor]]:
        def weight_of(layer: Layer) -> Tensor:
            if layer.key not in self.routes:  # transformers has loaded it, from another kind of file
                return view.weight(layer)
            made = self.routes[layer.key].apply(reader.read)[layer.key]
            return layer.oriented(made).to(devices[layer.key], layer.dtype)

        quantized: Weights = {}
        for format, alike in self.groups.items():
            checked = suitability.keeps_values(format)
            for layer, parts in weights.quantize_layers(
                format, alike, weight_of, parts=self.parts, checked=checked
            ):
                quantized[layer] = [q.to(self._home(layer.key, q.device)) for q in parts]
        others = self.routes.keys() - {layer.key for layer in self.chosen}
        return quantized, {key: self.routes[key].apply(reader.read)[key] for key in others}

    def _distinct_routes(self) -> list[Route]:
        return list({route.target: route for route in self.routes.values()}.values())

    def _place(self, key: str) -> tuple[Any, str]:
        module, _, name = key.rpartition(".")
        return self.model.get_submodule(module), name

    def _is_offloaded(self, key: str) -> bool:
        return str(get_device(getattr(self.model, "hf_device_map", {"": 0}), key)) in ("cpu", "disk")

    def _home(self, key: str, device: torch.device) -> torch.device:
        return torch.device("cpu") if self._is_offloaded(key) else device


@cache
def _nbytes(format: Format, shape: torch.Size, dtype: torch.dtype) -> int:
    recipe = recipe_of(format.definition.export(), FLOATS[dtype])
    return shape[:-2].numel() * sum(tensor.nbytes(*shape[-2:]) for tensor in recipe.tensors)
