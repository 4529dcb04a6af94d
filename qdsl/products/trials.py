"""A small scaled matmul, tried once before any like it: what torch takes depends on its build."""

import warnings
from functools import cache

import torch

from qdsl.api import formats
from qdsl.api.backends import Backend
from qdsl.api.quantized import Quantized
from qdsl.model.numbers import Number
from qdsl.products.readers import Form
from qdsl.products.schemes import NARROW_ERROR, Scheme, bind_scheme
from qdsl.products.selfcheck import refuse_capture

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
    random = torch.Generator().manual_seed(0)
    forms = zip((scheme.a, scheme.w), elements, strict=True)
    a, w = (_sample(form, element, scheme.outer, random).to(device) for form, element in forms)
    values = torch.randn(_PROBE[0], generator=random, device="cpu").to(out_dtype)
    try:
        found = bind_scheme(scheme, a, w, out_dtype, backend)(a, w, values.to(device) if adds else None, None)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return f"torch refuses: {str(error).strip().splitlines()[0]}"
    left, right = (q.to("cpu").dequantize(torch.float32).double() for q in (a, w))
    wanted, size = left @ right.T + values * adds, left.abs() @ right.abs().T + values.abs()
    if ((found.cpu() - wanted).abs() <= size * (NARROW_ERROR + torch.finfo(out_dtype).eps)).all():
        return None
    reason = f"on this GPU, torch's scaled matmul with {scheme.name} gives a wrong product"
    warnings.warn(f"{reason}, so a slower path is used", RuntimeWarning, stacklevel=2)
    return reason


def _sample(form: Form, element: Number, outer: bool, random: torch.Generator) -> Quantized:
    """Its scales vary widely, so that one read from the wrong place shows."""
    extra = ("outer: f32 per tensor = 0.5", "(scale * outer)") if outer else ("", "scale")
    spec = f"format sample {{ {extra[0]}  scale: {form}  data: {element} = x  decode = data * {extra[1]} }}"
    codes = torch.randn(_PROBE, generator=random, device="cpu")
    scales = 2.0 ** torch.randint(-4, 3, form.shape(*_PROBE), generator=random, device="cpu")
    return formats.parse(spec).quantize(codes, scale=scales)
