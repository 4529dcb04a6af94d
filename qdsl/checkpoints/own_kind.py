"""What hosts read of qdsl's own kind of checkpoint. docs/checkpoints.md defines it.

Their loaders pass on the configuration and the tensors, and no file's metadata. So the configuration has the
formats, and a small tensor under each weight's own key says what its parts make up. A host that takes that
for the weight stops at its shape.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qdsl.api.formats import Format, restore
from qdsl.api.quantized import Outline, Quantized
from qdsl.checkpoints.files import VERSION, check_version
from qdsl.checkpoints.layers import EXPERT, matrices
from qdsl.checkpoints.standins import StandIn
from qdsl.dispatch.tasks import FLOATS, FLOATS_BY_NAME
from qdsl.errors import QdslError

METHOD = "qdsl"
_OPENING = b'{"format":'


class Description(NamedTuple):
    outline: Outline
    transposed: bool  # the plain checkpoint has the weight as [inputs, outputs]

    @property
    def parts(self) -> tuple[str, ...]:
        return *self.outline.format._tensors, *self.outline.format._arrays

    def weight(self, parts: Mapping[str, Tensor]) -> Quantized:
        return self.outline.unflatten({name: parts[name] for name in self.parts})._adopted()


@dataclass(frozen=True)
class Settings:
    """The `quantization_config` of config.json."""

    formats: Sequence[Format]  # of the weights
    activations: Format | None = None
    plain: Sequence[str] = ()  # the layers, and blocks of experts, that are not quantized
    weights_file: str | None = None  # the shard or the index, where it has not the usual name

    @staticmethod
    def parse(config: Mapping[str, Any]) -> "Settings":
        check_version("the quantization_config", config.get("version"))
        plain, file = config.get("plain") or [], config.get("weights_file")
        for entry, is_sound in {
            "formats": config.get("formats") and _are_texts(config["formats"]),
            "activations": isinstance(config.get("activations"), str | None),
            "plain": _are_texts(plain),
            "weights_file": isinstance(file, str | None),
        }.items():
            if not is_sound:
                raise QdslError(
                    f"the quantization_config is damaged: its '{entry}' is {config.get(entry)!r:.60}"
                )
        try:
            inputs = restore(config["activations"]) if config.get("activations") else None
            formats = [restore(text) for text in config["formats"]]
        except QdslError as error:
            raise QdslError(f"the quantization_config is damaged: {error}") from error
        return Settings(formats, inputs, plain, file)

    def to_dict(self) -> dict[str, Any]:
        return {
            "quant_method": METHOD,
            "version": VERSION,
            "formats": [format.definition.export() for format in self.formats],
            "activations": self.activations and self.activations.definition.export(),
            "plain": list(self.plain),
            "weights_file": self.weights_file,
        }

    def describe(self, q: Quantized, transposed: bool) -> Tensor:
        """The tensor that goes under the weight's own key."""
        entry = {"format": self.formats.index(q.format), "shape": list(q.shape), "dtype": FLOATS[q.dtype]}
        text = json.dumps(entry | {"transposed": transposed}, separators=(",", ":"))
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def description(self, key: str, tensor: Tensor) -> Description | None:
        """What a stored tensor describes, if it is one that `describe` made."""
        if (
            tensor.dtype != torch.uint8
            or tensor.dim() != 1
            or bytes(tensor[: len(_OPENING)].tolist()) != _OPENING
        ):
            return None
        try:
            entry = json.loads(bytes(tensor.tolist()))
            shape, dtype = torch.Size(entry["shape"]), FLOATS_BY_NAME[entry["dtype"]]
            outline = Outline(self.formats[entry["format"]], shape, dtype, batched=len(shape) > 2)
            return Description(outline, entry["transposed"])
        except (ValueError, LookupError, TypeError) as error:
            raise QdslError(f"'{key}' does not fit the quantization_config ({error!r})") from error

    def stand_ins(self, stored: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """A checkpoint's tensors in any order, with a stand-in for each weight once its parts have come."""
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        described: dict[str, Description] = {}
        done: set[str] = set()
        for key, tensor in stored:
            name, _, part = key.partition(":")
            if part:
                parts[name][part] = tensor
            elif description := self.description(key, tensor):
                described[name] = description
            else:
                yield key, tensor
            if name in described and parts[name].keys() >= set(described[name].parts):
                if name in done:
                    raise QdslError(f"the checkpoint's files hold '{name}' twice; remove the older ones")
                done.add(name)
                description = described.pop(name)
                stand_in = StandIn.of(description.weight(parts.pop(name)))
                yield name, stand_in.mT if description.transposed else stand_in
        if described:
            raise QdslError(f"the checkpoint lacks a part of '{min(described)}'")


def plain_layers(tensors: Mapping[str, Tensor], quantized: Iterable[str]) -> list[str]:
    """The names of the layers among plain `tensors`. Experts go by their block, if all of it is plain."""

    def unit(key: str, is_stack: bool) -> str:
        if EXPERT.search(key):
            return f"{EXPERT.split(key)[0]}.experts"
        return key.rpartition(".")[0] if is_stack else key.removesuffix(".weight")

    stacks = (key for key, tensor in tensors.items() if tensor.dim() == 3 and "experts" in key)
    units = {*(unit(name, False) for name in matrices(tensors)), *(unit(key, True) for key in stacks)}
    return sorted(units - {unit(key, True) for key in quantized})


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
