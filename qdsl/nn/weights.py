"""The module that holds a quantized weight, and the weight as other modules see it."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.api.quantized import Outline, Quantized
from qdsl.checkpoints.weights import is_rotated
from qdsl.dispatch.torch_private import pytree
from qdsl.errors import QdslError
from qdsl.nn import digests

# What a tensor tells without its values.
_METADATA = "ndim dim size numel is_cpu is_cuda is_meta requires_grad is_floating_point grad grad_fn".split()  # noqa: SIM905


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


class SharedWeight(Quantized):
    """A layer's `Quantized`, which also stands in for the plain weight where a parent computes with it.

    Each such use decodes it. One that would write to it is refused, since the layer would never know.
    """

    def __init__(self, weight: Quantized, plain_dtype: torch.dtype, label: str, is_rotated: bool) -> None:
        super().__init__(weight.format, weight.shape, weight.dtype, weight.flatten()[0], weight.batched)
        self.plain_dtype, self.label, self.is_rotated = plain_dtype, label, is_rotated

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        first = next(iter((*args, *kwargs.values())), None)
        for target in (kwargs.get("out"), first if _is_in_place(name) else None):
            if isinstance(target, SharedWeight):
                target._refuse_writing()
        return function(*_decoded(args), **{name: _decoded(value) for name, value in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the quantized weight has no attribute '{name}'")
        if _is_in_place(name):
            self._refuse_writing()
        if name in _METADATA:
            return getattr(
                torch.empty((), dtype=self.plain_dtype, device=self.device).expand(self.shape), name
            )
        return getattr(self._decode(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return super().__getitem__(index) if isinstance(index, str) else self._decode()[index]

    def __setitem__(self, *_: Any) -> None:
        self._refuse_writing()

    def __reduce__(self) -> tuple[Any, ...]:
        tensors, outline = self.flatten()
        return Outline.unflatten, (outline, tensors)

    def to(self, *where: Any, **options: Any) -> Any:
        is_move = len(where) == 1 and not options and isinstance(where[0], torch.device | str | int)
        if is_move or (not where and list(options) == ["device"]):
            moved = super().to(*where, **options)
            return SharedWeight(moved, self.plain_dtype, self.label, self.is_rotated)
        return self._decode().to(*where, **options)

    def detach(self) -> Self:
        return self

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, _: Any) -> None:
        self._refuse_writing()

    def _decode(self) -> Tensor:
        if self.is_rotated:
            raise QdslError(
                f"the weight of {self.label} is rotated, so only that layer can compute with it; skip it"
            )
        return self.dequantize(self.plain_dtype)

    def _refuse_writing(self) -> NoReturn:
        raise QdslError(f"the weight of {self.label} is quantized, and cannot be written to; skip that layer")


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _decoded(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_decoded, value))
    return value._decode() if isinstance(value, SharedWeight) else value


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self._decode(), name)(*_decoded(others))


for _name in ("matmul", "add", "sub", "mul", "truediv", "pow"):
    setattr(SharedWeight, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(SharedWeight, f"__r{_name}__", _operator(f"__r{_name}__"))
    setattr(SharedWeight, f"__i{_name}__", SharedWeight.__setitem__)
for _name in ("neg", "abs", "lt", "le", "gt", "ge"):
    setattr(SharedWeight, f"__{_name}__", _operator(f"__{_name}__"))

_node = pytree.SUPPORTED_NODES[Quantized]
pytree.register_pytree_node(
    SharedWeight, _node.flatten_fn, _node.unflatten_fn, flatten_with_keys_fn=_node.flatten_with_keys_fn
)
