"""The scalings that torch's scaled matmul takes, and how it is called for each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qdsl.codegen.targets import Target
from qdsl.dispatch import torch_private
from qdsl.gemm.operands import PER_ROW, PER_TENSOR, Form, two_levels
from qdsl.model.graph import Node
from qdsl.model.numbers import TYPES, Number

Scales = Sequence[Tensor]  # those of `a`, and then those of `w`


def _float_scales(a: Tensor, b: Tensor, scales: Scales, bias: Tensor | None, out: torch.dtype) -> Tensor:
    return torch_private.scaled_mm(a, b, scales[0], scales[1].T, bias, None, out)


def _tiled_scales(a: Tensor, b: Tensor, scales: Scales, bias: Tensor | None, out: torch.dtype) -> Tensor:
    return torch_private.scaled_mm(a, b, scales[0].view(-1), scales[1].view(-1), bias, None, out)


def _swizzled_fp4(a: Tensor, b: Tensor, scales: Scales, bias: Tensor | None, out: torch.dtype) -> Tensor:
    """The product of FP4 with one or two levels of scales. On NVIDIA only torch's newer call takes it."""
    kind, swizzle, levels = functional.ScalingType, functional.SwizzleType, len(scales) // 2
    kinds = [kind.BlockWise1x32] if levels == 1 else [kind.BlockWise1x16, kind.TensorWise]
    swizzles = [swizzle.SWIZZLE_32_4_4, swizzle.NO_SWIZZLE][:levels]
    flat = [scale.view(-1) for scale in scales]
    return functional.scaled_mm(
        a, b, flat[:levels], kinds, flat[levels:], kinds, swizzles, swizzles, bias, out
    )


_STRIPS = Form("f32", "1x128", "tma_aligned")
_SQUARES = Form("f32", "128x128")
_MX_SWIZZLED = Form("e8m0", "1x32", "swizzle_128x4")
_MX_PADDED = Form("e8m0", "1x32", "padded_128x4")
_NVFP4 = Form("e4m3", "1x16", "swizzle_128x4")

_FP8 = tuple(TYPES[name] for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"))
_FP4 = (TYPES["e2m1"],)
_BLACKWELL = "sm_100a", "sm_103a", "sm_120a", "sm_121a"


class Scaling(NamedTuple):
    name: str
    a: Form
    w: Form
    elements: tuple[Number, ...] = _FP8
    targets: tuple[str, ...] = ()  # or else every one that has the elements
    multiples: tuple[int, int, int] = (1, 16, 16)  # of M, which is padded, and of N and K
    call: Callable[..., Tensor] = _float_scales
    outer: bool = False  # each operand has a second scale, for the whole tensor

    def runs_on(self, target: Target) -> bool:
        return not self.targets or target.name in self.targets

    def levels(self, scale: Node) -> tuple[Node, ...]:
        """An operand's scale, as the factors that it takes."""
        return two_levels(scale) if self.outer else (scale,)

    def takes_weights(self, target: Target, element: Number, scale: Node) -> bool:
        return self.runs_on(target) and element in self.elements and self.w.holds(self.levels(scale)[0])


# Cheapest first.
SCALINGS = (
    Scaling("a scale for each tensor", PER_TENSOR, PER_TENSOR),
    Scaling("a scale for each row", PER_ROW, PER_ROW),
    # cuBLAS reads the squares' scales in rows of a multiple of four, and this call cannot pad them.
    Scaling("1x128 by 128x128 blocks", _STRIPS, _SQUARES, _FP8, ("sm_90",), (4, 128, 512)),
    Scaling("1x128 blocks", _STRIPS, _STRIPS, _FP8, ("sm_90",), (4, 16, 128)),
    Scaling("1x32 blocks", _MX_SWIZZLED, _MX_SWIZZLED, _FP8, _BLACKWELL, (1, 16, 32), _tiled_scales),
    Scaling("1x32 blocks", _MX_SWIZZLED, _MX_SWIZZLED, _FP4, _BLACKWELL[:2], (1, 16, 32), _swizzled_fp4),
    Scaling("1x32 blocks", _MX_PADDED, _MX_PADDED, _FP8 + _FP4, ("gfx950",), (32, 32, 128), _tiled_scales),
    Scaling(
        "1x16 blocks under an outer scale", _NVFP4, _NVFP4, _FP4, _BLACKWELL, (1, 16, 32), _swizzled_fp4, True
    ),
)


def mx_layout(target: Target) -> str:
    """The layout in which a target takes e8m0 scales as they are."""
    layouts = (s.a.layout for s in SCALINGS if s.a.type == "e8m0" and s.runs_on(target))
    return next(layouts, "linear")
