"""Converting a GGUF file to one whose layers are of another type."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from qdsl.api.formats import Format, load
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import layers, weights
from qdsl.checkpoints.disk import atomically
from qdsl.checkpoints.gguf_files import GgufFile, library_types
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.standins import plain
from qdsl.errors import QdslError
from qdsl.model.numbers import F32
from qdsl.runtime.outputs import check_output, record_output
from qdsl.transforms.repacking import repacking

# Matrices in blocks that llama.cpp takes only plain: routers, norms, convolutions, tables and small mixers.
_PLAIN = re.compile(
    r"gate_inp|gate_tid|norm|conv|embd|embed|rel_b|rel_pos|altup|laurel|head"
    r"|time_mix_(first|[wvag][012]|decay|lerp|faaaa|k_|r_k)"
)


@dataclass(frozen=True)
class GgufConversion:
    by_format: Mapping[Format, list[Layer]]
    types: Sequence[str]  # one for each format
    parameters: int
    repacked: int
    rounded_twice: int

    def __str__(self) -> str:
        counts = {format: len(alike) for format, alike in self.by_format.items()}
        heading = f"{weights.census(counts)}, as GGUF's {', '.join(self.types)}"
        share = layers.share(chain(*self.by_format.values()), self.parameters)
        history = weights.history(self.repacked, self.rounded_twice)
        return "\n  ".join([heading, share, *history])


def convert_gguf(
    model: Path,
    format: Format,
    out: Path,
    skip: Sequence[str],
    globs: Mapping[str, Format],
    overwrite: bool,
    device: torch.device,
    progress: Callable[[str, int, int], None],
) -> GgufConversion:
    source = GgufFile(model)
    found = [
        Layer(name, shape, torch.float32)
        for name in source.entries
        if len(shape := source.shape(name)) in (2, 3) and name.endswith(".weight")
        if layers.IN_A_BLOCK.search(name) and not _PLAIN.search(name)
    ]
    chosen = layers.require_some(layers.skipping(found, skip, source.entries))
    by_format = layers.by_format(chosen, format, globs)
    formats = {layer.key: own for own, alike in by_format.items() for layer in alike}
    targets = {own: _target(own) for own in by_format}
    for own, alike in by_format.items():
        _check_fit(alike, own, targets[own])
    _check_destination(model, out, overwrite)
    repacked: list[bool] = []  # of each layer so far

    def converted(key: str) -> Quantized:
        weight, own = source.read(key).to(device), formats[key]
        q = weights.repack_layer(own, weight) if isinstance(weight, Quantized) else None
        repacked.append(q is not None)
        q = weights.quantize_layer(own, plain(weight), key.removesuffix(".weight")) if q is None else q
        progress(out.name, len(repacked), len(chosen))
        return q if q.format == targets[own] else q.repack(targets[own])

    types = {own: library_types()[target.name] for own, target in targets.items()}
    with atomically(out) as draft, draft.open("wb") as file:
        source.write_copy(file, {key: types[own] for key, own in formats.items()}, converted)
    record_output(out)
    twice = sum(source.is_quantized(layer.key) for layer in chosen) - sum(repacked)
    parameters = sum(source.shape(name).numel() for name in source.entries)
    return GgufConversion(by_format, [each.name for each in types.values()], parameters, sum(repacked), twice)


def _check_fit(chosen: Sequence[Layer], format: Format, target: Format) -> None:
    weights.check_shapes(
        {layer.name: layer for layer in chosen},
        partial(weights.quantize_layer, format, name=None, target=target),
        f"{format.name} cannot hold these layers (choose another format, --layer or --skip)",
    )
    if not weights.keeps_values(format):
        raise QdslError(f"{format.name} rotates or transforms the weights, and llama.cpp does not undo that")


def _target(format: Format) -> Format:
    """The library's format for the GGUF type that holds whatever `format` decodes to."""
    names = sorted(library_types(), key=lambda name: not format.name.startswith(name))
    for target in map(load, names):
        with suppress(QdslError):
            if not repacking(*(each.definition.recipe(F32) for each in (format, target))).runtime_checks:
                return target
    raise QdslError(f"no GGUF type has the types, blocks and decode of {format.name}; try {', '.join(names)}")


def _check_destination(model: Path, out: Path, overwrite: bool) -> None:
    if out.resolve() == model.resolve():
        raise QdslError(f"{out} is the model's own file; choose another for the output")
    if out.is_file() and not overwrite:
        raise QdslError(f"{out} exists; pass --overwrite to replace it")
    with suppress(OSError):  # which the check then reports
        out.parent.mkdir(parents=True, exist_ok=True)
    check_output(out)
