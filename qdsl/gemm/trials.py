"""A small scaled matmul, tried once before any like it: what torch takes depends on its build."""

import warnings
from functools import cache

import torch

from qdsl.api import formats
from qdsl.api.quantized import Quantized
from qdsl.dispatch.backends import Backend
from qdsl.gemm.readers import Form
from qdsl.gemm.schemes import NARROW_ERROR, Scheme, bind_scheme
from qdsl.gemm.selfcheck import refuse_capture
from qdsl.model.numbers import Number

_PROBE = 256, 512  # rows and columns that every scheme takes


@cache
def refusal_of(
    scheme: Scheme,
    elements: tuple[Number, Number],
    out_dtype: torch.dtype,
    adds: bool,
    backend: Backend,
    device: torch.device,
) -> str | None:
    """Why the scheme cannot be used: torch raises, or reads the scales in another layout."""
    refuse_capture(device)
    a, left = _sample(scheme.a, elements[0], scheme.outer, seed=0)
    w, right = _sample(scheme.w, elements[1], scheme.outer, seed=1)
    a, w, bias = a.to(device), w.to(device), (left[:, 0] * adds).to(out_dtype)
    try:
        found = bind_scheme(scheme, a, w, out_dtype, backend)(a, w, bias.to(device) if adds else None, None)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return f"torch refuses: {str(error).strip().splitlines()[0]}"
    wanted, size = left @ right.T + bias, left.abs() @ right.abs().T + bias.abs()
    if ((found.cpu() - wanted).abs() <= size * (NARROW_ERROR + torch.finfo(out_dtype).eps)).all():
        return None
    reason = f"on this GPU, torch's scaled matmul with {scheme.name} gives a wrong product"
    warnings.warn(f"{reason}, so a slower path is used", RuntimeWarning, stacklevel=2)
    return reason


@cache
def _sample(form: Form, element: Number, outer: bool, seed: int) -> tuple[Quantized, torch.Tensor]:
    """An operand and its values. Its scales vary widely, so that one read from the wrong place shows."""
    random = torch.Generator().manual_seed(seed)
    extra = ("outer: f32 per tensor = 0.5", "(scale * outer)") if outer else ("", "scale")
    spec = f"format sample {{ {extra[0]}  scale: {form}  data: {element} = x  decode = data * {extra[1]} }}"
    codes = torch.randn(_PROBE, generator=random, device="cpu")
    scales = 2.0 ** torch.randint(-4, 3, form.shape(*_PROBE), generator=random, device="cpu")
    q = formats.parse(spec).quantize(codes, scale=scales)
    return q, q.dequantize(torch.float32).double()
