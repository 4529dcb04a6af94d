"""A model to read: a folder in Hugging Face's layout, downloaded first if it is given by name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qdsl.checkpoints.disk import open_tensors, read_json
from qdsl.checkpoints.extras import require
from qdsl.errors import QdslError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MANIFEST = "qdsl.json"

# The pages of a file leave the process only with its mapping, which is renewed after this many bytes.
MAPPED_BYTES = 16 << 20

# What is neither downloaded nor copied: the weights in other forms, the state of training, and the settings
# of other quantizers. Every other file may be one that the model, its tokenizer or its licence needs.
_OTHER_FORMS = "ckpt*", "h5*", "msgpack*", "ot", "onnx*", "gguf", "tflite", "nemo"
_TRAINING = "optimizer*", "scheduler.pt", "rng_state*", "training_args.bin"
_OTHER_FOLDERS = "original", "onnx", "openvino", "coreml", "metal", "checkpoint-*", "runs", "__pycache__"
_LEFT_BEHIND = (
    *(f"*.{suffix}" for suffix in _OTHER_FORMS),
    *(f"*model*.{suffix}" for suffix in ("bin*", "pt", "pth", "npz")),
    *(f"{folder}/*" for folder in _OTHER_FOLDERS),
    *_TRAINING,
    "consolidated*",
    "*quant*_config.json",
)

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# What quantizers call their codes and scales.
_QUANTIZED_KEY = re.compile(
    r"[.:](qweight|qzeros|SCB|absmax|W_q|quant_state\..*|format_digest|weight_(packed|scale\w*|zero_point))$"
    r"|\.weight:|proj_(blocks|scales|scale_inv)$"
)


@dataclass(frozen=True)
class SourceModel:
    folder: Path
    config: dict[str, Any]
    shards: dict[Path, list[str]]  # the keys that each one supplies
    tensors: dict[str, Tensor]  # on the meta device; uint8 stands for each dtype that qdsl does not quantize

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of most of the weights."""
        sizes = dict.fromkeys(_FLOATS.values(), 0)
        for tensor in self.tensors.values():
            if tensor.dtype in sizes:
                sizes[tensor.dtype] += tensor.numel()
        return max(sizes, key=sizes.__getitem__)

    def side_files(self, out: Path) -> list[str]:
        """The paths, from the model's folder, of the files that its conversion into `out` takes along."""
        return sorted(filter(_is_side_file, self._files(out.resolve())))

    def _files(self, out: Path) -> Iterator[str]:
        for root, folders, files in os.walk(self.folder):
            inside = (Path(root, name) for name in folders if not name.startswith("."))
            folders[:] = [path.name for path in inside if path.resolve() != out and not _is_converted(path)]
            paths = (Path(root, name) for name in files if not name.startswith("."))
            wanted = (path for path in paths if path.is_file() and path not in self.shards)
            yield from (path.relative_to(self.folder).as_posix() for path in wanted)


class Reader(ExitStack):
    """Reads a source's tensors one by one, without parsing a shard's header again for each."""

    def __init__(self, source: SourceModel) -> None:
        super().__init__()
        self._homes = {key: shard for shard, keys in source.shards.items() for key in keys}
        self._files: dict[Path, Any] = {}
        self._nbytes = 0

    def read(self, key: str) -> Tensor:
        """A view of the file's mapping."""
        if self._nbytes > MAPPED_BYTES:
            self.close()
            self._files, self._nbytes = {}, 0
        shard = self._homes[key]
        if shard not in self._files:
            self._files[shard] = self.enter_context(open_tensors(shard))
        tensor: Tensor = self._files[shard].get_tensor(key)
        self._nbytes += tensor.nbytes
        return tensor


def open_source(model: str | Path) -> SourceModel:
    """Reads the configuration and the shards' headers, and no weight."""
    folder = _find_folder(str(model))
    config = read_json(folder / CONFIG)
    settings = (each for each in (config, *config.values()) if isinstance(each, dict))
    is_quantized = any(each.get("quantization_config") for each in settings)
    if is_quantized or not any((folder / name).is_file() for name in (WEIGHTS, INDEX)):
        raise QdslError(f"{model} has no unquantized weights in {WEIGHTS}, or in shards that {INDEX} lists")
    homes = None if (folder / WEIGHTS).is_file() else read_index(folder / INDEX)
    shards, tensors = {}, {}
    for shard in [folder / WEIGHTS] if homes is None else sorted(map(folder.joinpath, set(homes.values()))):
        with open_tensors(shard) as file:
            shards[shard] = file.keys()
            headers = {key: file.get_slice(key) for key in shards[shard]}
            if homes is not None:
                shards[shard] = [key for key in headers if folder / homes.get(key, shard) == shard]
            for key in shards[shard]:
                dtype, shape = headers[key].get_dtype(), headers[key].get_shape()
                if _is_quantized(key, dtype, shape):
                    raise QdslError(f"{model} has no unquantized weights: '{key}' ({dtype}) is a quantizer's")
                tensors[key] = torch.empty(shape, dtype=_FLOATS.get(dtype, torch.uint8), device="meta")
    if homes is not None:
        hold_to_index(folder / INDEX, homes, shards)
    return SourceModel(folder, config, shards, tensors)


def read_index(path: Path) -> dict[str, str]:
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not homes or not all(isinstance(name, str) for name in homes.values()):
        raise QdslError(f"{path} has no weight_map from the tensors' names to their files")
    return homes


def hold_to_index(index: Path, homes: dict[str, str], shards: dict[Path, list[str]]) -> None:
    """Refuses shards that lack a tensor which their index promises, or hold one that it does not list."""
    promised = defaultdict(set)
    for key, name in homes.items():
        promised[index.parent / name].add(key)
    for shard in sorted({*shards, *promised}):
        held = set(shards.get(shard, ()))
        if lacking := promised[shard] - held:
            raise QdslError(f"{shard} lacks '{min(lacking)}', which {index.name} says it holds")
        if unlisted := held - promised[shard]:
            raise QdslError(f"{shard} holds '{min(unlisted)}', which {index.name} does not list there")


def _is_quantized(key: str, dtype: str, shape: list[int]) -> bool:
    """Whether a tensor holds codes or scales. Narrow floats always do, and integers if they are weights."""
    is_weight = len(shape) > 1 and bool(re.search(r"weight$|proj$", key))
    is_narrow_integer = dtype.startswith(("I", "U")) and not dtype.endswith("64")
    is_narrow_float = dtype.startswith(("F4", "F6", "F8"))
    return is_narrow_float or (is_narrow_integer and is_weight) or bool(_QUANTIZED_KEY.search(key))


def _is_side_file(path: str) -> bool:
    # Engines take every safetensors file beside config.json for a shard, but PEFT needs its own there.
    is_weights = "/" not in path and ".safetensors" in path and not path.startswith("adapter_")
    is_replaced = is_weights or path in (CONFIG, MANIFEST)
    return not is_replaced and not any(fnmatchcase(path, glob) for glob in _LEFT_BEHIND)


def _is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def _find_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists() or Path(model).is_absolute() or model.startswith("."):
        raise QdslError(f"{model} is not a folder; give a model's folder, or its name on Hugging Face")
    hub = require("huggingface_hub", f"{model} is not a folder, and downloading it")
    try:
        return Path(hub.snapshot_download(model, ignore_patterns=list(_LEFT_BEHIND)))
    except Exception as error:  # the client's errors have no common base
        raise QdslError(f"{model} is not a folder, and cannot be downloaded: {error}") from error
