"""Quantizing one layer, or one projection of a stack of experts, for the inputs that it gets."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from qdsl.api.cutting import stack
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.calibration import hessians
from qdsl.calibration.feedback import Matrix, quantize_with_feedback
from qdsl.checkpoints import damage, suitability
from qdsl.checkpoints import weights as quantizing
from qdsl.checkpoints.chunked import unshared
from qdsl.checkpoints.layers import Layer, fused
from qdsl.dispatch.tasks import FLOATS, task_for
from qdsl.errors import QdslError
from qdsl.model.calls import SEED
from qdsl.transforms.rounding_steps import ROTATES, rounding_steps

# Experts are calibrated side by side, until their weights and Hessians have so many elements.
BATCH_ELEMENTS = 1 << 27


def check_calibration(formats: Mapping[Layer, Format]) -> None:
    """Refuses a format that cannot be calibrated, with the reason."""
    for format in dict.fromkeys(formats.values()):
        layers = {layer.name: layer for layer in formats if formats[layer] == format}
        heading = f"{format.name} cannot be calibrated for these layers"
        suitability.check_shapes(layers, partial(_try_steps, format), heading)


def _try_steps(format: Format, weight: Tensor) -> None:
    if suitability.is_rotated(format):
        raise QdslError(ROTATES)
    request, given = unshared(format, quantizing.importance(format, weight))
    job = task_for(request, weight.shape, {**given, SEED: 0, "x": weight}).job
    if not suitability.keeps_values(format):
        raise QdslError("a stage transforms the weights, so its errors are not theirs")
    rounding_steps(request._replace(dtype=FLOATS[weight.dtype]).recipe, job)


class LayerCalibrator:
    """Calibrates layers one by one. `weights` has them as [outputs, inputs]."""

    def __init__(
        self,
        formats: Mapping[Layer, Format],
        weights: Mapping[Layer, Tensor],
        parts: Mapping[str, int],
        device: torch.device | None,
        checked: bool,
    ) -> None:
        self.formats, self.weights, self.parts = formats, weights, parts
        self.device, self.checked = device, checked
        alike = ([layer for layer in formats if formats[layer] == format] for format in set(formats.values()))
        self._groups = {layer: group for layers in alike for group in fused(layers) for layer in group}
        # The last fused layers, and a checksum of the inputs that they were calibrated on.
        self._fused: dict[Layer, Quantized] = {}
        self._checksum = torch.empty(0)

    def quantize(self, layer: Layer, inputs: Sequence[Sequence[Tensor]]) -> list[Quantized]:
        """The layer's parts. `inputs` has, for each batch, the rows that each matrix of the layer gets."""
        weight = self._weight(layer)
        nothing = [weight.new_empty(0, weight.shape[-1])] * (len(weight) if layer.is_stack else 1)
        rows = list(zip(*inputs or [nothing], strict=True))
        return self._stack(layer, weight, rows) if layer.is_stack else [self._linear(layer, rows[0])]

    def _weight(self, layer: Layer) -> Tensor:
        return self.weights[layer].to(self.device, layer.dtype)

    def _linear(self, layer: Layer, rows: Sequence[Tensor]) -> Quantized:
        """Layers that engines fuse nearly always have the same inputs, and then take one turn together."""
        checksum = torch.cat([part.sum(axis, dtype=torch.float32) for part in rows for axis in (0, 1)]).cpu()
        if layer not in self._fused or not torch.equal(checksum, self._checksum):
            group = self._groups[layer]
            found = self._quantize(group, [list(map(self._weight, group))], [rows])
            self._fused, self._checksum = dict(zip(group, found, strict=True)), checksum
        return self._fused[layer]

    def _stack(self, layer: Layer, weight: Tensor, rows: Sequence[Sequence[Tensor]]) -> list[Quantized]:
        count = self.parts.get(layer.key, 1)
        size = max(BATCH_ELEMENTS // (sum(weight.shape[1:]) * weight.shape[2]), 1)
        found = []
        for first in range(0, len(weight), size):
            experts = [expert.chunk(count) for expert in weight[first : first + size]]
            found += self._quantize([layer], experts, rows[first : first + size])
        return [stack(found[part::count]) for part in range(count)]

    def _quantize(
        self, layers: Sequence[Layer], groups: Sequence[Sequence[Tensor]], rows: Sequence[Sequence[Tensor]]
    ) -> list[Quantized]:
        """The matrices of each group have the same inputs, and share any tensor-wide scale."""
        format, moments = self.formats[layers[0]], torch.stack(list(map(hessians.second_moments, rows)))
        if not moments.diagonal(dim1=1, dim2=2).isfinite().all():
            raise damage.Ruined(f"cannot calibrate {layers[0].name}: its inputs are not finite")
        matrices = []
        for group, own, inputs in zip(groups, moments, rows, strict=True):
            given = quantizing.importance(format, group[0], own.diagonal().clone())
            shared = quantizing.shared_scales(format, group, given) or unshared(format, given)
            matrices += [Matrix(format, weight, shared) for weight in group]
            hessians.regularize(own, sum(map(len, inputs)))
        found = quantize_with_feedback(matrices, moments)
        for layer, matrix, q in zip(cycle(layers), matrices, found) if self.checked else ():
            damage.require_usable(layer.name, matrix.weight, q)
        return found
