"""A language model whose layers can be given one format after another."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import weights
from qdsl.checkpoints.extras import require
from qdsl.checkpoints.inventory import inventory_of
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.ranks import Rank
from qdsl.checkpoints.sources import SourceModel, open_source
from qdsl.errors import QdslError
from qdsl.nn.loading import load
from qdsl.nn.plain_models import PlainModel


class LanguageModel:
    """The model, which runs in its own dtype, as a converted one does, and on the GPU if there is one."""

    def __init__(self, name: str | Path, skip: Sequence[str]) -> None:
        transformers = require("transformers", "evaluating a model")
        source = open_source(name)
        self.tokenizer, self.model = _load(transformers, source)
        # The weights of a quantized checkpoint as it has them. Their values are the originals.
        self.stored = PlainModel(self.model.to(Rank().device)).dequantize()
        inventory = inventory_of(self.model, source, skip)
        self._parts = {key: len(parts) for key, parts in inventory.parts.items()}
        # Views of the model's parameters as [outputs, inputs], and what they held at first.
        state = self.model.state_dict()
        self.weights = {layer: layer.oriented(state[layer.key]) for layer in inventory.layers}
        self.originals = {layer: weight.to("cpu", copy=True) for layer, weight in self.weights.items()}

    def original(self, layer: Layer) -> Tensor:
        return self.originals[layer].to(self.weights[layer].device)

    def nbytes(self, layer: Layer) -> int:
        """What the checkpoint stores of a layer."""
        return sum(part.nbytes for part in self.stored.get(layer.key, [self.weights[layer]]))

    def round_weights(self, format: Format) -> Iterator[tuple[Layer, list[Quantized], bool]]:
        """Gives one layer after another the values that `convert` would. The flag marks a repack."""
        others = []
        for layer, weight in self.weights.items():
            parts: list[Any] = [weights.repack_layer(format, q) for q in self.stored.get(layer.key, ())]
            if not parts or None in parts:
                others.append(layer)
            else:
                weight.copy_(self.originals[layer])
                yield layer, parts, True
        for layer, parts in weights.quantize_layers(
            format, others, self.original, parts=self._parts, checked=False
        ):
            self.weights[layer].copy_(torch.cat([part.dequantize() for part in parts], -2))
            yield layer, parts, False

    def round_inputs(self, format: Format) -> None:
        """From now on the layers' inputs pass through the format. Experts need qdsl's layer for that."""
        view = PlainModel(self.model)
        view.commit(view.new_layers({layer: () for layer in self.weights if layer.is_stack}, format, None))
        for layer in self.weights:
            if not layer.is_stack:
                self.model.get_submodule(layer.module).register_forward_pre_hook(
                    partial(_round_input, format)
                )


def _round_input(format: Format, _: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return format.fake_quantize(args[0]), *args[1:]


def _load(transformers: Any, source: SourceModel) -> tuple[Any, Any]:
    folder, options = source.folder, {"trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        config = transformers.AutoConfig.from_pretrained(folder, **options)
        # A multimodal model keeps its towers, so that its layers are those that `convert` takes.
        is_multimodal = (
            type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            and not config.is_encoder_decoder
        )
        auto = (
            transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
        )
        if source.packed:
            with torch.device("meta"):
                model = auto.from_config(config, dtype=config.dtype or source.dtype, **options).eval()
            return tokenizer, load(model, folder, drop=["*"])
        model, found = auto.from_pretrained(folder, dtype="auto", output_loading_info=True, **options)
    except Exception as error:  # transformers' errors have no common base
        raise QdslError(f"cannot load {folder} as a causal language model: {error}") from error
    if found["missing_keys"]:
        raise QdslError(f"{folder} lacks weights of its model, such as {min(found['missing_keys'])}")
    return tokenizer, model
