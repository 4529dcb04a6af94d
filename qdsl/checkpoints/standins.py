"""Stand-ins: tensors that follow a quantized weight through another program's loader.

transformers and vLLM cut, join, transpose and permute plain weights as they load them. A stand-in looks like
such a weight, and holds only which row and column of which matrix each of its elements is. Afterwards the
same is done to the codes. An operation that does more than move elements gets the decoded values.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qdsl.api.cutting import cat, gather, stack
from qdsl.api.quantized import Quantized
from qdsl.dispatch.torch_private import pytree
from qdsl.errors import QdslError

Weight = Tensor | Quantized

# A row's number has that of its matrix above these bits.
_ROW_BITS = 32
_matrix_numbers = count()

_MOVES = {"__getitem__", "narrow", "select", "index_select", "chunk", "split", "tensor_split", "unbind"}
_MOVES |= {"t", "T", "mT", "transpose", "swapaxes", "permute", "movedim", "squeeze", "unsqueeze"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten"}
_CASTS = {"to", "cpu", "cuda", "float", "half", "bfloat16", "contiguous", "clone", "detach", "data"}
_FACTS = {"size", "dim", "numel", "stride", "element_size", "is_floating_point", "__len__", "__hash__"}
_FACTS |= {"requires_grad_", "data_ptr", "untyped_storage"}


class Matrix(NamedTuple):
    """A weight, or one matrix of a stack."""

    whole: Any
    place: tuple[int, ...]

    def fetch(self, device: torch.device) -> Any:
        return (self.whole[self.place] if self.place else self.whole).to(device)


class StandIn(Tensor):
    """A tensor that knows which row and column of which matrix each of its elements is.

    Its own memory is one NaN, expanded, so that code which gets past this class cannot go unnoticed.
    """

    rows: Tensor  # expanded as far as they can be, like `cols`
    cols: Tensor
    matrices: dict[int, Matrix]

    @classmethod
    def of(cls, weight: Any) -> "StandIn":
        """The stand-in of a matrix or of a stack, quantized or not."""
        *batch, height, width = weight.shape
        matrices = {next(_matrix_numbers): Matrix(weight, place) for place in np.ndindex(*batch)}
        rows = torch.from_numpy((np.array([*matrices])[:, None] << _ROW_BITS) + np.arange(height))
        cols = torch.from_numpy(np.arange(width)).expand(weight.shape)
        return cls._make(weight, rows.view(*batch, height, 1).expand(weight.shape), cols, matrices)

    @classmethod
    def _make(cls, like: Any, rows: Tensor, cols: Tensor, matrices: dict[int, Matrix]) -> "StandIn":
        blank = torch.full((), torch.nan, dtype=like.dtype, device=like.device)
        made = blank.expand(rows.shape).as_subclass(cls)
        made.rows, made.cols, made.matrices = rows, cols, matrices
        return made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, first = kwargs or {}, name_of(function), args[0] if args else None
        if name in ("cat", "concat", "concatenate", "stack") and "out" not in kwargs:
            return _join(args[0], (*args[1:], *kwargs.values(), 0)[0], name == "stack")
        if isinstance(first, StandIn):
            if name in ("view_as", "reshape_as"):
                return first.reshape(args[1].shape)
            if name in _CASTS:
                like = function(torch.empty((), dtype=first.dtype, device=first.device), *args[1:], **kwargs)
                if like.is_floating_point():
                    return first._make(like, first.rows, first.cols, first.matrices)
            elif name in _MOVES or (name in _RESHAPES and not isinstance(args[-1], torch.dtype)):
                return first._move(name, lambda tensor: function(tensor, *args[1:], **kwargs), args[1:])
            elif name == "is_contiguous":
                return True
            elif name in _FACTS or function.__name__ in ("__get__", "__set__"):
                return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = pytree.tree_map(plain, (args, kwargs))
        return function(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"

    @property
    def is_transposed(self) -> bool:
        """Whether anything but the columns of its matrices runs along its last dimension."""
        return not _is_constant(self.rows, -1) or not _is_constant(self.cols, -2)

    def row_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """For each of its rows, the number of the matrix that it is from, and its place in that."""
        return np.divmod(self.rows[..., 0].numpy(), 1 << _ROW_BITS)

    def decode(self) -> Tensor:
        """Its values, as a plain tensor."""
        rows, cols = _compact(self.rows), _compact(self.cols)
        numbers, places = (rows >> _ROW_BITS).unique(return_inverse=True)
        decoded = [plain(self.matrices[each].fetch(self.device), self.dtype) for each in numbers.tolist()]
        width = max((each.shape[1] for each in decoded), default=0)
        table = _cat([torch.nn.functional.pad(each, (0, width - each.shape[1])) for each in decoded])
        starts = torch.tensor([0, *map(len, decoded)], device="cpu").cumsum(0)
        rows = starts[places] + rows % (1 << _ROW_BITS)
        return table[rows.to(self.device), cols.to(self.device)].expand(self.shape).contiguous()

    def parts(self, device: torch.device) -> list[Weight]:
        """A matrix, or a stack, as runs of rows that each come from one matrix. Nothing is rounded again."""
        if self.dim() not in (2, 3) or self.is_transposed:
            raise QdslError("its columns are no longer those along which it was quantized")
        (numbers, places), cols = self.row_numbers(), self.cols[..., 0, :].numpy()
        if self.dim() == 2:
            return self._runs(numbers, places, cols, device)
        experts = [self._runs(a, b, c, device) for a, b, c in zip(numbers, places, cols, strict=True)]
        if len({tuple((type(part), part.shape) for part in parts) for parts in experts}) > 1:
            raise QdslError("its experts are not stored alike")
        stacked: list[Any] = [list(each) for each in zip(*experts, strict=True)]
        return [stack(each) if isinstance(each[0], Quantized) else torch.stack(each) for each in stacked]

    def quantized(self, device: torch.device) -> Quantized | None:
        """All of it as one quantized tensor, if one can hold its values."""
        with suppress(QdslError):
            if isinstance(whole := join(self.parts(device)), Quantized):
                return whole
        return None

    def _runs(
        self, numbers: np.ndarray, places: np.ndarray, cols: np.ndarray, device: torch.device
    ) -> list[Weight]:
        bounds = [0, *np.flatnonzero(np.diff(numbers)) + 1, len(numbers)]
        distinct, which = np.unique(numbers, return_inverse=True)
        matrices = [self.matrices[number].fetch(device) for number in distinct]
        if len(bounds) - 1 > len(distinct):  # the matrices interleave
            starts = np.cumsum([0, *(each.shape[0] for each in matrices)])
            return [_cut(join(matrices), starts[which] + places, cols)]
        return [_cut(matrices[which[start]], places[start:end], cols) for start, end in pairwise(bounds)]

    def _move(self, name: str, move: Callable[[Tensor], Any], arguments: Sequence[Any]) -> Any:
        if name in _RESHAPES:
            shape = move(torch.empty(self.shape, device="meta")).shape
            rows, cols = (_reshape(each, shape) for each in (self.rows, self.cols))
        elif name == "__getitem__" and isinstance(index := arguments[0], Tensor) and index.dim() == 1:
            picks = torch.arange(len(self), device="cpu")[index.cpu()]
            rows, cols = (
                _along(0, lambda each: each[0][picks], [each], len(picks)) for each in (self.rows, self.cols)
            )
        else:
            rows, cols = move(self.rows), move(self.cols)
        if isinstance(rows, Tensor):
            return self._make(self, rows, cols, self.matrices)
        return tuple(self._make(self, *pair, self.matrices) for pair in zip(rows, cols, strict=True))


def stand_in(weight: Weight) -> Tensor:
    return StandIn.of(weight) if isinstance(weight, Quantized) else weight


def plain(value: Any, dtype: torch.dtype | None = None) -> Any:
    """The values of a stand-in or of a quantized tensor. Anything else is as it was."""
    if isinstance(value, Quantized):
        return value.dequantize(dtype)
    value = value.to(dtype) if dtype else value
    return value.decode() if isinstance(value, StandIn) else value


def join(parts: Sequence[Any]) -> Any:
    """Runs of rows as one matrix or stack, unless that would change their values."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts), -2) if all(map(torch.is_tensor, parts)) else cat(parts, -2)


