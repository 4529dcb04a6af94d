"""Calibrating a whole model: a loaded one for `swap`, and one on disk for `convert`."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.calibration.layers import check_calibration
from qdsl.calibration.layerwise import calibrate_layers
from qdsl.calibration.texts import calibration_windows
from qdsl.checkpoints import requantizing
from qdsl.checkpoints.calibrated import CannotStart, Gptq, StagedLayers
from qdsl.checkpoints.conversion import Progress
from qdsl.checkpoints.files import is_intact, load_file, save_file
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.plans import Conversion
from qdsl.errors import QdslError
from qdsl.nn.language_models import load_model, working_copy
from qdsl.nn.plain_models import PlainModel


def calibrate_model(
    model: Module, formats: Mapping[Layer, Format], settings: Gptq
) -> tuple[dict[Layer, list[Quantized]], list[Layer]]:
    """The parts of each layer, on the CPU, and the layers that the text never reached."""
    check_calibration(formats)
    if any(each.is_meta for each in model.parameters()):
        raise QdslError("calibration runs the model, and some of its weights are on the meta device")
    copy = working_copy(model)
    PlainModel(copy).dequantize()
    plain, results = PlainModel(copy).plain, dict[Layer, list[Quantized]]()
    return results, calibrate_layers(plain, formats, calibration_windows(plain, settings), results)


def calibrate_source(
    plan: Conversion, settings: Gptq, folder: Path, device: torch.device, progress: Progress
) -> list[Layer]:
    """Stages in `folder` the layers that it lacks. Returns those that the text never reached."""
    try:
        model = load_model(plan.source, type(plan.inventory.model), plan.source.dtype)
        stored = PlainModel(model).dequantize()
        kept = {
            each for each, f in plan.formats.items() if requantizing.repack_parts(f, stored.get(each.key, ()))
        }
        if not (formats := {layer: format for layer, format in plan.formats.items() if layer not in kept}):
            return []
        windows = _staged_windows(model, settings, folder, device, progress)
    except QdslError as error:
        raise error if folder.exists() else CannotStart(error) from None
    (results := StagedLayers(folder, plan.chosen)).discard_damaged()
    return calibrate_layers(
        model, formats, windows, results, parts=plan.parts, device=device, progress=progress
    )


def _staged_windows(
    model: Module, settings: Gptq, folder: Path, device: torch.device, progress: Progress
) -> list[Tensor]:
    """A sample takes as long as the calibration itself, and so is staged too."""
    if is_intact(sample := folder / "sample.safetensors"):
        return list(torch.as_tensor(load_file(sample)["ids"]))
    windows = calibration_windows(model, settings, None, device, progress)
    folder.mkdir(exist_ok=True)
    if settings.text is None:
        save_file({"ids": torch.stack(windows)}, sample)
    return windows
