"""Calls that were made before, made again for the price of a few comparisons.

A replay knows nothing of what a method means. It is written from one call that came down to a single launch
on the caller's own tensors, and it returns None for any arguments that are not like that call's.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from qdsl.api.transcripts import UnrepeatableError, transcribe
from qdsl.dispatch import eager
from qdsl.dispatch.plans import Launch

Result = TypeVar("Result")

# A method's replays, by something that is cheap to ask of its arguments and tells most calls apart.
Table = dict[Hashable, tuple[Callable[..., Any], ...]]

MAX_ALIKE = 16  # replays under one key, which are tried in turn

# For each launch, by identity: the calls in a row that left no replay.
_failures: dict[int, int] = {}


def record(table: Table, key: Hashable, function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls the function, and adds a replay of the call to the table if there can be one. Not for tracing."""
    if len(table.get(key, ())) >= MAX_ALIKE:
        return function(*arguments)
    launches: list[eager.Launched] = []
    token = eager.watcher.set(launches)
    try:
        result = function(*arguments)
    finally:
        eager.watcher.reset(token)
    if len(launches) == 1 and _is_worth_a_try(launches[0].launch):
        with suppress(UnrepeatableError):
            table[key] = (transcribe(arguments, launches[0], result), *table.get(key, ()))
            eager.forget_with_plans(table)
            _failures[id(launches[0].launch)] = 0
    return result


def _is_worth_a_try(launch: Launch) -> bool:
    """Failing costs more than the call, but another call may share its launch: so try ever more rarely."""
    if id(launch) not in _failures:
        eager.forget_with_plans(_failures)
    count = _failures[id(launch)] = _failures.get(id(launch), 0) + 1
    return count.bit_count() == 1
