"""Reading a quantized model. The shards of one that qdsl converted are held to its manifest."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import methods, own_kind
from qdsl.checkpoints.disk import open_tensors, read_json
from qdsl.checkpoints.files import CHECKSUM_KEY, Tensors, check_version, load_file, moved, usable
from qdsl.checkpoints.sources import (
    CONFIG,
    INDEX,
    MANIFEST,
    OWN_INDEX,
    Reader,
    hold_to_index,
    open_source,
    read_index,
)
from qdsl.errors import QdslError

UNFINISHED = ".unfinished"
SHARD = re.compile(r"(model|qdsl)(-\d+-of-\d+)?\.safetensors")
INDICES = INDEX, OWN_INDEX


class Folder(NamedTuple):
    tensors: Tensors
    oriented: dict[str, torch.Size]  # as `SourceModel.oriented`
    activations: Format | None


def load_folder(folder: str | Path, device: torch.device | str | int = "cpu") -> Tensors:
    """The state dict of a quantized model, whoever wrote it. A quantized weight is [outputs, inputs]."""
    return read_folder(Path(folder), device).tensors


def read_folder(folder: Path, device: torch.device | str | int = "cpu") -> Folder:
    settings = (
        methods.find_settings(folder, read_json(folder / CONFIG)) if (folder / CONFIG).is_file() else None
    )
    own = (
        own_kind.Settings.parse(settings)
        if settings and settings["quant_method"] == own_kind.METHOD
        else None
    )
    activations = own.activations if own else None
    # `save_pretrained` writes no manifest, and may have left one behind.
    is_unfinished = (folder / UNFINISHED / MANIFEST).exists()
    if not settings or is_unfinished or ((folder / MANIFEST).is_file() and (own is None or own.weights_file)):
        tensors = _read_converted(folder, device)
        return Folder(
            tensors, {key: q.shape for key, q in tensors.items() if isinstance(q, Quantized)}, activations
        )
    source, target = open_source(folder), usable(device)
    with Reader(source) as reader:
        tensors = {key: moved(reader.weight(key).clone(), target) for key in source.tensors}
    return Folder(tensors, source.oriented, activations)


def _read_converted(folder: Path, device: torch.device | str | int) -> Tensors:
    manifest = _read_manifest(folder)
    _check_headers(folder, manifest)
    tensors: Tensors = {}
    for name in manifest["shards"]:
        shard = load_file(Path(folder, name), device)
        if repeated := shard.keys() & tensors.keys():
            raise QdslError(f"{Path(folder, name)} holds '{min(repeated)}', and so does another shard")
        tensors |= shard
    quantized = {key.removesuffix(".weight") for key, value in tensors.items() if not torch.is_tensor(value)}
    if differing := quantized ^ set(manifest["layers"]):
        raise QdslError(f"the shards in {folder} and their {MANIFEST} disagree on '{min(differing)}'")
    return tensors


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / UNFINISHED).is_dir():
            raise QdslError(f"{folder} is unfinished; run the same `qdsl convert` again to resume it")
        raise QdslError(
            f"{folder} has no {MANIFEST}, so `qdsl convert` did not write it, and no quantization_config"
        )
    manifest = read_json(path)
    check_version(path, manifest.get("version"))
    for entry in ("shards", "files", "layers"):
        names = manifest.get(entry)
        if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
            raise QdslError(f"{path} is damaged: it lists no {entry}")
    return manifest


def _check_headers(folder: Path, manifest: dict[str, Any]) -> None:
    """Holds the shards to the manifest's checksums, which release 0.1.0 did not write, and to the index."""
    checksums, keys = manifest.get("checksums"), {}
    for name in manifest["shards"]:
        with open_tensors(folder / name) as file:
            found, keys[folder / name] = (file.metadata() or {}).get(CHECKSUM_KEY), file.keys()
        if found is None or (isinstance(checksums, dict) and found != checksums.get(name)):
            raise QdslError(f"{folder / name} is not the shard that {MANIFEST} describes")
    if unlisted := set(filter(SHARD.fullmatch, manifest["files"])) - set(manifest["shards"]):
        raise QdslError(f"{folder / MANIFEST} is damaged: {min(unlisted)} is missing from its shards")
    for name in set(INDICES) & set(manifest["files"]):
        hold_to_index(folder / name, read_index(folder / name), keys)
