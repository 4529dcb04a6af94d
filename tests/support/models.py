"""Small models in Hugging Face's layout, and comparisons of what is written from them."""

import json
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.tensors import normal

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# For each scheme, the library's format with blocks that divide the widths of both Llamas.
SCHEMES = {
    "compressed_fp8_channel": "FP8 channel",
    "compressed_fp8_block(block = 64x64)": "FP8 block",
    "compressed_w8a8": "W8A8",
    "compressed_w4a16(block = 1x64)": "W4A16",
    "compressed_w4a16_asym(block = 1x64)": "W4A16",
    "compressed_nvfp4": "NVFP4",
    "compressed_mxfp4": "MXFP4",
}


class Adapted(torch.nn.Sequential):
    """A layer with a low-rank adapter that adds nothing yet. The names are those of the three."""

    def __init__(self, layer, *names):
        options = {"bias": False, "dtype": layer.weight.dtype, "device": "cpu"}
        down = torch.nn.Linear(layer.in_features, 32, **options)
        up = torch.nn.Linear(32, layer.out_features, **options)
        torch.nn.init.zeros_(up.weight)
        super().__init__(OrderedDict(zip(names, (layer, down, up), strict=True)))

    def forward(self, x):
        return self[0](x) + self[2](self[1](x))


def write_shards(folder, shards=3, layers=2, shape=(64, 192), dtype=torch.bfloat16):
    """A model that only the converter reads, which needs no transformers."""
    folder.mkdir()
    homes = {}
    for shard in range(shards):
        name, blocks = f"part{shard}.safetensors", range(shard * layers, (shard + 1) * layers)
        tensors = {f"model.layers.{i}.proj.weight": normal(*shape, dtype=dtype, seed=i) for i in blocks}
        tensors |= {f"model.layers.{i}.norm.weight": normal(shape[1], dtype=dtype) for i in blocks}
        save_file(tensors, folder / name)
        homes |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text('{"hidden_size": 192}')
    (folder / "tokenizer.json").write_text('{"é": 1}', encoding="utf-8")
    return folder


def write_llama(folder, tied=True):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
        tie_word_embeddings=tied,
    )
    return _write(folder, transformers, config)


def llama_writer(model, path, dtype):
    """A GGUF writer that holds a Llama. llama.cpp interleaves the halves of each head of q and k."""
    gguf, config = pytest.importorskip("gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        data = weight.detach().to(dtype if weight.dim() == 2 else torch.float32).numpy()
        writer.add_tensor(names.get_name(key, [".weight"]), data)
    return writer


def write_gguf(model, path):
    """A Llama in float32 and with no tokenizer."""
    writer = llama_writer(model, path, torch.float32)
    writer.add_vocab_size(model.config.vocab_size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_gpt2(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 256, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 48}
    return _write(folder, transformers, transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def _write(folder, transformers, config):
    """Random weights in several shards."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="100KB")
    return write_tokenizer(folder)


def write_tokenizer(folder):
    """A token for each byte. Those of ASCII's letters and punctuation are below 96."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def save(model, folder):
    model.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    """Updates a safetensors file with what `change` makes of its tensors. None deletes one."""
    state = {key: tensor.clone() for key, tensor in load_file(path).items()}
    state |= change(state)
    save_file({key: tensor for key, tensor in state.items() if tensor is not None}, path, {"format": "pt"})


def raw_tensors(folder):
    """As safetensors reads them."""
    return {key: t for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}


def snapshot(folder):
    """Every file's bytes, or a shard's tensors, since safetensors writes its metadata in any order."""

    def content(file):
        if file.suffix != ".safetensors":
            return file.read_bytes()
        return {
            k: (t.dtype, t.shape, t.view(torch.uint8).numpy().tobytes()) for k, t in load_file(file).items()
        }

    return {str(file.relative_to(folder)): content(file) for file in folder.rglob("*") if file.is_file()}
