"""What a conversion will write. Making the plan writes nothing, and refuses all that needs no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import hosts, layers, requantizing, suitability, vllm, weights
from qdsl.checkpoints.calibrated import CALIBRATED_NOTE, Gptq
from qdsl.checkpoints.chunked import Shared
from qdsl.checkpoints.files import VERSION, Contents
from qdsl.checkpoints.inventory import Inventory, take_inventory
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.outputs import Output, Outputs, is_split, list_outputs
from qdsl.checkpoints.own_kind import Settings, plain_layers
from qdsl.checkpoints.routes import SPLIT_EXPERTS
from qdsl.checkpoints.schemes import Scheme, find_scheme
from qdsl.checkpoints.sources import INDEX, OWN_INDEX, SourceModel
from qdsl.checkpoints.standins import StandIn
from qdsl.errors import QdslError
from qdsl.model.numbers import BF16

COMPRESSED_TENSORS, OWN = KINDS = "compressed-tensors", "qdsl"

# The entry of config.json that names a model's weights. transformers stops if it names no such file.
_WEIGHTS_ENTRY = "transformers_weights"


@dataclass(frozen=True)
class Conversion:
    """A source's tensors, which of them are quantized, and the kind of checkpoint that will hold them."""

    source: SourceModel
    inventory: Inventory
    chosen: list[Layer]
    outputs: Outputs
    activations: Format | None = None
    scheme: Scheme | None = None  # None for qdsl's own kind of checkpoint
    objections: Mapping[str, str] = field(default_factory=dict)  # of each host that cannot read it
    notes: Sequence[str] = ()  # why it is not of the other kind, or why layers stay plain
    rounded_twice: int = 0  # the weights of a quantized source that were quantized again, once that is known
    calibration: Gptq | None = None

    def __str__(self) -> str:
        kind = f"{COMPRESSED_TENSORS} {self.scheme.title}" if self.scheme else "qdsl's own kind"
        stored = sum(each.sources[0] in self.source.packed for each in self.outputs.fused)
        counts = {format: len(names) for format, names in self.by_format.items()}
        lines = [
            f"{layers.census(counts)}, as a checkpoint of {kind}",
            layers.share(self.chosen, self.inventory.parameters),
            *([CALIBRATED_NOTE] if self.calibration else []),
            *requantizing.history(stored - self.rounded_twice, self.rounded_twice),
            *self._readers(),
            *self.notes,
        ]
        if self.inventory.doubt:
            lines.append(f"The layers were chosen by their names, as {self.inventory.doubt}")
        return "\n  ".join(lines)

    @cached_property
    def layers(self) -> list[str]:
        """The names of the quantized weights, as they are stored."""
        return [output.name for output in self.outputs.tensors if output.layer]

    @cached_property
    def by_format(self) -> dict[Format, list[str]]:
        """The names of the quantized weights, for each format."""
        names: dict[Format, list[str]] = {format: [] for format in self.outputs.formats.values()}
        for output in filter(self.outputs.formats.__contains__, self.outputs.tensors):
            names[self.outputs.formats[output]].append(output.name)
        return names

    @property
    def format(self) -> Format:
        """The format of the layers that have none of their own."""
        return next(iter(self.by_format))

    @cached_property
    def formats(self) -> dict[Layer, Format]:
        """The format of each of the model's layers. Layers that are stored as one tensor have one."""
        stored = {each.sources[0]: format for each, format in self.outputs.formats.items()}
        own = {each.layer: format for each, format in self.outputs.formats.items()}
        return {
            each: own.get(each) or stored[self.inventory.routes[each.key].keys[0]] for each in self.chosen
        }

    @property
    def parts(self) -> dict[str, int]:
        """For the stacks that are stored as a matrix for each expert, how many each expert has."""
        split = (layer for layer in self.chosen if self.scheme and is_split(self.inventory, layer))
        apart = {key: len(parts) for key, parts in self.inventory.parts.items()}
        return apart | {layer.key: len(SPLIT_EXPERTS[layer.attribute]) for layer in split}

    @cached_property
    def shards(self) -> list[str]:
        """The files' names. Those of qdsl's own kind hide from transformers, which would load noise."""
        stem, count = "model" if self.scheme else OWN, len(self.source.shards)
        numbers = [f"-{number:05}-of-{count:05}" for number in range(1, count + 1)] if count > 1 else [""]
        return [f"{stem}{number}.safetensors" for number in numbers]

    @property
    def index(self) -> str | None:
        return None if len(self.shards) == 1 else INDEX if self.scheme else OWN_INDEX

    @cached_property
    def settings(self) -> Settings:
        """The `quantization_config` of a checkpoint of qdsl's own kind."""
        plain = {
            each.key: each.make(self.source.tensors.__getitem__)
            for each in self.outputs.tensors
            if not each.layer
        }
        names = plain_layers(plain, (each.key for each in self.outputs.fused))
        return Settings(list(self.by_format), self.activations, names, self.index or self.shards[0])

    @cached_property
    def config(self) -> dict[str, Any]:
        config = {key: value for key, value in self.source.config.items() if key != _WEIGHTS_ENTRY}
        if not self.scheme:
            return config | {"quantization_config": self.settings.to_dict()}
        if reason := self.objections.get(hosts.TRANSFORMERS):
            config[_WEIGHTS_ENTRY] = f"none, because transformers cannot read this checkpoint: {reason}"
        ignored = hosts.ignored(self.source, self.inventory, self.chosen, self.outputs)
        settings = self.scheme.config(ignored)
        if hosts.decodes_on_loading(self.inventory, self.chosen, self.scheme):
            settings["dequantize"] = True
        return config | {"quantization_config": settings}

    @property
    def manifest(self) -> dict[str, Any]:
        """All that decides the shards' contents."""
        stats = {shard.name: shard.stat() for shard in self.source.shards}
        others = list(self.by_format.items())[1:]
        return {
            "version": VERSION,
            "kind": COMPRESSED_TENSORS if self.scheme else OWN,
            "format": self.format.definition.export(),
            "other_formats": {format.definition.export(): names for format, names in others},
            "calibration": self.calibration and self.calibration.describe(),
            "source": {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()},
            "shards": self.shards,
            "layers": self.layers,
        }

    def quantize(
        self, format: Format, weight: Tensor, name: str | None = None, shared: Shared | None = None
    ) -> Quantized:
        """A weight as the checkpoint stores it."""
        if self.scheme:
            self.scheme.check_width(weight.shape[-1])
        target = self.scheme.format if self.scheme else format
        return weights.quantize_layer(format, weight, name, target, shared)

    def try_shape(self, format: Format, weight: Tensor) -> None:
        """Quantizes a weight on the meta device, with what calibration would give the format."""
        self.quantize(
            format, weight, shared=weights.with_equal_importance(format, weight) if self.calibration else None
        )

    def in_scheme(self, q: Quantized) -> Quantized:
        """A weight that is quantized already, as the checkpoint stores it."""
        return q.repack(self.scheme.format) if self.scheme else q

    def repack(self, format: Format, weight: Tensor, device: torch.device) -> Quantized | None:
        """A quantized source's weight as the checkpoint stores it, if that keeps its values."""
        if not isinstance(weight, StandIn) or (stored := weight.quantized(device)) is None:
            return None
        q = requantizing.repack_layer(format, stored)
        return requantizing.repack_layer(self.scheme.format, q) if self.scheme and q is not None else q

    def add(self, contents: Contents, output: Output, q: Quantized) -> None:
        if self.scheme:
            self.scheme.add(contents, output.name, q)
        else:
            contents.add(output.key, q)
            contents.store(output.key, self.settings.describe(q, output.transposes(self.source)))

    def _readers(self) -> list[str]:
        reasons = dict(self.objections)
        if self.scheme and not vllm.has_architecture(self.source, self.inventory):
            reasons[hosts.VLLM] = "it has no quantized model of this architecture"
        hedge = " if it knows these tensors" if self.inventory.doubt else ""
        how = dict.fromkeys((hosts.TRANSFORMERS, hosts.VLLM), hedge)
        if not self.scheme:
            how[hosts.TRANSFORMERS] = f" after `import qdsl.hf`{hedge and ',' + hedge}"
            is_known = vllm.has_architecture(self.source, self.inventory)
            how[hosts.VLLM] = f" with qdsl installed{'' if is_known else ', if it runs this architecture'}"
        return [
            *(
                f"{host} does not open it: {reasons[host]}"
                if host in reasons
                else f"{host} opens it{how[host]}"
                for host in how
            ),
            *([] if self.scheme else ["qdsl.nn.load opens it"]),
        ]


