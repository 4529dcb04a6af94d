"""Which format each tensor of a training step takes."""

from dataclasses import dataclass, field
from itertools import combinations, takewhile
from typing import Any, NamedTuple

import torch

from qdsl.api import formats
from qdsl.api.formats import Format
from qdsl.codegen.targets import TARGETS, Target, find_target
from qdsl.dispatch import backends
from qdsl.errors import QdslError
from qdsl.gemm.scalings import mx_layout
from qdsl.model import recipe as model
from qdsl.model.numbers import BF16
from qdsl.transforms import rotations
from qdsl.transforms.links import links

_TENSOR = "fp8_per_tensor(element = {%s})"
# The standard's rule clips the largest values of a block, which biases training. This one never clips.
_MX = "mx(element = %s, rule = rceil_scale, scale_layout = {layout}, mode = %s)"

# The spec for activations and weights, and the one for gradients.
_RECIPES = {
    "e4m3": (_TENSOR % "e4m3", _TENSOR % "e4m3"),
    "e5m2": (_TENSOR % "e5m2", _TENSOR % "e5m2"),
    "hybrid": (_TENSOR % "e4m3", _TENSOR % "e5m2"),
    "mxfp8": (_MX % ("{e4m3}", "even"), _MX % ("{e4m3}", "even")),
    "mxfp4": (_MX % ("e2m1", "even"), _MX % ("e2m1", "stochastic")),
}


class Operand(NamedTuple):
    """How one tensor enters the GEMMs."""

    # Stages that change its values, as a norm does. They cannot run on its transpose, so they run first.
    stages: Format | None
    format: Format


@dataclass(frozen=True)
class Recipe:
    """The formats of a training step. Each tensor enters two of three GEMMs, and is quantized both ways."""

    activations: Format
    weights: Format
    gradients: Format
    # As torch.compile reads them: the three in that order, and the most elements that a rotation mixes.
    operands: tuple[Operand, ...] = field(init=False, repr=False, compare=False)
    order: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        roles = {"activations": self.activations, "weights": self.weights, "gradients": self.gradients}
        chosen = [formats.require_format(role, format) for role, format in roles.items()]
        for a, w in combinations(map(_graph, chosen), 2):
            rotations.require_cancelling(a, w)
        operands = _operands(chosen)
        object.__setattr__(self, "operands", operands)
        object.__setattr__(self, "order", max(rotations.order(_graph(each.format)) for each in operands))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of release 0.1.0 has only the formats."""
        vars(self).update(state)
        self.__post_init__()


def recipe(name: str, target: str | None = None) -> Recipe:
    """A standard recipe, with the FP8 flavour and the layout of scales that a target's matmul takes.

    The target is that of the current GPU by default.
    """
    if not isinstance(name, str) or name.lower() not in _RECIPES:
        raise QdslError(f"unknown recipe {name!r}; the recipes are {', '.join(_RECIPES)}")
    found = _current_target() if target is None else find_target(target)
    e4m3 = formats.fp8_type(found.name)
    words = {"e4m3": e4m3, "e5m2": e4m3.replace("e4m3", "e5m2"), "layout": mx_layout(found)}
    forward, backward = (formats.load(spec.format(**words)) for spec in _RECIPES[name.lower()])
    return Recipe(forward, forward, backward)


def _graph(format: Format) -> model.Recipe:
    return format.definition.recipe(BF16)


def _operands(chosen: list[Format]) -> tuple[Operand, ...]:
    """The formats with as few stages taken off as leave GEMMs that are right but for rounding."""
    for counts in zip(*map(_stage_counts, chosen), strict=True):
        found = [_divided(format, count) for format, count in zip(chosen, counts, strict=True)]
        operands = [operand for operand in found if operand]
        pairs = combinations((_graph(operand.format) for operand in operands), 2)
        if len(operands) == len(chosen) and all(rotations.are_exact(a, w) for a, w in pairs):
            # A rotation that the other operands have lost must not reach the gradients either.
            last = operands[-1]
            rotated = last.stages and rotations.is_rotated(_graph(last.stages))
            return *operands[:-1], last._replace(stages=None) if rotated else last
    raise QdslError(
        f"cannot train with {', '.join(format.name for format in chosen)}: one changes its values other "
        "than by a rotation, which its transpose cannot follow; move that from the format into a stage"
    )


def _stage_counts(format: Format) -> tuple[int, int, int]:
    """How many stages there are up to the last that is not linear, before the first rotation, and in all."""
    stages = links(_graph(format))[:-1]
    leading = list(takewhile(lambda link: not link.rotates, stages))
    changing = [count for count, link in enumerate(leading, 1) if not link.is_linear]
    return max(changing, default=0), len(leading), len(stages)


def _divided(format: Format, stages: int) -> Operand | None:
    if not stages:
        return Operand(None, format)
    texts = format.definition.divided(stages)
    return Operand(*map(formats.restore, texts)) if texts else None


def _current_target() -> Target:
    if not torch.cuda.is_available():
        return next(target for target in TARGETS.values() if target.run_on_hardware)
    return backends.gpu_of(torch.device("cuda", torch.cuda.current_device())).target
