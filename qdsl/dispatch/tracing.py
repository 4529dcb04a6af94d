"""Symbolic tensors and deferred calls, in which a planner says what each call of its plan does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qdsl.dispatch import torch_private
from qdsl.errors import QdslError
from qdsl.model.symbols import Symbol

_OPERAND = "an operand"


class NoMemory(Exception):
    """A tensor has no memory of its own to launch on: it is fake, on the meta device or a wrapper."""


@dataclass(frozen=True, eq=False)
class SymbolicTensor:
    """A tensor that each call has, with the part of torch's interface that describes it."""

    symbol: Symbol
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    real: Tensor | None = None  # the caller's in the call at hand; None for one that the plan allocates

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def is_neg(self) -> bool:
        return self.real is not None and self.real.is_neg()

    def data_ptr(self) -> Any:
        return Symbol("{}.data_ptr()", (self,), 0 if self.real is None else self.real.data_ptr())


AnyTensor = Tensor | SymbolicTensor


def deferred(function: Callable[..., Any], *args: Any) -> Any:
    """The result of a call that the plan makes each time, once its guards have passed."""
    return Symbol(function, args)


def after(effect: Any, result: Any) -> Any:
    """`result`, once the deferred calls in `effect` have been made."""
    return Symbol(after, (effect, result))


class Arguments:
    """The symbolic twins of a call's arguments."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.tensors: dict[int, SymbolicTensor] = {}  # by identity
        self.conditions: list[str] = []  # in Python, on all but the tensors and the sizes
        self.types: list[tuple[str, type]] = []  # of the named values that are no tensors
        self.twins = [self._twin(f"arguments[{i}]", value) for i, value in enumerate(values)]

    def _twin(self, text: str, value: Any, role: str = _OPERAND) -> Any:
        """A value's twin. The plan's key must settle what an object is, unless it has a name."""
        if isinstance(value, Tensor):
            return self._tensor(text, value, role)
        if role != _OPERAND:
            self.types.append((text, type(value)))
        elif isinstance(value, dict):
            self.conditions.append(f"len({text}) == {len(value)}" if value else f"not {text}")
            return {name: self._twin(f"{text}[{name!r}]", part, repr(name)) for name, part in value.items()}
        elif type(value) in (tuple, torch.Size):
            self.conditions.append(f"len({text}) == {len(value)}")
            return tuple(self._twin(f"{text}[{i}]", part) for i, part in enumerate(value))
        elif value is None:
            self.conditions.append(f"{text} is None")
            return None
        return Symbol(text, (), value)

    def _tensor(self, text: str, tensor: Tensor, role: str) -> SymbolicTensor:
        if torch_private.is_wrapper(tensor) or tensor.is_meta:
            raise NoMemory
        if tensor.layout != torch.strided or tensor.is_nested:
            raise QdslError(f"{role} must be a dense tensor, and is {tensor.layout}")
        if known := self.tensors.get(id(tensor)):
            self.conditions.append(f"{text} is {known.symbol.operation}")
            return known
        symbol = Symbol(text)
        shape = tuple(Symbol(f"{{}}.shape[{i}]", (symbol,), n) for i, n in enumerate(tensor.shape))
        strides = tuple(Symbol(f"{{}}.stride()[{i}]", (symbol,), n) for i, n in enumerate(tensor.stride()))
        twin = SymbolicTensor(symbol, tensor.dtype, tensor.device, shape, strides, tensor)  # type: ignore[arg-type]
        return self.tensors.setdefault(id(tensor), twin)