def make_plan(
    source: SourceModel,
    format: Format,
    activations: Format | None,
    kind: str | None,
    skip: Sequence[str],
    globs: Mapping[str, Format],
    calibration: Gptq | None = None,
) -> Conversion:
    if kind not in (None, *KINDS):
        raise QdslError(f"unknown kind of checkpoint '{kind}'; the kinds are {' and '.join(KINDS)}")
    inventory = take_inventory(source, skip)
    chosen = layers.by_format(inventory.layers, format, globs, inventory.aliases)
    if calibration and inventory.doubt:
        raise QdslError(f"cannot run {source.folder} to calibrate it, as {inventory.doubt}")
    outputs = list_outputs(source, inventory, chosen, None)
    objections = hosts.objections_to_own_kind(source, outputs)
    plan = Conversion(source, inventory, inventory.layers, outputs, activations, None, objections)
    if activations and kind == COMPRESSED_TENSORS:
        raise QdslError(f"the schemes of {COMPRESSED_TENSORS} have their own formats for activations")
    if len(chosen) > 1 and kind == COMPRESSED_TENSORS:
        raise QdslError(f"qdsl writes {COMPRESSED_TENSORS} in one format; --as {OWN} holds several")
    for own, alike in chosen.items():
        if suitability.is_rotated(own):
            raise _not_undone(plan, own, "rotated")
        if activations:
            suitability.check_activations(alike, own, activations)
    if kind != OWN and not activations and len(chosen) == 1:
        plan = _compressed(plan, is_asked_for=kind == COMPRESSED_TENSORS)
    plan = replace(plan, calibration=calibration)
    for own in chosen:
        _check_fit(plan, own)
    return plan


