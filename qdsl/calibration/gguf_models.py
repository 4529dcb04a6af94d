"""Calibrating the tensors of a GGUF file, which transformers runs under other names and in another order.

The rows of a tensor are found in the model by their values, so no architecture needs a table here.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from qdsl.api.cutting import cat, gather, stack
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.calibration.layerwise import calibrate_layers
from qdsl.calibration.texts import calibration_windows
from qdsl.checkpoints.calibrated import Gptq
from qdsl.checkpoints.conversion import Progress
from qdsl.checkpoints.gguf_files import GgufFile
from qdsl.checkpoints.layers import Layer, replaceable
from qdsl.checkpoints.standins import plain
from qdsl.errors import QdslError
from qdsl.nn.language_models import load_gguf_model, load_tokenizer


def calibrate_gguf(
    file: GgufFile, formats: Mapping[str, Format], settings: Gptq, device: torch.device, progress: Progress
) -> dict[str, Quantized]:
    """The tensors by name, less those that the model does not hold as they are, or the text never reaches."""
    model = load_gguf_model(file.path, torch.float32)
    rows = {each: _digests(each.oriented(model.get_parameter(each.key))) for each in replaceable(model)}
    holders = defaultdict(list)
    for layer, digests in rows.items():
        for digest in set(digests):
            holders[digest].append(layer)
    sources: dict[str, tuple[Layer, Tensor]] = {}  # a layer, and which of its rows
    chosen: dict[Layer, Format] = {}
    for name, format in formats.items():
        wanted = _digests(plain(file.read(name)))
        for layer in min((holders[digest] for digest in wanted), key=len):
            places = {digest: row for row, digest in enumerate(rows[layer])}
            if all(map(places.__contains__, wanted)) and chosen.setdefault(layer, format) == format:
                sources[name] = layer, torch.tensor([places[digest] for digest in wanted])
                break
    if not sources:
        raise QdslError(f"cannot calibrate {file.path}: transformers changes its weights when it loads them")
    tokenizer = load_tokenizer(file.path) if isinstance(settings.text, str) else None
    windows, results = (
        calibration_windows(model, settings, tokenizer, device, progress),
        dict[Layer, list[Quantized]](),
    )
    unreached = calibrate_layers(model, chosen, windows, results, device=device, progress=progress)
    return {
        name: _taken(results[layer][0], picks, file.shape(name))
        for name, (layer, picks) in sources.items()
        if layer not in unreached
    }


def _digests(weight: Tensor) -> list[int]:
    """A hash of each row: the sum of its values' bits times random numbers, modulo 2**64."""
    factors = torch.randint(1 << 62, weight.shape[-1:], generator=torch.Generator().manual_seed(0))
    strips = weight.detach().flatten(0, -2).split(1024)
    return torch.cat(
        [(each.float().contiguous().view(torch.int32) * factors).sum(1) for each in strips]
    ).tolist()


def _taken(q: Quantized, picks: Tensor, shape: torch.Size) -> Quantized:
    """These rows of a matrix or a stack, in the shape of either."""
    rows = cat(q[expert] for expert in range(q.shape[0])) if q.batched else q
    matrices = [gather([rows], 0, each.numpy()) for each in picks.split(shape[-2])]
    return stack(matrices) if len(shape) == 3 else matrices[0]
