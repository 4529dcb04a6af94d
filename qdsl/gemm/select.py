"""The choice of a path: the first that suits the operands."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from qdsl.gemm import dequantized, generated, int8, scaled_mm
from qdsl.gemm.choices import Choice, Path, UnsuitedError, require
from qdsl.gemm.problem import Problem


def _of_torch(offer: Callable[[Problem], Path], problem: Problem) -> Path:
    """A path through one of torch's 8-bit kernels."""
    require(problem.gpu, "it needs a GPU")
    require(not problem.is_invariant, "it is not batch-invariant")
    require(not generated.beats_torch(problem), "the generated kernel is faster")
    return offer(problem)


# In order of preference. The last takes everything.
_PATHS: dict[str, Callable[[Problem], Path]] = {
    "scaled": partial(_of_torch, scaled_mm.path),
    "int8": partial(_of_torch, int8.path),
    "fused": generated.path,
    "decoded": dequantized.dense,
}
_GROUPED_PATHS = {"fused": generated.path, "grouped": dequantized.grouped, "tiles": dequantized.in_tiles}


def plan(problem: Problem) -> Any:
    return _select(problem).plan()


def explain(problem: Problem) -> Choice:
    hash(problem.sizes)  # which pins them, since a choice quotes them
    return _select(problem).choice


def _select(problem: Problem) -> Path:
    *preferred, (_, last) = (_PATHS if problem.offsets is None else _GROUPED_PATHS).items()
    reasons = []
    for name, offer in preferred:
        try:
            path = offer(problem)
            break
        except UnsuitedError as error:
            reasons.append((name, str(error)))
    else:
        path = last(problem)
    return path._replace(choice=replace(path.choice, passed_over=tuple(reasons)))
