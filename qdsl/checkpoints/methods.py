"""The methods of quantization whose checkpoints qdsl opens: for each, the keys that make up a weight."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.checkpoints import foreign, own_kind
from qdsl.checkpoints.disk import read_json
from qdsl.checkpoints.foreign import Config, Parts
from qdsl.errors import QdslError

# Gives a stored tensor by its key.
Read = Callable[[str], Tensor]

# Older tools leave their settings in a file of their own.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}

# The scales of activations and of the KV cache, which are no part of a weight, after its layer's name or not.
_OF_INPUTS = re.compile(r"[._]((in|out)put_(global_)?(scale|zero_point)|activation_scale)$")
_OF_CACHE = re.compile(r"\.(q|k|v|kv)_(scale|zero_point)$")


class Packed(NamedTuple):
    """A weight that is stored quantized."""

    keys: Sequence[str]
    make: Callable[[Read], Quantized]
    # It has the plain checkpoint's rows and columns, which need not be its outputs and inputs.
    is_literal: bool = False


class Storage(NamedTuple):
    """A way of storing a weight. Its keys are a common stem, and an ending for each role."""

    read: Callable[[Config, Parts, torch.dtype], Quantized]
    endings: Mapping[str, str]  # only such a weight has the first
    weight: str = ".weight"  # the ending of the key of the plain weight


@dataclass(frozen=True)
class Method:
    storages: Sequence[Storage]
    known: Mapping[str, Sequence[object]] = field(default_factory=dict)  # the values that a setting may have
    dtype: torch.dtype = torch.bfloat16  # unless the configuration names one


_WORDS = {"codes": ".qweight", "zero": ".qzeros", "scale": ".scales"}
_SCALED = {"scale": ".weight_scale", "codes": ".weight"}
_COMPRESSED = _SCALED | {"packed": ".weight_packed", "zero": ".weight_zero_point", "shape": ".weight_shape"}
_COMPRESSED |= {"outer": ".weight_global_scale", "group": ".weight_g_idx"}
_NF4 = {"state": ".quant_state.bitsandbytes__nf4", "codes": "", "scale": ".absmax", "table": ".quant_map"}
_NF4 |= {"outer": ".nested_absmax", "outer_table": ".nested_quant_map"}
_COMPRESSED_FORMATS = "int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8"
_MODELOPT_ALGORITHMS = "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "nvfp4", "w4a16_nvfp4"

METHODS = {
    "awq": Method(
        [Storage(foreign.awq, _WORDS)],
        {"version": ["gemm"], "format": ["gemm"], "bits": [4], "w_bit": [4], "zero_point": [True]},
        torch.float16,
    ),
    "gptq": Method(
        [Storage(foreign.gptq, _WORDS | {"group": ".g_idx"})],
        {
            "checkpoint_format": ["gptq", "gptq_v2"],
            "format": ["gptq", "gptq_v2"],
            "is_marlin_format": [False],
        },
        torch.float16,
    ),
    "fp8": Method(
        [
            Storage(foreign.eight_bits, {"scale": "_scale_inv", "codes": ""}, ""),
            Storage(foreign.eight_bits, _SCALED),
        ]
    ),
    "mxfp4": Method([Storage(foreign.mxfp4, {"codes": "_blocks", "scale": "_scales"}, "")]),
    "compressed-tensors": Method(
        [Storage(foreign.compressed, _COMPRESSED)],
        {"format": [*(f"{each}-quantized" for each in _COMPRESSED_FORMATS), "mixed-precision"]},
    ),
    "modelopt": Method(
        [Storage(foreign.modelopt, _SCALED | {"outer": ".weight_scale_2"})],
        {"quant_algo": [*_MODELOPT_ALGORITHMS, "mixed_precision"]},
    ),
    "bitsandbytes": Method(
        [Storage(foreign.nf4, _NF4, "")], {"load_in_8bit": [False], "bnb_4bit_quant_type": ["nf4"]}
    ),
}


def find_settings(folder: Path, config: Config) -> Config | None:
    """A checkpoint's `quantization_config`, wherever its tool has put it. An unknown method is refused."""
    nested = (each for each in (config, *config.values()) if isinstance(each, dict))
    entries = (each.get(name) for each in nested for name in ("quantization_config", "compression_config"))
    if not (settings := next(filter(None, entries), None) or next(_beside(folder), None)):
        return None
    settings = dict(settings) if isinstance(settings, dict) else {}
    settings |= settings.get("quantization") or {}  # as ModelOpt nests them
    name = "bitsandbytes" if settings.get("load_in_4bit") else str(settings.get("quant_method")).lower()
    name = (
        "modelopt" if name.startswith("modelopt") or (name == "none" and "quant_algo" in settings) else name
    )
    if name != own_kind.METHOD and (reason := next(_unknowns(name, settings), None)):
        raise QdslError(f"{folder} has no unquantized weights, and qdsl does not read {reason}")
    return settings | {"quant_method": name}


