"""A linear layer whose weights stay quantized."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qdsl.api import formats
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.dispatch import memory
from qdsl.errors import QdslError
from qdsl.gemm import matmul
from qdsl.nn import digests

# A format, or what `qdsl.load` takes.
Spec = Format | str | Path


class Linear(torch.nn.Module):
    """`matmul` of the input, quantized first if there is a format for `activations`, and the weight.

    The stored tensors are buffers of bytes, so that `.half()` and its like, which cast every floating-point
    buffer, leave the codes and scales alone.
    """

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        activations: Spec | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        _check(weight, bias)
        self.out_features, self.in_features = weight.shape
        self.format, self.weight_dtype = weight.format, weight.dtype
        self.activations = None if activations is None else as_format(activations)
        self.backend = backend
        self.bias = bias if bias is None or isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        self._names = {name: f"weight_{name}" for name in weight}
        for name, view in weight._task().sources.items():
            data = memory.raw(memory.adopt(name, weight[name], view), view.nbytes)
            self.register_buffer(self._names[name], data)
        self.register_buffer(digests.KEY, digests.digest(weight))
        self.register_load_state_dict_pre_hook(_refuse_another_format)  # type: ignore[no-untyped-call]

    @property
    def weight(self) -> Quantized:
        buffers: dict[str, Any] = self._buffers
        tensors = {name: buffers[buffer] for name, buffer in self._names.items()}
        shape = torch.Size((self.out_features, self.in_features))
        return Quantized(self.format, shape, self.weight_dtype, tensors)

    def forward(self, x: Tensor | Quantized) -> Tensor:
        if isinstance(x, Tensor):
            x = autocast(x)
            if self.activations is not None and x.requires_grad and torch.is_grad_enabled():
                x = self.activations.fake_quantize(x, backend=self.backend)
            elif self.activations is not None:
                x = self.activations.quantize(x, backend=self.backend)
        return matmul(x, self.weight, self.bias, None, self.backend)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        activations = f", activations={self.activations.name}" if self.activations else ""
        return f"{sizes}, bias={self.bias is not None}, weights={self.format.name}{activations}"


def as_format(spec: Spec) -> Format:
    if isinstance(spec, str | Path):
        return formats.load(spec)
    return formats.require_format("a layer's format", spec)


def autocast(x: Tensor) -> Tensor:
    """`x` as torch's own linear layer would see it."""
    device = x.device.type
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device)) if enabled else x


def _check(weight: object, bias: Tensor | None) -> None:
    if not isinstance(weight, Quantized):
        raise QdslError(f"a layer's weight must be a Quantized, and not a {type(weight).__name__}")
    if len(weight.shape) != 2 or weight.batched or weight.offsets is not None:
        raise QdslError(f"a layer's weight must be one matrix, without batches or groups, and is {weight}")
    if bias is not None and getattr(bias, "shape", None) != weight.shape[:1]:
        raise QdslError(f"a layer's bias must be a tensor of {weight.shape[0]} values")


def _refuse_another_format(layer: Linear, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    digests.admit(state, prefix, layer.weight, layer._names)
