"""What a conversion will write. Making the plan raises every refusal, and writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import layers
from qdsl.checkpoints.chunked import quantize_as
from qdsl.checkpoints.files import VERSION
from qdsl.checkpoints.schemes import Scheme, find_scheme
from qdsl.checkpoints.sources import INDEX, Source
from qdsl.errors import QdslError

COMPRESSED_TENSORS, OWN = KINDS = "compressed-tensors", "qdsl"


@dataclass(frozen=True)
class Plan:
    source: Source
    format: Format
    layers: list[str]  # those to quantize
    scheme: Scheme | None  # None for qdsl's own kind of checkpoint

    def __str__(self) -> str:
        kind = "qdsl's own kind, which transformers does not read"
        if self.scheme:
            kind = f"{COMPRESSED_TENSORS} {self.scheme.title}"
        return f"{len(self.layers)} layers in {self.format.name}, as a checkpoint of {kind}"

    @property
    def shards(self) -> list[str]:
        """transformers would fill with noise the weights that it cannot read, so it must not find them."""
        stem, count = "model" if self.scheme else OWN, len(self.source.shards)
        numbers = [f"-{number:05}-of-{count:05}" for number in range(1, count + 1)] if count > 1 else [""]
        return [f"{stem}{number}.safetensors" for number in numbers]

    @property
    def has_index(self) -> bool:
        return self.scheme is not None and len(self.shards) > 1

    @property
    def config(self) -> dict[str, Any]:
        if not self.scheme:
            return self.source.config
        ignored = layers.matrices(self.source.floats).keys() - self.layers
        return self.source.config | {"quantization_config": self.scheme.config(list(ignored))}

    @property
    def manifest(self) -> dict[str, Any]:
        side_files = [file.name for file in self.source.side_files]
        stats = {shard.name: shard.stat() for shard in self.source.shards}
        return {
            "version": VERSION,
            "kind": COMPRESSED_TENSORS if self.scheme else OWN,
            "format": self.format.definition.export(),
            "source": {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()},
            "shards": self.shards,
            "files": self.shards + side_files + ([INDEX] if self.has_index else []),
            "layers": self.layers,
        }

    def quantize(self, weight: Tensor) -> Quantized:
        """A layer's weight as the checkpoint stores it."""
        weight = weight.T if layers.is_transposed(self.source.config) else weight
        if self.scheme:
            self.scheme.check_width(weight.shape[1])
        return quantize_as(self.format, weight, self.scheme.format if self.scheme else self.format)


def make_plan(source: Source, format: Format, kind: str | None, skip: Sequence[str]) -> Plan:
    weights = {name: source.floats[f"{name}.weight"] for name in layers.choose_layers(source.floats, skip)}
    scheme = _choose_scheme(source, format, kind, list(weights.values()))
    plan = Plan(source, format, list(weights), scheme)
    heading = f"{format.name} cannot hold these layers"
    if scheme:
        heading += f" as {COMPRESSED_TENSORS} {scheme.title} (choose another block, --skip or --as {OWN})"
    layers.check_layers(weights, plan.quantize, heading)
    return plan


def _choose_scheme(source: Source, format: Format, kind: str | None, weights: list[Tensor]) -> Scheme | None:
    if kind not in (None, *KINDS):
        raise QdslError(f"unknown kind of checkpoint '{kind}'; the kinds are {' and '.join(KINDS)}")
    if kind == OWN:
        return None
    if layers.is_transposed(source.config):
        scheme, reason = None, "this model stores its weights transposed"
    else:
        scheme = find_scheme(format, {weight.dtype for weight in weights})
        reason = f"none of its schemes has the types, blocks and decode of {format.name}"
    if kind == COMPRESSED_TENSORS and not scheme:
        raise QdslError(f"cannot write {COMPRESSED_TENSORS}: {reason}; --as {OWN} holds any format")
    return scheme
