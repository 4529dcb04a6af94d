"""The tensors of a new checkpoint, and what each is made of. Nearly all keep the source's keys."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from qdsl.api.cutting import gather
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import modules
from qdsl.checkpoints.inventory import Inventory
from qdsl.checkpoints.layers import Layer, fused
from qdsl.checkpoints.methods import Read
from qdsl.checkpoints.routes import SPLIT_EXPERTS, Route
from qdsl.checkpoints.schemes import Scheme
from qdsl.checkpoints.sources import SourceModel
from qdsl.checkpoints.standins import StandIn
from qdsl.model.numbers import BF16

# The parts of each layer's quantized weight.
Quantizeds = Mapping[Layer, Sequence[Quantized]]


@dataclass(frozen=True, eq=False)
class Output:
    """One tensor of the new checkpoint."""

    key: str
    sources: Sequence[str]  # it goes to the shard of the first
    make: Callable[[Read], Tensor]  # as [outputs, inputs], if it is quantized
    layer: Layer | None = None  # that it is a weight of, if it is quantized
    cut: Callable[[Quantizeds], Quantized] | None = None  # takes it from layers, unless it is all of its own

    def taken_from(self, layers: Quantizeds) -> Quantized:
        """The weight, from the model's layers when those are quantized first."""
        assert self.layer
        return self.cut(layers) if self.cut else layers[self.layer][0]

    @property
    def name(self) -> str:
        return self.key.removesuffix(".weight")

    def transposes(self, source: SourceModel) -> bool:
        """Whether a plain checkpoint has this weight as [inputs, outputs]."""
        if self.sources[0] in source.oriented:
            return bool(self.layer and self.layer.transposed and self.key == self.sources[0])
        made = self.make(lambda key: StandIn.of(source.tensors[key]))
        return isinstance(made, StandIn) and made.is_transposed


@dataclass(frozen=True)
class Outputs:
    tensors: list[Output]
    fused: dict[Output, tuple[Output, ...]]  # the group of each quantized one
    formats: dict[Output, Format]  # and its format


def list_outputs(
    source: SourceModel, inventory: Inventory, chosen: Mapping[Format, Sequence[Layer]], scheme: Scheme | None
) -> Outputs:
    """The new checkpoint's tensors, with the `chosen` layers quantized in a scheme or in qdsl's own kind."""
    groups: dict[tuple[Output, ...], Format] = {}
    layers: list[Layer] = []  # those that are not quantized as they are stored
    for format, alike in chosen.items():
        as_stored = cut_by_hosts(source, inventory, alike) if is_by_rows(format, scheme) else set()
        for layer in as_stored:
            if (route := inventory.routes[layer.key]).target == layer.key:
                cuts = (partial(_stored_rows, source, route, as_stored, key) for key in route.keys)
                groups |= {
                    (_kept(key, layer, cut),): format for key, cut in zip(route.keys, cuts, strict=True)
                }
        layers += (others := [layer for layer in alike if layer not in as_stored])
        groups |= dict.fromkeys(_fused_outputs(inventory, others, scheme), format)
    made = {output.key: output for group in groups for output in group}
    # A stored tensor that holds several weights is taken apart for those that stay plain too.
    rewritten = (inventory.routes[each.key] for each in layers if each.key not in inventory.parts)
    for route in {route.target: route for route in rewritten if route.converter}.values():
        for key in route.apply(source.tensors.__getitem__):
            made.setdefault(key, Output(key, route.keys, partial(_assembled, route, key)))
    for layer in inventory.skipped if scheme else ():
        if is_split(inventory, layer):
            made |= {
                each.key: each for expert in _split(inventory, layer, quantized=False) for each in expert
            }
    used = {key for output in made.values() for key in output.sources}
    flipped = {route.keys[0] for route in inventory.routes.values() if route.transposes}
    tensors = [
        *(_kept(key, flips=key in flipped) for key in source.tensors if key not in used),
        *made.values(),
    ]
    return Outputs(
        sorted(tensors, key=lambda each: each.key),
        {each: group for group in groups for each in group},
        {each: format for group, format in groups.items() for each in group},
    )


