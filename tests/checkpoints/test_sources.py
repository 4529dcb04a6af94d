import json

import pytest
import torch

import qdsl
from qdsl import QdslError
from qdsl.checkpoints import convert, load_folder
from tests.support.models import edit_json, edit_tensors
from tests.support.tensors import normal

W8A8 = qdsl.load("compressed_w8a8")
INDEX, FIRST = "model.safetensors.index.json", "model.layers.0.proj.weight"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", "{", "cannot read .*config.json"),
        ("config.json", '{"quantization_config": {"bits": 4}}', "no unquantized weights"),
        ("model.safetensors.index.json", None, "no unquantized weights"),
        ("model.safetensors.index.json", "{}", "no weight_map"),
        ("part2.safetensors", None, "part2.safetensors: there is no such file"),
        ("part2.safetensors", "version 1 of a pointer", "part2.safetensors is cut short"),
    ],
)
def test_a_broken_model_is_refused(name, content, message, model, out):
    (model / name).unlink()
    if content:
        (model / name).write_text(content)
    with pytest.raises(QdslError, match=message):
        convert(model, W8A8, out)
    assert not out.parent.exists()


def add_tensors(model, tensors):
    edit_tensors(model / "part0.safetensors", lambda _: tensors)
    homes = json.loads((model / INDEX).read_text())["weight_map"]
    edit_json(model / INDEX, weight_map=homes | dict.fromkeys(tensors, "part0.safetensors"))


@pytest.mark.parametrize(
    "tensors",
    [
        {FIRST: normal(64, 192).to(torch.float8_e4m3fn)},
        {FIRST: normal(64, 192).to(torch.int8)},
        {FIRST: torch.zeros(64, 24, dtype=torch.uint32)},
        {f"{FIRST}_scale_inv": torch.ones(1, 2)},
        {"model.layers.0.other.qweight": torch.zeros(24, 64, dtype=torch.int32)},
        {"model.layers.0.experts.down_proj_blocks": torch.zeros(2, 64, 6, 16, dtype=torch.uint8)},
    ],
    ids=["fp8", "int8", "words", "scales", "gptq", "gpt-oss"],
)
def test_a_quantized_source_is_recognised_by_its_tensors(tensors, model, out):
    add_tensors(model, tensors)
    with pytest.raises(QdslError, match=f"no unquantized weights: '{next(iter(tensors))}'"):
        convert(model, W8A8, out)


def test_masks_and_indices_are_not_taken_for_codes(model, out):
    tensors = {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8),
        "position_ids": torch.arange(4)[None],
    }
    add_tensors(model, tensors)
    convert(model, W8A8, out)
    torch.testing.assert_close({key: load_folder(out)[key] for key in tensors}, tensors)


def test_the_index_decides_between_two_copies(model, out, tmp_path):
    convert(model, W8A8, tmp_path / "clean")
    edit_tensors(model / "part2.safetensors", lambda _: {FIRST: torch.zeros(64, 192).bfloat16()})
    convert(model, W8A8, out)
    assert torch.equal(*(load_folder(each)[FIRST].dequantize() for each in (out, tmp_path / "clean")))


@pytest.mark.parametrize(
    ("change", "message"), [({FIRST: None}, f"lacks '{FIRST}'"), ({"more": torch.ones(1)}, "holds 'more'")]
)
def test_a_shard_must_agree_with_the_index(change, message, model, out):
    edit_tensors(model / "part0.safetensors", lambda _: change)
    with pytest.raises(QdslError, match=message):
        convert(model, W8A8, out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_configuration_is_carried_over_whole(encoding, model, out):
    config = {"time_step_limit": [0.0, float("inf")], "name": "déjà"}
    (model / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding=encoding)
    convert(model, W8A8, out)
    assert config.items() <= json.loads((out / "config.json").read_text()).items()


def test_every_side_file_is_copied_and_no_other_weights(model):
    wanted = ["LICENCE", "USE_POLICY.md", "source.spm", "additional_chat_templates/tools.jinja"]
    wanted += ["1_Pooling/config.json", "2_Dense/model.safetensors", "spk_dict.pt"]
    left = ["pytorch_model.bin", "consolidated.safetensors", "model.fp16.safetensors", "onnx/config.json"]
    left += [".git/HEAD", "checkpoint-5/config.json", "hf_quant_config.json", "earlier/qdsl.json"]
    for name in wanted + left:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    for _ in range(2):  # the output is inside the model, and must not be taken for part of it
        convert(model, W8A8, model / "out", overwrite=True)
    copied = {str(path.relative_to(model / "out")) for path in (model / "out").rglob("*") if path.is_file()}
    assert {name for name in copied if not name.startswith("model-")} == {
        *wanted,
        "config.json",
        "qdsl.json",
        "tokenizer.json",
        INDEX,
    }
    assert [(model / "out" / name).read_text() for name in wanted] == wanted
