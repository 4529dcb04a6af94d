"""Tiny random models of many of transformers' architectures, and what to ask of each."""

import copy
from functools import cache
from typing import NamedTuple

import pytest
import torch

import qdsl
from qdsl.nn.plain_models import PlainModel

IDS = torch.arange(3, 15)[None]

SMALL = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
ENCODER = SMALL | {"intermediate_size": 128}
TEXT = ENCODER | {"num_key_value_heads": 2, "head_dim": 32}
LOCAL = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}
MOE = TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
ROUTED = ENCODER | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
ROUTED |= {"num_key_value_heads": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
LATENT = {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}
DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
DELTA |= {
    "linear_num_value_heads": 2,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 96, "d_model": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {"decoder_start_token_id": 1}
BART = SEQ2SEQ | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 128}.items()
}
T5 = SEQ2SEQ | {"d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2}
LLAMA4 = LOCAL | {"intermediate_size_mlp": 128}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}


class Architecture(NamedTuple):
    task: str  # the end of the name of its Auto class
    config: dict
    inputs: str = "text"


def _causal(**configs):
    return {name: Architecture("ForCausalLM", config) for name, config in configs.items()}


def _multimodal(text, vision, inputs="text", **others):
    return Architecture(
        "ForImageTextToText", {"text_config": text, "vision_config": vision, **others}, inputs
    )


DENSE = _causal(
    llama=TEXT | {"tie_word_embeddings": True},
    qwen2=TEXT,
    qwen3=TEXT,
    gemma2=TEXT,
    phi3=TEXT,
    falcon=SMALL,
    gpt2=SMALL,
    gpt_bigcode=SMALL | {"multi_query": False},
    gpt_neox=ENCODER,
    opt=SMALL | {"ffn_dim": 128, "word_embed_proj_dim": 64},
    bloom=SMALL,
)
MIXTURES = _causal(
    mixtral=LOCAL,
    qwen2_moe=MOE | {"shared_expert_intermediate_size": 64},
    qwen3_moe=MOE,
    deepseek_v3=ROUTED | LATENT,
    glm4_moe=ROUTED | {"head_dim": 32},
    phimoe=LOCAL,
    gpt_oss=LOCAL | {"intermediate_size": 64},  # so that a stack is square, and its shape tells nothing
    granitemoe=LOCAL,
    llama4_text=LLAMA4,
    jetmoe=SMALL
    | {"intermediate_size": 128, "num_local_experts": 4, "num_key_value_heads": 1, "kv_channels": 64},
    hunyuan_v1_moe=MOE | {"moe_topk": 2},
    qwen3_next=MOE | DELTA | {"shared_expert_intermediate_size": 64},
    jamba=MOE | {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 64},
    nemotron_h=ROUTED
    | {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2, "head_dim": 32}
    | {"moe_shared_expert_intermediate_size": 64},
)
STATE_SPACE = _causal(
    mamba=SMALL | {"time_step_rank": 64},
    mamba2=SMALL | {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    rwkv=ENCODER | {"num_hidden_layers": 2, "rescale_every": 1},
)
MULTIMODAL = {
    "llava": _multimodal(
        TEXT | {"model_type": "llama"},
        VISION | {"model_type": "clip_vision_model"},
        "both",
        image_token_index=95,
    ),
    "gemma3": _multimodal(TEXT, VISION, "both", image_token_index=95, mm_tokens_per_image=4),
    "llama4": _multimodal(
        LLAMA4,
        VISION | {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64},
    ),
    "qwen2_5_vl": _multimodal(TEXT | MROPE, QWEN_VISION),
    "qwen3_vl_moe": _multimodal(MOE | MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "whisper": Architecture(
        "ForSpeechSeq2Seq", BART | {"num_mel_bins": 8, "max_source_positions": 4}, "speech"
    ),
}
ENCODERS = {
    "bert": Architecture("ForMaskedLM", ENCODER),
    "roberta": Architecture("ForSequenceClassification", ENCODER),
    "modernbert": Architecture("ForMaskedLM", ENCODER | {"cls_token_id": 1, "sep_token_id": 2}),
    "nomic_bert": Architecture("", ENCODER),
    "jina_embeddings_v3": Architecture("", ENCODER),
    "vit": Architecture("ForImageClassification", VISION, "image"),
    "siglip_vision_model": Architecture("", VISION, "image"),
    "t5": Architecture("ForSeq2SeqLM", T5, "pair"),
    "bart": Architecture("ForSeq2SeqLM", BART, "pair"),
}
ARCHITECTURES = DENSE | MIXTURES | STATE_SPACE | MULTIMODAL | ENCODERS


def auto_class(name):
    return getattr(pytest.importorskip("transformers"), f"AutoModel{ARCHITECTURES[name].task}")


def config_of(name, **changes):
    sizes = copy.deepcopy(ARCHITECTURES[name].config | changes)
    return pytest.importorskip("transformers").AutoConfig.for_model(name, **sizes)


def build(name, dtype=torch.bfloat16, **changes):
    """A model of one's own, whose projections differ in size and whose biases are not zero."""
    return copy.deepcopy(_built(name, dtype, tuple(changes.items())))


def hollow(name, dtype=torch.bfloat16):
    with torch.device("meta"):
        return auto_class(name).from_config(config_of(name), dtype=dtype).eval()


@cache
@torch.no_grad()
def _built(name, dtype, changes):
    torch.manual_seed(0)
    model = auto_class(name).from_config(config_of(name, **dict(changes)), dtype=dtype).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias") or not parameter.any():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
        if key.endswith(("v_proj.weight", "value.weight", "up_proj.weight")):
            parameter.mul_(3)
    return model


@torch.no_grad()
def run(name, model):
    """The model's first output, in float32."""
    generator, dtype = torch.Generator().manual_seed(0), model.dtype
    image = {"pixel_values": torch.randn(1, 3, 16, 16, generator=generator).to(dtype)}
    sound = {"input_features": torch.randn(1, 8, 8, generator=generator).to(dtype)}
    inputs = {
        "text": {"input_ids": IDS},
        "pair": {"input_ids": IDS, "decoder_input_ids": IDS},
        "image": image,
        "speech": sound | {"decoder_input_ids": IDS},
        "both": image | {"input_ids": torch.cat([IDS, torch.full((1, 4), 95)], 1)},
    }
    return model(**inputs[ARCHITECTURES[name].inputs])[0].float()


def decoded_state(model):
    """The state of the plain model that a quantized one stands for."""
    view = PlainModel(model)
    layers = [layer for layer in qdsl.checkpoints.layers.replaceable(view.plain) if view.holders(layer)]
    return view.plain.state_dict() | {layer.key: layer.oriented(view.weight(layer)) for layer in layers}


def plain_share(model, original):
    """The share of the original's parameters that the model still has as parameters."""
    return sum(each.numel() for each in model.parameters()) / original.num_parameters()


def gap(found, wanted):
    """The relative error, which is 1.4 between unrelated values."""
    found, wanted = found.detach().float(), wanted.detach().float()
    return ((found - wanted).norm() / wanted.norm()).item()