def without_settings(config: Config) -> dict[str, Any]:
    """The configuration of the plain model."""
    kept = {
        key: value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }
    return {key: without_settings(value) if isinstance(value, dict) else value for key, value in kept.items()}


def find_packed(
    settings: Config, stored: Mapping[str, Tensor], dtype: torch.dtype | None
) -> dict[str, Packed]:
    """The quantized weights among a checkpoint's tensors, by the keys that they would have if plain."""
    if settings["quant_method"] == own_kind.METHOD:
        return dict(_described(own_kind.Settings.parse(settings), stored))
    method, found = METHODS[settings["quant_method"]], {}
    for storage in method.storages:
        marker = next(iter(storage.endings.values()))
        for stem in (key.removesuffix(marker) for key in stored if key.endswith(marker)):
            keys = {role: stem + ending for role, ending in storage.endings.items()}
            present = {role: key for role, key in keys.items() if key in stored}
            make = partial(_read, storage, settings, dtype or method.dtype, keys, present)
            is_literal = storage.read is foreign.eight_bits and stored[stem + marker].dim() == 3
            found[stem + storage.weight] = Packed(list(present.values()), make, is_literal)
    return found


def of_activations(keys: Sequence[str], packed: Mapping[str, Packed]) -> set[str]:
    """The keys of the scales with which a tool would quantize the layers' inputs, or the KV cache."""
    layers = {key.removesuffix(".weight") for key in packed}
    return {
        key
        for key in keys
        if _OF_CACHE.search(key) or (_OF_INPUTS.search(key) and _OF_INPUTS.sub("", key) in layers)
    }


def _beside(folder: Path) -> Iterator[Config]:
    for name, method in SETTINGS_FILES.items():
        with suppress(QdslError):  # without it, quantized tensors are refused
            yield {"quant_method": method} | read_json(folder / name)


def _unknowns(name: str, settings: Config) -> Iterator[str]:
    if name not in METHODS:
        yield f"the method '{settings.get('quant_method')}'; it reads {', '.join(METHODS)}"
    groups = [each for each in (settings.get("config_groups") or {}).values() if isinstance(each, dict)]
    for each in (settings, *groups):
        for setting, known in METHODS[name].known.items():
            value = each.get(setting)
            if value is not None and (value.lower() if isinstance(value, str) else value) not in known:
                yield f"{name} with the {setting} {value!r}"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        yield f"{name} with the sparsity {settings['sparsity_config']['format']!r}"
    # A transform of the weights alone is done with, and any other has to run in the model.
    transforms = ((settings.get("transform_config") or {}).get("config_groups") or {}).values()
    if any(not each["location"].startswith("weight") for group in transforms for each in group["apply"]):
        yield f"{name} with transforms of the activations"


def _read(
    storage: Storage,
    settings: Config,
    dtype: torch.dtype,
    keys: Mapping[str, str],
    present: Mapping[str, str],
    read: Read,
) -> Quantized:
    try:
        return storage.read(settings, {role: read(key) for role, key in present.items()}, dtype)
    except (QdslError, ValueError, LookupError, RuntimeError, ZeroDivisionError) as error:
        lacking = keys.get(error.args[0]) if type(error) is KeyError else None
        cause = f"there is no '{lacking}'" if lacking else error
        raise QdslError(
            f"cannot read '{next(iter(keys.values()))}' as {settings['quant_method']}: {cause}"
        ) from error


def _described(settings: own_kind.Settings, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, Packed]]:
    def make(name: str, description: own_kind.Description, read: Read) -> Quantized:
        return description.weight({part: read(f"{name}:{part}") for part in description.parts})

    for name, tensor in stored.items():
        if description := settings.description(name, tensor):
            keys = [f"{name}:{part}" for part in description.parts]
            if lacking := [key for key in keys if key not in stored]:
                raise QdslError(f"the checkpoint lacks '{lacking[0]}'")
            yield name, Packed([name, *keys], partial(make, name, description))
