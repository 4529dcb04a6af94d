"""The module that holds a quantized weight, for linear layers and experts alike."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.api.quantized import Quantized
from qdsl.checkpoints.weights import is_rotated
from qdsl.errors import QdslError
from qdsl.nn import digests
from qdsl.nn.shared_weight import SharedWeight


class _SavePretrainedGuard:
    """Stops `save_pretrained`, which asks each module for its tied weights before it writes any."""

    def keys(self) -> NoReturn:
        raise QdslError(
            "save_pretrained cannot save qdsl's quantized layers, as from_pretrained would fill them with "
            "noise; write a checkpoint with `qdsl convert`, or save the model's state_dict()"
        )


class QuantizedWeight(Module):
    """Holds a quantized matrix, or a stack of them.

    The stored tensors are buffers of bytes, so that `.half()` and its like, which cast every floating-point
    buffer, leave the codes and scales alone.
    """

    _tied_weights_keys = _SavePretrainedGuard()

    def __init__(self, weight: Quantized) -> None:
        super().__init__()
        self.format, self.weight_dtype = weight.format, weight.dtype
        self.weight_shape: torch.Size = weight.shape
        self.plain_dtype = weight.dtype  # that a plain weight would have by now
        self.label = "a quantized layer"  # in messages
        self.is_rotated = is_rotated(weight.format)
        self._names = {name: f"weight_{name}" for name in weight}
        for name, buffer in self._names.items():
            self.register_buffer(buffer, weight.raw(name))
        self.register_buffer(digests.KEY, digests.digest(weight))

    @property
    def quantized(self) -> Quantized:
        buffers: dict[str, Any] = self._buffers
        tensors = {name: buffers[buffer] for name, buffer in self._names.items()}
        return Quantized(
            self.format, self.weight_shape, self.weight_dtype, tensors, len(self.weight_shape) == 3
        )

    @property
    def weight(self) -> Quantized:
        return SharedWeight(self.quantized, self.plain_dtype, self.label, self.is_rotated)

    def own_buffers(self) -> list[str]:
        """The names of the buffers that make up the weight."""
        return [*self._names.values(), digests.KEY]

    def extra_repr(self) -> str:
        return f"{list(self.weight_shape)}, {self.format.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.plain_dtype = fn(torch.empty(0, dtype=self.plain_dtype, device=self.quantized.device)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        digests.admit(state, prefix, self.quantized, self._names)
        super()._load_from_state_dict(state, prefix, *others)
