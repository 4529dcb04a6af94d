"""Running a request on real tensors: a lookup of its plan, the allocations and the launch."""

from contextvars import ContextVar
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from qdsl.dispatch import memory, plans
from qdsl.dispatch.backends import float_bits
from qdsl.dispatch.binding import common_device
from qdsl.dispatch.plans import Detour, Launch, Plan
from qdsl.dispatch.requests import Request
from qdsl.dispatch.shapes import Shape, View
from qdsl.dispatch.tasks import Operands, spoken
from qdsl.errors import QdslError
from qdsl.model.calls import SEED, VECTOR_BYTES

Tensors = dict[str, Tensor]

MAX_PLANS = 8192


class Launched(NamedTuple):
    launch: Launch
    padded: dict[str, View]
    values: Operands  # the operands, and then the caller's outputs
    results: Tensors


# While it is set, each launch is added to it.
watcher: ContextVar[list[Launched] | None] = ContextVar("watcher", default=None)

_plans: dict[tuple[Any, ...], Plan] = {}
_dependents: list[dict[Any, Any]] = []


class NoMemory(Exception):
    """A tensor has no memory of its own to launch on: it is fake, on the meta device or a wrapper."""


def run(request: tuple[Any, ...], shape: Shape, operands: Operands, outs: Tensors) -> Tensors:
    """Every result by name. Those in `outs` are written in place."""
    key: list[Any] = [request, shape, len(outs)]
    words = []
    values = operands | outs
    for name, value in values.items():
        kind: type = type(value)
        if kind is Tensor or is_tensor(kind):
            try:
                address = value.data_ptr()
            except RuntimeError:
                raise QdslError(f"{spoken(name)} must be a dense tensor, and is {value.layout}") from None
            skew = address % VECTOR_BYTES
            key += name, value.shape, value.stride(), value.dtype, value.device, value.is_neg(), skew
            words.append(address)
        else:
            key += name, kind
            words.append(number_bits(name, value))
    signature = tuple(key)
    plan = _plans.get(signature) or _new_plan(signature, request, shape, operands, outs)
    launch = plan.launch
    if launch is None or (plan.padded and not _have_room(plan.padded, values)):
        return _take_detour(plan.detour, request, shape, operands, outs)
    for out, other, out_bytes, other_bytes, may_coincide in launch.hazards:
        distance = words[other] - words[out]
        if -other_bytes < distance < out_bytes and (distance or not may_coincide):
            return run(request, shape, _separated(out, other, operands, outs), outs)
    words += launch.constants
    results = outs.copy()
    for name, allocate in launch.fresh:
        tensor = results[name] = allocate()
        words.append(tensor.data_ptr())
    launch.run(*words)
    if (launches := watcher.get()) is not None:
        launches.append(Launched(launch, plan.padded, values, results))
    return {name: results[name] for name in plan.names} if outs and launch.fresh else results


@lru_cache(maxsize=64)
def is_tensor(kind: type) -> bool:
    """Raises NoMemory for a subclass that only wraps or imitates one."""
    if not issubclass(kind, Tensor):
        return False
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise NoMemory
    return True


def number_bits(name: str, value: Any) -> int:
    """A number as a launch takes it. Anything else is for the plan to refuse."""
    if name == SEED:
        return int(value) % 2**64 if type(value) is int or isinstance(value, Integral) else 0
    return float_bits(float(value)) if type(value) is float or isinstance(value, Real) else 0


def forget_plans() -> None:
    _plans.clear()
    for table in _dependents:
        table.clear()
    _dependents.clear()


def forget_with_plans(table: dict[Any, Any]) -> None:
    """To be called for each entry that holds part of a plan, so that those are bounded too."""
    _dependents.append(table)
    if len(_dependents) > MAX_PLANS:
        forget_plans()


def _new_plan(
    signature: tuple[Any, ...], request: tuple[Any, ...], shape: Shape, operands: Operands, outs: Tensors
) -> Plan:
    if common_device(operands | outs).type == "meta":
        raise NoMemory
    if len(_plans) >= MAX_PLANS:
        forget_plans()
    plan = _plans[signature] = plans.plan(Request(*request), shape, operands, outs)
    return plan


def _have_room(views: dict[str, View], tensors: Tensors) -> bool:
    return all(memory.has_room(tensors[name], view) for name, view in views.items())


def _separated(first: int, second: int, operands: Operands, outs: Tensors) -> Operands:
    """The operands, with a copy of the one that an output overlaps."""
    names = [*operands, *outs]
    out, other = names[first], names[second]
    if other in outs:
        raise QdslError(f"{spoken(other)} and {spoken(out)} in out= overlap")
    return operands | {other: operands[other].clone()}


def _take_detour(
    detour: Detour, request: tuple[Any, ...], shape: Shape, operands: Operands, outs: Tensors
) -> Tensors:
    converted = {name: convert(operands[name]) for name, convert in detour.conversions.items()}
    direct = {name: out for name, out in outs.items() if name not in detour.staged}
    results = run(request, shape, operands | converted, direct)
    for name, view in detour.staged.items():
        out = outs[name] if name in outs else memory.allocator(view, common_device(operands))()
        results[name] = memory.overwrite(name, out, results[name], view)
    return results
