"""The choice of a path: the first that suits the operands."""

from dataclasses import replace
from typing import Any

from qdsl.gemm import dequantized, generated, int8, scaled_mm
from qdsl.gemm.choices import Choice, Path, UnsuitedError
from qdsl.gemm.problem import Problem

# In order of preference. The last takes everything.
_PATHS = {"scaled": scaled_mm.path, "int8": int8.path, "skinny": generated.path, "decoded": dequantized.dense}
_GROUPED_PATHS = {"skinny": generated.path, "grouped": dequantized.grouped, "tiles": dequantized.in_tiles}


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
