"""The experts of a mixture-of-experts (MoE) layer, on the grouped matmul and with no host sync."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints.modules import Routing, routing_of, weights_of
from qdsl.errors import QdslError
from qdsl.gemm import matmul
from qdsl.nn.holders import QuantizedWeight
from qdsl.nn.inheriting import inherit
from qdsl.nn.linear import quantize_input
from qdsl.nn.recipes import Recipe
from qdsl.nn.training import training_matmul


class Experts(Module):
    """Takes the place of one of transformers' modules of experts, and is called as that is.

    `weights` has the quantized projections by name. Each is a stack [experts, outputs, inputs], or several
    whose outputs are joined, as gate and up are where a checkpoint stores them apart. `inputs` has the
    format for a projection's input, or the recipe that trains it. The host's other parameters stay plain.
    """

    def __init__(
        self,
        host: Any,
        weights: Mapping[str, Sequence[Quantized]],
        inputs: Mapping[str, Format | Recipe | None],
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.routing, self.transposed = routing_of(host), weights_of(host)
        if self.routing is None or not self.transposed:
            raise QdslError(f"a {type(host).__name__} is not a module of experts that qdsl knows")
        self.projections, self.inputs, self.backend = list(self.transposed), dict(inputs), backend
        self.count = len(getattr(host, self.projections[0]))
        # The host's own functions, which read the attributes that are inherited from it.
        self.activate: Callable[[Any, Tensor], Tensor] = _activation_of(host)
        has_norm = getattr(host, "has_post_expert_norm", False)
        self.normalize = type(host)._apply_post_expert_norm if has_norm else None
        for name, parts in weights.items():
            # Not under the projection's own name, by which PEFT would take it for a linear layer.
            self.add_module(f"{name}_parts", ModuleList(QuantizedWeight(part, backend) for part in parts))
        inherit(self, host, without=weights)

    def forward(self, hidden_states: Tensor, *routing: Any, **named: Any) -> Tensor:
        given: list[Any] = [*routing, *named.values()]  # hosts differ in what they call these
        if self.routing is Routing.TOP_K:
            return self._top_k(hidden_states, *sorted(given, key=torch.is_floating_point))
        return (
            self._even(hidden_states)
            if self.routing is Routing.EVEN
            else self._counted(hidden_states, *given)
        )

    def holders(self, projection: str) -> list[QuantizedWeight]:
        """The parts of a projection's weight, or none if that is plain."""
        return list(getattr(self, f"{projection}_parts", ()))

    def own_members(self) -> list[str]:
        """The names of the children that hold the quantized weights."""
        return [f"{name}_parts" for name in self.projections]

    def extra_repr(self) -> str:
        inputs = (f"{name}={getattr(each, 'name', each)}" for name, each in self.inputs.items() if each)
        return ", ".join([f"experts={self.count}", *inputs])

    def _top_k(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Sorts the tokens by expert. A number past the last expert is in no group, and adds nothing."""
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(self.count, device=x.device)
        offsets = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        rows = self._mlp(x[order // chosen.shape[-1]], offsets)
        if self.normalize is not None:
            rows = self.normalize(self, rows, experts.clamp(max=self.count - 1))
        # A gather and a sum, unlike index_add, add in a fixed order.
        by_token: Tensor = rows[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * weights[..., None].float()).sum(-2).to(x.dtype)

    def _even(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        numbers = torch.arange(1, self.count + 1, dtype=torch.int32, device=x.device)
        return self._mlp(rows, numbers * (rows.shape[0] // self.count))

    def _counted(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        offsets = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device=x.device)
        return self._project(self.projections[0], x, offsets)

    def _mlp(self, rows: Tensor, offsets: Tensor) -> Tensor:
        up, down = self.projections
        return self._project(down, self.activate(self, self._project(up, rows, offsets)), offsets)

    def _project(self, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        bias, inputs = getattr(self, f"{name}_bias", None), self.inputs.get(name)
        stacks: list[Any] = [part.operand(rows.device) for part in self.holders(name)]
        if not stacks:
            stacks = [getattr(self, name).mT if self.transposed[name] else getattr(self, name)]
        if isinstance(inputs, Recipe):
            return training_matmul(rows, stacks[0], inputs, bias, offsets=offsets, backend=self.backend)
        x = quantize_input(rows, inputs, self.backend, offsets)
        biases = [None] * len(stacks) if bias is None else bias.split([each.shape[1] for each in stacks], -1)
        results = [
            matmul(x, *each, None, self.backend, offsets=offsets) for each in zip(stacks, biases, strict=True)
        ]
        return results[0] if len(results) == 1 else torch.cat(results, -1)


def _activation_of(host: Any) -> Callable[[Any, Tensor], Tensor]:
    if not getattr(host, "has_gate", True):
        return _ungated
    return getattr(type(host), "_apply_gate", _gated)


def _gated(experts: Any, values: Tensor) -> Tensor:
    gate, up = values.chunk(2, -1)
    return _ungated(experts, gate) * up


def _ungated(experts: Any, values: Tensor) -> Tensor:
    activated: Tensor = experts.act_fn(values)
    return activated
