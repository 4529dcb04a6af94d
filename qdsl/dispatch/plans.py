"""The plan cache, which every verb shares. A plan serves all the calls of one variant."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from torch.compiler import is_dynamo_compiling

from qdsl.dispatch.launcher import Launcher, launcher
from qdsl.dispatch.torch_private import are_functorch_transforms_active, count_dispatch_modes, is_jit_tracing
from qdsl.dispatch.tracing import Arguments, NoMemory
from qdsl.model.symbols import recording

# It takes the key and the symbolic arguments, and gives the result in terms of them.
Planner = Callable[..., Any]

MAX_KEYS = 4096  # the least recently used goes first
MAX_VARIANTS = 64  # plans under one key, which are tried in turn; here too


@lru_cache(maxsize=MAX_KEYS)
def _plans_of(planner: Planner, key: Hashable) -> list[Launcher]:
    return []


forget_plans = _plans_of.cache_clear


def run(planner: Planner, key: Hashable, arguments: tuple[Any, ...]) -> Any:
    """The call's result, or None if it must go through torch's dispatcher.

    The key holds all that the plan depends on besides its tensors, and what tells most calls apart cheaply.
    """
    if is_dynamo_compiling() or count_dispatch_modes():
        return None
    try:
        plans = _plans_of(planner, key)
    except TypeError:  # a fake tensor's symbolic size, or a mistake that the op will name
        return None
    for launch in plans:
        if (result := launch(arguments)) is not None:
            if launch is not plans[0]:  # the next call is most likely another of its kind
                plans[:] = [launch, *(other for other in plans if other is not launch)]
            return result
    if are_functorch_transforms_active() or is_jit_tracing():
        return None
    try:
        symbolic = Arguments(arguments)
    except NoMemory:
        return None
    with recording() as guards:
        plan = planner(key, *symbolic.twins)
    launch = launcher(symbolic, guards, plan)
    plans[:] = [launch, *plans[: MAX_VARIANTS - 1]]
    return launch(arguments)
