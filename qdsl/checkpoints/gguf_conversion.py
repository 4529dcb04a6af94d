"""Converting a GGUF file to one whose layers are of another type."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

from qdsl.api.formats import Format, load
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import layers, requantizing, suitability, weights
from qdsl.checkpoints.calibrated import CALIBRATED_NOTE, Gptq, calibration_package, unreached_note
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
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        counts = {format: len(alike) for format, alike in self.by_format.items()}
        heading = f"{layers.census(counts)}, as GGUF's {', '.join(self.types)}"
        share = layers.share(chain(*self.by_format.values()), self.parameters)
        history = requantizing.history(self.repacked, self.rounded_twice)
        return "\n  ".join([heading, share, *history, *self.notes])


def convert_gguf(
    model: Path,
    format: Format,
    out: Path,
    skip: Sequence[str],
    globs: Mapping[str, Format],
    calibration: Gptq | None,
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
        _check_fit(alike, own, targets[own], calibration)
    _check_destination(model, out, overwrite)
    calibrated: dict[str, Quantized] = {}
    notes: list[str] = []
    if calibration:
        calibrated, notes = _calibrate(
            source, {each: formats[each.key] for each in chosen}, calibration, device, progress
        )
    repacked: list[bool] = []  # of each layer so far

    def converted(key: str) -> Quantized:
        weight, own = source.read(key).to(device), formats[key]
        q = requantizing.repack_layer(own, weight) if isinstance(weight, Quantized) else None
        repacked.append(q is not None)
        if q is None and (q := calibrated.pop(key, None)) is None:
            values = plain(weight)
            shared = weights.with_equal_importance(own, values) if calibration else None
            q = weights.quantize_layer(own, values, key.removesuffix(".weight"), shared=shared)
        progress(out.name, len(repacked), len(chosen))
        return q if q.format == targets[own] else q.repack(targets[own])

    types = {own: library_types()[target.name] for own, target in targets.items()}
    with atomically(out) as draft, draft.open("wb") as file:
        source.write_copy(file, {key: types[own] for key, own in formats.items()}, converted)
    record_output(out)
    twice = sum(source.is_quantized(layer.key) for layer in chosen) - sum(repacked)
    parameters = sum(source.shape(name).numel() for name in source.entries)
    names = [each.name for each in types.values()]
    return GgufConversion(by_format, names, parameters, sum(repacked), twice, notes)


def _calibrate(
    source: GgufFile,
    formats: Mapping[Layer, Format],
    settings: Gptq,
    device: torch.device,
    progress: Callable[[str, int, int], None],
) -> tuple[dict[str, Quantized], list[str]]:
    """The calibrated tensors by name, and what `convert` says of that. Those that repack are left out."""
    calibration_package().check_calibration(formats)
    fresh = {
        layer.key: format
        for layer, format in formats.items()
        if not isinstance(q := source.read(layer.key), Quantized)
        or requantizing.repack_layer(format, q) is None
    }
    found = calibration_package().calibrate_gguf(source, fresh, settings, device, progress) if fresh else {}
    return found, [CALIBRATED_NOTE, *unreached_note([key for key in fresh if key not in found])]


def _check_fit(chosen: Sequence[Layer], format: Format, target: Format, calibration: Gptq | None) -> None:
    def attempt(weight: torch.Tensor) -> None:
        weights.quantize_layer(
            format,
            weight,
            None,
            target,
            weights.with_equal_importance(format, weight) if calibration else None,
        )

    suitability.check_shapes(
        {layer.name: layer for layer in chosen},
        attempt,
        f"{format.name} cannot hold these layers (choose another format, --layer or --skip)",
    )
    if not suitability.keeps_values(format):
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
