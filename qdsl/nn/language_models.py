"""A transformers model to experiment on, with plain weights, and a text cut into windows for it."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from qdsl.checkpoints import architectures
from qdsl.checkpoints.extras import require
from qdsl.checkpoints.sources import SourceModel
from qdsl.errors import QdslError
from qdsl.nn.loading import load
from qdsl.nn.swapping import Model

_OPTIONS = {"trust_remote_code": False}


def load_tokenizer(place: str | Path) -> Any:
    """The tokenizer of a folder, a name on Hugging Face or a GGUF file."""
    auto = require("transformers", "reading a text").AutoTokenizer
    try:
        if (path := Path(place)).is_file():
            return auto.from_pretrained(path.parent, gguf_file=path.name, **_OPTIONS)
        return auto.from_pretrained(place, **_OPTIONS)
    except Exception as error:  # transformers' errors have no common base
        raise QdslError(f"cannot load a tokenizer from '{place}': {error}") from error


def load_model(source: SourceModel, model_class: Any = None, dtype: torch.dtype | None = None) -> Any:
    """The model on the CPU, by default as a causal language model. Quantized weights stay so."""
    transformers, folder = require("transformers", "running a model"), source.folder
    what = model_class.__name__ if model_class else "causal language model"
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **_OPTIONS)
        maker = model_class or _language_model_class(transformers, config)
        if source.packed:
            build = maker._from_config if model_class else maker.from_config
            with torch.device("meta"):
                model = build(config, dtype=dtype or config.dtype or source.dtype).eval()
            return load(model, folder, drop=["*"])
        model, found = maker.from_pretrained(
            folder, dtype=dtype or "auto", output_loading_info=True, **_OPTIONS
        )
    except Exception as error:
        raise QdslError(f"cannot load {folder} as a {what}: {error}") from error
    if found["missing_keys"]:
        raise QdslError(f"{folder} lacks weights of its model, such as {min(found['missing_keys'])}")
    return model


def load_gguf_model(path: Path, dtype: torch.dtype) -> Any:
    """The causal language model of a GGUF file, on the CPU and decoded."""
    auto = require("transformers", "running a model").AutoModelForCausalLM
    try:
        return auto.from_pretrained(path.parent, gguf_file=path.name, dtype=dtype, **_OPTIONS)
    except Exception as error:
        raise QdslError(f"transformers cannot load {path}: {error}") from error


def working_copy(model: Model) -> Model:
    """A copy in evaluation mode that shares the tensors' memory, until they are given new `data`."""
    shared: dict[int, Any] = {id(each): each.detach() for each in model.buffers()}
    shared |= {id(each): Parameter(each.detach(), requires_grad=False) for each in model.parameters()}
    for key in architectures.dense_keys(model) & (tensors := architectures.all_tensors(model)).keys():
        shared.pop(id(tensors[key]), None)  # the model may write to it while it runs
    return copy.deepcopy(model, shared).eval()


def longest_window(model: Any, context: int) -> int:
    """`context`, or the number of positions that the model has if that is less."""
    longest: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or context
    return min(context, longest) if longest > 0 else context


def cut_windows(model: Any, tokenizer: Any, text: str, context: int, tokens: int) -> list[Tensor]:
    """The first `tokens` tokens, in windows that do not overlap and that the model has positions for.

    Each starts with BOS if the tokenizer has one: some models predict badly in a window without it.
    """
    bos = getattr(tokenizer, "bos_token_id", None)
    start = torch.tensor([] if bos is None else [bos], dtype=torch.int64)
    encoded = tokenizer(text, add_special_tokens=bos is None, verbose=False)["input_ids"]
    ids = torch.tensor(encoded[:tokens], dtype=torch.int64)
    runs = ids.split(max(longest_window(model, context) - len(start), 1))
    if not (windows := [torch.cat([start, run]) for run in runs if len(start) + len(run) > 1]):
        raise QdslError(f"a text needs a window of 2 or more tokens, and this one has {len(ids)}")
    return windows


def _language_model_class(transformers: Any, config: Any) -> Any:
    """The class that loads a model. A multimodal one keeps its towers, whose layers `convert` takes too."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
