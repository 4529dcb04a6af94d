"""Dequantize and multiply in groups. The offsets stay on the device, so nothing waits for it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qdsl.gemm import decoded
from qdsl.gemm.choices import Choice, Operand, Plan, float32_error, require
from qdsl.gemm.launches import aligned
from qdsl.gemm.problems import Problem
from qdsl.model.grids import ceil_div

# Elsewhere torch's grouped matmul reads the offsets on the host.
_TARGETS = "sm_90", "sm_100a"
_MOST_GROUPS = 1023


def plan(problem: Problem) -> Plan:
    assert problem.offsets is not None
    gpu, (m, n, k) = problem.gpu, problem.sizes
    require(gpu and gpu.name in _TARGETS, f"torch has a grouped kernel only for {' and '.join(_TARGETS)}")
    require(problem.dtype == problem.out_dtype == torch.bfloat16, "it takes and gives only bfloat16")
    require(problem.bias is None, "it adds no bias")
    require(m and n and k and 0 < len(problem.offsets) <= _MOST_GROUPS, "it is empty or has too many groups")
    widths = (n, k) if len(problem.w.shape) == 3 else (m, n)
    require(all(width % 8 == 0 for width in widths), f"the widths {list(widths)} are not multiples of 8")
    return _plan(problem, "grouped", "dequantize, then torch's grouped matmul", _by_torch)


def plan_tiles(problem: Problem) -> Plan:
    return _plan(problem, "tiles", "dequantize, then torch's batched matmul on tiles of the groups", by_tiles)


def _plan(problem: Problem, path: str, how: str, multiply: Callable[..., Tensor]) -> Plan:
    values = partial(decoded.values_of, dtype=problem.dtype, backend=problem.backend_name)
    out_dtype = problem.out_dtype

    def run(a: Operand, w: Operand, bias: Tensor | None, offsets: Tensor) -> Tensor:
        return multiply(values(a), values(w), bias, offsets, out_dtype)

    return Plan(Choice(path, how, problem.dtype, float32_error(problem.sizes[2])), run)


def _bounds(offsets: Tensor, size: int) -> Tensor:
    """Where each group starts, and where the last ends."""
    return torch.nn.functional.pad(offsets.clamp(0, size), (1, 0)).cummax(0).values


def _by_torch(a: Tensor, w: Tensor, bias: None, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    """torch leaves unwritten what no group reaches. Its kernel needs groups to start on whole vectors."""
    bounds = _bounds(offsets, a.shape[0 if w.dim() == 3 else 1])
    ends = bounds[1:].to(torch.int32, copy=True)
    if w.dim() == 3:
        out = torch._grouped_mm(aligned(a), aligned(w).mT, ends)
        return out.masked_fill_((torch.arange(len(a), device=a.device) >= bounds[-1])[:, None], 0)
    out = torch._grouped_mm(aligned(a.T).T, aligned(w.T), ends)
    return out.masked_fill_((bounds.diff() == 0)[:, None, None], 0)


class _Tiles(NamedTuple):
    """Each group is cut into tiles of the mean group's size. Twice as many as groups always suffice."""

    firsts: Tensor  # each group's first tile, and the end of the last
    groups: Tensor  # of each tile
    rows: Tensor  # for each place of each tile; a spare place has the row after the last

    def gather(self, matrix: Tensor) -> Tensor:
        return torch.nn.functional.pad(matrix, (0, 0, 0, 1))[self.rows]


def _tiles(offsets: Tensor, size: int) -> _Tiles:
    bounds, count = _bounds(offsets, size).long(), len(offsets)
    height = max(ceil_div(size, count), 1)
    firsts = torch.nn.functional.pad(((bounds.diff() + height - 1) // height).cumsum(0), (1, 0))
    tiles = torch.arange(2 * count, device=offsets.device)
    groups = (torch.searchsorted(firsts, tiles, right=True) - 1).clamp(max=count - 1)
    starts = bounds[groups] + (tiles - firsts[groups]) * height
    rows = starts[:, None] + torch.arange(height, device=offsets.device)
    return _Tiles(firsts, groups, rows.masked_fill(rows >= bounds[groups + 1, None], size))


def by_tiles(a: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    if w.dim() == 2:
        return _columns_by_tiles(a, w, offsets).to(out_dtype)
    out = a.new_zeros(len(a) + 1, w.shape[1], dtype=out_dtype)
    if len(offsets):
        tiles = _tiles(offsets, len(a))
        total = decoded.sums(tiles.gather(a), w[tiles.groups])
        out[tiles.rows] = decoded.finish(total, None if bias is None else bias[tiles.groups, None], out_dtype)
    return out[:-1]


def _columns_by_tiles(a: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    if not (len(offsets) and len(a) and len(w)):
        return a.new_zeros(len(offsets), len(a), len(w))
    tiles = _tiles(offsets, a.shape[1])
    partial_sums = decoded.sums(tiles.gather(a.T).mT, tiles.gather(w.T).mT)
    # Unlike index_add, this adds in a fixed order.
    return torch.segment_reduce(partial_sums, "sum", offsets=tiles.firsts, unsafe=True, initial=0)
