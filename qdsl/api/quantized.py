"""Quantized tensors."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils import _pytree

from qdsl.api import ops, repacking, replays
from qdsl.api.formats import Format, require_format
from qdsl.dispatch import binding, memory, requests
from qdsl.dispatch.eager import Tensors
from qdsl.dispatch.requests import Request
from qdsl.dispatch.shapes import Shape
from qdsl.dispatch.tasks import Task, float_name, require_tensor, task_for
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS, OFFSETS


class Quantized:
    """A format's stored tensors by name, and the shape and dtype of the values that they hold.

    The constructor checks nothing: `Format.quantize` and `Format.wrap` are the ways to make one.
    """

    # The constructor's arguments, by which a replay takes one apart and makes another.
    _fields = "format", "shape", "dtype", "_tensors", "batched", "counts", "offsets", "grouped_columns"

    def __init__(
        self,
        format: Format,
        shape: torch.Size,
        dtype: torch.dtype,
        tensors: Tensors,
        batched: bool = False,
        counts: Tensor | None = None,
        offsets: Tensor | None = None,
        grouped_columns: bool = False,
    ) -> None:
        self.format = format
        self.shape = shape
        self.dtype = dtype
        self._tensors = tensors
        self.batched = batched
        self.counts = counts
        self.offsets = offsets
        self.grouped_columns = grouped_columns  # the counts or offsets are of columns, as in a column half

    def __repr__(self) -> str:
        return f"Quantized({self.format.name}, {list(self.shape)}, {self.dtype}, {self.device})"

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise UnknownTensor(name, self.format.name, self._tensors)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def keys(self) -> KeysView[str]:
        return self._tensors.keys()

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    @property
    def device(self) -> torch.device:
        return self._tensors[self.format._tensors[0]].device

    def to(self, device: torch.device | str | int) -> Quantized:
        try:
            where = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise QdslError(
                f"a quantized tensor moves only to a device, and {device!r} is not one"
            ) from error
        moved: Quantized = _pytree.tree_map_only(Tensor, lambda tensor: memory.moved(tensor, where), self)
        return moved._adopted()

    def tobytes(self, name: str) -> bytes:
        """A stored tensor's bytes in memory order, padding included."""
        tensor, view = self[name], self._task().sources[name]
        if tensor.is_meta:
            raise QdslError("a tensor on the meta device has no bytes")
        return memory.raw(memory.adopt(name, tensor, view), view.nbytes).cpu().numpy().tobytes()

    def values(self, name: str, *, backend: str | None = None) -> Tensor:
        """A field's grid as float32, with its layout undone."""
        request = self._request(requests.VALUES, name, backend)
        return ops.run(request, self._x_shape(), self._operands(), {}, ("out",))["out"]

    def dequantize(
        self,
        dtype: torch.dtype | None = None,
        *,
        out: Tensor | None = None,
        counts: Tensor | None = None,
        offsets: Tensor | None = None,
        backend: str | None = None,
    ) -> Tensor:
        """The decoded values, rounded once to `dtype`. Counts and offsets default to the tensor's own."""
        arguments = self, dtype, out, counts, offsets, backend
        # Even outside its mode, a fake tensor may have a symbolic shape, which is no key.
        if ops.is_traced() or type(self._tensors[self.format._tensors[0]]) is FakeTensor:
            return Quantized._dequantize(*arguments)
        table = self.format._dequantizations
        for replay in table.get(self.shape, ()):
            if (values := replay(*arguments)) is not None:
                return values  # type: ignore[no-any-return]
        return replays.record(table, self.shape, Quantized._dequantize, *arguments)

    def _dequantize(
        self,
        dtype: torch.dtype | None,
        out: Tensor | None,
        counts: Tensor | None,
        offsets: Tensor | None,
        backend: str | None,
    ) -> Tensor:
        outs = {} if out is None else {"out": require_tensor("out", out).mT if self.grouped_columns else out}
        dtype = (self.dtype if out is None else require_tensor("out", out).dtype) if dtype is None else dtype
        request = self._request(requests.DEQUANTIZE, float_name("the dtype to dequantize to", dtype), backend)
        operands = self._operands()
        if counts is not None or offsets is not None:
            operands |= groups(counts, offsets)
        values = ops.run(request, self._x_shape(), operands, outs, ("out",))["out"]
        return values.mT if self.grouped_columns else values

    def repack(self, other: Format, *, backend: str | None = None) -> Quantized:
        """The same values in another format's layout. Nothing is quantized again."""
        request = Request(*self._request(requests.REPACK, require_format("other", other)._text, backend))
        grouping = groups(self.counts, self.offsets)
        tensors = repacking.run(request, self._unflipped_shape(), self._tensors, grouping)
        stacking = self.batched, self.counts, self.offsets, self.grouped_columns
        return Quantized(other, self.shape, self.dtype, tensors, *stacking)

    def _request(self, verb: str, detail: str, backend: str | None) -> tuple[Any, ...]:
        dtype = float_name("dtype", self.dtype)
        return verb, self.format._text, detail, dtype, self.batched, self.grouped_columns, backend, ""

    def _operands(self) -> Tensors:
        return self._tensors | groups(self.counts, self.offsets)

    def _x_shape(self) -> Shape:
        """The shape of the `x` that this was made from."""
        shape, parts = self._unflipped_shape(), self.format._parts
        return shape if parts == 1 else (*shape[:-1], shape[-1] * parts)

    def _unflipped_shape(self) -> Shape:
        """Calls divide only rows into groups, so grouped columns are run as the transpose."""
        shape = self.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.grouped_columns else shape

    def _task(self) -> Task:
        request = Request(*self._request(requests.DEQUANTIZE, "f32", None))
        return task_for(request, self._x_shape(), self._operands())

    def _adopted(self) -> Quantized:
        """Checks the tensors and gives each its proper form. While tracing, only their readers check."""
        if not ops.is_traced():
            task = self._task()
            binding.bind(task, self._operands(), {})
            self._tensors = {
                name: memory.adopt(name, self[name], view) for name, view in task.sources.items()
            }
        return self


