"""Cutting and joining quantized tensors. Each result is a copy, and has the very same values."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from operator import index as as_index
from typing import Any, ParamSpec

import numpy as np
import torch

from qdsl.api.quantized import Outline, Quantized
from qdsl.dispatch import cutting, requests
from qdsl.dispatch.requests import Request
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS

P = ParamSpec("P")


def _uncompiled(function: Callable[P, Quantized]) -> Callable[P, Quantized]:
    """The function, which plans on the host, so that torch.compile calls it between two graphs."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Quantized:
        run = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return run(*args, **kwargs)

    return call


@_uncompiled
def narrow(q: Quantized, dim: int, start: int, length: int) -> Quantized:
    dim = _dimension(q, dim)
    size, (start, length) = q.shape[dim], map(_integer, (start, length))
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise QdslError(f"dimension {dim} of {q} has no {length} entries from {start} on")
    return gather([q], dim, np.arange(first, first + length))


@_uncompiled
def cat(parts: Iterable[Quantized], dim: int = 0) -> Quantized:
    """The parts joined along `dim`, with the very same values. Nothing is quantized again."""
    if isinstance(parts, Quantized) or not (parts := list(parts)):
        raise QdslError("cat takes a sequence of one or more quantized tensors")
    for part in parts:
        if not isinstance(part, Quantized):
            raise QdslError(f"cat joins quantized tensors, and one part is a {type(part).__name__}")
    dim = _dimension(parts[0], dim)

    def traits(q: Quantized) -> dict[str, object]:
        others = len(q.shape), q.shape[:dim], q.shape[dim + 1 :]
        stacking = q.batched, q.counts is None
        return {
            "format": q.format,
            "dtype": q.dtype,
            "device": q.device,
            "shape": others,
            "batching": stacking,
        }

    for part in parts[1:]:
        if differing := [name for name, value in traits(part).items() if value != traits(parts[0])[name]]:
            raise QdslError(f"cannot join {parts[0]} and {part} along {dim}: they differ in {differing[0]}")
    return gather(parts, dim, np.arange(sum(part.shape[dim] for part in parts)))


def stack(matrices: Iterable[Quantized]) -> Quantized:
    """Matrices of one format and shape as a batch."""
    return cat(
        Outline(each.format, torch.Size((1, *each.shape)), each.dtype, True).unflatten(each._as_bytes())
        for each in matrices
    )


def gather(parts: Sequence[Quantized], dim: int, picks: np.ndarray) -> Quantized:
    """The entries `picks` of a dimension, which count through parts that are alike in all else."""
    first, (_, outline) = parts[0], parts[0].flatten()
    shape = torch.Size((*first.shape[:dim], len(picks), *first.shape[dim + 1 :]))
    try:
        if any(part.offsets is not None or part.grouped_columns for part in parts):
            raise QdslError("it was quantized in groups, and only the device knows where those lie")
        request = Request(*first._request(requests.UNPACK, "", None))
        pieces = [cutting.Part(part._x_shape(), part._as_bytes()) for part in parts]
        tensors = cutting.gather(request, pieces, dim, picks, first.format._parts)
        return outline._replace(shape=shape).unflatten(tensors)._adopted()
    except QdslError as error:
        what = f"cut {first} to {list(shape)}" if len(parts) == 1 else f"join parts in {first.format.name}"
        raise QdslError(f"cannot {what} and keep the values: {error}") from None


@_uncompiled
def indexed(q: Quantized, keys: tuple[Any, ...]) -> Quantized:
    """`q[keys]`, for integers, slices and an ellipsis."""
    at = next((place for place, key in enumerate(keys) if key is ...), len(keys))
    if (spare := len(q.shape) - len(keys) + (at < len(keys))) < 0:
        raise QdslError(f"{q} has fewer than {len(keys)} dimensions")
    result, kept = q, []
    for dim, key in enumerate((*keys[:at], *[slice(None)] * spare, *keys[at + 1 :])):
        if isinstance(key, slice):
            bounds = [None if each is None else _integer(each) for each in (key.start, key.stop, key.step)]
            if bounds[2] is not None and bounds[2] <= 0:
                raise QdslError("the step of a slice must be positive")
            picks = np.arange(q.shape[dim])[slice(*bounds)]
            result = result if len(picks) == q.shape[dim] else gather([result], dim, picks)
            kept.append(len(picks))
        elif dim >= len(q.shape) - 1 - q.batched:
            raise QdslError(f"dimension {dim} of {q} is one of a matrix, so it takes a slice")
        else:
            result = narrow(result, dim, key, 1)
    tensors, outline = (q.clone() if result is q else result).flatten()
    if COUNTS in tensors:
        tensors[COUNTS] = tensors[COUNTS].reshape(kept[:-2])
    batched = q.batched and (len(kept) > 2 or COUNTS in tensors)
    tensors |= {name: result.raw(name) for name in q if len(kept) < len(q.shape)}
    return outline._replace(shape=torch.Size(kept), batched=batched).unflatten(tensors)._adopted()


def _integer(value: Any) -> int:
    try:
        return as_index(value)
    except TypeError:
        raise QdslError(f"a quantized tensor is cut at integers, and {value!r} is not one") from None


def _dimension(q: Quantized, dim: int) -> int:
    if not -len(q.shape) <= _integer(dim) < len(q.shape):
        raise QdslError(f"{q} has no dimension {dim}")
    return as_index(dim) % len(q.shape)
