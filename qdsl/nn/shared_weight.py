"""A layer's quantized weight as the modules around it see it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized, register_as_pytree
from qdsl.errors import QdslError

# What a tensor tells without its values.
_METADATA = "ndim dim size numel is_cpu is_cuda is_meta requires_grad is_floating_point grad grad_fn".split()  # noqa: SIM905


class SharedWeight(Quantized):
    """A layer's `Quantized`, which also stands in for the plain weight where a parent computes with it.

    Each such use decodes it. One that would write to it is refused, since the layer would never know. If
    `held` is prepacked, the tensors of the layer's `format` are made only when they are asked for.
    """

    def __init__(
        self, held: Quantized, format: Format, plain_dtype: torch.dtype, label: str, is_rotated: bool
    ) -> None:
        super().__init__(format, held.shape, held.dtype, held.flatten()[0], held.batched)
        self._held, self.plain_dtype, self.label, self.is_rotated = held, plain_dtype, label, is_rotated
        if format is not held.format:
            del self._tensors

    @property
    def device(self) -> torch.device:
        return self._held.device

    def dequantize(self, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return self._held.dequantize(dtype, **options)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        first = next(iter((*args, *kwargs.values())), None)
        for target in (kwargs.get("out"), first if _is_in_place(name) else None):
            if isinstance(target, SharedWeight):
                target._refuse_writing()
        return function(*_decoded(args), **{name: _decoded(value) for name, value in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name == "_tensors":
            self._tensors = self._held.repack(self.format).flatten()[0]
            return self._tensors
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the quantized weight has no attribute '{name}'")
        if _is_in_place(name):
            self._refuse_writing()
        if name in _METADATA:
            return getattr(
                torch.empty((), dtype=self.plain_dtype, device=self.device).expand(self.shape), name
            )
        return getattr(self._decode(), name)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if isinstance(index, str) else self._decode()[index]

    def __setitem__(self, *_: Any) -> None:
        self._refuse_writing()

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantized, (self.format, self.shape, self.dtype, self.flatten()[0], self.batched)

    def to(self, *where: Any, **options: Any) -> Any:
        is_move = len(where) == 1 and not options and isinstance(where[0], torch.device | str | int)
        if is_move or (not where and list(options) == ["device"]):
            return self._like(super().to(*where, **options))
        return self._decode().to(*where, **options)

    def clone(self) -> Any:
        return self._like(super().clone())

    def narrow(self, dim: int, start: int, length: int) -> Any:
        with suppress(QdslError):
            return self._like(super().narrow(dim, start, length))
        return self._decode().narrow(dim, start, length)

    def detach(self) -> Self:
        return self

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, _: Any) -> None:
        self._refuse_writing()

    def _like(self, weight: Quantized) -> "SharedWeight":
        return SharedWeight(weight, weight.format, self.plain_dtype, self.label, self.is_rotated)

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

register_as_pytree(SharedWeight)
