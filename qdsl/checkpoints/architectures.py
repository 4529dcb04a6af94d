"""What transformers knows of a model. Any other torch module gets the answers of a model with no quirks."""

import copy
import json
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.errors import QdslError

# Weights that a model rescales or clips in place while it runs, by its model_type.
_WRITTEN_IN_PLACE = {
    "rwkv": [r"attention\.output\.weight", r"feed_forward\.value\.weight"],
    "gemma3n_text": [r"altup\.(prediction|correction)_coefs\.weight"],
}
# Models that give a buffer another dtype while they run, which compressed-tensors' offloading undoes.
RECAST_BUFFERS = {"ctrl"}
# Older releases saved these, and today's compute them.
_COMPUTED = r"rotary_emb\.inv_freq$", r"position_ids$", r"\.masked_bias$"


class Unknown(QdslError):
    """transformers cannot build this model. The message says why."""


def build(config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """The model of a config.json, on the meta device. `dtype` serves if the configuration names none."""
    if "model_type" not in config:
        raise Unknown("config.json names no model_type")
    try:
        import transformers
    except ImportError:
        raise Unknown("transformers is not installed") from None
    if str(config["model_type"]) not in transformers.CONFIG_MAPPING:
        raise Unknown(f"transformers does not know the model type {config['model_type']!r}")
    try:
        with _quiet(), tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            parsed = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            parsed.dtype = parsed.dtype or dtype
            return _on_meta(_class_of(parsed), parsed)
    except Exception as error:  # transformers' errors have no common base
        raise Unknown(f"transformers cannot build it ({error})") from error


def is_known(module: Module) -> bool:
    """Whether it is one of transformers' models. If it is, that package is imported already."""
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def heads(model: Module) -> list[Module]:
    """The output heads of the model and of the models inside it."""
    found = []
    for _, part in _submodels(model):
        with suppress(AttributeError, NotImplementedError):
            found.append(part.get_output_embeddings())
    return [head for head in found if isinstance(head, Module)]


def float32_keys(model: Module) -> set[str]:
    """The tensors that transformers keeps in float32 although the model is narrower."""
    keys = set()
    for prefix, part in _submodels(model):
        if plan := part._get_dtype_plan(part.dtype):
            keys |= _matching(part, prefix, [glob.replace("*", ".*") for glob in plan])
    return keys


def widens(model: Any, keys: Iterable[str]) -> bool:
    """Whether transformers would load a tensor under one of these keys in float32."""
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(model.dtype)]
    return any(re.search(pattern, key) for key in keys for pattern in patterns)


def dense_keys(model: Module) -> set[str]:
    """The weights that cannot be quantized: those kept in float32, and those that the model writes to."""
    keys = float32_keys(model)
    for prefix, part in _submodels(model):
        keys |= _matching(part, prefix, _WRITTEN_IN_PLACE.get(part.config.model_type, []))
    return keys


def may_lack(model: Any, key: str) -> bool:
    """Whether the model makes this tensor itself when a checkpoint has none."""
    return any(re.search(each, key) for each in getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def without_spares(model: Any, keys: Iterable[str]) -> list[str]:
    """The keys less those that the model is known to need no more: stale buffers, mostly."""
    patterns = [*_COMPUTED, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return [key for key in keys if not any(re.search(pattern, key) for pattern in patterns)]


def relatives(model: Any) -> Iterator[Any]:
    """The bare trunk and the pretraining model of its architecture, whose heads checkpoints often keep."""
    import transformers

    for classes in (transformers.MODEL_MAPPING, transformers.MODEL_FOR_PRETRAINING_MAPPING):
        if isinstance(found := classes.get(type(model.config), None), type):
            yield _on_meta(found, model.config)


def computed_tensors(model: Module, keys: Collection[str]) -> dict[str, Tensor]:
    """The tensors of `keys` that transformers computes and no checkpoint has: rotary frequencies, say."""
    found: dict[str, Tensor] = {}
    for prefix, part in _submodels(model):
        if wanted := [
            key.removeprefix(prefix) for key in keys if key.startswith(prefix) and key not in found
        ]:
            twin = _on_meta(type(part), part.config)
            tensors = all_tensors(twin)
            wanted = [key for key in wanted if key in tensors]
            for key in wanted:
                owner, _, name = key.rpartition(".")
                zeros = torch.zeros_like(tensors[key], device="cpu")
                is_parameter = isinstance(tensors[key], torch.nn.Parameter)
                setattr(twin.get_submodule(owner), name, torch.nn.Parameter(zeros) if is_parameter else zeros)
            _initialize(twin, wanted)
            tensors = all_tensors(twin)
            found |= {prefix + key: tensors[key].detach() for key in wanted}
    return found


def initializes_weights(model: Any, layers: Iterable[str]) -> bool:
    """Whether the model's initialization, which loading runs too, fails if `layers` have no `weight`."""
    twin = _on_meta(type(model), model.config)
    for name in layers:
        del twin.get_submodule(name).weight
    for tensor in all_tensors(twin).values():
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]
    for owner, module in _owned(twin, twin):
        try:
            with torch.no_grad():
                owner._init_weights(module)
        except AttributeError:
            return True
        except (RuntimeError, NotImplementedError):  # it wants values, and the meta device has none
            continue
    return False


def _initialize(model: Any, keys: Collection[str]) -> None:
    """Initializes the modules that hold these tensors, and those above them."""
    paths = {".".join(key.split(".")[:depth]) for key in keys for depth in range(key.count(".") + 1)}
    holders = set(map(model.get_submodule, paths))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for owner, module in _owned(model, model):
            if module in holders:
                owner._init_weights(module)


def _owned(module: Module, owner: Any) -> Iterator[tuple[Any, Module]]:
    """Each module, after its children, with the nearest model that it is part of."""
    owner = module if is_known(module) else owner
    for child in module.children():
        yield from _owned(child, owner)
    yield owner, module


def _submodels(model: Module) -> list[tuple[str, Any]]:
    """transformers' models in `model`, the outermost first, with the prefixes of their keys."""
    return [(f"{name}." if name else "", part) for name, part in model.named_modules() if is_known(part)]


def all_tensors(model: Module) -> dict[str, Tensor]:
    """The parameters and buffers under each of their names, whether or not they are saved."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def _matching(model: Module, prefix: str, patterns: list[str]) -> set[str]:
    keys = all_tensors(model) if patterns else ()
    return {prefix + key for key in keys if any(re.search(pattern, key) for pattern in patterns)}


def _class_of(config: Any) -> Any:
    import transformers

    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    usual = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING)
    classes = (*named, *(mapping.get(type(config), None) for mapping in usual))
    return next(found for found in classes if isinstance(found, type))


def _on_meta(model_class: Any, config: Any) -> Any:
    with _quiet(), torch.device("meta"):
        return model_class._from_config(copy.deepcopy(config))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers, whose advice on a model that is only looked at would mislead."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
