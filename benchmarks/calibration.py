"""Calibration's speed on a GPU, and its quality beside llm-compressor's GPTQ.

python benchmarks/calibration.py block [SPEC]   # a block of Llama-3-8B's sizes, on 128 windows of 2048 tokens
python benchmarks/calibration.py peer [MODEL]   # W4A16 on one text; it needs llmcompressor
"""

import argparse
import tempfile
import time

import torch
import transformers

import qdsl
from qdsl.calibration import Gptq
from qdsl.calibration.texts import calibration_windows
from qdsl.evaluation import evaluate, reports

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
WORDS, WINDOWS, GROUP = 32000, (128, 2048), 64  # groups of 128 do not divide SmolLM2's width


def time_block(spec: str = "nvfp4") -> None:
    config = transformers.LlamaConfig(**LLAMA_3_8B, num_hidden_layers=1, vocab_size=WORDS)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    text = Gptq(torch.randint(WORDS, WINDOWS))
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.synchronize()
    start = time.perf_counter()
    qdsl.nn.swap(model, spec, calibrate=text)
    torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30
    print(f"{spec}: {seconds:.1f} s and {peak:.1f} GiB on {torch.cuda.get_device_name()}")


def run_peer(name: str, ids: torch.Tensor, folder: str) -> None:
    """llm-compressor's GPTQ with its defaults, but for the size of a group."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = GROUP
    batches = torch.utils.data.DataLoader([{"input_ids": window} for window in ids], batch_size=16)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    oneshot(
        model=model, dataset=batches, recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    model.save_pretrained(folder, save_compressed=True)


def compare_with_peer(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    ids = torch.stack(calibration_windows(transformers.AutoModelForCausalLM.from_pretrained(name), Gptq()))
    with tempfile.TemporaryDirectory() as folder:
        run_peer(name, ids, folder)
        rows = {"llm-compressor": folder, "qdsl": f"compressed_w4a16(block = 1x{GROUP})"}
        print(reports.summary(evaluate(name, rows, calibrate=Gptq(ids))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["block", "peer"])
    parser.add_argument("name", nargs="?")
    options = parser.parse_args()
    (time_block if options.what == "block" else compare_with_peer)(*filter(None, [options.name]))
