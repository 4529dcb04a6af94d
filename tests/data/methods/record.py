"""Has another program quantize a tiny model, and records its checkpoint and the weights that it decodes.

Run `python record.py CASE...` in an environment that has the case's tool; qdsl plays no part. Each folder
here is one case. Its `decoded.json` has the tool's version, and a digest of each quantized weight.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models

SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1}
TOKENS = torch.randint(3, 16, (8, 32), generator=torch.Generator().manual_seed(0))


def plain(dtype, kind="llama", **sizes):
    """A folder with a model. One row has no negative weight, which gives a zero point of 0."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    model, folder = transformers.AutoModelForCausalLM.from_config(config).to(dtype), tempfile.mkdtemp()
    model.model.layers[0].self_attn.q_proj.weight.data[2].abs_()
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(16)}, "0"))
    special = {"pad_token": "0", "eos_token": "2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def layers(model, attribute):
    return [(name, module) for name, module in model.named_modules() if hasattr(module, attribute)]


def autoawq(out):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(plain(torch.float16, num_key_value_heads=2), device_map="cpu")
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    model.quantize(None, settings, calib_data=TOKENS.tolist(), max_calib_seq_len=32)
    model.save_quantized(str(out))
    found = layers(model.model, "qweight")
    return {name: dequantize_gemm(each.qweight, each.qzeros, each.scales, 4, 32).T for name, each in found}


def gptqmodel(out, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**{"group_size": 32, "device": "cpu", "offload_to_disk": False} | settings)
    model = GPTQModel.load(plain(torch.float16), config, dtype=torch.float16)
    samples = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in TOKENS]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(out))
    model = GPTQModel.load(str(out), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    return {name: each.dequantize_weight().T for name, each in layers(model.model, "qweight")}


def modelopt(out, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = load(plain(torch.bfloat16))
    settings = getattr(quantization, recipe)
    export_hf_checkpoint(quantization.quantize(model, settings, lambda model: model(TOKENS)), export_dir=out)

    def decoded(layer):
        if "NVFP4" not in recipe:
            return from_quantized_weight(layer.weight, layer.weight_scale, "fp8", torch.float32).bfloat16()
        shape = torch.Size((layer.out_features, layer.in_features))
        scales = {"scale": layer.weight_scale, "double_scale": layer.weight_scale_2, "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.bfloat16, layer.weight.data).dequantize(**scales)

    return {name: decoded(each) for name, each in layers(model, "weight_scale")}


def llmcompressor(out, scheme=None, **weights):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}
    recipe = QuantizationModifier(ignore=["lm_head"], **{"scheme": scheme} if scheme else groups)
    samples = torch.utils.data.DataLoader([{"input_ids": row} for row in TOKENS])
    oneshot(model=plain(torch.bfloat16), recipe=recipe, dataset=samples, output_dir=str(out))
    model = load(out)
    model(TOKENS)  # which decodes the weights
    return {name: each.weight for name, each in layers(model, "weight_scale")}


CASES = {
    "awq": ("autoawq", autoawq),
    "gptq": ("gptqmodel", partial(gptqmodel, bits=4, sym=True, desc_act=False)),
    "gptq_act_order": ("gptqmodel", partial(gptqmodel, bits=4, sym=False, desc_act=True)),
    "gptq_3_bits": ("gptqmodel", partial(gptqmodel, bits=3, sym=False, desc_act=True, group_size=-1)),
    "gptq_v2": ("gptqmodel", partial(gptqmodel, bits=2, sym=False, desc_act=True, format="gptq_v2")),
    "modelopt_fp8": ("nvidia-modelopt", partial(modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt_nvfp4": ("nvidia-modelopt", partial(modelopt, recipe="NVFP4_DEFAULT_CFG")),
    "compressed_fp8_static": ("llmcompressor", partial(llmcompressor, scheme="FP8")),
    "compressed_nvfp4": ("llmcompressor", partial(llmcompressor, scheme="NVFP4")),
    "compressed_int3": (
        "llmcompressor",
        partial(llmcompressor, num_bits=3, symmetric=False, strategy="group", group_size=32),
    ),
}


def digest(weight):
    return sha256((weight.detach().float() + 0).contiguous().numpy().tobytes()).hexdigest()[:16]


def record(case):
    tool, write = CASES[case]
    out, kept = Path(tempfile.mkdtemp()), Path(__file__).parent / case
    weights = {f"{name}.weight": digest(weight) for name, weight in write(out).items()}
    kept.mkdir(exist_ok=True)
    for path in (out / "config.json", *out.glob("*quant*config.json"), *out.glob("*.safetensors*")):
        shutil.copyfile(path, kept / path.name)
    facts = {"tool": f"{tool} {version(tool)}", "weights": weights}
    (kept / "decoded.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    for case in sys.argv[1:]:
        record(case)
