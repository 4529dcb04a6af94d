"""The peers of gemm.py: Humming 0.1.19, and vLLM 0.33.0's Marlin, Machete and CUTLASS kernels.

Each takes a weight's shape, and gives a function that makes one layer. vLLM's weights are random words, since
only time is compared.
"""

import json

import torch

BF16, F8 = torch.bfloat16, torch.float8_e4m3fn
UINT4B8, E2M1 = 1125899907892224, 562949953487106  # vLLM's ScalarType ids
INT4 = {"dtype": "int4", "group_size": 128}
MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
FP8 = {"dtype": "float8e4m3"}
vllm, vllm_moe = torch.ops._C, torch.ops._moe_C


def random(*shape):
    return torch.randn(shape, dtype=BF16, device="cuda")


def words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device="cuda")


def ends(ids, experts):
    return ids.flatten().bincount(minlength=experts).cumsum(0).int()


def marlin_weights(kind, n, k, *experts):
    locks = torch.zeros(
        4 * torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32
    ).cuda()
    exponents = torch.randint(115, 125, (*experts, k // 32, n), dtype=torch.uint8, device="cuda")
    scales = random(*experts, k // 128, n) if kind == UINT4B8 else exponents.view(torch.float8_e8m0fnu)
    return words(*experts, k // 16, n * 2), None, scales, None, None, None, locks


def marlin(kind, n, k):
    weights = marlin_weights(kind, n, k)
    return lambda a: vllm.marlin_gemm(a, None, *weights, kind, len(a), n, k, False, True, False)


def machete(n, k):
    w, scales = vllm.machete_prepack_B(words(n, k // 8).T, BF16, UINT4B8, BF16), random(k // 128, n)
    return lambda a: vllm.machete_mm(a, w, UINT4B8, None, scales, None, 128, None, None, None)


def cutlass(in_blocks, n, k):
    w = random(n, k).to(F8).T
    of_w = torch.rand(n // 128, k // 128, device="cuda").T if in_blocks else torch.rand(n, 1, device="cuda")

    def run(a):
        codes, out = torch.empty_like(a, dtype=F8), a.new_empty(len(a), n)
        if in_blocks:
            of_a = a.new_empty(k // 128, len(a), dtype=torch.float32).T
            vllm.per_token_group_fp8_quant(a, codes, of_a, 128, 1e-10, -448.0, 448.0, False, True, False)
        else:
            of_a = a.new_empty(len(a), 1, dtype=torch.float32)
            vllm.dynamic_per_token_scaled_fp8_quant(codes, a, of_a, None)
        vllm.cutlass_scaled_mm(out, codes, w, of_a, of_w, None)
        return out

    return run


def humming(weights, activations, n, k, experts=None):
    """It compiles only the kernel that Humming's own table picks for the rows."""
    from humming.layer import HummingLayer
    from humming.schema import HummingWeightSchema
    from humming.tune import get_heuristics_config

    shape = {
        "shape_n": n,
        "shape_k": k,
        "num_experts": experts,
        "pad_n_to_multiple": 256,
        "pad_k_to_multiple": 128,
    }
    inputs = activations and dict(activations)
    layer = HummingLayer(**shape, weight_config=dict(weights), torch_dtype=BF16, input_config=inputs).cuda()
    plain = random(*filter(None, [experts]), n, k)
    layer.load_from_tensors(HummingWeightSchema.quant_tensor(plain, layer.weight_schema, BF16))
    layer.transform()
    kind = "grouped_contiguous" if experts else "dense"
    choices, compute = (
        get_heuristics_config(layer.humming_config, gemm_type=kind),
        json.dumps({"gemm_type": kind}),
    )

    def run(a, starts=None):
        tuning = next(config for low, high, config in choices if low < len(a) <= high)
        return layer(a, expert_layout=starts, compute_config=compute, tuning_config=json.dumps(tuning))

    return run


# A layer of experts takes the experts that each token chose, and gives the call that is timed.


def marlin_experts(kind, experts, n, k):
    weights = marlin_weights(kind, n, k, experts)

    def prepare(ids):
        (m, top), a = ids.shape, random(len(ids), k)
        block = next((size for size in (8, 16, 32, 48) if m * top / experts / size < 0.9), 64)
        room = -(-(m * top + experts * (block - 1)) // block)
        routing = [ids.new_empty(size) for size in (room * block, room, 1)]
        vllm_moe.moe_align_block_size(ids, experts, block, *routing, None)
        rest = (
            torch.ones(m, top, device="cuda"),
            block,
            top,
            False,
            kind,
            m,
            n,
            k,
            False,
            True,
            False,
            -1,
            -1,
            -1,
        )
        return lambda: vllm_moe.moe_wna16_marlin_gemm(a, None, *weights, *routing, *rest)

    return prepare


def humming_experts(weights, experts, n, k):
    run = humming(weights, None, n, k, experts)

    def prepare(ids):
        a, starts = random(ids.numel(), k), torch.nn.functional.pad(ends(ids, experts).long(), (1, 0))
        return lambda: run(a, starts)

    return prepare
