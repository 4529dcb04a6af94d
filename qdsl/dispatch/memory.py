"""Torch tensors as the bytes of stored tensors."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from qdsl.dispatch import torch_private
from qdsl.dispatch.shapes import BYTE, Shape, View, row_major
from qdsl.dispatch.tasks import display_name, require_tensor
from qdsl.dispatch.tracing import AnyTensor, SymbolicTensor, deferred
from qdsl.errors import QdslError
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.symbols import Symbol


def torch_dtype(view: View) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, view.dtype.name)
    return dtype


def fresh(view: View, device: torch.device) -> SymbolicTensor:
    """A tensor that the plan allocates at each call, with the padding that its strides hide."""
    dtype, padded = torch_dtype(view), view.transposed
    sizes = ((view.nbytes // view.dtype.itemsize,), (1,)) if padded else (view.shape, view.strides)
    current = torch_private.current_gpu
    if device.type == "cpu":
        tensor = deferred(torch_private.empty_on_cpu, *sizes, dtype)
    elif device.type == "cuda" and Symbol(current, (), current()) == device.index:
        tensor = deferred(torch_private.empty_on_current_gpu, *sizes, dtype)
    else:
        tensor = deferred(_empty_strided, *sizes, dtype, device)
    if padded:
        tensor = deferred(torch_private.reinterpret, tensor, view.shape, view.strides, 0)
    return SymbolicTensor(tensor, dtype, device, view.shape, view.strides)


def leading(tensor: Tensor, shape: Shape) -> Tensor:
    """The first elements of a row-major tensor in another shape. It is no view, so it may change in place."""
    return torch_private.reinterpret(tensor, tuple(shape), row_major(shape), 0)


def _empty_strided(shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def span(tensor: AnyTensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.dtype.itemsize if all(tensor.shape) else 0


def misalignment(tensor: SymbolicTensor) -> int:
    """The bytes by which a tensor starts after a whole vector. Torch's allocators start on one."""
    return 0 if tensor.real is None else int(tensor.data_ptr() % VECTOR_BYTES)


def has_strides(tensor: AnyTensor, strides: Shape) -> bool:
    """Whether a tensor's elements lie where those strides would put them."""
    steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(have == want or size == 1 for size, have, want in steps) or not all(tensor.shape)


def in_order(buffer: str, value: object, view: View) -> bool:
    """Whether a stored tensor, or its bytes, lies in memory as `view` says. Anything else is refused."""
    tensor = require_tensor(buffer, value)
    if _is_shaped_as(tensor, view):
        return has_strides(tensor, view.strides)
    folds = view.strides == row_major(view.shape) and tensor.shape[-1:] == view.shape[-1:]
    typed = tensor.dtype == torch_dtype(view) and (len(tensor.shape) <= 1 or folds)
    if (typed or tensor.dtype == torch.uint8) and prod(tensor.shape) * tensor.dtype.itemsize == view.nbytes:
        return has_strides(tensor, row_major(tensor.shape))
    found = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    raise QdslError(
        f"{display_name(buffer)} must be {view}, or its {view.nbytes} bytes as uint8, and is {found}"
    )


def has_room(tensor: AnyTensor, view: View) -> bool:
    """Whether a tensor that is in order owns the padding after its last element too."""
    if not view.transposed or not _is_shaped_as(tensor, view):
        return True
    return (tensor.stride() == view.strides and _room(tensor, view) >= view.nbytes) or not view.hides_padding


def is_stored(buffer: str, tensor: AnyTensor, view: View) -> bool:
    """Whether a kernel can take a tensor's own memory as the stored tensor."""
    return in_order(buffer, tensor, view) and has_room(tensor, view)


def adopt(buffer: str, tensor: Tensor, view: View) -> Tensor:
    """The stored tensor itself: in the same memory where that is in order, and as bytes at an odd address."""
    if not is_stored(buffer, tensor, view):
        tensor = rearranged(tensor, view, tensor.device)
    if tensor.dtype == torch_dtype(view) and tensor.shape == view.shape:
        return tensor
    data = raw(tensor, view.nbytes)
    if data.storage_offset() % view.dtype.itemsize:
        return data
    return data.view(torch_dtype(view)).as_strided(view.shape, view.strides)


def rearranged(tensor: Tensor, view: View, device: torch.device) -> Tensor:
    """A copy of a stored tensor or its bytes that is in order, with zeros in the padding that it hides."""
    source = _copyable(tensor)
    data = torch.zeros(view.nbytes, dtype=torch.uint8, device=device).view(source.dtype)
    shaped = _is_shaped_as(tensor, view)
    return (data.as_strided(view.shape, view.strides) if shaped else data.view(source.shape)).copy_(source)


def raw(tensor: Tensor, nbytes: int) -> Tensor:
    """The memory from a tensor's first element on, as flat uint8."""
    data = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return data.set_(tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize, (nbytes,), (1,))


def overwrite(buffer: str, out: Tensor, result: Tensor, view: View) -> None:
    """Copies a freshly allocated result into `out`, with as much of the padding as that has."""
    if in_order(buffer, out, view):
        nbytes = view.nbytes if has_room(out, view) else span(out)
        raw(out, nbytes).copy_(raw(result, nbytes))
    else:
        target = _copyable(out)
        data = result if _is_shaped_as(out, view) else raw(result, view.nbytes)
        target.copy_(data.view(target.dtype).reshape(target.shape))


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    return _copyable(tensor).to(device).view(tensor.dtype)


def dense(tensor: Tensor) -> Tensor:
    return _copyable(tensor).contiguous().view(tensor.dtype)


def _room(tensor: AnyTensor, view: View) -> Any:
    """The bytes of the storage from the tensor's first element on. A plan asks only if padding is hidden."""
    if isinstance(tensor, Tensor):
        return tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    assert tensor.real is not None
    size = tensor.dtype.itemsize
    text = f"{{1}} if {{1}} == {{2}} else {{0}}.untyped_storage().nbytes() - {{0}}.storage_offset() * {size}"
    return Symbol(text, (tensor, view.nbytes, prod(view.shape) * size), _room(tensor.real, view))


def _is_shaped_as(tensor: AnyTensor, view: View) -> bool:
    as_bytes = tensor.dtype == torch.uint8 and view.dtype.itemsize == BYTE.itemsize
    alike = (as_bytes or tensor.dtype == torch_dtype(view)) and len(tensor.shape) == len(view.shape)
    return alike and tensor.shape == view.shape


def _copyable(tensor: Tensor) -> Tensor:
    """A view that torch can copy: it has no strided copy for some of its narrow dtypes."""
    return tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
