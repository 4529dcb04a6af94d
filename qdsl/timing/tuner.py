"""Autotuning: tries the planner's other choices, one kind at a time, and keeps the fastest."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qdsl.codegen import Tuning, generate
from qdsl.codegen.heuristics import WARPGROUP_TOKENS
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
GEMM_CHOICES: dict[str, tuple[Any, ...]] = {
    "tile_rows": (128, 256),
    "tokens": WARPGROUP_TOKENS[1],
    "splits": (1, 2, 3, 4, 6, 8),
}

# A gain below this is noise.
_MARGIN = 0.99


def tune(work: Workload) -> Tuning:
    """Autotunes a call, and keeps the fastest tuning in the cache for all calls of its variant."""
    best = Tuning()
    site = work.plan(best)
    expected, fastest = work.results(), device_us(work.call, work.inputs)
    tried, agree = {_identity(site, best)}, _close if site.job.product else _same_bytes
    for name, values in (GEMM_CHOICES if site.job.product else CHOICES).items():
        for tuning in _built(site, [replace(best, **{name: value}) for value in values], tried):
            work.plan(tuning)
            if not all(map(agree, work.results(), expected)):
                raise QdslError(f"{site.job.name} gives other results with {tuning}, which is a bug in qdsl")
            if (time := device_us(work.call, work.inputs)) < _MARGIN * fastest:
                best, fastest = tuning, time
    keep(site, best)
    work.plan()
    return best


def _built(site: Site, tunings: list[Tuning], tried: set[object]) -> list[Tuning]:
    """The tunings that lead to new tiled kernels, which are compiled side by side."""
    programs = {tuning: generate(*site, tuning) for tuning in tunings}
    found = {_identity(site, tuning): tuning for tuning in tunings if not programs[tuning].general_because}
    new = {identity: tuning for identity, tuning in found.items() if identity not in tried}
    tried.update(new)
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_source, (programs[tuning].source for tuning in new.values())))
    return list(new.values())


def _identity(site: Site, tuning: Tuning) -> object:
    program = generate(*site, tuning)
    return program.source.text, *program.launches(site.call)


def _close(a: Tensor, b: Tensor) -> bool:
    """Whether two products differ by no more than the order of their sums explains."""
    a, b = a.float().nan_to_num(0, 0, 0), b.float().nan_to_num(0, 0, 0)
    return bool((a - b).abs().max() <= b.abs().max() / 64)


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[a.element_size()]
    return torch.equal(a.view(integer), b.view(integer))
