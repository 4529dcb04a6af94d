"""A plan's guards, reduced to the few tests that a launcher makes."""

from collections.abc import Iterable, Sequence
from math import inf
from operator import floordiv
from typing import Any

from qdsl.dispatch.tracing import SymbolicTensor
from qdsl.model.symbols import SPELLINGS, Guard, Symbol, as_linear, compute, value_of

Bounds = tuple[Any, Any]  # the least and the greatest value, which may be infinite


class Guards:
    """Sizes and strides that are fixed, bounds on other symbols, and comparisons of two symbols."""

    def __init__(self, recorded: Sequence[Guard], tensors: Iterable[SymbolicTensor]) -> None:
        self._fixed: set[int] = set()  # symbols, by identity
        self._tensors = list(tensors)
        self._reduce(recorded)
        self._fixed.update(id(stride) for tensor in self._tensors for stride in self._steady_strides(tensor))
        self._reduce(recorded)

    def simplify(self, value: Any) -> Any:
        """A symbol with the fixed values in their places."""
        if id(value) in self._fixed:
            return value.value
        if isinstance(value, Symbol) and value.operation in SPELLINGS:
            assert callable(value.operation)
            return compute(value.operation, *map(self.simplify, value.args))
        return value

    def fixed(self, sizes: Iterable[int]) -> list[int | None]:
        return [value_of(size) if id(size) in self._fixed else None for size in sizes]

    def _reduce(self, recorded: Sequence[Guard]) -> None:
        """Sorts guards into fixed sizes, bounds and comparisons. It repeats, as one size may fix another."""
        sizes = {id(size) for tensor in self._tensors for size in (*tensor.shape, *tensor.strides)}
        self.bounds: list[tuple[Symbol, Bounds]] = []
        self.comparisons: list[Guard] = []
        for left, sign, right in recorded:
            left, right = self.simplify(left), self.simplify(right)
            if isinstance(left, Symbol) and isinstance(right, Symbol):
                self.comparisons.append(Guard(left, sign, right))
            elif isinstance(left, Symbol):
                self.bounds.append(_innermost(left, _bounds(left.value, sign, right)))
            elif isinstance(right, Symbol):
                mirrored = sign.translate(str.maketrans("<>", "><"))
                self.bounds.append(_innermost(right, _bounds(right.value, mirrored, left)))
        if found := {id(symbol) for symbol, (low, high) in self.bounds if low == high} & sizes:
            self._fixed |= found
            self._reduce(recorded)

    def _steady_strides(self, tensor: SymbolicTensor) -> Iterable[int]:
        """The strides that step over no size which may change. Reading them at each call would be a waste."""
        steps = list(map(value_of, tensor.strides))
        free = [axis for axis, size in enumerate(tensor.shape) if id(size) not in self._fixed]
        for axis, stride in enumerate(tensor.strides):
            if not any(0 < steps[inner] <= steps[axis] for inner in free if inner != axis):
                yield stride


def _bounds(value: int, sign: str, limit: int) -> Bounds:
    """The bounds that a comparison sets. A value that differs from the limit is held to its side of it."""
    if sign == "==":
        return limit, limit
    gap = int(sign in ("<", ">", "!="))
    return (limit + gap, inf) if sign[0] == ">" or (sign == "!=" and value > limit) else (-inf, limit - gap)


def _innermost(symbol: Symbol, bounds: Bounds) -> tuple[Symbol, Bounds]:
    """The same bounds, as bounds on what the symbol grows with."""
    (base, scale, offset), (low, high) = as_linear(symbol), bounds
    if scale < 0:
        return symbol, bounds
    low = low if low == -inf else -((offset - low) // scale)
    high = high if high == inf else (high - offset) // scale
    if base.operation is floordiv and not isinstance(step := base.args[1], Symbol):
        return _innermost(base.args[0], (low * step, high * step + step - 1))
    return base, (low, high)
