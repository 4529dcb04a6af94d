"""vLLM's linear layers, fused and sharded or not, on qdsl's matmul."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.utils import set_weight_attrs

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints.own_kind import Settings
from qdsl.checkpoints.standins import Weight, join
from qdsl.dispatch.ops import register
from qdsl.errors import QdslError
from qdsl.gemm import matmul
from qdsl.nn.linear import Linear, quantize_input
from qdsl.vllm.loading import Slot

_ANCHOR_BYTES = 64  # Inductor copies smaller constants


class QdslLinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, settings: Settings) -> None:
        self.settings, self._unquantized = settings, UnquantizedLinearMethod()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        self._slot: Slot | None = Slot(layer, "weight", shape, params_dtype, f"'{layer.prefix}'")
        set_weight_attrs(layer.weight, {"input_dim": 1, "output_dim": 0, **attributes})

    def process_weights_after_loading(self, layer: Any) -> None:
        slot, self._slot = self._slot, None
        if slot is None:
            return
        parts = joined(slot.take(self.settings))
        if isinstance(parts[0], Tensor) and len(parts) == 1:
            layer.weight, layer.quant_method = Parameter(parts[0], requires_grad=False), self._unquantized
            self._unquantized.process_weights_after_loading(layer)
            return
        layer.projection = Projection(parts, self.settings.activations, slot.label, slot.dtype)
        if len(parts) == 1:  # for modules that compute with it, as latent attention does
            layer.weight = layer.projection.parts[0].weight
        if hasattr(layer, "_use_min_latency_gemm"):  # DeepSeek's, which would take it for bf16
            layer._use_min_latency_gemm = False

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        projection: Projection = layer.projection
        if torch.compiler.is_compiling():
            return torch.ops.qdsl.project(x, bias, projection.anchor, projection.out_features)  # type: ignore[no-any-return]
        return projection.forward(x, bias)


class Projection(Module):
    """A layer's weight. It has several parts where a fused layer's could not be joined, or some are plain.

    vLLM compiles without guards and keeps the result on disk, so a graph must know nothing of the format or
    its layout. It holds one op, which finds this module by the address of `anchor`.
    """

    anchor: Tensor

    def __init__(
        self, parts: Sequence[Weight], activations: Format | None, label: str, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.parts: Any = ModuleList(_layer(part, activations, label, dtype) for part in parts)
        self.sizes = [part.shape[0] for part in parts]
        self.out_features = sum(self.sizes)
        anchor = torch.zeros(_ANCHOR_BYTES, dtype=torch.uint8, device=parts[0].device)
        self.register_buffer("anchor", anchor, persistent=False)
        _projections[anchor.device, anchor.data_ptr()] = self

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        biases = [bias] * len(self.sizes) if bias is None or len(self.sizes) == 1 else bias.split(self.sizes)
        results = [
            matmul(quantize_input(x, part.activations, None), part.operand(x.device), each)
            if isinstance(part, Linear)
            else torch.nn.functional.linear(x, part.weight, each)
            for part, each in zip(self.parts, biases, strict=True)
        ]
        return results[0] if len(results) == 1 else torch.cat(results, -1)


def joined(parts: list[Weight]) -> list[Weight]:
    """The parts as one, for a single GEMM, if that keeps their values."""
    with suppress(QdslError):
        return [join(parts)]
    return parts


def _layer(part: Weight, activations: Format | None, label: str, dtype: torch.dtype) -> Module:
    if isinstance(part, Quantized):
        layer = Linear(part, None, activations)
        layer.label, layer.plain_dtype = label, dtype
        return layer
    plain = Module()
    plain.weight = Parameter(part, requires_grad=False)
    return plain


def _project(x: Tensor, bias: Tensor | None, anchor: Tensor, _: int) -> Tensor:
    return _projections[anchor.device, anchor.data_ptr()].forward(x, bias)


def _fake_project(x: Tensor, bias: Tensor | None, anchor: Tensor, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


_projections: WeakValueDictionary[tuple[torch.device, int], Projection] = WeakValueDictionary()
register("project(Tensor x, Tensor? bias, Tensor anchor, int outputs) -> Tensor", _project, _fake_project)
