"""A language model whose layers can be given one format after another."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.calibration.layerwise import calibrate_layers
from qdsl.checkpoints import architectures, layers, requantizing, weights
from qdsl.checkpoints.conversion import Progress
from qdsl.checkpoints.extras import require
from qdsl.checkpoints.inventory import inventory_of
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.ranks import Rank
from qdsl.checkpoints.sources import open_source
from qdsl.errors import QdslError
from qdsl.nn.language_models import load_model, load_tokenizer, working_copy
from qdsl.nn.plain_models import PlainModel

Formats = Mapping[Layer, Format]


class LanguageModel:
    """The model, with plain weights in its own dtype. One that qdsl loads runs on the GPU if there is one."""

    def __init__(self, model: str | Path | Module, tokenizer: Any, skip: Sequence[str]) -> None:
        require("transformers", "evaluating a model")
        if not isinstance(model, str | Path | Module):
            raise QdslError(
                f"the model must be a name, a folder or a module, and not a {type(model).__name__}"
            )
        source = None if isinstance(model, Module) else open_source(model)
        running: Any = load_model(source).to(Rank().device) if source else working_copy(cast(Module, model))
        self.model = running
        # The weights of a quantized model as it has them. Their values are the originals.
        self.stored = PlainModel(self.model).dequantize()
        view = PlainModel(self.model)
        self.plain = cast(Any, view.plain)  # without adapters
        if not architectures.is_known(self.plain) or not self.plain.can_generate():
            raise QdslError(f"a {type(self.plain).__name__} is not one of transformers' language models")
        self.name = str(model) if source else self.plain.name_or_path or type(self.plain).__name__
        self.tokenizer = tokenizer or load_tokenizer(source.folder if source else self.plain.name_or_path)
        if source:
            inventory = inventory_of(self.model, source, skip)
            self.layers, self.aliases = inventory.layers, inventory.aliases
            self._parts = {key: len(parts) for key, parts in inventory.parts.items()}
        else:
            self.aliases, self._parts = view.aliases(found := layers.of_model(self.plain)), {}
            keys = [*self.plain.state_dict(), *self.model.state_dict()]
            self.layers = layers.require_some(layers.skipping(found, skip, keys, self.aliases))
        self.parameters = sum(each.numel() for each in self.model.parameters())
        self._weights = {layer: self.plain.get_parameter(layer.key) for layer in self.layers}
        # A caller's model holds these on its device anyway.
        self._originals = {key: w.data.cpu() if source else w.data for key, w in self._weights.items()}
        self.nbytes = stored_bytes(self.model, self.plain, self.stored)

    def original(self, layer: Layer) -> Tensor:
        """The weight that the layer had at first, as [outputs, inputs]."""
        return layer.oriented(self._originals[layer].to(self._weights[layer].device))

    def layer_bytes(self, layer: Layer) -> int:
        """What the original stores of a layer."""
        return sum(part.nbytes for part in self.stored.get(layer.key, [self._originals[layer]]))

    def assign(self, layer: Layer, values: Tensor) -> None:
        weight = self._weights[layer]
        weight.data = layer.oriented(values).to(weight).contiguous()

    def restore(self) -> None:
        for layer in self.layers:
            self.assign(layer, self.original(layer))

    def repacked(self, formats: Formats) -> dict[Layer, list[Quantized]]:
        """The layers that are quantized already, and whose values their new formats can hold."""
        found = {
            key: requantizing.repack_parts(f, self.stored.get(key.key, ())) for key, f in formats.items()
        }
        return {layer: parts for layer, parts in found.items() if parts}

    def rounded(self, formats: Formats) -> Iterator[tuple[Layer, list[Quantized]]]:
        """The layers as `convert` would round them to nearest."""
        for format in dict.fromkeys(formats.values()):
            alike = [layer for layer in formats if formats[layer] == format]
            yield from weights.quantize_layers(format, alike, self.original, parts=self._parts, checked=False)

    def calibrated(
        self, formats: Formats, windows: Sequence[Tensor], progress: Progress
    ) -> tuple[dict[Layer, list[Quantized]], list[Layer]]:
        """The layers as `convert` would calibrate them, and those that the text never reached."""
        self.restore()
        results: dict[Layer, list[Quantized]] = {}
        options: dict[str, Any] = {"parts": self._parts, "checked": False, "progress": progress}
        return results, calibrate_layers(self.plain, formats, windows, results, **options)


def stored_bytes(model: Module, plain: Module, stored: Mapping[str, Sequence[Quantized]]) -> int:
    """The size of all the model's parameters, with those in `stored` quantized."""
    saved = sum(
        plain.get_parameter(key).nbytes - sum(q.nbytes for q in parts) for key, parts in stored.items()
    )
    return sum(each.nbytes for each in model.parameters()) - saved


@torch.no_grad()
def decoded(parts: Sequence[Quantized], device: torch.device) -> Tensor:
    return torch.cat([part.to(device).dequantize() for part in parts], -2)
