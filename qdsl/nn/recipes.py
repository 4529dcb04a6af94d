"""Which format each tensor of a training step takes."""

from dataclasses import dataclass, field
from itertools import combinations

import torch

from qdsl.api import formats
from qdsl.api.formats import Format
from qdsl.codegen.targets import TARGETS, Target, find_target
from qdsl.dispatch import backends
from qdsl.errors import QdslError
from qdsl.gemm.scalings import mx_layout
from qdsl.model import graph
from qdsl.model.numbers import BF16, Mode
from qdsl.transforms.rotations import require_cancelling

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


@dataclass(frozen=True)
class Recipe:
    """Each tensor is quantized along both of its axes, as it enters two of a layer's three products."""

    activations: Format
    weights: Format
    gradients: Format
    stochastic: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        roles = {"activations": self.activations, "weights": self.weights, "gradients": self.gradients}
        recipes = [formats.require_format(role, f).definition.recipe(BF16) for role, f in roles.items()]
        for a, w in combinations(recipes, 2):
            require_cancelling(a, w)
        nodes = graph.walk(field.codes for recipe in recipes for field in recipe.fields)
        stochastic = any(isinstance(node, graph.Encode) and node.mode is Mode.STOCHASTIC for node in nodes)
        object.__setattr__(self, "stochastic", stochastic)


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


def _current_target() -> Target:
    if not torch.cuda.is_available():
        return next(target for target in TARGETS.values() if target.run_on_hardware)
    return backends.gpu_of(torch.device("cuda", torch.cuda.current_device())).target
