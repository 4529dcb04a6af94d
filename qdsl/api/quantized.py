"""Quantized tensors."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from qdsl import api
from qdsl.api.formats import Format, require_format
from qdsl.api.rows import decodes_rows_apart, taken_into
from qdsl.dispatch import memory, ops, requests
from qdsl.dispatch.checks import check
from qdsl.dispatch.requests import Request
from qdsl.dispatch.shapes import Shape
from qdsl.dispatch.tasks import Task, Tensors, float_name, geometry_of, require_tensor, task_for
from qdsl.dispatch.torch_private import pytree
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS, OFFSETS, ROW_INDEX
from qdsl.model.jobs import Job
from qdsl.transforms.repacking import refusal


class Outline(NamedTuple):
    """All of a quantized tensor but its tensors."""

    format: Format
    shape: torch.Size
    dtype: torch.dtype
    batched: bool = False
    grouped_columns: bool = False

    def unflatten(self, tensors: Mapping[str, Tensor]) -> Quantized:
        """The inverse of `Quantized.flatten`. It checks nothing."""
        stored = dict(tensors)
        grouping = stored.pop(COUNTS, None), stored.pop(OFFSETS, None)
        return Quantized(
            self.format, self.shape, self.dtype, stored, self.batched, *grouping, self.grouped_columns
        )


class Quantized:
    """A format's stored tensors by name, and the shape and dtype of the values that they hold.

    The constructor checks nothing: `Format.quantize` and `Format.wrap` are the ways to make one.
    """

    _copied = ""  # a tensor of which `wrap` had to take a copy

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

    @overload
    def __getitem__(self, key: str) -> Tensor: ...
    @overload
    def __getitem__(self, key: int | slice | tuple[Any, ...]) -> Quantized: ...
    def __getitem__(self, key: Any) -> Any:
        """A stored tensor by its name, or a part of the values by integers and slices."""
        if not isinstance(key, str):
            return api.cutting.indexed(self, key if isinstance(key, tuple) else (key,))
        if key not in self._tensors:
            raise UnknownTensor(key, self.format.name, self._tensors)
        return self._tensors[key]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _linear(*args, **kwargs or {}) if function is torch.nn.functional.linear else NotImplemented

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
        return self._tensors[self.format._tensors[-1]].device

    @property
    def nbytes(self) -> int:
        """The size of the stored tensors and arrays, padding included."""
        return sum(view.nbytes for view in self._task().sources.values())

    def cpu(self) -> Quantized:
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> Quantized:
        return self.to("cuda" if device is None else device)

    def clone(self) -> Quantized:
        """The same bytes, in memory of their own."""
        tensors = {name: each.clone() for name, each in self._as_bytes().items()}
        return self.flatten()[1].unflatten(tensors)._adopted()

    def narrow(self, dim: int, start: int, length: int) -> Quantized:
        """`length` entries of a dimension from `start` on, as a copy with the very same values."""
        return api.cutting.narrow(self, dim, start, length)

    def to(self, device: torch.device | str | int) -> Quantized:
        try:
            where = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise QdslError(
                f"a quantized tensor moves only to a device, and {device!r} is not one"
            ) from error
        tensors, outline = self.flatten()
        return outline.unflatten({name: memory.moved(t, where) for name, t in tensors.items()})._adopted()

    def flatten(self) -> tuple[Tensors, Outline]:
        """The tensors by name, with the counts or offsets if there are any, and all the rest."""
        outline = Outline(self.format, self.shape, self.dtype, self.batched, self.grouped_columns)
        return dict(self._operands()), outline

    def raw(self, name: str) -> Tensor:
        """A stored tensor's bytes in memory order, padding included, as uint8 that shares its memory."""
        tensor, view = self[name], self._task().sources[name]
        return memory.raw(memory.adopt(name, tensor, view), view.nbytes)

    def tobytes(self, name: str) -> bytes:
        """A stored tensor's bytes in memory order, padding included."""
        if self[name].is_meta:
            raise QdslError("a tensor on the meta device has no bytes")
        return self.raw(name).cpu().numpy().tobytes()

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
        rows: Tensor | None = None,
        backend: str | None = None,
    ) -> Tensor:
        """The decoded values, or some `rows`, rounded once. Counts and offsets default to its own."""
        outs = {} if out is None else {"out": require_tensor("out", out).mT if self.grouped_columns else out}
        dtype = (self.dtype if out is None else require_tensor("out", out).dtype) if dtype is None else dtype
        request = self._request(requests.DEQUANTIZE, float_name("the dtype to dequantize to", dtype), backend)
        operands = self._operands()
        if counts is not None or offsets is not None:
            operands = operands | groups(counts, offsets)
        if rows is not None:
            if (
                self.batched
                or COUNTS in operands
                or OFFSETS in operands
                or not decodes_rows_apart(self.format._text)
            ):
                whole = self.dequantize(dtype, counts=counts, offsets=offsets, backend=backend)
                return taken_into(out, whole.reshape(prod(whole.shape[:-1]), whole.shape[-1]), rows)
            operands = operands | {ROW_INDEX: rows}
        values = ops.run(request, self._x_shape(), operands, outs, ("out",))["out"]
        return out if out is not None else values.mT.detach() if self.grouped_columns else values

    def write(
        self,
        slots: Tensor,
        x: Tensor,
        /,
        *,
        out: Mapping[str, Tensor] | None = None,
        seed: int | Tensor | None = None,
        backend: str | None = None,
        **given: Tensor | float | None,
    ) -> None:
        """Quantize row i of `x` into row `slots[i]`, in place. A slot that is out of range is skipped."""
        api.quantizing.write(self, slots, x, given, out, seed, backend)

    def repack(self, other: Format, *, backend: str | None = None) -> Quantized:
        """The same values in another format's layout. Nothing is quantized again."""
        request = Request(*self._request(requests.REPACK, require_format("other", other)._text, backend))
        grouping = groups(self.counts, self.offsets)
        tensors = _repacked(request, self._unflipped_shape(), self._tensors, grouping)
        stacking = self.batched, self.counts, self.offsets, self.grouped_columns
        return Quantized(other, self.shape, self.dtype, tensors, *stacking)

    def _request(self, verb: str, detail: str, backend: object) -> tuple[Any, ...]:
        dtype = float_name("dtype", self.dtype)
        return verb, self.format._text, detail, dtype, self.batched, self.grouped_columns, backend, ""

    def _decoding(self) -> Request:
        """The request for its values in float32, which also says how it is stored."""
        return Request(*self._request(requests.DEQUANTIZE, "f32", None))

    def _operands(self) -> Tensors:
        plain = self.counts is None and self.offsets is None
        return self._tensors if plain else self._tensors | groups(self.counts, self.offsets)

    def _as_bytes(self) -> Tensors:
        """Its stored tensors and arrays as flat uint8, and its counts or offsets."""
        views = self._task().sources.items()
        stored = {name: memory.raw(memory.adopt(name, self[name], view), view.nbytes) for name, view in views}
        return stored | groups(self.counts, self.offsets)

    def _x_shape(self) -> Shape:
        """The shape of the `x` that this was made from."""
        shape, parts = self._unflipped_shape(), self.format._parts
        return shape if parts == 1 else (*shape[:-1], shape[-1] * parts)

    def _unflipped_shape(self) -> Shape:
        """The shape with the groups along its rows, which alone a call divides."""
        shape = self.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.grouped_columns else shape

    def _task(self) -> Task:
        request = self._decoding()
        task = task_for(request, self._x_shape(), self._operands())
        return replace(task, sources={name: view for name, view in task.sources.items() if name in self})

    def _adopted(self) -> Quantized:
        """Itself, with each tensor checked and in its proper form. While tracing, only readers check."""
        if not ops.is_traced():
            task = self._task()
            check(task, self._operands(), {})
            self._tensors = {
                name: memory.adopt(name, self[name], view) for name, view in task.sources.items()
            }
        return self


