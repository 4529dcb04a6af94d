"""Each job as qdsl does it, and as its peers do. A maker takes an `x` and returns a call for such tensors."""

import functools
import os
from typing import NamedTuple

import torch

import qdsl

FP8 = torch.float8_e4m3fn


class Job(NamedTuple):
    ours: object
    peers: dict


@functools.cache
def vllm():
    torch.ops.load_library(os.environ["QDSL_VLLM_LIBRARY"])
    return torch.ops._C


def ones(x):
    return torch.ones(x.shape[1], dtype=x.dtype, device=x.device)


def outer(x):
    return torch.tensor(0.002, device=x.device)


def ours(spec, method="quantize", **makers):
    def make(x, into=None):
        call = getattr(qdsl.parse(spec) if "{" in spec else qdsl.load(spec), method)
        given = {name: maker(x) for name, maker in makers.items()}
        return (lambda x: call(x, out=into, **given)) if given else lambda x: call(x, out=into)

    return make


def by_vllm(launch, dtype=FP8, group=None, needs=1):
    """`launch(x, data, scale, weight)` with the allocations that vLLM's own wrappers make."""

    def make(x):
        rows, cols = x.shape
        if cols % (group or 1) or cols % needs:
            return None
        weight, scales = ones(x), (rows, cols // group if group else 1)

        def call(x):
            data, scale = (
                torch.empty_like(x, dtype=dtype),
                torch.empty(scales, device=x.device, dtype=torch.float32),
            )
            return data, scale, launch(x, data, scale, weight)

        return call

    return make


def vllm_tensor(x):
    def call(x):
        data, scale = torch.empty_like(x, dtype=FP8), torch.empty(1, device=x.device, dtype=torch.float32)
        vllm().dynamic_scaled_fp8_quant(data, x, scale)
        return data, scale

    return call


def vllm_zero_point(x, data, scale, _):
    zero = torch.empty_like(scale, dtype=torch.int32)
    vllm().dynamic_scaled_int8_quant(data, x, scale, zero)
    return zero


def vllm_packed(x):
    rows, cols = x.shape
    shape, strides = (rows, -(-cols // 512)), (1, -(-rows // 4) * 4)

    def call(x):
        data = torch.empty_like(x, dtype=FP8)
        scale = torch.empty_strided(shape, strides, dtype=torch.int32, device=x.device)
        vllm().per_token_group_fp8_quant_packed(x, data, scale, 128, 1e-10, -448.0, 448.0)
        return data, scale

    return None if cols % 128 else call


def vllm_group(x, data, scale, _):
    vllm().per_token_group_fp8_quant(x, data, scale, 128, 1e-10, -448.0, 448.0, False, False, False)


def vllm_silu_group(x):
    rows, cols = len(x), x.shape[1] // 2

    def call(x):
        data = torch.empty((rows, cols), device=x.device, dtype=FP8)
        scale = torch.empty((rows, cols // 128), device=x.device, dtype=torch.float32)
        vllm().silu_and_mul_per_block_quant(data, x, scale, 128, None, False)
        return data, scale

    return None if cols % 128 else call


def vllm_silu_then_group(x):
    half = x[:, : x.shape[1] // 2]
    quantize = by_vllm(vllm_group, group=128)(half)

    def call(x):
        gated = torch.empty(half.shape, dtype=x.dtype, device=x.device)
        vllm().silu_and_mul(gated, x)
        return quantize(gated)

    return quantize and call


def triton(name, row_multiple=1):
    """A kernel of torchao's. It has no loop to pipeline, so its tunings for more stages are left out."""

    def make(x):
        from torchao.prototype.blockwise_fp8_training import kernels
        from triton.testing import do_bench

        tuner = getattr(kernels, f"{name}_kernel")
        tuner.configs = [config for config in tuner.configs if config.num_stages == 2]
        tuner.do_bench = functools.partial(do_bench, warmup=1, rep=5)
        return None if x.shape[1] % 128 or x.shape[0] % row_multiple else getattr(kernels, name)

    return make


def compiled(cast, block=32, row_multiple=1):
    """A cast of torchao's, which refuses f16. It is compiled and tuned once for each row count.

    It takes the rows as blocks, whose number is an argument, so its kernels suit every width.
    """

    def make(x):
        if x.dtype != torch.bfloat16 or len(x) % row_multiple:
            return None
        function = torch.compile(cast, dynamic=False, fullgraph=True)
        blocks, scale = x.view(len(x), -1, block), outer(x)
        cast(blocks[:row_multiple], scale)  # torchao is imported before anything is traced
        torch._dynamo.mark_dynamic(blocks, 1)
        with torch._dynamo.config.patch(recompile_limit=64):
            function(blocks, scale)
        return lambda x: function(x.view(len(x), -1, block), scale)

    return make


def to_mxfp8(blocks, _):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    return to_mx(blocks, FP8, 32)


def to_mxfp4(blocks, _):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    return to_mx(blocks, torch.float4_e2m1fn_x2, 32)


def to_nvfp4(blocks, scale):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    return nvfp4_quantize(blocks, 16, scale)


def to_mxfp8_dual(blocks, _):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    return to_mx(blocks, FP8, 32), to_mx(blocks.flatten(1).T.contiguous(), FP8, 32)


JOBS = {
    "FP8 cast": Job(
        ours("format cast { data: e4m3 = x  decode = data }"), {"torch": lambda _: lambda x: x.to(FP8)}
    ),
    "FP8 per tensor": Job(ours("fp8_per_tensor"), {"vLLM": vllm_tensor}),
    "FP8 per token": Job(
        ours("fp8_per_token"),
        {"vLLM": by_vllm(lambda x, q, s, _: vllm().dynamic_per_token_scaled_fp8_quant(q, x, s, None))},
    ),
    "int8 per token": Job(
        ours("int8_per_token"),
        {"vLLM": by_vllm(lambda x, q, s, _: vllm().dynamic_scaled_int8_quant(q, x, s, None), torch.int8)},
    ),
    "int8, zero point": Job(ours("int8_per_token_azp"), {"vLLM": by_vllm(vllm_zero_point, torch.int8)}),
    "FP8 per group": Job(
        ours("fp8_per_group"),
        {"vLLM": by_vllm(vllm_group, group=128), "torchao": triton("triton_fp8_blockwise_act_quant_lhs")},
    ),
    "FP8, packed ue8m0": Job(ours("fp8_per_group_ue8m0"), {"vLLM": vllm_packed}),
    "FP8 128x128": Job(ours("fp8_block"), {"torchao": triton("triton_fp8_blockwise_weight_quant_rhs", 128)}),
    "RMSNorm, per token": Job(
        ours("rms_norm | fp8_per_token", weight=ones),
        {
            "vLLM": by_vllm(
                lambda x, q, s, w: vllm().rms_norm_dynamic_per_token_quant(q, x, w, s, 1e-6, None, None)
            )
        },
    ),
    "RMSNorm, per group": Job(
        ours("rms_norm | fp8_per_token(block = 1x128)", weight=ones),
        {
            "vLLM": by_vllm(
                lambda x, q, s, w: vllm().rms_norm_per_block_quant(q, x, w, s, 1e-6, None, None, 128, False),
                group=128,
            )
        },
    ),
    "SiLU, per group": Job(
        ours("silu_mul | fp8_per_group"), {"vLLM": vllm_silu_group, "vLLM, two kernels": vllm_silu_then_group}
    ),
    "MXFP8": Job(ours("mxfp8"), {"torch.compile": compiled(to_mxfp8)}),
    "MXFP4": Job(ours("mxfp4"), {"torch.compile": compiled(to_mxfp4)}),
    "NVFP4": Job(ours("nvfp4", outer=outer), {"torch.compile": compiled(to_nvfp4, block=16)}),
    "MXFP8 dual": Job(
        ours("mxfp8", "quantize_dual"), {"torch.compile": compiled(to_mxfp8_dual, row_multiple=32)}
    ),
}
