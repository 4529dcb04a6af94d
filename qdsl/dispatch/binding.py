"""Checking a caller's tensors against a task, and describing them as a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from qdsl.dispatch import broadcasting, memory
from qdsl.dispatch.shapes import Geometry, View
from qdsl.dispatch.tasks import READABLE, Operands, Task, require_tensor, spoken
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS, OFFSETS, SEED, VECTOR_BYTES, Call, Stacking, Strides
from qdsl.model.jobs import Job


@dataclass
class Binding:
    device: torch.device
    sizes: dict[str, int | None] = field(default_factory=dict)  # in bytes; None for a number
    strides: dict[str, Strides] = field(default_factory=dict)
    # For each operand that no kernel reads as it is, what makes it readable.
    conversions: dict[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    scattered: dict[str, View] = field(default_factory=dict)  # the outputs whose strides no kernel writes

    def call(self, geometry: Geometry, tensors: Mapping[str, Any]) -> Call:
        addresses = {name: tensors[name].data_ptr() for name, size in self.sizes.items() if size}
        alignment = {
            name: address & -address for name, address in addresses.items() if address % VECTOR_BYTES
        }
        by_value = self.sizes.get(SEED) is None
        return replace(geometry.call, strides=self.strides, alignment=alignment, seed_by_value=by_value)


def bind(task: Task, operands: Operands, outs: Mapping[str, Tensor]) -> Binding:
    check_shape(task.job, task.geometry)
    binding = Binding(common_device({**operands, **outs}))
    for name, value in operands.items():
        binding.sizes[name] = memory.span(value) if isinstance(value, Tensor) else None
        if name in task.sources:
            binding.sizes[name] = task.sources[name].nbytes
            if not memory.in_order(name, value, task.sources[name]):
                binding.conversions[name] = partial(memory.adopt, name, view=task.sources[name])
        elif name == SEED:
            _check_seed(value)
        elif name in (COUNTS, OFFSETS):
            if not check_rows(name, value, task.geometry):
                binding.conversions[name] = lambda rows: rows.to(torch.int32).contiguous()
        else:
            _bind_values(binding, name, value, task)
    for name, out in outs.items():
        view = task.results[name]
        binding.sizes[name] = view.nbytes
        if not memory.in_order(name, out, view):
            if any(size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True)):
                raise QdslError(f"{spoken(name)} in out= is expanded, so its elements overlap")
            binding.scattered[name] = view
    return binding


def check_shape(job: Job, geometry: Geometry) -> None:
    if geometry.stacking in (Stacking.COUNTS, Stacking.OFFSETS):
        for frame, axis, multiple, construct in job.multiples:
            # Padding may make a multiple of any count of rows; then it does so of one.
            if axis == frame.row_axis and frame.shape(1, geometry.cols)[axis] % multiple:
                raise QdslError(
                    f"{construct} needs a multiple of {multiple} rows, "
                    f"and with {geometry.stacking}= only the device knows how many a group has"
                )
    job.check_shape(geometry.rows, geometry.cols)


def common_device(values: Mapping[str, object]) -> torch.device:
    (first, device), *others = ((n, v.device) for n, v in values.items() if isinstance(v, Tensor))
    for name, other in others:
        if other != device:
            raise QdslError(f"{spoken(name)} is on {other}, but {spoken(first)} is on {device}")
    return device


def check_rows(name: str, value: object, geometry: Geometry) -> bool:
    """Refuses what cannot be the counts or offsets, and says whether kernels can read them as they are."""
    rows = require_tensor(name, value)
    if rows.dtype not in (torch.int32, torch.int64):
        raise QdslError(f"'{name}' must be int32 or int64, and is {rows.dtype}")
    if rows.numel() != prod(geometry.batch):
        raise QdslError(f"'{name}' has {rows.numel()} values, for {prod(geometry.batch)} matrices")
    return rows.dtype == torch.int32 and rows.is_contiguous()


def _check_seed(seed: object) -> None:
    if isinstance(seed, Tensor) and (seed.dtype != torch.int64 or seed.numel() != 1):
        raise QdslError(f"a 'seed' tensor must be one int64, and is {seed.dtype} {list(seed.shape)}")
    if not isinstance(seed, Tensor | Integral):
        raise QdslError(f"'seed' must be an int or an int64 tensor, and not a {type(seed).__name__}")


def _bind_values(binding: Binding, name: str, value: object, task: Task) -> None:
    if isinstance(value, Real):
        return
    if not isinstance(value, Tensor):
        raise QdslError(f"{spoken(name)} must be a tensor or a number, and not a {type(value).__name__}")
    if value.is_complex() or value.dtype == torch.float4_e2m1fn_x2:
        raise QdslError(f"{spoken(name)} must hold one real number an element, and is {value.dtype}")
    if name not in task.job.inputs:
        return
    broadcast = partial(broadcasting.broadcast, name, grid=task.job.inputs[name].grid, geometry=task.geometry)
    _, found = broadcast(value)
    if value.dtype not in READABLE:
        binding.conversions[name] = Tensor.float
    elif value.is_neg():
        binding.conversions[name] = Tensor.resolve_neg
    elif found is None:
        binding.conversions[name] = lambda tensor: broadcast(tensor)[0].contiguous()
    else:
        binding.strides[name] = found
