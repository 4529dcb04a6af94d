"""Choosing a path for real tensors. A warm call is one lookup, and then the path's own work."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.dispatch.eager import NoMemory, forget_with_plans, is_tensor
from qdsl.errors import QdslError
from qdsl.gemm import decoded, grouped, integers, scaled, skinny
from qdsl.gemm.choices import Operand, Plan, UnsuitedError
from qdsl.gemm.problems import Problem, check_kinds, problem_of
from qdsl.model.calls import VECTOR_BYTES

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
    signature = out_dtype, backend, _traits(a), _traits(w), _traits(bias), _traits(offsets)
    plan = _plans.get(signature)
    if plan is None:
        check_kinds(a, w, bias, offsets)
        plan = _plans[signature] = _choose(problem_of(a, w, bias, offsets, out_dtype, backend))
        forget_with_plans(_plans)
    return plan


def _traits(value: Any) -> object:
    """All that a plan depends on. What is no operand has traits of its own, for the plan to refuse."""
    if value is None:
        return None
    kind: type = type(value)
    if kind is Tensor or is_tensor(kind):
        try:
            return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % VECTOR_BYTES
        except RuntimeError:
            raise QdslError(f"a product takes dense tensors, and one is {value.layout}") from None
    if isinstance(value, Quantized):
        stacking = value.batched, value.grouped_columns, value.counts is None, value.offsets is None
        return value.format._text, value.shape, value.dtype, stacking, *map(_traits, value._tensors.values())
    return kind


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
