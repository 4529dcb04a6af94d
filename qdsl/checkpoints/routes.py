"""How a checkpoint's tensors become a model's: renamed, and perhaps joined or split, as transformers does."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.checkpoints import architectures, modules
from qdsl.checkpoints.layers import Layer

# The keys of a stack that is stored apart: for each part, such as gate and up, those of all the experts.
Parts = list[list[str]]

# transformers gives Llama 4 a module for each expert when it reads compressed-tensors, with these layers.
SPLIT_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass
class Route:
    """Stored tensors that are loaded together, and what makes the model's tensors of them."""

    model: Any
    target: str  # the model's key, or the first of several
    converter: Any  # transformers' WeightConverter, or None where a tensor is only renamed
    patterns: dict[str, str] = field(default_factory=dict)  # the converter's pattern for each stored key
    transposes: bool = (
        False  # a weight that is stored quantized, for a model that has it as [inputs, outputs]
    )

    @property
    def keys(self) -> list[str]:
        return list(self.patterns)

    def apply(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The model's tensors, by its keys."""
        if self.converter is None:
            return {self.target: read(self.keys[0]).mT if self.transposes else read(self.keys[0])}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.target, key, pattern, read(key))
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {key: tensor[0] if isinstance(tensor, list) else tensor for key, tensor in made.items()}

    def stacks(self, layers: Mapping[str, Layer]) -> dict[Layer, Parts]:
        """What each layer is stacked from, if the route does no more than that. Numbered stand-ins tell."""
        if len(keys := self.keys) < layers[self.target].shape[0] or not layers[self.target].is_stack:
            return {}
        rows, cols, found = 2, 4, {}
        stand_ins = torch.arange(len(keys) * rows * cols).view(-1, rows, cols)
        try:
            for key, made in self.apply(dict(zip(keys, stand_ins, strict=True)).__getitem__).items():
                pieces = layers[key].oriented(made).reshape(layers[key].shape[0], -1, rows, cols)
                numbers = pieces[..., 0, 0] // (rows * cols)
                if not torch.equal(stand_ins[numbers], pieces):
                    return {}
                found[layers[key]] = [[keys[number] for number in part] for part in numbers.T.tolist()]
        except (RuntimeError, ValueError, LookupError):  # the converter does more, and needs the real sizes
            return {}
        return found

    def rows(self, stored: Mapping[str, Any]) -> dict[str, Tensor]:
        """Which rows of the joined matrices each tensor has, if the route does no more than move rows."""
        if self.converter is None or any(len(stored[key].shape) != 2 for key in self.keys):
            return {}
        heights = [stored[key].shape[0] for key in self.keys]
        numbered = torch.arange(2 * sum(heights)).view(-1, 2)
        try:
            made = self.apply(dict(zip(self.keys, numbered.split(heights), strict=True)).__getitem__)
        except (RuntimeError, ValueError, LookupError):
            return {}
        found = {key: each[..., 0].flatten() // 2 for key, each in made.items()}
        return found if all(torch.equal(numbered[found[key]], made[key]) for key in made) else {}


def find_routes(
    model: Module,
    keys: Iterable[str],
    oriented: Mapping[str, torch.Size] | None = None,
    transforms: Any = None,
) -> tuple[list[Route], list[str]]:
    """The routes of a checkpoint's `keys` into the model, and the keys that have no place in it.

    `oriented` has the shapes of the quantized weights, which are [outputs, inputs] whatever the plain ones
    are. `transforms` are transformers' own, unless others are given.
    """
    routes, strays = _plain_routes(model, keys, transforms)
    for route in routes:
        shape = (oriented or {}).get(route.keys[0])
        # A quantized stack is as the model has it: whoever wrote it has done what the converter would.
        if shape and (route.converter is None or (len(route.keys) == 1 and len(shape) == 3)):
            owner, _, attribute = route.target.rpartition(".")
            route.converter, route.transposes = (
                None,
                modules.weights_of(model.get_submodule(owner)).get(attribute, False),
            )
    return routes, strays


def _plain_routes(model: Module, keys: Iterable[str], transforms: Any) -> tuple[list[Route], list[str]]:
    own = model.state_dict()
    if not architectures.is_known(model):
        keys = list(keys)
        routes = [Route(model, key, None, {key: key}) for key in keys if key in own]
        return routes, [key for key in keys if key not in own]

    from transformers import core_model_loading as loading

    transforms = [
        *(transforms_of(model) if transforms is None else transforms),
        *_joining_split_experts(model),
    ]
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    trunk = str(model.base_model_prefix)
    found: dict[str, Route] = {}
    strays = []
    for key in sorted(keys, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, trunk, own)
        if target not in own and key in own:
            target, pattern = key, None
        if target not in own or (target in found and pattern is None):
            strays.append(key)
            continue
        route = found.setdefault(target, Route(model, target, by_pattern[pattern] if pattern else None))
        route.patterns[key] = pattern or key
    return list(found.values()), strays


def transforms_of(model: Any) -> list[Any]:
    """transformers' renamings and converters for one of its models."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def _joining_split_experts(model: Module) -> list[Any]:
    from transformers import core_model_loading as loading

    if not any(modules.routing_of(module) is modules.Routing.EVEN for module in model.modules()):
        return []
    stack, join, transpose = loading.MergeModulelist(0), loading.Concatenate(1), loading.Transpose(1, 2)
    return [
        loading.WeightConverter(
            [f"experts.*.{part}.weight" for part in parts],
            f"experts.{name}",
            [stack, join, transpose] if len(parts) > 1 else [stack, transpose],
        )
        for name, parts in SPLIT_EXPERTS.items()
    ]
