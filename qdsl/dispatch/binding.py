"""The plan of a task: copies of what no kernel can read or write in place, the allocations and the launch."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import Any

import torch
from torch import Tensor

from qdsl.dispatch import memory, torch_private
from qdsl.dispatch.backends import Backend, BackendName, Runner, find_backend, float_bits
from qdsl.dispatch.broadcasting import broadcast
from qdsl.dispatch.checks import check
from qdsl.dispatch.shapes import Shape, View, row_major
from qdsl.dispatch.tasks import READABLE, Operands, Task, display_name
from qdsl.dispatch.tracing import SymbolicTensor, after, deferred
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS, OFFSETS, SEED, Call, Stacking, Strides
from qdsl.model.graph import Input
from qdsl.model.grids import ELEMENT
from qdsl.model.jobs import BIAS, X_SCALES, Job
from qdsl.model.layouts import LINEAR
from qdsl.model.symbols import overlap
from qdsl.runtime.gpu.devices import Buffer

Tensors = Mapping[str, SymbolicTensor]


def plan(task: Task, backend_name: BackendName, operands: Operands, outs: Tensors) -> dict[str, Any]:
    """Every result by name, as it is once the task has run. Those in `outs` are the caller's own."""
    device = check(task, operands, outs)
    backend = find_backend(backend_name, device)
    home = device if backend.on_gpu else torch.device("cpu")
    reads = Reads(task, operands, home)
    direct = {
        n: out for n, out in outs.items() if device == home and memory.is_stored(n, out, task.results[n])
    }
    overlapping = set()
    for name, read in list(_overlaps(task, direct, reads)):
        overlapping.add(name)
        coincide = _lie_alike(task.job, reads.call, name, read)
        if not (coincide and outs[name].data_ptr() == reads.buffers[read].word):
            direct.pop(name, None)
    # An output that is written in part starts as what the caller's holds.
    for name in (o.tensor.name for o in task.job.outputs if o.tensor.indexed and o.tensor.name not in direct):
        direct[name] = _rearranged(outs[name], task.results[name], home)
        overlapping.discard(name)
    writes, runner = _launch(task, backend, reads, direct)
    if overlapping & direct.keys() and not runner.in_place:
        writes, runner = _launch(task, backend, reads, {n: direct[n] for n in direct.keys() - overlapping})
    effects = [deferred(runner.launch.func, *runner.launch.args)]
    results = {n: writes[n] if device == home else memory.fresh(v, device) for n, v in task.results.items()}
    results |= outs
    for name, view in task.results.items():
        if results[name] is not writes[name]:
            effects.append(deferred(memory.overwrite, name, results[name], writes[name], view))
    if outs:
        effects.append(deferred(torch_private.bump_versions, list(outs.values())))
    return {name: after(effects, result) for name, result in results.items()}


def _launch(task: Task, backend: Backend, reads: "Reads", outs: Tensors) -> tuple[Tensors, Runner]:
    """The tensors that the kernels write, which are fresh but for `outs`, and the kernels' launch."""
    writes = {name: outs.get(name) or memory.fresh(view, reads.home) for name, view in task.results.items()}
    call = replace(reads.call, alignment=_alignment(reads.tensors | writes))
    buffers = {name: Buffer(writes[name].data_ptr(), view.nbytes) for name, view in task.results.items()}
    return writes, backend.prepare(task.job, call, reads.buffers | buffers, reads.home)


