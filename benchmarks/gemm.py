"""qdsl.matmul beside bf16, Marlin, Machete, Humming and CUTLASS, dense and with experts."""

import argparse
import re
import time
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import product
from statistics import geometric_mean

import gemm_peers as peers
import torch
from gemm_peers import E2M1, FP8, INT4, MXFP4, UINT4B8, ends, random
from harness import in_turns, save
from torch.utils._pytree import tree_map

import qdsl
from qdsl.timing.clocks import device_us

TOKENS, SHAPES = (1, 16, 32, 64, 128, 256, 1024, 4096), ((4096, 4096), (4096, 14336), (28672, 8192))
EXPERT_TOKENS = 1, 16, 64, 256, 1024, 4096
EXPERT_SHAPES = (128, 8, 1536, 2048), (8, 2, 28672, 4096)  # experts, those chosen for a token, N and K
ROUNDS, REST = 5, 5  # replays of a case, and how many times as long the GPU then rests

LEVELS = "type level = table(-1, -0.6, -0.35, -0.12, 0.12, 0.35, 0.6, 1)"
USERS = {
    "a table": "scale: bf16 per 1x64 = amax(x)  data: level = x / scale  decode = data * scale",
    "blocks of 8": "scale: e8m0 per 1x8 = amax(x) / 6  data: e2m1 = x / scale  decode = data * scale",
    "blocks of 96": "scale: f16 per 1x96 = amax(x) / 7  data: i4 = x / scale  decode = data * scale",
    "a divisor": "gain: f16 per 1x64 = 7 / amax(x)  data: i4 = x * gain  decode = data / gain",
    "two scales": """outer: f32 per row = amax(x) / 2688  scale: e4m3 per 1x16 = amax(x) / 6 / outer
        data: e2m1 = x / (scale * outer)  decode = data * scale * outer""",
}


@lru_cache(maxsize=1)
def weights(spec, shape, prepacked):
    format = qdsl.parse(f"{LEVELS}  format users {{ {USERS[spec]} }}") if spec in USERS else qdsl.load(spec)
    w = format.quantize(random(*shape), batched=len(shape) == 3)
    return qdsl.prepack(w) if prepacked else w


def ours(spec, *shape, activations=None, prepacked=True, **options):
    w = tree_map(torch.clone, weights(spec, shape, prepacked))
    first = qdsl.load(activations).quantize if activations else lambda a: a
    if len(shape) == 2:
        return lambda a: qdsl.matmul(first(a), w, **options)

    def prepare(ids):
        a, offsets = random(ids.numel(), shape[2]), ends(ids, shape[0])
        return lambda: qdsl.matmul(first(a), w, offsets=offsets, **options)

    return prepare


def plain(*shape):
    w = random(*shape)
    if len(shape) == 2:
        return lambda a: a @ w.T
    return lambda ids: partial(torch._grouped_mm, random(ids.numel(), shape[2]), w.mT, ends(ids, shape[0]))


MAIN = "gptq_int4", "symmetric_int", "mxfp4"
OTHERS = "nvfp4", "nf4", "gguf_q4_0", "gguf_q4_k", "fp3", *USERS
COSTLY = "hif4", "mx6", "razer", "if4"
FP8_PAIRS = {"ptpc_fp8": "ptpc_fp8", "fp8_block": "fp8_per_group_tma"}
BOTH = {
    "bf16": plain,
    **{f"qdsl {spec}": partial(ours, spec) for spec in MAIN},
    **{f"qdsl {spec} x FP8": partial(ours, spec, activations=a) for spec, a in FP8_PAIRS.items()},
}
DENSE = BOTH | {
    "Marlin int4": partial(peers.marlin, UINT4B8),
    "Marlin MXFP4": partial(peers.marlin, E2M1),
    "Machete int4": peers.machete,
    "Humming int4": partial(peers.humming, INT4, None),
    "Humming MXFP4": partial(peers.humming, MXFP4, None),
    "Humming int4 x FP8": partial(peers.humming, INT4, FP8),
    "CUTLASS per token": partial(peers.cutlass, False),
    "CUTLASS blocks": partial(peers.cutlass, True),
    **{f"qdsl {spec}": partial(ours, spec) for spec in OTHERS + COSTLY},
    **{f"qdsl {spec} as stored": partial(ours, spec, prepacked=False) for spec in MAIN},
    **{
        f"qdsl {spec} invariant": partial(ours, spec, batch_invariant=True) for spec in ("gptq_int4", "mxfp4")
    },
    "qdsl gptq_int4 x FP8": partial(ours, "gptq_int4", activations="fp8_per_token"),
}
GROUPED = BOTH | {
    "Marlin int4": partial(peers.marlin_experts, UINT4B8),
    "Marlin MXFP4": partial(peers.marlin_experts, E2M1),
    "Humming int4": partial(peers.humming_experts, INT4),
    "Humming MXFP4": partial(peers.humming_experts, MXFP4),
}

