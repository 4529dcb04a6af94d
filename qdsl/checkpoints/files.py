"""Safetensors files that describe their quantized tensors. docs/checkpoints.md defines the stored form."""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from qdsl.api import formats
from qdsl.api.quantized import Outline, Quantized
from qdsl.checkpoints.disk import atomically, open_tensors
from qdsl.checkpoints.gguf_files import GgufFile, is_gguf
from qdsl.dispatch import memory
from qdsl.dispatch.tasks import FLOATS, FLOATS_BY_NAME
from qdsl.dispatch.torch_private import is_wrapper
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS, OFFSETS

VERSION = 1
VERSION_KEY, CONTENTS_KEY, CHECKSUM_KEY = "qdsl.version", "qdsl.contents", "qdsl.crc32"
STAMP_KEY, ROUNDED_KEY = "qdsl.conversion", "qdsl.rounded_twice"

Tensors = dict[str, Tensor | Quantized]


def save_file(tensors: Mapping[str, Tensor | Quantized], path: str | os.PathLike[str]) -> None:
    """Write quantized and plain tensors to one safetensors file, which appears whole or not at all."""
    if not isinstance(tensors, Mapping):
        raise QdslError(f"save_file takes a dict of tensors by name, and not a {type(tensors).__name__}")
    contents = Contents()
    for name, value in tensors.items():
        contents.add(name, value)
    contents.write(Path(path))


def load_file(path: str | os.PathLike[str], device: torch.device | str | int = "cpu") -> Tensors:
    """Read what `save_file` wrote, the plain tensors of any other safetensors file, or a GGUF file."""
    target = usable(device)
    if is_gguf(Path(path)):
        gguf = GgufFile(Path(path))
        return {name: moved(gguf.read(name).clone(), target) for name in gguf.entries}
    with open_tensors(Path(path)) as file:
        metadata = file.metadata() or {}
        # Copies are aligned as kernels want them, and do not change when the file does.
        stored = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    tensors: Tensors = dict(stored)
    if metadata.keys() & {VERSION_KEY, CONTENTS_KEY, CHECKSUM_KEY}:
        tensors = _interpret(path, metadata, stored)
    return {name: moved(value, target) for name, value in tensors.items()}


def described(path: Path, metadata: Mapping[str, str]) -> dict[str, tuple[list[str], Any]]:
    """The keys of each quantized tensor in a file's metadata, and what makes it from a reader of those."""
    if CONTENTS_KEY not in metadata:
        return {}
    check_version(path, metadata.get(VERSION_KEY))
    if not is_intact(path):
        raise QdslError(f"{path} is damaged: its contents do not match its checksum")
    contents = json.loads(metadata[CONTENTS_KEY])
    return {
        name: (list(entry["keys"].values()), partial(_quantized, entry, contents["formats"]))
        for name, entry in contents["tensors"].items()
        if entry is not None
    }


def read_metadata(path: Path) -> dict[str, str]:
    with open_tensors(path) as file:
        return dict(file.metadata() or {})


def is_intact(path: Path) -> bool:
    """Whether a file is one that qdsl wrote, and still matches its checksum."""
    try:
        with open_tensors(path) as file:
            metadata = file.metadata() or {}
            stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except QdslError:
        return False
    return metadata.get(CHECKSUM_KEY) == _checksum(metadata.get(CONTENTS_KEY, ""), stored)


def check_version(path: object, version: object) -> None:
    if not str(version).isdecimal() or int(str(version)) < 1:
        raise QdslError(f"{path} is damaged: its version is {version!r}")
    if int(str(version)) > VERSION:
        raise QdslError(f"{path} is of version {version}, and this qdsl reads up to {VERSION}; upgrade qdsl")


