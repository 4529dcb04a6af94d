"""torchao's quantizers for `qdsl fuzz --against`. Each is named for the preset that it is held to."""

from functools import partial

import torch
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale


def _mx(x, element, rule=ScaleCalculationMode.FLOOR, swizzled=False):
    scale, data = to_mx(x, element, 32, rule, is_swizzled_scales=swizzled)
    return {"scale": scale.view(torch.uint8), "data": data.view(torch.uint8)}


mxfp8 = partial(_mx, element=torch.float8_e4m3fn)
mxfp4 = partial(_mx, element=torch.float4_e2m1fn_x2)
mxfp8_swizzled = partial(mxfp8, swizzled=True)
mxfp8_rceil = partial(mxfp8, rule=ScaleCalculationMode.RCEIL)  # mxfp8(rule = rceil_scale)


def nvfp4_torchao(x):
    outer = per_tensor_amax_to_scale(x.abs().max())
    scale, data = nvfp4_quantize(x, 16, outer)
    return {"outer": outer.reshape(1), "scale": scale, "data": data}