def is_by_rows(format: Format, scheme: Scheme | None) -> bool:
    """Whether each row is quantized by itself, and the checkpoint's readers can cut between rows."""
    fields = format.definition.recipe(BF16).fields
    return scheme.is_by_rows if scheme else all(field.codes.grid.block.rows == 1 for field in fields)


def cut_by_hosts(source: SourceModel, inventory: Inventory, layers: Sequence[Layer]) -> set[Layer]:
    """The layers that are rows of a stored weight, which can be quantized whole for the hosts to cut."""
    linears = {layer.key: layer for layer in layers if not layer.is_stack}
    routes = (route for key in linears if (route := inventory.routes[key]).target == key)
    made = (
        route.rows(source.tensors) for route in routes if all(key.endswith(".weight") for key in route.keys)
    )
    return {linears[key] for keys in made if keys.keys() <= linears.keys() for key in keys}


def is_split(inventory: Inventory, layer: Layer) -> bool:
    """Whether the layer is a stored stack that compressed-tensors holds as a matrix for each expert."""
    if not layer.is_stack or layer.key in inventory.parts:
        return False
    return modules.routing_of(inventory.model.get_submodule(layer.module)) is modules.Routing.EVEN


def _fused_outputs(
    inventory: Inventory, layers: Sequence[Layer], scheme: Scheme | None
) -> Iterator[tuple[Output, ...]]:
    """The layers' tensors, in the groups that engines multiply as one matrix."""
    for group in fused(layers):
        if not group[0].is_stack:
            yield tuple(_whole(inventory, layer) for layer in group)
        elif parts := inventory.parts.get(group[0].key):
            for expert, keys in enumerate(zip(*parts, strict=True)):
                cuts = (partial(_of_expert, group[0], expert, part) for part in range(len(keys)))
                yield tuple(map(_kept, keys, repeat(group[0]), cuts))
        elif scheme and is_split(inventory, group[0]):
            yield from _split(inventory, group[0], quantized=True)
        else:
            yield (_whole(inventory, group[0]),)


def _kept(key: str, layer: Layer | None = None, cut: Any = None, flips: bool = False) -> Output:
    return Output(key, [key], lambda read: read(key).mT if flips else read(key), layer, cut)


def _of_expert(layer: Layer, expert: int, part: int, layers: Quantizeds) -> Quantized:
    return layers[layer][part][expert]


def _stored_rows(
    source: SourceModel, route: Route, cut: set[Layer], key: str, layers: Quantizeds
) -> Quantized:
    """A stored matrix, from the layers that hosts cut out of it and its siblings."""
    by_key, rows = {layer.key: layer for layer in cut}, route.rows(source.tensors)
    heights = [len(source.tensors[each]) for each in route.keys]
    picks = torch.cat(list(rows.values())).argsort().split(heights)[route.keys.index(key)]
    return gather([layers[by_key[each]][0] for each in rows], 0, picks.numpy())


def _whole(inventory: Inventory, layer: Layer) -> Output:
    """The output for a weight that loading would cut or reorder: as the model has it, under its key."""
    route = inventory.routes[layer.key]
    key = inventory.stored_key(layer) or layer.key
    return Output(key, route.keys, lambda read: layer.oriented(_assembled(route, layer.key, read)), layer)


def _assembled(route: Route, key: str, read: Read) -> Tensor:
    return route.apply(read)[key]


def _split(inventory: Inventory, layer: Layer, quantized: bool) -> Iterator[tuple[Output, ...]]:
    whole, names = _whole(inventory, layer), SPLIT_EXPERTS[layer.attribute]

    def piece(expert: int, part: int) -> Output:
        key = f"{whole.key.rpartition('.')[0]}.{expert}.{names[part]}.weight"
        return Output(
            key,
            whole.sources,
            lambda read: whole.make(read)[expert].chunk(len(names))[part],
            layer if quantized else None,
            partial(_of_expert, layer, expert, part),
        )

    for expert in range(layer.shape[0]):
        yield tuple(piece(expert, part) for part in range(len(names)))