class Reads:
    """The operands as kernels read them, on the device `home`, and the call that they make."""

    def __init__(self, task: Task, operands: Operands, home: torch.device) -> None:
        self.home, job = home, task.job
        self.tensors: dict[str, SymbolicTensor] = {}
        self.buffers = {name: Buffer(float_bits(value)) for name, value in task.defaults.items()}
        self.buffers[SEED] = Buffer(0)
        strides: dict[str, Strides] = {}
        for name, value in operands.items():
            if name in task.sources:
                view = task.sources[name]
                if value.device != home or not memory.is_stored(name, value, view):
                    value = _rearranged(value, view, home)
                self._add(name, value, view.nbytes)
            elif not isinstance(value, SymbolicTensor):
                self.buffers[name] = Buffer(deferred(_seed_bits if name == SEED else float_bits, value))
            elif name in job.inputs:
                strides[name] = self._add_input(job.inputs[name], value, task)
            elif job.index and name == job.index.name:
                self._add(name, self._dense(value, value.dtype))
            elif name in job.tables:
                dtype = value.dtype if READABLE.get(value.dtype) == job.tables[name].type else torch.float32
                self._add(name, self._dense(value, dtype))
            elif name in (COUNTS, OFFSETS):
                self._add(name, self._dense(value, torch.int32))
            elif name == SEED or (job.product and name in ("x", BIAS)):
                self._add(name, self._dense(value, value.dtype, aligned=True))
            elif name == X_SCALES:
                scales = value if value.device == home else self._dense(value, value.dtype)
                row, col = (n > 1 and step for n, step in zip(scales.shape, scales.strides, strict=True))
                strides[name] = Strides(0, row, col)
                self._add(name, scales)
        self.call = replace(task.geometry.call, strides=strides, seed_by_value=SEED not in self.tensors)
        tables = {name: operands[name].shape for name in job.tables}
        self.call = replace(self.call, alignment=_alignment(self.tensors), tables=tables)
        if task.indexed:
            self.call = replace(self.call, indexed_rows=task.indexed.rows, run=task.run)
        if job.product:
            *leading, depth = operands["x"].shape
            self.call = replace(
                self.call, tokens=prod(leading), strides=strides | {"x": Strides(0, depth, 1)}
            )
            if job.product.column_groups:
                self.call = replace(self.call, column_groups=operands[OFFSETS].shape[0])

    def _add(self, name: str, tensor: SymbolicTensor, nbytes: int | None = None) -> None:
        self.tensors[name] = tensor
        self.buffers[name] = Buffer(tensor.data_ptr(), memory.span(tensor) if nbytes is None else nbytes)

    def _add_input(self, node: Input, tensor: SymbolicTensor, task: Task) -> Strides:
        expansion = broadcast(node.name, tensor.shape, node.grid, task.geometry_of(node))
        dtype = tensor.dtype if tensor.dtype in READABLE else torch.float32
        if tensor.dtype != dtype or tensor.is_neg() or tensor.device != self.home:
            tensor = self._copy(tensor, tensor.shape, tensor.shape, dtype)
        strides = expansion.fold(expansion.expand(tensor.shape, tensor.strides))
        if strides is None or (strides.outer and task.geometry.stacking is not Stacking.SINGLE):
            tensor = self._copy(tensor, expansion.own, expansion.shape, dtype)
            strides = expansion.fold(tensor.strides)
        assert strides is not None
        self._add(node.name, tensor)
        return strides

    def _dense(self, tensor: SymbolicTensor, dtype: torch.dtype, aligned: bool = False) -> SymbolicTensor:
        fits = (tensor.dtype, tensor.device) == (dtype, self.home) and not tensor.is_neg()
        fits = fits and memory.has_strides(tensor, row_major(tensor.shape))
        if fits and not (aligned and memory.misalignment(tensor)):
            return tensor
        return self._copy(tensor, tensor.shape, tensor.shape, dtype)

    def _copy(self, tensor: SymbolicTensor, own: Shape, shape: Shape, dtype: torch.dtype) -> SymbolicTensor:
        copy = deferred(_dense_copy, tensor, own, shape, dtype, self.home)
        return SymbolicTensor(copy, dtype, self.home, shape, row_major(shape))


def _rearranged(tensor: SymbolicTensor, view: View, home: torch.device) -> SymbolicTensor:
    copy = deferred(memory.rearranged, tensor, view, home)
    return SymbolicTensor(copy, tensor.dtype, home, view.shape, view.strides)


def _alignment(tensors: Tensors) -> dict[str, int]:
    skews = {name: memory.misalignment(tensor) for name, tensor in tensors.items()}
    return {name: skew & -skew for name, skew in skews.items() if skew}


def _dense_copy(tensor: Tensor, own: Shape, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A row-major copy of a tensor, seen as `own` and expanded to `shape`. Integers saturate."""
    if (tensor.dtype, dtype) == (torch.int64, torch.int32):
        tensor = tensor.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.empty(shape, dtype=dtype, device=device).copy_(tensor.detach().view(own))


def _seed_bits(seed: int) -> int:
    return int(seed) % 2**64


def _overlaps(task: Task, outs: Tensors, reads: Reads) -> Iterator[tuple[str, str]]:
    """Each output and operand that share memory. Two outputs that do are refused."""
    written = {name: (out.data_ptr(), task.results[name].nbytes) for name, out in outs.items()}
    for (first, a), (second, b) in combinations(written.items(), 2):
        if overlap(*a, *b) and a[1] and b[1]:
            raise QdslError(f"{display_name(first)} and {display_name(second)} in out= overlap")
    for name, run in written.items():
        for read, tensor in reads.tensors.items():
            if tensor.real is not None and overlap(*run, *reads.buffers[read]):  # type: ignore[arg-type]
                yield name, read


def _lie_alike(job: Job, call: Call, output: str, input: str) -> bool:
    """Whether the values of an output and of an input lie at the same offsets."""
    tensor = next(each.tensor for each in job.outputs if each.tensor.name == output)
    if input not in call.strides or tensor.record or tensor.indexed or job.inputs[input].indexed:
        return False
    node, (plane,), (matrix, row, col, outer) = job.inputs[input], tensor.planes, call.strides[input]
    down, across = node.grid.shape(call.rows, call.cols)
    apart = call.stacking is Stacking.OFFSETS or call.matrices <= 1 or matrix == down * across
    dense = apart and not outer and (row == across or down <= 1) and (col == 1 or across <= 1)
    whole = plane.bits == plane.type.bits and plane.layout == LINEAR and node.grid.block == ELEMENT
    return dense and whole and (plane.type, plane.grid) == (node.type, node.grid)
