"""Requests as registered torch ops, for torch.compile, export, fake tensors and other dispatch modes.

The ops carry a format's whole definition, so a compiled or exported graph stands on its own.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qdsl.dispatch import binding, memory, plans
from qdsl.dispatch.backends import find_backend
from qdsl.dispatch.checks import check, common_device
from qdsl.dispatch.requests import QUANTIZE, Request
from qdsl.dispatch.shapes import Shape
from qdsl.dispatch.tasks import Operands, Task, Tensors, require_tensor, task_for
from qdsl.dispatch.torch_private import are_functorch_transforms_active, count_dispatch_modes, is_jit_tracing
from qdsl.errors import QdslError
from qdsl.model.calls import SEED

# A Request, the shape, and the operands: the tensors and then the numbers, with their names in one string.
ARGUMENTS = (
    "str verb, str format, str detail, str dtype, bool batched, bool grouped_columns, str? backend, "
    "str stage, SymInt[] shape, str names, Tensor[] tensors, float[] numbers, SymInt seed"
)


def is_traced() -> bool:
    return bool(
        is_dynamo_compiling()
        or count_dispatch_modes()
        or are_functorch_transforms_active()
        or is_jit_tracing()
    )


def run(
    request: tuple[Any, ...], shape: Shape, operands: Operands, outs: Tensors, names: Sequence[str]
) -> Tensors:
    """The results, which have `names`. Eager calls skip torch's dispatcher: it costs more than they do."""
    if results := plans.run(plan, (request, shape and shape[-1]), (shape, operands, outs)):
        return results  # type: ignore[no-any-return]
    shape = () if request[0] == QUANTIZE else shape
    if not outs:
        return dict(zip(names, torch.ops.qdsl.run(*request, list(shape), *flatten(operands)), strict=True))
    return _run_mutating(request, shape, operands, outs, names)


def plan(key: tuple[Any, ...], shape: Shape, operands: Operands, outs: Operands) -> Operands:
    return binding.plan(_task(key[0], shape, operands), Request(*key[0]).backend, operands, outs)


def _plan_allocation(key: tuple[Any, ...], shape: Shape, operands: Operands, _: Operands) -> Operands:
    device = common_device(operands)
    return {name: memory.fresh(view, device) for name, view in _task(key[0], shape, operands).results.items()}


def _task(request: tuple[Any, ...], shape: Shape, operands: Operands) -> Task:
    """The task for symbolic operands. Kernels specialise on the width, so that is pinned."""
    shape = operands["x"].shape if request[0] == QUANTIZE else shape
    return task_for(Request(*request), (*shape[:-1], *map(int, shape[-1:])), operands)


def _run_mutating(
    request: tuple[Any, ...], shape: Shape, operands: Operands, outs: Tensors, names: Sequence[str]
) -> Tensors:
    # Inductor fails on a mutating op that touches e8m0: stored tensors go as bytes, and values as float32.
    convert = Tensor.float if request[0] == QUANTIZE else _as_bytes
    operands = {name: convert(value) if _is_e8m0(value) else value for name, value in operands.items()}
    arguments = (*request, list(shape), *flatten(operands))
    # A mutating op cannot return a list as well, so what the caller did not bring is allocated first.
    fresh = torch.ops.qdsl.empty(*arguments) if len(outs) < len(names) else []
    results = {
        name: require_tensor(name, outs[name]) if name in outs else fresh[i] for i, name in enumerate(names)
    }
    written = [_as_bytes(tensor) if _is_e8m0(tensor) else tensor for tensor in results.values()]
    torch.ops.qdsl.run_into(*arguments, " ".join(names), written)
    return results


def _is_e8m0(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float8_e8m0fnu


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


def flatten(operands: Operands) -> tuple[str, list[Tensor], list[float], int]:
    tensors, numbers = {}, {}
    seed: Any = 0
    for name, value in operands.items():
        if name == SEED and isinstance(value, int | torch.SymInt):
            seed = value if value < 2**63 else value - 2**64
        elif isinstance(value, int | float | Real) and name != SEED:
            numbers[name] = float(value)
        else:
            tensors[name] = require_tensor(name, value).detach()
    return " ".join([*tensors, *numbers]), list(tensors.values()), list(numbers.values()), seed


def unflatten(arguments: Sequence[Any]) -> tuple[Request, Shape, Operands]:
    *request, shape, names, tensors, numbers, seed = arguments
    operands = dict(zip(names.split(), (*tensors, *numbers), strict=True))
    operands.setdefault(SEED, seed)
    return Request(*request), tuple(shape or operands["x"].shape), operands


def _eagerly(planner: plans.Planner, arguments: Sequence[Any], outs: Tensors) -> list[Tensor]:
    request, shape, operands = unflatten(arguments)
    results = plans.run(planner, (request, shape and shape[-1]), (shape, operands, outs))
    if results is None:
        raise QdslError("a kernel needs tensors with memory of their own, and one of these has none")
    return list(results.values())


def _run(*arguments: Any) -> list[Tensor]:
    return _eagerly(plan, arguments, {})


def _run_into(*arguments: Any) -> None:
    _eagerly(plan, arguments[:-2], dict(zip(arguments[-2].split(), arguments[-1], strict=True)))


def _empty(*arguments: Any) -> list[Tensor]:
    return _eagerly(_plan_allocation, arguments, {})


def _fake_run(*arguments: Any, outs: Sequence[Tensor] = ()) -> list[Tensor]:
    request, shape, operands = unflatten(arguments)
    task, device = task_for(request, shape, operands), common_device(operands)
    find_backend(request.backend, device)
    # Checking symbolic sizes would specialise on them. They are checked when the op runs.
    tensors = [value for value in (*operands.values(), *outs) if isinstance(value, Tensor)]
    sizes = [
        *shape,
        arguments[-1],
        *(size for tensor in tensors for size in (*tensor.shape, *tensor.stride())),
    ]
    if all(isinstance(size, int) for size in sizes):
        check(task, operands, dict(zip(task.results, outs, strict=False)))
    views = task.results.values()
    return [
        torch.empty_strided(v.shape, v.strides, dtype=memory.torch_dtype(v), device=device) for v in views
    ]


def _fake_run_into(*arguments: Any) -> None:
    _fake_run(*arguments[:-2], outs=arguments[-1])


_library = torch.library.Library("qdsl", "DEF")


def register(schema: str, real: Any, fake: Any) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qdsl::{name}", fake, lib=_library)


register(f"run({ARGUMENTS}) -> Tensor[]", _run, _fake_run)
register(f"empty({ARGUMENTS}) -> Tensor[]", _empty, _fake_run)
register(f"run_into({ARGUMENTS}, str out_names, Tensor(a!)[] outs) -> ()", _run_into, _fake_run_into)
