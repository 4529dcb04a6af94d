"""Models of torch's CUDA matmuls on the CPU: what they accept, and where they read each scale."""

import torch

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
_int_mm = torch._int_mm


def int_mm(a, b):
    assert len(a) > 16 and a.shape[1] % 8 == b.shape[1] % 8 == 0
    assert a.is_contiguous() and b.T.is_contiguous()
    return _int_mm(a, b)


def scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, swizzled=True, outer=None):
    if a.dtype == torch.float4_e2m1fn_x2 and swizzled and outer is None:
        raise RuntimeError("Invalid scaling configuration")  # on NVIDIA, only F.scaled_mm takes MXFP4
    assert a.is_contiguous() and b.T.is_contiguous() and a.data_ptr() % 16 == b.data_ptr() % 16 == 0
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0
    assert bias is None or bias.dtype == out_dtype != torch.float32
    if a.dtype == b.dtype == torch.float8_e5m2:
        raise ValueError("Multiplication of two Float8_e5m2 matrices is not supported")
    a, w = _decoded(a), _decoded(b.T)
    if scale_a.dtype == torch.float32:
        scales = _float_scales(a, w, scale_a, scale_b.T)
    else:
        scales = _tiled_scales(a, scale_a, swizzled), _tiled_scales(w, scale_b, swizzled)
    return ((a * scales[0]) @ (w * scales[1]).T * (outer or 1) + (0 if bias is None else bias)).to(out_dtype)


def scaled_mm_v2(a, b, scales_a, kinds_a, scales_b, kinds_b, swizzles_a, swizzles_b, bias, out_dtype):
    assert kinds_a[0].name == ("BlockWise1x16" if scales_a[1:] else "BlockWise1x32")
    outer = scales_a[1].item() * scales_b[1].item() if scales_a[1:] else 1
    return scaled_mm(a, b, scales_a[0], scales_b[0], bias, None, out_dtype, outer=outer)


def _decoded(codes):
    if codes.dtype != torch.float4_e2m1fn_x2:
        return codes.double()
    pairs = codes.view(torch.uint8).long()
    return _FP4[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)]


def _float_scales(a, w, of_a, of_w):
    if of_a.numel() == of_w.numel() == 1:
        return of_a, of_w
    if of_a.shape == (len(a), 1) and of_w.shape == (len(w), 1):
        assert of_a.is_contiguous() and of_w.is_contiguous()
        return of_a, of_w
    blocks = a.shape[1] // 128
    assert len(a) % 4 == 0 and (of_a.shape, of_a.stride()) == ((len(a), blocks), (1, len(a)))
    if len(of_w) == len(w):
        assert (of_w.shape, of_w.stride()) == ((len(w), blocks), (1, len(w)))
    else:
        assert blocks % 4 == 0 and of_w.shape == (len(w) // 128, blocks) and of_w.is_contiguous()
        of_w = of_w.repeat_interleave(128, 0)
    return of_a.repeat_interleave(128, 1), of_w.repeat_interleave(128, 1)


def _tiled_scales(codes, scales, swizzled):
    width = 32 if scales.dtype == torch.float8_e8m0fnu else 16
    down, across = -(-len(codes) // 128), -(-codes.shape[1] // width // 4)
    assert scales.is_contiguous() and scales.numel() == down * across * 512
    grid = scales.float()
    if swizzled:
        grid = grid.view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return grid.reshape(down * 128, -1).repeat_interleave(width, 1)[: len(codes), : codes.shape[1]]
