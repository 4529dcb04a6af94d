"""A language model whose layers can be given one format after another."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.checkpoints import layers
from qdsl.checkpoints.extras import require
from qdsl.checkpoints.ranks import Rank
from qdsl.checkpoints.sources import open_source
from qdsl.errors import QdslError


class Subject:
    """The model runs in its own dtype, as a converted one does, and on the GPU if there is one."""

    def __init__(self, name: str | Path, skip: Sequence[str]) -> None:
        transformers = require("transformers", "evaluating a model")
        source = open_source(name)
        self.tokenizer, self.model = _load(transformers, source.folder)
        state, transposed = self.model.to(Rank().device).state_dict(), layers.is_transposed(source.config)
        chosen = {layer: state[f"{layer}.weight"] for layer in layers.choose_layers(state, skip)}
        # Views of the model's parameters as [outputs, inputs], and what they held at first.
        self.weights = {layer: weight.T if transposed else weight for layer, weight in chosen.items()}
        self.originals = {layer: weight.to("cpu", copy=True) for layer, weight in self.weights.items()}

    def check(self, format: Format, role: str) -> None:
        """An activation has the width of its layer's weight, so the weight stands in for it."""
        heading = f"{format.name} cannot hold the {role} of these layers"
        layers.check_layers(self.weights, partial(layers.quantize_weight, format), heading)

    @contextmanager
    def quantizing_inputs(self, format: Format) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self.weights:
                module = self.model.get_submodule(layer)
                hooks.enter_context(module.register_forward_pre_hook(partial(_round_input, format)))
            yield


def _round_input(format: Format, _: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return format.fake_quantize(args[0], seed=0), *args[1:]


def _load(transformers: Any, folder: Path) -> tuple[Any, Any]:
    options = {"trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", output_loading_info=True, **options
        )
    except Exception as error:  # transformers' errors have no common base
        raise QdslError(f"cannot load {folder} as a causal language model: {error}") from error
    if found["missing_keys"]:
        raise QdslError(f"{folder} lacks weights of its model, such as {min(found['missing_keys'])}")
    return tokenizer, model
