"""The scalings that torch's scaled matmul takes, and how it is called for each."""

from math import expm1, log1p
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qdsl.api.quantized import Quantized
from qdsl.codegen.targets import Target
from qdsl.dispatch.backends import Backend
from qdsl.gemm.choices import Run
from qdsl.gemm.factors import Factors, factors_of, two_levels
from qdsl.gemm.launches import aligned
from qdsl.gemm.readers import Form, Reader, codes_reader, values_reader
from qdsl.model.graph import Node
from qdsl.model.numbers import TYPES, Number

# Hopper's FP8 instructions keep 13 bits after the point. Every 128 products, or four instructions, the
# kernel moves their sum to a float32 one.
NARROW_ERROR = expm1((128 + 4) * log1p(2.0**-13))

PER_TENSOR, PER_ROW = Form("f32", "tensor"), Form("f32", "row")

_STRIPS = Form("f32", "1x128", "tma_aligned")
_SQUARES = Form("f32", "128x128")
_MX_SWIZZLED = Form("e8m0", "1x32", "swizzle_128x4")
_MX_PADDED = Form("e8m0", "1x32", "padded_128x4")
_NVFP4 = Form("e4m3", "1x16", "swizzle_128x4")

_FP8 = tuple(TYPES[name] for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"))
_FP4 = (TYPES["e2m1"],)
_BLACKWELL = "sm_100a", "sm_120a"


class Scheme(NamedTuple):
    name: str
    a: Form
    w: Form
    elements: tuple[Number, ...] = _FP8
    targets: tuple[str, ...] = ()  # or else every one that has the elements
    multiples: tuple[int, int, int] = (1, 16, 16)  # of M, which is padded, and of N and K
    outer: bool = False  # each operand has a second scale, for the whole tensor

    def runs_on(self, target: Target) -> bool:
        return not self.targets or target.name in self.targets


# Cheapest first.
SCHEMES = (
    Scheme("a scale for each tensor", PER_TENSOR, PER_TENSOR),
    Scheme("a scale for each row", PER_ROW, PER_ROW),
    # cuBLAS reads the squares' scales in rows of a multiple of four, and this call cannot pad them.
    Scheme("1x128 by 128x128 blocks", _STRIPS, _SQUARES, _FP8, ("sm_90",), (4, 128, 512)),
    Scheme("1x128 blocks", _STRIPS, _STRIPS, _FP8, ("sm_90",), (4, 16, 128)),
    Scheme("1x32 blocks", _MX_SWIZZLED, _MX_SWIZZLED, _FP8 + _FP4, _BLACKWELL, (1, 16, 32)),
    Scheme("1x32 blocks", _MX_PADDED, _MX_PADDED, _FP8 + _FP4, ("gfx950",), (32, 32, 128)),
    Scheme("1x16 blocks under an outer scale", _NVFP4, _NVFP4, _FP4, _BLACKWELL, (1, 16, 32), outer=True),
)


def scales_of(scheme: Scheme, factors: Factors) -> tuple[Node, ...]:
    return two_levels(factors.scale) if scheme.outer else (factors.scale,)


def _readers(scheme: Scheme, q: Quantized, form: Form, backend: Backend) -> list[Reader]:
    _, factors = factors_of("", q)
    scales = zip(scales_of(scheme, factors), (form, PER_TENSOR), strict=False)
    return [codes_reader(q, factors), *(values_reader(q, values, own, backend) for values, own in scales)]


def bind_scheme(scheme: Scheme, a: Quantized, w: Quantized, out_dtype: torch.dtype, backend: Backend) -> Run:
    a_codes, *a_scales = _readers(scheme, a, scheme.a, backend)
    w_codes, *w_scales = _readers(scheme, w, scheme.w, backend)
    rows, shape = a.shape[:-1].numel(), (*a.shape[:-1], w.shape[0])
    padding, folded = -rows % scheme.multiples[0], len(shape) != 2
    call = _two_levels if scheme.outer else _float_scales if scheme.a.type == "f32" else _tiled_scales

    def run(a: Quantized, w: Quantized, bias: Tensor | None, _: None) -> Tensor:
        codes = a_codes(a)
        if padding:
            codes = functional.pad(codes.view(torch.uint8), (0, 0, 0, padding)).view(codes.dtype)
        scales = [read(a) for read in a_scales] + [read(w) for read in w_scales]
        out = call(codes, w_codes(w).T, scales, None if bias is None else aligned(bias), out_dtype)
        return out[:rows].view(shape) if padding or folded else out

    return run


def _float_scales(
    a: Tensor, b: Tensor, scales: list[Tensor], bias: Tensor | None, out: torch.dtype
) -> Tensor:
    return torch._scaled_mm(a, b, scales[0], scales[1].T, bias, None, out)


def _tiled_scales(
    a: Tensor, b: Tensor, scales: list[Tensor], bias: Tensor | None, out: torch.dtype
) -> Tensor:
    return torch._scaled_mm(a, b, scales[0].view(-1), scales[1].view(-1), bias, None, out)


def _two_levels(a: Tensor, b: Tensor, scales: list[Tensor], bias: Tensor | None, out: torch.dtype) -> Tensor:
    kinds = [functional.ScalingType.BlockWise1x16, functional.ScalingType.TensorWise]
    swizzles = [functional.SwizzleType.SWIZZLE_32_4_4, functional.SwizzleType.NO_SWIZZLE]
    flat = [scale.view(-1) for scale in scales]
    return functional.scaled_mm(a, b, flat[:2], kinds, flat[2:], kinds, swizzles, swizzles, bias, out)


def mx_layout(target: Target) -> str:
    """The layout in which a target takes e8m0 scales as they are."""
    layouts = (s.a.layout for s in SCHEMES if s.a.type == "e8m0" and s.runs_on(target))
    return next(layouts, "linear")
