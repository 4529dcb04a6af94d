"""Products of plain tensors by torch, with float32 sums whatever its global settings allow.

The offsets of groups stay on the device, so nothing waits for it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from qdsl.dispatch import torch_private
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.grids import ceil_div

_REDUCTIONS = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
_settings_lock = threading.Lock()


def dense(a: Tensor, w: Tensor, bias: Tensor | None, _: None, out_dtype: torch.dtype) -> Tensor:
    a = a[None].flatten(0, -2)
    alike = out_dtype == a.dtype and (bias is None or bias.dtype == a.dtype)
    if alike and a.is_cuda and a.dtype != torch.float32:
        with _full_precision(a.device):
            return torch.nn.functional.linear(a, w, bias)
    return finish(sums(a, w), bias, out_dtype)


def in_order(
    a: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """The product one column at a time, so that a row's bits depend on that row alone. It is slow."""
    a = a[None].flatten(0, -2).double()
    if offsets is None:
        w, bias = w[None], None if bias is None else bias[None]
    ends = a.new_full([1], len(a), dtype=torch.int64) if offsets is None else bounds(offsets, len(a))[1:]
    owners = torch.searchsorted(ends.long(), torch.arange(len(a), device=a.device), right=True)
    # A last matrix of zeros takes the rows that are in no group.
    w, total = torch.nn.functional.pad(w, (0, 0, 0, 0, 0, 1)), a.new_zeros(len(a), w.shape[1])
    for column, weights in zip(a.T, w.permute(2, 0, 1), strict=True):
        total += column[:, None] * weights[owners]
    total = finish(
        total, None if bias is None else torch.nn.functional.pad(bias, (0, 0, 0, 1))[owners], out_dtype
    )
    return total.masked_fill_((owners == len(ends))[:, None], 0)


def sums(a: Tensor, w: Tensor) -> Tensor:
    """`a @ w.mT` for matrices or stacks of them, in float32 or wider."""
    product = torch.mm if a.dim() == 2 else torch.bmm
    with _full_precision(a.device):
        if a.is_cuda and a.dtype != torch.float32 and not torch.version.hip and a.numel() and w.numel():
            return product(a, w.mT, out_dtype=torch.float32)
        # Where the user lets float32 products round their operands, float64 is the way to keep them whole.
        settings = torch.backends.cuda.matmul if a.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        wide = torch.float32 if settings.fp32_precision in ("none", "ieee") else torch.float64
        return product(a.to(wide), w.to(wide).mT)


def finish(total: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    """The sums plus the bias, rounded, in one pass."""
    if bias is None:
        return total.to(out_dtype)
    return torch.add(total, bias, out=torch.empty_like(total, dtype=out_dtype))


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Keeps partial sums in float32. cuBLAS may round them to 16 bits, unless a global setting forbids it."""
    settings = torch.backends.cuda.matmul
    with torch.autocast(device.type, enabled=False):
        if device.type != "cuda":
            yield
            return
        with _settings_lock:
            before = {n: (getattr(settings, n), getattr(settings, f"{n}_split_k")) for n in _REDUCTIONS}
            accumulation, settings.allow_fp16_accumulation = settings.allow_fp16_accumulation, False
            try:
                for name, (_, split) in before.items():
                    setattr(settings, name, (False, split))
                yield
            finally:
                settings.allow_fp16_accumulation = accumulation
                for name, value in before.items():
                    setattr(settings, name, value)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, row-major and starting on a whole vector, as vendors' kernels need it."""
    tensor = tensor.contiguous().resolve_neg()
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor


def bounds(offsets: Tensor, size: int) -> Tensor:
    """Where each group starts, and where the last ends."""
    return torch.nn.functional.pad(offsets.clamp(0, size), (1, 0)).cummax(0).values


def grouped(a: Tensor, w: Tensor, bias: None, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    """torch's grouped matmul, with zeros where it writes nothing. Groups must start on whole vectors."""
    edges = bounds(offsets, a.shape[0 if w.dim() == 3 else 1])
    ends = edges[1:].to(torch.int32, copy=True)
    if w.dim() == 3:
        out = torch_private.grouped_mm(aligned(a), aligned(w).mT, ends)
        return out.masked_fill_((torch.arange(len(a), device=a.device) >= edges[-1])[:, None], 0)
    out = torch_private.grouped_mm(aligned(a.T).T, aligned(w.T), ends)
    return out.masked_fill_((edges.diff() == 0)[:, None, None], 0)


class _Tiles(NamedTuple):
    """The groups, cut into tiles of the mean group's size. Twice as many as groups always suffice."""

    firsts: Tensor  # each group's first tile, and the end of the last
    groups: Tensor  # of each tile
    rows: Tensor  # for each place of each tile; a spare place has the row after the last

    def gather(self, matrix: Tensor) -> Tensor:
        return torch.nn.functional.pad(matrix, (0, 0, 0, 1))[self.rows]


def _tiles(offsets: Tensor, size: int) -> _Tiles:
    edges, count = bounds(offsets, size).long(), len(offsets)
    height = max(ceil_div(size, count), 1)
    firsts = torch.nn.functional.pad(((edges.diff() + height - 1) // height).cumsum(0), (1, 0))
    tiles = torch.arange(2 * count, device=offsets.device)
    groups = (torch.searchsorted(firsts, tiles, right=True) - 1).clamp(max=count - 1)
    starts = edges[groups] + (tiles - firsts[groups]) * height
    rows = starts[:, None] + torch.arange(height, device=offsets.device)
    return _Tiles(firsts, groups, rows.masked_fill(rows >= edges[groups + 1, None], size))


def in_tiles(a: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    if w.dim() == 2:
        return _columns_by_tiles(a, w, offsets).to(out_dtype)
    out = a.new_zeros(len(a) + 1, w.shape[1], dtype=out_dtype)
    if len(offsets):
        tiles = _tiles(offsets, len(a))
        total = sums(tiles.gather(a), w[tiles.groups])
        out[tiles.rows] = finish(total, None if bias is None else bias[tiles.groups, None], out_dtype)
    return out[:-1]


def _columns_by_tiles(a: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    if not (len(offsets) and len(a) and len(w)):
        return a.new_zeros(len(offsets), len(a), len(w))
    tiles = _tiles(offsets, a.shape[1])
    partial_sums = sums(tiles.gather(a.T).mT, tiles.gather(w.T).mT)
    # Unlike index_add, this adds in a fixed order.
    return torch.segment_reduce(partial_sums, "sum", offsets=tiles.firsts, unsafe=True, initial=0)
