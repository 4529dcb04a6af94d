"""vLLM's routed experts on qdsl's grouped matmul. vLLM routes the tokens, and sums over the ranks."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from qdsl.api.quantized import Quantized
from qdsl.checkpoints.own_kind import Settings
from qdsl.checkpoints.standins import plain
from qdsl.errors import QdslError
from qdsl.nn.experts import Experts
from qdsl.vllm.linear import joined
from qdsl.vllm.loading import Slot

Activation = Callable[[Tensor], Tensor]

# vLLM's names for the two projections, and those of transformers, which `Experts` goes by.
_PROJECTIONS = {"w13": "gate_up_proj", "w2": "down_proj"}
_FUNCTIONS: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda values: values.relu().square(),
}


class QdslMoEMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, settings: Settings, moe: Any) -> None:
        super().__init__(moe)
        self.settings = settings
        self._slots: dict[str, Slot] = {}

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        shapes = {"w13": (inner * (1 + self.moe.is_act_and_mul), hidden_size), "w2": (hidden_size, inner)}
        for name, shape in shapes.items():
            label = f"'{layer.layer_name}.{_PROJECTIONS[name]}'"
            self._slots[name] = Slot(layer, f"{name}_weight", (num_experts, *shape), params_dtype, label)
            set_weight_attrs(getattr(layer, f"{name}_weight"), attributes)
            if self.moe.has_bias:
                bias = Parameter(torch.zeros(num_experts, shape[0], dtype=params_dtype), requires_grad=False)
                layer.register_parameter(f"{name}_bias", bias)
                set_weight_attrs(bias, attributes)

    def process_weights_after_loading(self, layer: Any) -> None:
        slots, self._slots = self._slots, {}
        if not slots:
            return
        host = _Host(_activation(layer))
        weights: dict[str, Any] = {}
        for name, slot in slots.items():
            parts, projection = joined(slot.take(self.settings)), _PROJECTIONS[name]
            if all(isinstance(part, Quantized) for part in parts):
                weights[projection], values = parts, torch.empty(slot.shape, device="meta")
            else:
                values = torch.cat([plain(part, slot.dtype) for part in parts], 1)
            host.register_parameter(projection, Parameter(values, requires_grad=False))
            host.register_parameter(f"{projection}_bias", getattr(layer, f"{name}_bias", None))
        layer.experts = Experts(host, weights, dict.fromkeys(weights, self.settings.activations))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        experts: Experts = layer.experts
        chosen = topk_ids.long()
        if layer.expert_map is not None:
            chosen = torch.where(chosen < 0, chosen, layer.expert_map[chosen])
        chosen = chosen.masked_fill(chosen < 0, experts.count)  # another rank's, or a token of padding
        if layer.apply_router_weight_on_input:  # then each token has one expert
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return experts.forward(x, chosen, topk_weights)


class _Host(Module):
    """A module of experts with transformers' interface, for `Experts` to take the place of."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.is_transposed, self.has_gate, self.act_fn = False, True, activation

    def _apply_gate(self, values: Tensor) -> Tensor:
        return self.act_fn(values)


def _activation(layer: Any) -> Activation:
    """The function between the two projections."""
    name, moe = layer.activation.value, layer.moe_config
    limit, alpha, beta = (
        getattr(layer, f"swiglu_{each}") or getattr(moe, f"swiglu_{each}")
        for each in ("limit", "alpha", "beta")
    )

    def native(module: Any, **constants: Any) -> Activation:
        return partial(module.forward_native, SimpleNamespace(**constants))

    match name:
        case "silu" if limit:
            return native(activations.SiluAndMulWithClamp, swiglu_limit=limit, alpha=1.0, beta=0.0)
        case "swigluoai_uninterleave":
            return native(
                activations.SiluAndMulWithClamp, swiglu_limit=limit, alpha=alpha or 1.0, beta=beta or 0.0
            )
        case "swigluoai":
            return native(activations.SwigluOAIAndMul, alpha=1.702, limit=7.0)
        case "swiglustep":
            return native(activations.SwigluStepAndMul, limit=7.0)
        case "situ":
            return native(
                activations.SituAndMul,
                beta=moe.activation_situ_beta,
                linear_beta=moe.activation_situ_linear_beta,
            )
    if (function := _FUNCTIONS.get(name.removesuffix("_no_mul"))) is None:
        raise QdslError(f"qdsl does not know the activation function '{name}' of '{layer.layer_name}'")
    return partial(_gated, function) if layer.activation.is_gated else function


def _gated(function: Activation, values: Tensor) -> Tensor:
    gate, up = values.chunk(2, -1)
    return function(gate) * up