@dataclass
class Contents:
    """A file in the making. Tensors move to the CPU as they are added."""

    stored: dict[str, Tensor] = field(default_factory=dict)
    entries: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    formats: list[str] = field(default_factory=list)
    _storages: set[int] = field(default_factory=set)

    def add(self, name: str, value: Tensor | Quantized) -> None:
        if not isinstance(name, str):
            raise QdslError(f"a tensor's name must be a str, and {name!r} is not")
        if not isinstance(value, Quantized):
            self.store(name, value)
            self.entries[name] = None
            return
        tensors, _ = value.flatten()
        for tensor in tensors.values():
            _require_values(name, tensor)
        with _loadable(name):
            parts = {part: value.raw(part) if part in value else tensor for part, tensor in tensors.items()}
        for part, tensor in parts.items():
            self.store(f"{name}:{part}", tensor)
        self.describe(name, value, {part: f"{name}:{part}" for part in parts})

    def store(self, key: str, tensor: Tensor) -> None:
        _require_values(key, tensor)
        if key in self.stored or key == "__metadata__":
            raise QdslError(f"cannot save '{key}': the file has another use for that name")
        dense = memory.dense(memory.moved(tensor.resolve_conj().resolve_neg(), "cpu"))
        # safetensors refuses tensors that share memory, as tied weights do.
        self.stored[key] = dense.clone() if dense.untyped_storage().data_ptr() in self._storages else dense
        self._storages.add(dense.untyped_storage().data_ptr())

    def describe(self, name: str, q: Quantized, keys: dict[str, str]) -> None:
        """Notes that the stored tensors `keys` make up `q`."""
        text = q.format.definition.export()
        if text not in self.formats:
            self.formats.append(text)
        entry = self.entries[name] = {
            "format": self.formats.index(text),
            "shape": list(q.shape),
            "dtype": FLOATS[q.dtype],
            "batched": bool(q.batched),
            "grouped_columns": q.grouped_columns,
            "keys": keys,
        }
        with _loadable(name):
            _quantized(entry, self.formats, self.stored.__getitem__)

    def write(self, path: Path, notes: Mapping[str, str] | None = None) -> None:
        """`notes` are further entries of the metadata."""
        text = json.dumps({"formats": self.formats, "tensors": self.entries}, separators=(",", ":"))
        metadata = {VERSION_KEY: str(VERSION), CONTENTS_KEY: text, CHECKSUM_KEY: _checksum(text, self.stored)}
        metadata |= notes or {}
        with atomically(path) as draft:
            try:
                safetensors.torch.save_file(self.stored, draft, {"format": "pt", **metadata})
            except KeyError as error:
                raise QdslError(f"cannot write {path}: safetensors cannot hold {error}") from error


@contextmanager
def _loadable(name: str) -> Iterator[None]:
    """Runs a step that loading takes too, so that no file is written which would not open."""
    try:
        yield
    except QdslError as error:
        raise QdslError(f"cannot save '{name}', as it could not be loaded: {error}") from error


def _require_values(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise QdslError(f"cannot save '{name}': it is a {type(tensor).__name__}, and not a tensor")
    if tensor.is_meta or tensor.layout != torch.strided or is_wrapper(tensor):
        raise QdslError(f"cannot save '{name}': it is not a dense tensor with memory of its own")


def _bytes(tensor: Tensor) -> Tensor:
    return memory.raw(tensor, tensor.nbytes)


def _checksum(text: str, stored: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for key, tensor in sorted(stored.items()):
        header = " ".join([key, str(tensor.dtype).removeprefix("torch."), *map(str, tensor.shape)])
        crc = zlib.crc32(_bytes(tensor).numpy().data, zlib.crc32(header.encode(), crc))
    return f"{crc:08x}"


def _interpret(path: object, metadata: Mapping[str, str], stored: Mapping[str, Tensor]) -> Tensors:
    check_version(path, metadata.get(VERSION_KEY))
    text = metadata.get(CONTENTS_KEY, "")
    if metadata.get(CHECKSUM_KEY) != _checksum(text, stored):
        raise QdslError(f"{path} is damaged: its contents do not match its checksum")
    try:
        contents = json.loads(text)
        return {
            name: stored[name]
            if entry is None
            else _quantized(entry, contents["formats"], stored.__getitem__)
            for name, entry in contents["tensors"].items()
        }
    except (QdslError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise QdslError(f"{path} is damaged: its description does not fit its tensors ({error})") from error


def _quantized(entry: dict[str, Any], texts: list[str], read: Callable[[str], Tensor]) -> Quantized:
    format, shape = formats.restore(texts[entry["format"]]), torch.Size(entry["shape"])
    outline = Outline(
        format, shape, FLOATS_BY_NAME[entry["dtype"]], entry["batched"], entry["grouped_columns"]
    )
    parts = {part: read(key) for part, key in entry["keys"].items()}
    tensors = {
        part: tensor if part in (COUNTS, OFFSETS) else _bytes(tensor) for part, tensor in parts.items()
    }
    return outline.unflatten(tensors).to("cpu")  # which checks the sizes, and gives each its dtype and shape


def usable(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise QdslError(f"cannot load tensors on device {device!r}: {error}") from error


def moved(value: Tensor | Quantized, device: torch.device) -> Tensor | Quantized:
    return value.to(device) if isinstance(value, Quantized) else memory.moved(value, device)
