"""Tokens a second that vLLM decodes through the plugin, beside its own W4A16 kernels and bf16.

It needs a GPU and vLLM 0.33. The layers have the sizes of Llama-3-8B, and random weights. The vocabulary is
tiny, so the head hides no difference. The engines start side by side, and are then timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
BATCHES = 1, 32, 128
PROMPT, FEW_STEPS, STEPS, REPEATS = 8, 8, 96, 3
FIRST_PORT = 29700

INT4 = "compressed_w4a16"
BF16, THEIRS = "bf16", "vLLM's W4A16"


def quantization_config(engine):
    import torch

    import qdsl
    from qdsl.checkpoints.own_kind import Settings
    from qdsl.checkpoints.schemes import find_scheme

    if engine == THEIRS:
        return find_scheme(qdsl.load(INT4), {torch.bfloat16}).config(["lm_head"])
    return Settings([qdsl.load(engine)]).to_dict()


def write_config(folder, engine, layers):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    config |= SIZES | {"vocab_size": 1024, "num_hidden_layers": layers}
    config |= {} if engine == BF16 else {"quantization_config": quantization_config(engine)}
    Path(folder, "config.json").write_text(json.dumps(config))


def start(engine, layers):
    from vllm import LLM

    write_config(folder := tempfile.mkdtemp(), engine, layers)
    return LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=max(BATCHES) * PROMPT,
        enable_prefix_caching=False,
        attention_backend="TRITON_ATTN",
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=layers << 27,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
    )


def seconds(llm, batch, steps):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [3 + number] * PROMPT} for number in range(batch)]
    settings = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    llm.generate(prompts, settings, use_tqdm=False)
    return time.perf_counter() - began


def tokens_a_second(llm, batch):
    """The difference between a long run and a short one leaves out the prompts."""
    short, long = (
        min(seconds(llm, batch, steps) for _ in range(REPEATS)) for steps in (FEW_STEPS, FEW_STEPS + STEPS)
    )
    return batch * STEPS / (long - short)


def work(number, engine, layers, started, turn, results):
    os.environ.update(VLLM_PORT=str(FIRST_PORT + 20 * number), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    try:
        llm = start(engine, layers)
        for batch in BATCHES:
            seconds(llm, batch, FEW_STEPS)
    finally:  # the others go on without an engine that fails
        started.wait(timeout=300)
    with turn:
        results.put((engine, [tokens_a_second(llm, batch) for batch in BATCHES]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=[INT4, "fp3"], help="formats for the plugin")
    parser.add_argument("--layers", type=int, default=16, help="with few, the host's time hides the GPU's")
    options = parser.parse_args()
    engines, context = [BF16, THEIRS, *options.specs], multiprocessing.get_context("spawn")
    shared = context.Barrier(len(engines)), context.Lock(), (results := context.SimpleQueue())
    workers = [
        context.Process(target=work, args=(number, engine, options.layers, *shared))
        for number, engine in enumerate(engines)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    speeds = {}
    while not results.empty():
        speeds.update([results.get()])
    print(f"{'tokens a second':24}{'batch':>6}{'':>10}{'of bf16':>9}{'of W4A16':>10}")
    for engine in filter(speeds.__contains__, engines):
        for place, (batch, speed) in enumerate(zip(BATCHES, speeds[engine], strict=True)):
            bf16, theirs = (
                speed / speeds[each][place] if each in speeds else float("nan") for each in (BF16, THEIRS)
            )
            print(f"{engine:24}{batch:6}{speed:10.0f}{bf16:9.2f}{theirs:10.2f}")
    sys.exit(len(speeds) < len(engines))


if __name__ == "__main__":
    main()
