"""Choosing a path for real tensors. A warm call is one lookup, and then the path's own work."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qdsl.api.eager import MAX_PLANS, NoMemory, _is_tensor
from qdsl.api.quantized import Quantized
from qdsl.errors import QdslError
from qdsl.model.calls import VECTOR_BYTES
from qdsl.products import decoded, grouped, integers, scaled, skinny
from qdsl.products.choices import Operand, Plan, UnsuitedError
from qdsl.products.problems import Problem, check_kinds, problem_of

# In order of preference. The last takes everything.
_PATHS = {"scaled": scaled.plan, "int8": integers.plan, "skinny": skinny.plan, "decoded": decoded.plan}
_GROUPED_PATHS = {"skinny": skinny.plan, "grouped": grouped.plan, "tiles": grouped.plan_tiles}

_plans: dict[tuple[Any, ...], Plan] = {}


def plan_for(
    a: Operand,
    w: Operand,
    bias: Tensor | None,
    offsets: Tensor | None,
    out_dtype: torch.dtype | None,
    backend: str | None,
) -> Plan:
    key: list[Any] = [out_dtype, backend]
    values: tuple[Any, ...] = a, w, bias, offsets
    for value in values:
        if value is None:
            key.append(None)
        elif type(value) is Quantized:
            key += value.format._text, value.shape, value.dtype, value.batched, value.grouped_columns
            key += value.counts is None, value.offsets is None
            for tensor in value._tensors.values():
                if type(tensor) is Tensor or _is_tensor(type(tensor)):
                    key += _traits(tensor)
        elif type(value) is Tensor or _is_tensor(type(value)):
            key += _traits(value)
        else:
            check_kinds(a, w, bias, offsets)
    signature = tuple(key)
    plan = _plans.get(signature)
    if plan is None:
        check_kinds(a, w, bias, offsets)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        plan = _plans[signature] = _choose(problem_of(a, w, bias, offsets, out_dtype, backend))
    return plan


def _traits(tensor: Tensor) -> tuple[Any, ...]:
    try:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % VECTOR_BYTES
    except RuntimeError:
        raise QdslError(f"a product takes dense tensors, and one is {tensor.layout}") from None


def _choose(problem: Problem) -> Plan:
    if problem.device.type == "meta":
        raise NoMemory
    *preferred, (_, last) = (_PATHS if problem.offsets is None else _GROUPED_PATHS).items()
    reasons = []
    for name, path in preferred:
        try:
            plan = path(problem)
            break
        except UnsuitedError as error:
            reasons.append((name, str(error)))
    else:
        plan = last(problem)
    return Plan(replace(plan.choice, passed_over=tuple(reasons)), plan.run)
