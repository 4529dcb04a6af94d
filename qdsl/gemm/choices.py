"""What a path offers for a product: a way to compute it, and a bound on its error."""

from collections.abc import Callable
from dataclasses import dataclass
from math import expm1, log1p
from typing import Any, NamedTuple

import torch

from qdsl.model.symbols import value_of

# Matrix instructions truncate twice where IEEE rounds once: in aligning a term, and in storing the sum.
STEP_ERROR = 2.0**-22

# For the scales of both operands, their zero point and the bias.
OTHER_STEPS = 16


@dataclass(frozen=True)
class Choice:
    """How a product is computed, and why.

    With A and W the operands dequantized to `decoded_to`, the result before its one rounding is within
    `error` * (|A| @ |W|.T + |bias|) of the exact A @ W.T + bias, unless float32 overflows or underflows.
    """

    path: str
    how: str
    decoded_to: torch.dtype
    error: float
    passed_over: tuple[tuple[str, str], ...] = ()  # each path that is preferred, and why it does not suit

    def __str__(self) -> str:
        reasons = (f"  not {path}: {reason}" for path, reason in self.passed_over)
        return "\n".join((f"{self.path}: {self.how}", *reasons))


class Path(NamedTuple):
    choice: Choice
    plan: Callable[[], Any]  # gives the symbolic result. It is apart, so that explaining compiles nothing


class UnsuitedError(Exception):
    """A path does not take these operands."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsuitedError(otherwise)


def narrow_error(is_subnormal: bool = False) -> float:
    """The bound for FP8 instructions, which on Hopper keep 13 bits after the point of their largest term.

    Every 128 products, or four instructions, their sum moves to a float32 one. A subnormal counts as up to
    eight times its size, so each of the 32 terms beside one may lose that much more.
    """
    return expm1((128 + 4 + 8 * 32 * is_subnormal) * log1p(2.0**-13))


def float32_error(terms: int) -> float:
    """The bound for a float32 sum of products in any order: no term passes through more steps than that."""
    return expm1((value_of(terms) + OTHER_STEPS) * log1p(STEP_ERROR))
