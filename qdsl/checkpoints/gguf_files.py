"""GGUF files, which the package `gguf` parses. A type such as Q4_K is the library's format of that name."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qdsl.api import formats
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.errors import QdslError

SUFFIX, _MAGIC = ".gguf", b"GGUF"
_FILE_TYPE = "general.file_type"


def is_gguf(path: Path) -> bool:
    """Whether it is a GGUF file, by its name or else by its first bytes."""
    if path.suffix.lower() == SUFFIX:
        return not path.is_dir()
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def library_types() -> dict[str, Any]:
    """The GGUF types that the library has, by the names of their formats."""
    import gguf

    names = {f"gguf_{type.name.lower()}": type for type in gguf.GGMLQuantizationType}
    return {name: type for name, type in names.items() if name in formats.formats()}


class GgufFile:
    """An open file. Its tensors are views of one mapping."""

    def __init__(self, path: Path) -> None:
        import gguf

        if not path.is_file():
            raise QdslError(f"cannot read {path}: there is no such file")
        try:
            self._reader = gguf.GGUFReader(path, "c")
        except (OSError, ValueError, LookupError, OverflowError) as error:
            raise QdslError(f"{path} is cut short, damaged or not a GGUF file ({error})") from error
        if self._reader.endianess != gguf.GGUFEndian.LITTLE:
            raise QdslError(f"{path} is big-endian, and qdsl reads only little-endian files")
        self.path, self.entries = path, {entry.name: entry for entry in self._reader.tensors}

    def shape(self, name: str) -> torch.Size:
        return torch.Size(self.entries[name].shape[::-1].tolist())

    def is_quantized(self, name: str) -> bool:
        entry = self.entries[name]
        return entry.data.dtype == np.uint8 and entry.tensor_type.name != "BF16"

    def read(self, name: str) -> Tensor | Quantized:
        """A tensor. One of a type that the library lacks comes decoded, in float32."""
        import gguf

        entry, shape = self.entries[name], self.shape(name)
        data = torch.from_numpy(np.asarray(entry.data))
        if not self.is_quantized(name):
            return data.view(torch.bfloat16) if data.dtype == torch.uint8 else data
        if (format := _format_of(entry.tensor_type)) is not None:
            stored: dict[str, Any] = dict.fromkeys(format._tensors, data.flatten())
            return format.wrap(shape, dtype=torch.float32, batched=len(shape) > 2, **stored)
        try:
            return torch.from_numpy(gguf.dequantize(entry.data, entry.tensor_type))
        except NotImplementedError:
            raise QdslError(
                f"cannot read '{name}' of {self.path}: its type is {entry.tensor_type.name}"
            ) from None

    def write_copy(self, file: Any, types: Mapping[str, Any], convert: Callable[[str], Quantized]) -> None:
        """Writes the file again, with some tensors in other `types`. The metadata keeps its bytes."""
        import gguf

        reader, usual = self._reader, mode(types.values())
        alignment, offset = int(reader.alignment), 0
        file.write(_MAGIC)
        for name, field in reader.fields.items():
            file.writelines(_with_file_type(field.parts, usual) if name == _FILE_TYPE else field.parts)
        for name, entry in self.entries.items():
            type = types.get(name, entry.tensor_type)
            elements, block_bytes = gguf.GGML_QUANT_SIZES[type]
            file.writelines([*entry.field.parts[:-2], np.uint32(type), np.uint64(offset)])
            offset += entry.n_elements // elements * block_bytes
            offset += -offset % alignment
        for name, entry in self.entries.items():
            file.write(bytes(-file.tell() % alignment))
            file.writelines(
                _blocks(convert(name)) if name in types else [np.ascontiguousarray(entry.data).data]
            )
        file.write(bytes(-file.tell() % alignment))


@cache
def _format_of(type: Any) -> Format | None:
    return next((formats.load(name) for name, own in library_types().items() if own == type), None)


def _blocks(q: Quantized) -> Iterator[bytes]:
    return map(q.tobytes, q)


def _with_file_type(parts: list[Any], type: Any) -> list[Any]:
    """The entry that names the type of most weights. Of a k-quant's mixtures, the first is the purest."""
    import gguf

    names = (each for each in gguf.LlamaFileType if f"{each.name}_".startswith(f"MOSTLY_{type.name}_"))
    return [*parts[:-1], np.full_like(parts[-1], next(names, gguf.LlamaFileType.GUESSED))]
