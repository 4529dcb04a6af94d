"""Reading a converted folder, whose shards must be those that its manifest describes."""

import re
from pathlib import Path
from typing import Any

import torch

from qdsl.checkpoints.disk import open_tensors, read_json
from qdsl.checkpoints.files import CHECKSUM_KEY, Tensors, check_version, load_file
from qdsl.checkpoints.sources import INDEX, MANIFEST, hold_to_index, read_index
from qdsl.errors import QdslError

UNFINISHED = ".unfinished"
SHARD = re.compile(r"(model|qdsl)(-\d+-of-\d+)?\.safetensors")


def load_folder(folder: str | Path, device: torch.device | str | int = "cpu") -> Tensors:
    """The state dict of a model that `convert` wrote. A quantized weight is [outputs, inputs]."""
    manifest = _read_manifest(Path(folder))
    _check_headers(Path(folder), manifest)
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
        raise QdslError(f"{folder} has no {MANIFEST}, so `qdsl convert` did not write it")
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
    if INDEX in manifest["files"]:
        hold_to_index(folder / INDEX, read_index(folder / INDEX), keys)
