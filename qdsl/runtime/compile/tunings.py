"""The planner's choices that `qdsl bench --tune` found best, kept in the cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from qdsl.codegen import Tuning, generate
from qdsl.codegen.program import Program
from qdsl.codegen.targets import Target
from qdsl.codegen.variant import classify
from qdsl.model.calls import Call
from qdsl.model.jobs import Job
from qdsl.runtime.compile.builds import digest
from qdsl.runtime.compile.cache import cache_dir, publish


class Site(NamedTuple):
    """A call that is tuned. Its tuning serves its variant, or a GEMM's kernel on weights of that shape."""

    job: Job
    call: Call
    target: Target


_trial: ContextVar[tuple[Tuning | None, list[Site]] | None] = ContextVar("trial", default=None)


def tuning_for(job: Job, call: Call, target: Target) -> Tuning:
    site = Site(job, call, target)
    if trial := _trial.get():
        forced, seen = trial
        seen.append(site)
        if forced:
            return forced
    try:
        return Tuning(**json.loads(_file(site).read_bytes()))
    except (OSError, ValueError, TypeError):  # never tuned, or damaged: the bytes are the same without
        return Tuning()


def tuned_program(job: Job, call: Call, target: Target) -> Program:
    """The kernels that this call gets on a GPU."""
    return generate(job, call, target, tuning_for(job, call, target))


def keep(site: Site, tuning: Tuning) -> None:
    publish(_file(site), json.dumps(asdict(tuning)).encode())


@contextmanager
def trying(tuning: Tuning | None) -> Iterator[list[Site]]:
    """Lists the sites that are planned meanwhile, and gives them `tuning` if there is one."""
    seen: list[Site] = []
    token = _trial.set((tuning, seen))
    try:
        yield seen
    finally:
        _trial.reset(token)


def _file(site: Site) -> Path:
    """A tuning's file, named by the untuned source, which identifies the format and the generator."""
    weights = [repr((site.call.rows, site.call.cols))] if site.job.product else []
    key = digest(generate(*site).source.text, repr(classify(site.job, site.call)), *weights)
    return cache_dir() / "tunings" / f"{key}.json"
