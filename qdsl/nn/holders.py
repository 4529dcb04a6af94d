"""The module that holds a quantized weight, for linear layers and experts alike."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.api.quantized import Quantized
from qdsl.checkpoints.suitability import is_rotated
from qdsl.dispatch.backends import find_backend
from qdsl.errors import QdslError
from qdsl.gemm import prepack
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
    """Holds a quantized matrix, or a stack of them: on a GPU prepacked, and never in both layouts.

    The stored tensors are buffers of bytes, so that `.half()` and its like, which cast every floating-point
    buffer, leave the codes and scales alone. Whatever is saved has the format's own bytes, since the
    prepacked layout depends on the GPU and on the release.
    """

    _tied_weights_keys: object = _SavePretrainedGuard()
    is_offloaded = False
    _is_unpickled = False

    def __init__(self, weight: Quantized, backend: str | None = None) -> None:
        Module.__init__(self)  # and not that of torch's Linear, which a subclass has as a base too
        self.format, self.weight_dtype, self.backend = weight.format, weight.dtype, backend
        self.weight_shape: torch.Size = weight.shape
        self.plain_dtype = weight.dtype  # that a plain weight would have by now
        self.label = "a quantized layer"  # in messages
        self.is_rotated = is_rotated(weight.format)
        self._names: dict[str, str] = {}  # of the buffer that has each tensor of `held`
        self.register_buffer(digests.KEY, digests.digest(weight))
        self.hold(weight)

    @property
    def held(self) -> Quantized:
        """The weight as it lies in memory."""
        buffers: dict[str, Any] = self._buffers
        tensors = {name: buffers[buffer] for name, buffer in self._names.items()}
        format = self._prepacked or self.format
        return Quantized(format, self.weight_shape, self.weight_dtype, tensors, len(self.weight_shape) == 3)

    @property
    def quantized(self) -> Quantized:
        """The weight in the format's own layout, which is a copy while it is held prepacked."""
        return self.held.repack(self.format) if self._prepacked else self.held

    @property
    def weight(self) -> Quantized:
        return SharedWeight(self.held, self.format, self.plain_dtype, self.label, self.is_rotated)

    def hold(self, weight: Quantized) -> None:
        """Takes new values, of the same format and shape."""
        self._store(weight)
        self._prepack()

    def operand(self, device: torch.device) -> Quantized:
        """The weight as a GEMM on that device takes it."""
        if self._is_unpickled and not torch.compiler.is_compiling():
            self._is_unpickled = False
            with torch.inference_mode(False):  # or no state could be loaded into it later
                self._prepack()
        return self.held.to(device) if self.is_offloaded else self.held

    def offload(self) -> None:
        """From now on the weight stays in the CPU's memory, and each call copies it to its input."""
        self._store(self.quantized.cpu())
        self.is_offloaded = True

    def allow_save_pretrained(self) -> None:
        self._tied_weights_keys = None

    def own_members(self) -> list[str]:
        """The names of the buffers that make up the weight."""
        return [*self._names.values(), digests.KEY]

    def extra_repr(self) -> str:
        return f"{list(self.weight_shape)}, {self.format.name}"

    def _prepack(self) -> None:
        """Prepacks the weight if it lies where the backend runs kernels."""
        device = self.held.device
        backend = find_backend(self.backend, device)
        runs_kernels = {"cuda": backend.on_gpu, "cpu": backend.simulated or backend.device}.get(device.type)
        if runs_kernels and not self._prepacked and not self.is_offloaded:
            self._store(prepack(self.held, backend=self.backend))

    def _store(self, weight: Quantized) -> None:
        """Sets the buffers. Prepacked ones have other names, so that no loader can write to them by name."""
        tensors = {name: weight.raw(name) for name in weight}
        for buffer in self._names.values():
            delattr(self, buffer)
        self._prepacked = None if weight.format == self.format else weight.format
        self._names = {name: f"{'prepacked' if self._prepacked else 'weight'}_{name}" for name in weight}
        for name, buffer in self._names.items():
            self.register_buffer(buffer, tensors[name], persistent=not self._prepacked)
        self._buffers[digests.KEY] = self._buffers.pop(digests.KEY)  # last, as in every saved state

    def _as_saved(self) -> Self:
        """Itself, or a shallow copy that holds the format's own bytes."""
        if not self._prepacked:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _buffers=dict(self._buffers))
        twin._non_persistent_buffers_set = set(self._non_persistent_buffers_set)
        twin._store(self.quantized)
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(torch.empty(0, dtype=self.plain_dtype, device=self.held.device))
        self.plain_dtype = like.dtype
        if self._prepacked and like.device != self.held.device:
            self._store(self.quantized)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._prepack()
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        Module._save_to_state_dict(self._as_saved(), *arguments)

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        saved = self._as_saved()
        digests.admit(state, prefix, saved.held, saved._names)
        Module._load_from_state_dict(saved, state, prefix, metadata, *others)
        if metadata.get("assign_to_params_buffers"):
            self._buffers[digests.KEY] = saved._buffers[digests.KEY]
            self.hold(saved.held)
        elif self._prepacked:  # in place, as a CUDA graph may have the addresses
            loaded = saved.held.repack(self._prepacked)
            for name, buffer in self._names.items():
                self.get_buffer(buffer).copy_(loaded.raw(name))

    def __getstate__(self) -> dict[str, Any]:
        """Unpickling does not prepack, since torch may fill the tensors later. The first call does."""
        return {**Module.__getstate__(self._as_saved()), "_is_unpickled": True}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(Module.__getstate__(self), memo))
        return twin
