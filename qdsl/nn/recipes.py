"""Which format each tensor of a training step takes."""

from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from types import EllipsisType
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
_NVFP4 = "te_nvfp4(block = %s, mode = %s, scale_layout = {layout})"

# The specs for activations, weights and gradients.
_RECIPES = {
    "e4m3": [_TENSOR % "e4m3"] * 3,
    "e5m2": [_TENSOR % "e5m2"] * 3,
    "hybrid": [_TENSOR % element for element in ("e4m3", "e4m3", "e5m2")],
    "mxfp8": [_MX % ("{e4m3}", "even")] * 3,
    "mxfp4": [_MX % ("e2m1", mode) for mode in ("even", "even", "stochastic")],
    "nvfp4": [_NVFP4 % each for each in (("1x16", "even"), ("16x16", "even"), ("1x16", "stochastic"))],
}
# The stage that both operands of the weight's gradient take first.
_WGRAD_STAGES = {"nvfp4": "signed_hadamard"}
_NOTHING = "format nothing { zero: u8 per tensor = 0  decode = zero }"

_TENSORS = "activations", "weights", "gradients"
INPUT, WEIGHT, GRADIENT = range(3)
# The two tensors that each GEMM multiplies.
_GEMMS = {"fprop": (INPUT, WEIGHT), "dgrad": (GRADIENT, WEIGHT), "wgrad": (GRADIENT, INPUT)}

# The formats of a GEMM's operands. None leaves one unquantized.
Pair = tuple[Format | None, Format | None]


class Operand(NamedTuple):
    """How one tensor enters its two GEMMs."""

    # Stages that change its values, as a norm does. They cannot run on its transpose, so they run first.
    stages: Format | None
    rowwise: Format | None
    colwise: Format | None  # of its transpose
    # That format's stages and the rest, if the stages rotate. A kernel cannot rotate within groups of rows.
    grouped: Pair | None


@dataclass(frozen=True)
class Recipe:
    """The formats of a training step. Each tensor enters two of three GEMMs, and is quantized both ways.

    A GEMM may have a pair of formats of its own instead, or None: `fprop` for the input and the weight,
    `dgrad` for the gradient and the weight, and `wgrad` for the gradient and the input. A recipe that says
    nothing of the backward pass is quantization-aware training: that pass sees what the forward one saw.
    """

    activations: Format | None = None
    weights: Format | None = None
    gradients: Format | None = None
    fprop: Pair | EllipsisType | None = field(default=..., kw_only=True)
    dgrad: Pair | EllipsisType | None = field(default=..., kw_only=True)
    wgrad: Pair | EllipsisType | None = field(default=..., kw_only=True)
    # As torch.compile reads them: the three tensors, and the most elements that each GEMM's rotation mixes.
    operands: tuple[Operand, ...] = field(init=False, repr=False, compare=False)
    orders: tuple[int, ...] = field(init=False, repr=False, compare=False)
    # The row half of a dual quantization of which only the column half is wanted.
    no_rows: Format = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        chosen = [_optional(role, getattr(self, role)) for role in _TENSORS]
        own = {name: _pair(name, pair) for name in _GEMMS if (pair := getattr(self, name)) is not ...}
        pairs: dict[str, Pair]
        if chosen[GRADIENT] is None and own.keys() <= {"fprop"}:
            stages, pairs = [*own.get("fprop", chosen[:2]), None], dict.fromkeys(_GEMMS, (None, None))
            rotations.require_cancelling(_graph(stages[INPUT]), _graph(stages[WEIGHT]))
        else:
            stages, pairs = _divide(chosen, own)
        (x, w), (g, w_t), (g_t, x_t) = pairs.values()
        orders = (max(rotations.order(_graph(each)) for each in pair) for pair in pairs.values())
        colwise = x_t, w_t, g_t
        vars(self).update(own, orders=tuple(orders), no_rows=formats.parse(_NOTHING))
        vars(self)["operands"] = tuple(
            map(Operand, stages, (x, w, g), colwise, map(_rotation_apart, colwise))
        )

    def __repr__(self) -> str:
        given = [f"{role}={getattr(self, role)}" for role in _TENSORS if getattr(self, role)]
        given += [f"{name}={getattr(self, name)}" for name in _GEMMS if getattr(self, name) is not ...]
        return f"Recipe({', '.join(given)})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of release 0.1.0 has only the three tensors' formats."""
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
    specs = [spec.format(**words) for spec in _RECIPES[name.lower()]]
    standard = Recipe(*map(formats.load, specs))
    if stage := _WGRAD_STAGES.get(name.lower()):
        gradients, activations = (formats.load(f"{stage} | {specs[role]}") for role in _GEMMS["wgrad"])
        return replace(standard, wgrad=(gradients, activations))
    return standard


