"""A linear layer whose weight stays quantized."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qdsl.api import formats
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized, autocast
from qdsl.checkpoints.suitability import is_rotated, require_cancelling
from qdsl.dispatch.tasks import require_tensor
from qdsl.errors import QdslError
from qdsl.gemm import matmul
from qdsl.nn.holders import QuantizedWeight

# A format, or what `qdsl.load` takes.
Spec = Format | str | Path


class Linear(QuantizedWeight):
    """`matmul` of the input, quantized first if there is a format for `activations`, and the weight."""

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        activations: Spec | None = None,
        backend: str | None = None,
    ) -> None:
        _check(weight, bias)
        super().__init__(weight, backend)
        self.out_features, self.in_features = weight.shape
        self.activations = None if activations is None else as_format(activations)
        self.bias = bias if bias is None or isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        if self.activations is not None:
            require_cancelling(self.activations, self.format, self.in_features)

    def forward(self, x: Tensor | Quantized) -> Tensor:
        if not isinstance(x, Quantized):
            x = quantize_input(x, self.activations, self.backend)
            # Such a layer may exist, for inputs that arrive quantized and rotated.
            if self.is_rotated and self.activations is None:
                require_cancelling(None, self.format, self.in_features)
        return matmul(x, self.operand(x.device), self.bias, None, self.backend)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        activations = f", activations={self.activations.name}" if self.activations else ""
        return f"{sizes}, bias={self.bias is not None}, weights={self.format.name}{activations}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes a layer that release 0.1.0 pickled, which lacks these attributes."""
        since = {
            "weight_shape": torch.Size((state["out_features"], state["in_features"])),
            "plain_dtype": state["weight_dtype"],
            "label": "a quantized layer",
            "is_rotated": is_rotated(state["format"]),
            "_prepacked": None,
            "_is_unpickled": True,
        }
        super().__setstate__(since | state)  # type: ignore[no-untyped-call]


def as_format(spec: Spec) -> Format:
    if isinstance(spec, str | Path):
        return formats.load(spec)
    return formats.require_format("a layer's format", spec)


def as_formats(specs: Mapping[str, Spec] | None) -> dict[str, Format]:
    """The argument `layers`, which has a format for each glob."""
    if not isinstance(specs, Mapping | None):
        raise QdslError(f"layers must be a dict from globs to formats, and not a {type(specs).__name__}")
    return {glob: as_format(spec) for glob, spec in (specs or {}).items()}


def quantize_input(
    x: Tensor, format: Format | None, backend: str | None, offsets: Tensor | None = None
) -> Tensor | Quantized:
    """A layer's input as its GEMM takes it. While a gradient is wanted, it is decoded again."""
    x = autocast(require_tensor("a layer's input", x))
    if format is None:
        return x
    if x.requires_grad and torch.is_grad_enabled():
        return format.fake_quantize(x, backend=backend, offsets=offsets)
    return format.quantize(x, backend=backend, offsets=offsets)


def _check(weight: object, bias: Tensor | None) -> None:
    if not isinstance(weight, Quantized):
        raise QdslError(f"a layer's weight must be a Quantized, and not a {type(weight).__name__}")
    if len(weight.shape) != 2 or weight.batched or weight.offsets is not None:
        raise QdslError(f"a layer's weight must be one matrix, without batches or groups, and is {weight}")
    if bias is not None and getattr(bias, "shape", None) != weight.shape[:1]:
        raise QdslError(f"a layer's bias must be a tensor of {weight.shape[0]} values")


def _refuse_another_format(*_: Any) -> None:
    """The hook that release 0.1.0's pickled layers name. Loading a state now does its work."""
