"""Cache writes beside vLLM's, quantizing gathered rows, and encoding Q4_K beside llama.cpp, on one card.

QDSL_VLLM_LIBRARY names vllm/_C_stable_libtorch.abi3.so from vLLM 0.33's wheel, and QDSL_GGML_LIBRARY names
llama.cpp's libggml-base.so. A peer that is not named is left out. One that is must give the same bytes.
"""

import argparse
import ctypes
import os
import time
from typing import NamedTuple

import torch
from harness import save

import qdsl
from qdsl.timing.clocks import copy_bytes_per_us, device_us, rotations

SLOTS, PAGE, TOKENS = 1 << 18, 64, (1, 4, 16, 64, 256, 16384)
GGML_Q4_K = 12


class Cache(NamedTuple):
    spec: str
    tensor: str
    width: int
    token_bytes: int
    by_vllm: object  # of the ops, the memory, the slots, x and two scales


def flash(ops, memory, slots, x, scales):
    """A row holds 8 heads of keys and then 8 of values, so that both sides take one launch."""
    halves, caches = x.view(-1, 2, 8, 128).unbind(1), memory.view(-1, PAGE, 2, 8, 128).unbind(2)
    ops.reshape_and_cache_flash(*halves, *caches, slots, "fp8", scales[:1], scales[1:])


def mla(ops, memory, slots, x, scales):
    ops.concat_and_cache_mla(x[:, :512], x[:, 512:], memory, slots, "fp8_ds_mla", scales[:1])


def indexer(ops, memory, slots, x, scales):
    ops.indexer_k_quant_and_cache(x, memory, slots, 128, "ue8m0")


CACHES = [
    Cache("fp8_kv(block = allx1024)", "data", 2048, 2048, flash),
    Cache("deepseek_v32_kv", "token", 576, 656, mla),
    Cache("deepseek_v32_indexer", "page", 128, 132, indexer),
]


def matrices(rows, cols):
    count = rotations(2 * rows * cols)
    return [torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16) for _ in range(count)]


def writes(cache, ops):
    """Each call has other tokens and other slots, which are scattered over the cache."""
    ours, theirs = (
        torch.zeros(SLOTS // PAGE, PAGE, cache.token_bytes, dtype=torch.uint8, device="cuda") for _ in "ab"
    )
    scales = torch.tensor([0.02, 0.03], device="cuda")
    stored = {cache.tensor: ours} | ({"scale": scales} if cache.tensor == "data" else {})
    q = qdsl.load(cache.spec).wrap((SLOTS, cache.width), **stored)
    for tokens in TOKENS:
        xs = matrices(tokens, cache.width)
        inputs = [(torch.randperm(SLOTS, device="cuda")[:tokens].clone(), x) for x in xs]
        us = device_us(lambda each: q.write(*each), inputs)
        moved = tokens * (2 * cache.width + cache.token_bytes + 8)
        result = {"job": f"{cache.spec}, {tokens}", "us": us, "of_copy": moved / us / copy_bytes_per_us(xs)}
        if ops:
            result["peer_us"] = device_us(lambda each: cache.by_vllm(ops, theirs, *each, scales), inputs)
            result["same_bytes"] = torch.equal(ours, theirs)
        yield result


def gathers(spec):
    format, xs = qdsl.load(spec), matrices(16384, 7168)
    index = torch.randperm(len(xs[0]), device="cuda")
    us = device_us(lambda x: format.quantize(x, rows=index), xs)
    moved = xs[0].nbytes + index.nbytes + format.quantize(xs[0], rows=index).nbytes
    return {"job": f"{spec}, rows=", "us": us, "of_copy": moved / us / copy_bytes_per_us(xs)}


def q4_k(library):
    """llama.cpp takes a sixteenth of the rows, on one core, and its time is multiplied."""
    format, xs = qdsl.load("gguf_q4_k"), [x.float() / 50 for x in matrices(4096, 4096)[:4]]
    result = {"job": "gguf_q4_k, [4096, 4096]", "us": device_us(format.quantize, xs, rounds=3)}
    if library:
        x, ours = xs[0][:256].cpu(), format.quantize(xs[0])["blocks"][:256].cpu()
        encode, theirs = ctypes.CDLL(library).ggml_quantize_chunk, torch.empty_like(ours)
        encode.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
        start = time.perf_counter()
        encode(GGML_Q4_K, x.data_ptr(), theirs.data_ptr(), 0, *x.shape, None)
        result |= {"peer_us": 16e6 * (time.perf_counter() - start), "same_bytes": torch.equal(ours, theirs)}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", help="a file for every figure")
    options, ops = parser.parse_args(), None
    if library := os.environ.get("QDSL_VLLM_LIBRARY"):
        torch.ops.load_library(library)
        ops = torch.ops._C_cache_ops
    results = [result for cache in CACHES for result in writes(cache, ops)]
    results += [*map(gathers, ("fp8_per_group", "mxfp8", "mxfp4")), q4_k(os.environ.get("QDSL_GGML_LIBRARY"))]
    save(options.json, results=results)

    print(torch.cuda.get_device_name())
    for result in results:
        line = f"{result['job']:36} {result['us']:9.2f} us"
        line += f", {result['of_copy']:4.0%} of a copy" if "of_copy" in result else ""
        if "peer_us" in result:
            line += f", {result['peer_us'] / result['us']:.2f} times as fast as the peer"
            line += "" if result["same_bytes"] else ", WHOSE BYTES DIFFER"
        print(line)


if __name__ == "__main__":
    main()