class UnknownTensor(QdslError, KeyError):
    """Also a KeyError, as code that takes a mapping expects."""

    def __str__(self) -> str:
        name, format, known = self.args
        return f"{format} has no stored tensor '{name}'; it stores {', '.join(known)}"


def groups(counts: Tensor | None, offsets: Tensor | None) -> Tensors:
    found = {}
    if counts is not None:
        found[COUNTS] = counts
    if offsets is not None:
        found[OFFSETS] = offsets
    return found


def wrap(
    format: Format,
    shape: Sequence[int],
    stored: Tensors,
    dtype: torch.dtype | None,
    batched: bool,
    counts: Tensor | None,
    offsets: Tensor | None,
) -> Quantized:
    if not isinstance(shape, tuple | list) or not all(
        isinstance(n, int | torch.SymInt) and n >= 0 for n in shape
    ):
        raise QdslError(f"a shape must be a sequence of sizes, and {shape!r} is not")
    names = (*format._tensors, *format._arrays)
    for name in stored:
        if name not in names:
            raise UnknownTensor(name, format.name, names)
    for name in names:
        if name not in stored:
            raise QdslError(f"{format.name} stores {', '.join(names)}, and '{name}' is missing")
    tensors = {name: require_tensor(name, stored[name]) for name in names}
    dtype, batched = torch.bfloat16 if dtype is None else dtype, batched or counts is not None
    return Quantized(format, torch.Size(shape), dtype, tensors, batched, counts, offsets)._adopted()


def _flatten_with_keys(q: Quantized) -> tuple[list[tuple[Any, Tensor]], tuple[Any, ...]]:
    leaves: list[tuple[Any, Tensor]] = [(_pytree.MappingKey(name), tensor) for name, tensor in q.items()]
    grouping = [(_pytree.GetAttrKey(name), tensor) for name, tensor in groups(q.counts, q.offsets).items()]
    return leaves + grouping, _flatten(q)[1]


def _flatten(q: Quantized) -> tuple[list[Tensor], tuple[Any, ...]]:
    operands = q._operands()
    return list(operands.values()), (
        q.format,
        q.shape,
        q.dtype,
        tuple(operands),
        q.batched,
        q.grouped_columns,
    )


def _unflatten(leaves: Iterable[Tensor], context: tuple[Any, ...]) -> Quantized:
    format, shape, dtype, names, batched, grouped_columns = context
    tensors = dict(zip(names, leaves, strict=True))
    counts, offsets = tensors.pop(COUNTS, None), tensors.pop(OFFSETS, None)
    return Quantized(format, shape, dtype, tensors, batched, counts, offsets, grouped_columns)


_pytree.register_pytree_node(Quantized, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
