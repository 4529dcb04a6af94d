"""Autotuning: tries the planner's other choices, one kind at a time, and keeps the fastest."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qdsl.codegen import Tuning, generate
from qdsl.errors import QdslError
from qdsl.runtime.compile.compilers import compile_source
from qdsl.runtime.compile.tunings import Site, keep
from qdsl.timing.clocks import device_us
from qdsl.timing.workloads import Workload

CHOICES: dict[str, tuple[Any, ...]] = {
    "elements": (8, 16, 32, 64),
    "run": (8, 16, 32),
    "threads": (64, 128, 256, 512),
    "tile_rows": (1, 4, 16, 32, 64, 128),
    "registers": (48, 64, 80),
    "staged": (False, True),
}

# A gain below this is noise.
_MARGIN = 0.99


def tune(work: Workload) -> Tuning:
    """Autotunes a call, and keeps the fastest tuning in the cache for all calls of its variant."""
    best = Tuning()
    site = work.plan(best)
    expected, fastest = work.results(), device_us(work.call, work.inputs)
    tried = {generate(*site).source.text}
    for name, values in CHOICES.items():
        for tuning in _built(site, [replace(best, **{name: value}) for value in values], tried):
            work.plan(tuning)
            if not all(map(_same_bytes, work.results(), expected)):
                raise QdslError(f"{site.job.name} gives other bytes with {tuning}, which is a bug in qdsl")
            if (time := device_us(work.call, work.inputs)) < _MARGIN * fastest:
                best, fastest = tuning, time
    keep(site, best)
    work.plan()
    return best


def _built(site: Site, tunings: list[Tuning], tried: set[str]) -> list[Tuning]:
    """The tunings that lead to new tiled kernels, which are compiled side by side."""
    programs = {tuning: generate(*site, tuning) for tuning in tunings}
    new = {
        p.source.text: t for t, p in programs.items() if p.source.text not in tried and not p.general_because
    }
    tried.update(new)
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_source, (programs[tuning].source for tuning in new.values())))
    return list(new.values())


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[a.element_size()]
    return torch.equal(a.view(integer), b.view(integer))