def _check_fit(plan: Conversion, format: Format) -> None:
    """Refuses a format that cannot hold its layers."""
    source = plan.source
    heading = f"{format.name} cannot hold these layers"
    if plan.scheme:
        heading += (
            f" as {COMPRESSED_TENSORS} {plan.scheme.title} (choose another block, --skip or --as {OWN})"
        )
    # A format that has no encoder may still take a quantized source's codes.
    only_decodes = any(each.must_be_given for each in format.definition.recipe(BF16).fields)
    rounded = (
        each
        for each in plan.outputs.tensors
        if plan.outputs.formats.get(each) == format
        and not (only_decodes and each.sources[0] in source.packed)
    )
    matrices = {each.name: each.make(source.tensors.__getitem__) for each in rounded}
    suitability.check_shapes(matrices, partial(plan.try_shape, format), heading)
    if not suitability.keeps_values(format):
        raise _not_undone(plan, format, "transformed by a stage")


def _not_undone(plan: Conversion, format: Format, how: str) -> QdslError:
    names = layers.some(plan.by_format[format])
    return QdslError(
        f"{format.name} cannot hold {names}: their weights would come back {how}, "
        "and nothing that opens the checkpoint undoes that"
    )


def _compressed(own: Conversion, is_asked_for: bool) -> Conversion:
    """The plan for compressed-tensors, or `own` if that is impossible, or neither right nor asked for."""
    source, format, inventory = own.source, own.format, own.inventory
    scheme = find_scheme(format, {layer.dtype for layer in own.chosen})
    if scheme:
        chosen, obstacles = hosts.readable(source, inventory, scheme)
    else:
        chosen, obstacles = [], [f"none of its schemes has the types, blocks and decode of {format.name}"]
    if is_asked_for and not chosen:
        raise QdslError(f"cannot write {COMPRESSED_TENSORS}: {obstacles[0]}; --as {OWN} holds any format")
    if not scheme:
        return own
    # Whoever names a format of compressed-tensors wants its hosts more than they want every layer.
    if not chosen or (obstacles and not is_asked_for and not scheme.is_home_of(format)):
        return replace(own, notes=[f"It is not {COMPRESSED_TENSORS}, because {why}" for why in obstacles])
    outputs = list_outputs(source, inventory, {format: chosen}, scheme)
    objections = hosts.objections(source, inventory, chosen, outputs, scheme)
    if objections and not is_asked_for:
        notes = [
            f"It is not {COMPRESSED_TENSORS}, which {host} would not open: {why}"
            for host, why in objections.items()
        ]
        return replace(own, notes=notes)
    notes = [f"Some layers stay plain, because {why}; --as {OWN} quantizes them" for why in obstacles]
    return Conversion(source, inventory, chosen, outputs, None, scheme, objections, notes)