def name_of(function: Any) -> str:
    """The name of one of torch's functions, or of the property that it gets."""
    return str((function.__self__ if function.__name__ == "__get__" else function).__name__)


def _cut(matrix: Weight, rows: np.ndarray, cols: np.ndarray) -> Weight:
    for dim, picks in enumerate((rows, cols)):
        if not np.array_equal(picks, np.arange(matrix.shape[dim])):
            if isinstance(matrix, Quantized):
                matrix = gather([matrix], dim, picks)
            else:
                matrix = matrix.index_select(dim, torch.as_tensor(picks.copy(), device=matrix.device))
    return matrix


def _join(tensors: Sequence[Tensor], dim: int, stacks: bool) -> StandIn:
    parts: list[Any] = [each if isinstance(each, StandIn) else StandIn.of(each) for each in tensors]
    parts = [each.unsqueeze(dim) for each in parts] if stacks else parts
    size = sum(each.shape[dim] for each in parts)
    rows = _along(dim, lambda each: _cat(each, dim), [each.rows for each in parts], size)
    cols = _along(dim, lambda each: _cat(each, dim), [each.cols for each in parts], size)
    shared = {id(each.matrices): each.matrices for each in parts}.values()
    return StandIn._make(parts[0], rows, cols, {key: each[key] for each in shared for key in each})


def _along(dim: int, operate: Callable[[list[Tensor]], Tensor], tensors: list[Tensor], size: int) -> Tensor:
    """An operation that gives dimension `dim` another `size`, run without filling in what is expanded."""
    small, shape = [*map(_compact, tensors)], list(tensors[0].shape)
    shape[dim] = size
    if all(each.shape[dim] == 1 and torch.equal(each, small[0]) for each in small):
        return small[0].expand(shape)
    common = [max(sizes) for sizes in zip(*(each.shape for each in small), strict=True)]
    at = dim % len(shape)
    widened = (
        each.expand(*common[:at], whole.shape[at], *common[at + 1 :])
        for each, whole in zip(small, tensors, strict=True)
    )
    return operate(list(widened)).expand(shape)


def _reshape(numbers: Tensor, shape: torch.Size) -> Tensor:
    if numbers.shape[-1:] == shape[-1:] and numbers.stride()[-1:] == (0,) and shape.numel():
        return numbers[..., 0].reshape(*shape[:-1], 1).expand(shape)
    return numbers.reshape(shape)


def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _compact(numbers: Tensor) -> Tensor:
    """A tensor before it was expanded."""
    return numbers[tuple(slice(None if stride else 1) for stride in numbers.stride())]


def _is_constant(numbers: Tensor, dim: int) -> bool:
    small = _compact(numbers)
    return bool((small == small.narrow(dim, 0, 1)).all())
