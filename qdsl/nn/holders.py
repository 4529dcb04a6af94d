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


class _SavePretrainedGuard(dict[str, str]):
    """Stops a `save_pretrained` that goes past qdsl. It asks each module for its tied weights first."""

    def __bool__(self) -> bool:
        return True

    def keys(self) -> NoReturn:
        raise QdslError(
            "save_pretrained does not know that a part of this model is quantized, and from_pretrained would "
            "fill that with noise; give the whole model to `swap`, with `skip`, or use `qdsl convert`"
        )


class QuantizedWeight(Module):
    """Holds a quantized matrix, or a stack of them.

    The stored tensors are buffers of bytes, so that `.half()` and its like, which cast every floating-point
    buffer, leave the codes and scales alone.
    """

    _tied_weights_keys: object = _SavePretrainedGuard()
    is_offloaded = False

    def __init__(self, weight: Quantized) -> None:
        Module.__init__(self)  # and not that of torch's Linear, which a subclass has as a base too
        self.format, self.weight_dtype = weight.format, weight.dtype
        self.weight_shape: torch.Size = weight.shape
        self.plain_dtype = weight.dtype  # that a plain weight would have by now
        self.label = "a quantized layer"  # in messages
        self.is_rotated = is_rotated(weight.format)
        self._names = {name: f"weight_{name}" for name in weight}
        self.hold(weight)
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

    def hold(self, weight: Quantized) -> None:
        """Takes new values, of the same format and shape."""
        for name, buffer in self._names.items():
            self.register_buffer(buffer, weight.raw(name))

    def operand(self, device: torch.device) -> Quantized:
        """The weight as a GEMM on that device takes it."""
        return self.quantized.to(device) if self.is_offloaded else self.quantized

    def offload(self) -> None:
        """From now on the weight stays in the CPU's memory, and each call copies it to its input."""
        self.hold(self.quantized.cpu())
        self.is_offloaded = True

    def allow_save_pretrained(self) -> None:
        self._tied_weights_keys = None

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
