"""A model to read: a folder in Hugging Face's layout, downloaded first if it is given by name."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qdsl.checkpoints.disk import open_tensors, read_json
from qdsl.checkpoints.extras import require
from qdsl.errors import QdslError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

# Tokenizers, chat templates, configurations, a model's own code and its licence.
_SIDE_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*")
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class Source:
    folder: Path
    config: dict[str, Any]
    shards: dict[Path, list[str]]  # the names of each one's tensors
    floats: dict[str, Tensor]  # on the meta device

    @property
    def side_files(self) -> list[Path]:
        files = (file for file in sorted(self.folder.iterdir()) if file.is_file() and file.name != CONFIG)
        wanted = (file for file in files if any(fnmatch(file.name, pattern) for pattern in _SIDE_FILES))
        return [file for file in wanted if not file.name.endswith(".index.json")]


def open_source(model: str | Path) -> Source:
    """Reads the configuration and the shards' headers, and no weight."""
    folder = _find_folder(str(model))
    config = read_json(folder / CONFIG)
    if config.get("quantization_config") or not any((folder / name).is_file() for name in (WEIGHTS, INDEX)):
        raise QdslError(f"{model} has no unquantized weights in {WEIGHTS}, or in shards that {INDEX} lists")
    shards, floats = {}, {}
    for shard in _shard_paths(folder):
        with open_tensors(shard) as file:
            shards[shard] = file.keys()
            for name in shards[shard]:
                header = file.get_slice(name)
                if dtype := _FLOATS.get(header.get_dtype()):
                    floats[name] = torch.empty(header.get_shape(), dtype=dtype, device="meta")
    return Source(folder, config, shards, floats)


def read_tensor(shard: Path, name: str) -> Tensor:
    """Each tensor has a mapping of its own, so that its pages leave the process when it does."""
    with open_tensors(shard) as file:
        tensor: Tensor = file.get_tensor(name)
        return tensor


def _find_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists() or Path(model).is_absolute() or model.startswith("."):
        raise QdslError(f"{model} is not a folder; give a model's folder, or its name on Hugging Face")
    hub = require("huggingface_hub", f"{model} is not a folder, and downloading it")
    try:
        wanted = ["model*.safetensors", *_SIDE_FILES]
        return Path(hub.snapshot_download(model, allow_patterns=wanted, ignore_patterns="*/*"))
    except Exception as error:  # the client's errors have no common base
        raise QdslError(f"{model} is not a folder, and cannot be downloaded: {error}") from error


def _shard_paths(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    homes = read_json(folder / INDEX).get("weight_map")
    if not isinstance(homes, dict):
        raise QdslError(f"{folder / INDEX} has no weight_map")
    return sorted({folder / str(name) for name in homes.values()})
