"""Tokens a second that vLLM decodes through the plugin, beside its own W4A16 kernels and bf16.

It needs a GPU and vLLM 0.33. The model is Llama-3-8B with random weights, and a vocabulary so small that the
head hides no difference. The engines start side by side, each in a process, and are then timed in turns.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
BATCHES = 1, 32, 128
PROMPT, FEW_STEPS, STEPS, ROUNDS = 8, 8, 48, 5
FIRST_PORT = 29700

INT4 = "compressed_w4a16"
BF16, THEIRS = "bf16", "vLLM's W4A16"

llm = None  # this process's engine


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


def randomize_codes(model):
    """vLLM's dummy loader leaves packed codes zero, on which a GPU draws less power and runs faster."""
    for name, parameter in model.named_parameters():
        if name.endswith("weight_packed"):
            parameter.data.random_(-(2**31), 2**31)


def start(number, engine, layers):
    global llm
    os.environ.update(VLLM_PORT=str(FIRST_PORT + 20 * number), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import LLM

    write_config(folder := tempfile.mkdtemp(), engine, layers)
    llm = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=max(BATCHES) * PROMPT,
        enable_prefix_caching=False,
        attention_backend="TRITON_ATTN",
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=layers << 26,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
    )
    llm.apply_model(randomize_codes)
    for batch in BATCHES:
        seconds(batch, FEW_STEPS)


def seconds(batch, steps):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [3 + number] * PROMPT} for number in range(batch)]
    settings = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    llm.generate(prompts, settings, use_tqdm=False)
    return time.perf_counter() - began


def tokens_a_second(batch):
    """The difference between a long run and a short one leaves out the prompts."""
    short, long = seconds(batch, FEW_STEPS), seconds(batch, FEW_STEPS + STEPS)
    return batch * STEPS / (long - short)


def compare(workers):
    print(f"{'tokens a second':24}{'batch':>6}{'median':>10}{'of bf16':>9}{'of W4A16':>10}")
    for batch in BATCHES:
        rounds = [
            {engine: worker.submit(tokens_a_second, batch).result() for engine, worker in workers.items()}
            for _ in range(ROUNDS)
        ]
        speeds = {engine: statistics.median(each[engine] for each in rounds) for engine in workers}
        for engine, speed in speeds.items():
            ratios = f"{speed / speeds[BF16]:9.2f}{speed / speeds[THEIRS]:10.2f}"
            print(f"{engine:24}{batch:6}{speed:10.0f}{ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=[INT4, "fp3"], help="formats for the plugin")
    parser.add_argument("--layers", type=int, default=32, help="with few, the host's time hides the GPU's")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    workers = {engine: ProcessPoolExecutor(1, context) for engine in (BF16, THEIRS, *options.specs)}
    starts = [
        workers[engine].submit(start, number, engine, options.layers) for number, engine in enumerate(workers)
    ]
    for each in starts:
        each.result()
    compare(workers)


if __name__ == "__main__":
    main()
