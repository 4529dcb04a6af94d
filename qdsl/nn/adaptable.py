"""The linear layer of one of transformers' models, which PEFT can adapt and merge into."""

from typing import Any, Self

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized, register_as_pytree
from qdsl.checkpoints.weights import quantize_layer
from qdsl.nn.linear import Linear
from qdsl.nn.shared_weight import SharedWeight


class AdaptableLinear(Linear, torch.nn.Linear):  # type: ignore[misc]
    """A `Linear` that is also torch's, since PEFT goes by class, and whose `weight.data` takes new values."""

    @property  # type: ignore[override]
    def weight(self) -> Quantized:
        return _WritableWeight(self)

    @weight.setter
    def weight(self, values: Any) -> None:
        if getattr(values, "_layer", None) is not self:  # PEFT hands a layer its own weight as it unloads
            self.weight.data = values  # type: ignore[attr-defined]


class _WritableWeight(SharedWeight):
    """Quantizes what is written to it into the layer. Merging and unmerging write in these ways."""

    def __init__(self, layer: Linear) -> None:
        super().__init__(layer.held, layer.format, layer.plain_dtype, layer.label, layer.is_rotated)
        self._layer = layer

    def copy_(self, values: Any) -> Self:
        if values is not self:
            values = values.to(self.device, self.dtype).expand(self.shape)
            written = quantize_layer(self.format, values, self.label)
            self._layer.hold(written)
            self._held, self._tensors = self._layer.held, written.flatten()[0]
        return self

    def clone(self) -> Any:
        return self._decode()

    def __iadd__(self, other: Tensor) -> Self:
        return self.copy_(self._decode() + other.to(self.device))

    def __isub__(self, other: Tensor) -> Self:
        return self.copy_(self._decode() - other.to(self.device))

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, values: Any) -> None:
        self.copy_(values)


register_as_pytree(_WritableWeight)
