import json
import re

import pytest
import torch

import qdsl
from qdsl.checkpoints import convert
from tests.support.architectures import ENCODER, IDS, build, gap
from tests.support.models import edit_json, save

FP8, W4A16 = "compressed_fp8_channel", "compressed_w4a16(block = 1x64)"


def is_ignored(folder, layer):
    """As both hosts read the list."""
    entries = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    return any(re.match(each[3:], layer) if each.startswith("re:") else each == layer for each in entries)


@pytest.mark.parametrize(
    ("name", "changes", "spec", "skip", "message"),
    [
        ("llama", {}, FP8, ["*.v_proj"], "vLLM does not open it: it runs .*v_proj as one with"),
        ("mixtral", {}, FP8, ["*.w2"], "vLLM does not open it: it runs .*down_proj as one with"),
        (
            "llama",
            {"num_key_value_heads": 1},
            "compressed_fp8_block(block = 64x64)",
            [],
            "vLLM does not .* do not fill",
        ),
        (
            "phi3",
            {"num_key_value_heads": 1},
            "compressed_fp8_block(block = 64x64)",
            [],
            "vLLM does not .* do not fill",
        ),
        ("mixtral", {}, W4A16, ["*.experts"], "transformers does not open it: it cannot assemble the plain"),
    ],
)
def test_what_one_host_cannot_read_is_written_only_when_asked_for(
    name, changes, spec, skip, message, tmp_path
):
    source, format = save(build(name, **changes), tmp_path / "in"), qdsl.load(spec)
    by_default = convert(source, format, tmp_path / "default", skip=skip)
    assert by_default.scheme is None and "would not open" in str(by_default)
    asked = str(convert(source, format, tmp_path / "asked", skip=skip, kind="compressed-tensors"))
    assert re.search(message, asked) and asked.count("opens it") == 1


def test_vllm_counts_only_where_it_has_the_architecture(tmp_path):
    edit_json(save(build("llama"), tmp_path / "in") / "config.json", architectures=["NovelForCausalLM"])
    plan = convert(tmp_path / "in", qdsl.load(FP8), tmp_path / "out", skip=["*.v_proj"])
    assert "transformers opens it\n  vLLM does not open it" in str(plan)


def test_stacked_experts_stay_plain_only_for_a_format_of_compressed_tensors(tmp_path):
    source, experts = save(build("granitemoe"), tmp_path / "in"), "model.layers.0.block_sparse_moe.experts"
    plan = convert(source, qdsl.load("compressed_mxfp4"), tmp_path / "out")
    assert "13% of the parameters" in str(plan) and "--as qdsl quantizes them" in str(plan)
    assert all(is_ignored(tmp_path / "out", f"{experts}.0.{part}") for part in ("gate_proj", "w2"))
    assert not is_ignored(tmp_path / "out", "model.layers.0.self_attn.qkv_proj")
    assert "own kind\n  90% of the parameters" in str(convert(source, qdsl.load("mxfp4"), tmp_path / "own"))


def test_what_vllm_reads_only_plain_stays_so(tmp_path):
    plan = convert(save(build("jamba"), tmp_path / "in"), qdsl.load(FP8), tmp_path / "out")
    assert "vLLM opens it" in str(plan) and is_ignored(tmp_path / "out", "model.layers.0.mamba.x_proj")


def test_the_folder_opens_for_other_tasks(tmp_path):
    transformers = pytest.importorskip("transformers")
    convert(save(build("llama"), tmp_path / "in"), qdsl.load(FP8), tmp_path / "out", skip=["*.o_proj"])
    wanted = build("llama").model(IDS).last_hidden_state
    assert gap(transformers.AutoModel.from_pretrained(tmp_path / "out")(IDS).last_hidden_state, wanted) < 0.15
    _, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert set(report["missing_keys"]) == {"score.weight"}


@pytest.mark.parametrize("name", ["llama", "ctrl"])
def test_weights_are_decoded_on_loading_where_a_later_call_would_mix_dtypes(name, tmp_path, monkeypatch):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["scale"])  # as HY V4
    config = transformers.AutoConfig.for_model(name, **ENCODER, dff=64)
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    assert convert(save(plain, tmp_path / "in"), qdsl.load("compressed_fp8_channel"), tmp_path / "out").scheme
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert gap(loaded(IDS).logits, plain(IDS).logits) < 0.1
