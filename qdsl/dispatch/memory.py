"""Torch tensors as the bytes of stored tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import _C, Tensor

from qdsl.dispatch.shapes import BYTE, Shape, View, row_major
from qdsl.dispatch.tasks import require_tensor, spoken
from qdsl.errors import QdslError

_guards: Any = _C._dynamo.guards  # its stub leaves out what Inductor allocates with


def torch_dtype(view: View) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, view.dtype.name)
    return dtype


def allocator(view: View, device: torch.device) -> Callable[[], Tensor]:
    """For real tensors only: it calls what Inductor's code does, which skips the dispatcher and its modes."""
    shape, strides, dtype = tuple(view.shape), tuple(view.strides), torch_dtype(view)
    if not view.hides_padding:
        return _empty(shape, strides, dtype, device)
    padded = _empty((view.nbytes // view.dtype.itemsize,), (1,), dtype, device)
    reinterpret = _guards._reinterpret_tensor
    return lambda: reinterpret(padded(), shape, strides, 0)


def _empty(shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    if device.type == "cpu":
        return partial(_guards._empty_strided_cpu, shape, strides, dtype)
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    on_current, current, index = _guards._empty_strided_cuda, _C._cuda_getDevice, device.index
    return lambda: on_current(shape, strides, dtype) if current() == index else anywhere()


def with_scratch(launch: Callable[..., None], nbytes: int, device: torch.device) -> Callable[..., None]:
    """The launch, less its first argument, which is the address of memory that it has for each call."""
    allocate = _empty((nbytes,), (1,), torch.uint8, device)

    def run(*words: int) -> None:
        scratch = allocate()
        launch(scratch.data_ptr(), *words)

    return run


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def in_order(buffer: str, value: object, view: View) -> bool:
    """Whether a stored tensor, or its bytes, lies in memory as `view` says. Anything else is refused."""
    tensor = require_tensor(buffer, value)
    if _is_shaped_as(tensor, view):
        steps = zip(view.shape, tensor.stride(), view.strides, strict=True)
        return not tensor.numel() or all(size == 1 or have == want for size, have, want in steps)
    folds = view.strides == row_major(view.shape) and tensor.shape[-1:] == view.shape[-1:]
    typed = tensor.dtype == torch_dtype(view) and (folds or tensor.dim() <= 1)
    if (typed or tensor.dtype == torch.uint8) and tensor.numel() * tensor.itemsize == view.nbytes:
        return tensor.is_contiguous()
    found = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    raise QdslError(f"{spoken(buffer)} must be {view}, or its {view.nbytes} bytes as uint8, and is {found}")


def has_room(tensor: Tensor, view: View) -> bool:
    """Whether a tensor that is in order owns the padding after its last element too."""
    if not view.hides_padding or not _is_shaped_as(tensor, view):
        return True
    available = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    return tensor.stride() == view.strides and available >= view.nbytes


def adopt(buffer: str, tensor: Tensor, view: View) -> Tensor:
    """The stored tensor itself: in the same memory where that is in order, and as bytes at an odd address."""
    if not in_order(buffer, tensor, view) or not has_room(tensor, view):
        tensor = _rearranged(tensor, view)
    if tensor.dtype == torch_dtype(view) and tensor.shape == view.shape:
        return tensor
    data = raw(tensor, view.nbytes)
    if data.storage_offset() % view.dtype.itemsize:
        return data
    return data.view(torch_dtype(view)).as_strided(view.shape, view.strides)


def raw(tensor: Tensor, nbytes: int) -> Tensor:
    """The memory from a tensor's first element on."""
    data = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return data.set_(tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize, (nbytes,), (1,))


def overwrite(buffer: str, out: Tensor, result: Tensor, view: View) -> Tensor:
    """Copies a freshly allocated result into `out`, with as much of the padding as that has."""
    if in_order(buffer, out, view):
        nbytes = view.nbytes if has_room(out, view) else span(out)
        raw(out, nbytes).copy_(raw(result, nbytes))
    else:
        target = _copyable(out)
        data = result if _is_shaped_as(out, view) else raw(result, view.nbytes)
        target.copy_(data.view(target.dtype).reshape(target.shape))
    return out


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    return _copyable(tensor).to(device).view(tensor.dtype)


def dense(tensor: Tensor) -> Tensor:
    return _copyable(tensor).contiguous().view(tensor.dtype)


def _is_shaped_as(tensor: Tensor, view: View) -> bool:
    as_bytes = tensor.dtype == torch.uint8 and view.dtype.itemsize == BYTE.itemsize
    return tensor.shape == view.shape and (as_bytes or tensor.dtype == torch_dtype(view))


def _rearranged(tensor: Tensor, view: View) -> Tensor:
    if not _is_shaped_as(tensor, view):
        return _copyable(tensor).contiguous()
    zeros = torch.zeros(view.nbytes, dtype=torch.uint8, device=tensor.device)
    source = _copyable(tensor)
    return zeros.view(source.dtype).as_strided(view.shape, view.strides).copy_(source)


def _copyable(tensor: Tensor) -> Tensor:
    """torch has no strided copy for some of its narrow dtypes."""
    return tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
