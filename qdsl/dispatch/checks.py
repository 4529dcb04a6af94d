"""The refusal of tensors that do not fit a task. They may be real, fake or symbolic."""

from collections.abc import Mapping
from math import prod
from numbers import Integral, Real

import torch

from qdsl.dispatch import memory
from qdsl.dispatch.broadcasting import broadcast
from qdsl.dispatch.shapes import Geometry
from qdsl.dispatch.tasks import Operands, Task, display_name, require_tensor
from qdsl.dispatch.tracing import AnyTensor
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS, OFFSETS, SEED, Stacking
from qdsl.model.grids import ROWS
from qdsl.model.jobs import Job
from qdsl.model.storage import Array
from qdsl.model.symbols import value_of


def check(task: Task, operands: Operands, outs: Mapping[str, AnyTensor]) -> torch.device:
    """The device of the tensors, if they fit."""
    _check_shape(task.job, task.geometry)
    device = common_device({**operands, **outs})
    for name in task.job.sources.keys() - operands.keys() - outs.keys():
        raise QdslError(f"{display_name(name)} is needed, and this quantized tensor was wrapped without it")
    for name, value in operands.items():
        if task.job.product and name not in task.sources:
            continue  # a GEMM checks its own
        if name in task.sources:
            memory.in_order(name, value, task.sources[name])
        elif name == SEED:
            _check_seed(value)
        elif name in (COUNTS, OFFSETS):
            _check_rows(name, require_tensor(name, value), task.geometry)
        elif task.job.index and name == task.job.index.name:
            continue  # the task was made from it
        elif name in task.job.tables:
            _check_table(task.job.tables[name], require_tensor(name, value), task)
        elif not isinstance(value_of(value), Real):
            _check_values(name, value, task)
    for name, out in outs.items():
        if not memory.in_order(name, out, task.results[name]) and any(
            not stride and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)
        ):
            raise QdslError(f"{display_name(name)} in out= is expanded, so its elements overlap")
    return device


def common_device(values: Mapping[str, object]) -> torch.device:
    (first, device), *others = ((n, v.device) for n, v in values.items() if isinstance(v, AnyTensor))
    for name, other in others:
        if other != device:
            raise QdslError(f"{display_name(name)} is on {other}, but {display_name(first)} is on {device}")
    return device


def _check_shape(job: Job, geometry: Geometry) -> None:
    if geometry.stacking in (Stacking.COUNTS, Stacking.OFFSETS):
        if job.fixed_shape[ROWS]:
            raise QdslError(f"with {geometry.stacking}=, the column half cannot have a fixed width")
        for frame, axis, multiple, construct in job.multiples:
            # Padding may make a multiple of any count of rows; then it does so of one.
            if axis == frame.row_axis and frame.shape(1, geometry.cols)[axis] % multiple:
                raise QdslError(
                    f"{construct} needs a multiple of {multiple} rows, "
                    f"and with {geometry.stacking}= only the device knows how many a group has"
                )
    job.check_shape(geometry.rows, geometry.cols)


def _check_rows(name: str, rows: AnyTensor, geometry: Geometry) -> None:
    if rows.dtype not in (torch.int32, torch.int64):
        raise QdslError(f"'{name}' must be int32 or int64, and is {rows.dtype}")
    if prod(rows.shape) != prod(geometry.batch):
        raise QdslError(f"'{name}' has {prod(rows.shape)} values, for {prod(geometry.batch)} matrices")


def _check_table(table: Array, tensor: AnyTensor, task: Task) -> None:
    _check_values(table.name, tensor, task)
    name, shape = display_name(table.name), list(tensor.shape)
    if len(shape) != len(table.shape) or any(
        n and n != size for n, size in zip(table.shape, shape, strict=True)
    ):
        raise QdslError(
            f"{name} must have shape [{', '.join(str(n or '_') for n in table.shape)}], and has {shape}"
        )
    if not all(shape) and all(task.geometry.shape):
        raise QdslError(f"{name} has shape {shape}, so there is nothing for an index to find")


def _check_seed(seed: object) -> None:
    if isinstance(seed, AnyTensor) and (seed.dtype != torch.int64 or prod(seed.shape) != 1):
        raise QdslError(f"a 'seed' tensor must be one int64, and is {seed.dtype} {list(seed.shape)}")
    if not isinstance(seed := value_of(seed), AnyTensor | Integral):
        raise QdslError(f"'seed' must be an int or an int64 tensor, and not a {type(seed).__name__}")


def _check_values(name: str, value: object, task: Task) -> None:
    if not isinstance(value, AnyTensor):
        kind = type(value_of(value)).__name__
        raise QdslError(f"{display_name(name)} must be a tensor or a number, and not a {kind}")
    if value.dtype.is_complex or value.dtype == torch.float4_e2m1fn_x2:
        raise QdslError(f"{display_name(name)} must hold one real number an element, and is {value.dtype}")
    if name in task.job.inputs:
        broadcast(name, value.shape, task.job.inputs[name].grid, task.geometry_of(task.job.inputs[name]))