# For each job: whether it has experts, and the patterns of each of our rows and of what it is held to.
_INT4, _MXFP4 = r"[HM]\w+ int4", r"[HM]\w+ MXFP4"
JOBS = {
    "int4 and MXFP4": (False, {"qdsl (gptq_int4|symmetric_int)": _INT4, "qdsl mxfp4": _MXFP4}),
    "the same, experts": (True, {"qdsl (gptq_int4|symmetric_int)": _INT4, "qdsl mxfp4": _MXFP4}),
    "the same, not prepacked": (False, {r"qdsl \w+int4? as stored": _INT4, "qdsl mxfp4 as stored": _MXFP4}),
    "other formats": (False, {f"qdsl ({'|'.join(OTHERS)})": _INT4}),
    "int4 by FP8": (False, {"qdsl gptq_int4 x FP8": "Humming int4 x FP8"}),
    "FP8 by FP8": (
        False,
        {"qdsl ptpc_fp8 x FP8": "CUTLASS per token", "qdsl fp8_block x FP8": "CUTLASS blocks"},
    ),
    "batch-invariant, to qdsl's own": (
        False,
        {f"qdsl {s} invariant": f"qdsl {s}" for s in ("gptq_int4", "mxfp4")},
    ),
    "FP8 experts, to bf16": (True, {r"qdsl \w+ x FP8": "bf16"}),
    "costly decodes": (False, {f"qdsl ({'|'.join(COSTLY)})": _INT4}),
}


def layers_for(name, shape, count):
    if len(shape) == 2:
        return [DENSE[name](*shape) for _ in range(count)]
    return [GROUPED[name](shape[0], *shape[2:]) for _ in range(count)]


def calls(layers, shape, tokens):
    if len(shape) == 2:
        a = random(tokens, shape[1])
        return [partial(layer, a) for layer in layers]
    scores = torch.rand(
        tokens, shape[0], device="cuda", generator=torch.Generator("cuda").manual_seed(tokens)
    )
    return [layer(scores.topk(shape[1]).indices.int()) for layer in layers]


def tokens_for(shape):
    return TOKENS if len(shape) == 2 else EXPERT_TOKENS


def compile_row(libraries, name, shape):
    for library in libraries:
        torch.ops.load_library(library)
    layers = layers_for(name, shape, 1)
    for tokens in tokens_for(shape):
        calls(layers, shape, tokens)[0]()
    del layers
    torch.cuda.empty_cache()


def time_row(name, shape):
    """Over enough copies of the weights to miss the cache. Without rests the GPU would throttle."""
    layers = layers_for(name, shape, max(3, 400_000_000 // (shape[0] * shape[1])) if len(shape) == 2 else 3)
    row = []
    for tokens in tokens_for(shape):
        row.append(device_us(lambda call: call(), calls(layers, shape, tokens), ROUNDS))
        time.sleep(REST * row[-1] * len(layers) * ROUNDS / 1e6)
    return row


def ratios(tables, grouped, pairs):
    """The fastest peer's time over ours, in every case."""
    for table in (table for table in tables if (len(table["shape"]) == 4) == grouped):
        for own, other in pairs.items():
            mine, theirs = ([us for n, us in table["us"].items() if re.fullmatch(p, n)] for p in (own, other))
            fastest = list(map(min, zip(*theirs, strict=True)))
            yield from (peer / us for row in mine if theirs for peer, us in zip(fastest, row, strict=True))


def cases_for(pattern, has_vllm):
    """The rows that can run here, each with a shape. Those that are slowest to compile come first."""
    present = "qdsl|bf16" + "|Marlin|Machete|CUTLASS" * has_vllm + "|Humming" * bool(find_spec("humming"))
    cases = *product(GROUPED, EXPERT_SHAPES), *product(DENSE, SHAPES)
    chosen = (case for case in cases if re.match(present, case[0]) and re.search(pattern, case[0]))
    return sorted(chosen, key=lambda case: not case[0].startswith("Humming"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help="vLLM's _C_stable_libtorch and _moe_C_stable_libtorch")
    parser.add_argument("--rows", default="", help="a pattern that the rows to time must contain")
    parser.add_argument("--json", help="a file for every figure")
    options = parser.parse_args()
    cases = cases_for(options.rows, bool(options.libraries))
    times = in_turns(partial(compile_row, options.libraries), time_row, cases)

    tables = {shape: {"shape": shape, "tokens": tokens_for(shape)} for shape in SHAPES + EXPERT_SHAPES}
    print(torch.cuda.get_device_name())
    for shape, table in tables.items():
        table["us"] = {name: times[name, shape] for name in DENSE if (name, shape) in times}
        print(f"{f'us for {list(shape)}':32}", *(f"{tokens:7}" for tokens in table["tokens"]))
        for name, row in table["us"].items():
            print(f"  {name:30}", *(f"{us:7.1f}" for us in row))
    jobs = {job: found for job, what in JOBS.items() if (found := list(ratios(tables.values(), *what)))}
    save(options.json, tables=list(tables.values()), jobs=jobs)
    for job, found in jobs.items():
        print(f"{job:32} geometric mean {geometric_mean(found):.2f}, worst {min(found):.2f}")


if __name__ == "__main__":
    main()