class UnknownTensor(QdslError, KeyError):
    """A name that a format does not store. It is a KeyError, as code that takes a mapping expects."""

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
        if name not in stored and name not in format._of_stages:
            raise QdslError(f"{format.name} stores {', '.join(names)}, and '{name}' is missing")
    tensors = {name: require_tensor(name, stored[name]) for name in names if name in stored}
    dtype, batched = torch.bfloat16 if dtype is None else dtype, batched or counts is not None
    q = Quantized(format, torch.Size(shape), dtype, tensors, batched, counts, offsets)._adopted()
    for name in () if ops.is_traced() else format._by_row:
        if q[name].data_ptr() != tensors[name].data_ptr():
            q._copied = name
    return q


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with an operand that is quantized."""
    a, w = (each if isinstance(each, Quantized) else autocast(each) for each in (input, weight))
    return api.ops.matmul(a, w, bias)  # type: ignore[no-any-return]


def autocast(x: Tensor) -> Tensor:
    """A plain operand as torch's own linear layer would see it."""
    device = x.device.type
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device)) if enabled else x


def _repacked(request: Request, shape: Shape, stored: Tensors, grouping: Tensors) -> Tensors:
    """The target's stored tensors and arrays, unless this shape or this data would not keep its values."""

    def results(request: Request, job: Job) -> Tensors:
        operands = {name: stored[name.removesuffix(".from")] for name in job.sources} | grouping
        return ops.run(request, shape, operands, {}, [output.tensor.name for output in job.outputs])

    repacking = request.repacking
    geometry = geometry_of(shape, request.batched, grouping)
    # A group may have any number of rows, and two paddings that agree on one row agree on all.
    for rows in (geometry.rows, 1) if grouping else (geometry.rows,):
        have, want = (list(frame.shape(rows, geometry.cols)) for frame in repacking.frames)
        if have != want:
            raise refusal(*repacking.names, f"the first pads this shape to {have}, and the second to {want}")
    tensors = results(request, repacking.job)
    if repacking.runtime_checks:
        errors = results(request._replace(verb=requests.PROVE_REPACK), repacking.proof)
        for error, reason in zip(errors.values(), repacking.runtime_checks, strict=True):
            if not error.is_meta and error.cpu().any():
                raise refusal(*repacking.names, reason)
    return tensors | {name: stored[own] for name, own in repacking.arrays.items()}


def _leaves(q: Quantized) -> tuple[list[Tensor], tuple[Outline, tuple[str, ...]]]:
    tensors, outline = q.flatten()
    return list(tensors.values()), (outline, tuple(tensors))


def _keyed_leaves(q: Quantized) -> tuple[list[tuple[Any, Tensor]], Any]:
    leaves, (outline, names) = _leaves(q)
    keys: list[Any] = [pytree.MappingKey(name) if name in q else pytree.GetAttrKey(name) for name in names]
    return list(zip(keys, leaves, strict=True)), (outline, names)


def _from_leaves(leaves: Iterable[Tensor], context: tuple[Outline, tuple[str, ...]]) -> Quantized:
    return context[0].unflatten(dict(zip(context[1], leaves, strict=True)))


def register_as_pytree(kind: type[Quantized]) -> None:
    pytree.register_pytree_node(kind, _leaves, _from_leaves, flatten_with_keys_fn=_keyed_leaves)


register_as_pytree(Quantized)