def _optional(role: str, format: object) -> Format | None:
    return None if format is None else formats.require_format(role, format)


def _pair(name: str, pair: object) -> Pair:
    if pair is None:
        return None, None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise QdslError(f"{name} must be a pair of formats or None, and not {pair!r}")
    return _optional(f"each operand of {name}", pair[0]), _optional(f"each operand of {name}", pair[1])


def _graph(format: Format | None) -> model.Recipe | None:
    return format.definition.recipe(BF16) if format else None


def _divide(chosen: list[Format | None], own: dict[str, Pair]) -> tuple[list[Format | None], dict[str, Pair]]:
    """Each tensor's stages and each GEMM's formats. As few stages go first as leave the GEMMs exact."""
    for name, (a, w) in _GEMMS.items():
        first, second = own.get(name, (chosen[a], chosen[w]))
        rotations.require_cancelling(_graph(first), _graph(second))
    for counts in zip(*map(_stage_counts, chosen), strict=True):
        if len(found := list(filter(None, map(_divided, chosen, counts)))) < len(chosen):
            continue
        stages, rest = map(list, zip(*found, strict=True))
        pairs = {name: own.get(name, (rest[a], rest[w])) for name, (a, w) in _GEMMS.items()}
        rotated = [rotations.is_rotated(_graph(each)) for each in stages]
        exact = all(rotations.are_exact(*map(_graph, pair)) for pair in pairs.values())
        if exact and rotated[INPUT] == rotated[WEIGHT]:
            # A rotation that the other operands have lost must not reach the gradients either.
            return [*stages[:2], None if rotated[GRADIENT] else stages[GRADIENT]], pairs
    names = dict.fromkeys(each.name for each in chain(chosen, *own.values()) if each)
    raise QdslError(
        f"cannot train with {', '.join(names)}: one changes its values other than by a rotation, which its "
        "transpose cannot follow; move that from the format into a stage of a tensor's format"
    )


def _stage_counts(format: Format | None) -> tuple[int, int, int]:
    """How many stages there are up to the last that is not linear, before the first rotation, and in all."""
    stages = links(_graph(format))[:-1]
    leading = list(takewhile(lambda link: not link.rotates, stages))
    changing = [count for count, link in enumerate(leading, 1) if not link.is_linear]
    return max(changing, default=0), len(leading), len(stages)


def _divided(format: Format | None, stages: int) -> Pair | None:
    """The first stages as a format, and the rest."""
    if not (format and stages):
        return None, format
    texts = format.definition.divided(stages)
    return (formats.restore(texts[0]), formats.restore(texts[1])) if texts else None


def _rotation_apart(format: Format | None) -> Pair | None:
    _, before_rotation, stages = _stage_counts(format)
    return _divided(format, stages) if before_rotation < stages else None


def _current_target() -> Target:
    if not torch.cuda.is_available():
        return next(target for target in TARGETS.values() if target.run_on_hardware)
    return backends.gpu_of(torch.device("cuda", torch.cuda.current_device())).target
