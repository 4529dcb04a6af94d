import copy

import pytest
import torch
from torch import nn

import qdsl
from qdsl.checkpoints import convert
from tests.support.architectures import IDS, auto_class, build, decoded_state, gap, hollow, run
from tests.support.models import Adapted, edit_json, edit_tensors, save, write_shards

NF4 = qdsl.load("nf4")


def converted(model, folder, format=NF4, more=None, **options):
    """`more` are tensors that the source has beside the model's."""
    save(model, folder / "in")
    edit_tensors(folder / "in" / "model.safetensors", lambda _: more or {})
    convert(folder / "in", format, folder / "out", **options)
    return folder / "out"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A converted folder, and what the model in it computes."""
    folder = converted(build("llama"), tmp_path_factory.mktemp("llama"))
    return folder, run("llama", qdsl.nn.swap(build("llama"), NF4))


def blank(model):
    for parameter in model.parameters():
        parameter.detach().zero_()
    return model


MODELS = {
    "plain": lambda: blank(build("llama")),
    "meta": lambda: hollow("llama"),
    "swapped": lambda: qdsl.nn.swap(blank(build("llama")), "mxfp8", "mxfp8"),
    "swapped on meta": lambda: qdsl.nn.swap(hollow("llama"), "mxfp8"),
    "training": lambda: qdsl.nn.swap(blank(build("llama")), qdsl.nn.recipe("mxfp8")),
}


@pytest.mark.parametrize("kind", MODELS)
def test_loading_equals_swapping_whatever_the_model_was(kind, llama):
    model, calls = MODELS[kind](), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    assert qdsl.nn.load(model, llama[0]) is model
    assert torch.equal(run("llama", model), llama[1]) and calls == [1]
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("name", "glob"), [("gpt2", "*.c_proj"), ("gpt_oss", "*.down_proj"), ("gpt_oss", "*.experts")]
)
def test_a_layer_that_the_folder_has_plain_becomes_plain_again(name, glob, tmp_path):
    model = qdsl.nn.load(qdsl.nn.swap(hollow(name), "mxfp8"), converted(build(name), tmp_path, skip=[glob]))
    wanted = qdsl.nn.swap(build(name), NF4, skip=[glob])
    assert model.state_dict().keys() == wanted.state_dict().keys()
    assert torch.equal(run(name, model), run(name, wanted))


def test_adapters_are_left_alone(llama):
    model = hollow("llama")
    mlp = model.model.layers[0].mlp
    mlp.up_proj = Adapted(mlp.up_proj, "base_layer", "lora_A", "lora_B")
    before = mlp.up_proj.lora_A.weight.clone()
    assert torch.equal(run("llama", qdsl.nn.load(model, llama[0])), llama[1])
    assert isinstance(mlp.up_proj.base_layer, qdsl.nn.Linear) and torch.equal(
        mlp.up_proj.lora_A.weight, before
    )


def test_the_model_keeps_its_dtypes(llama):
    model = qdsl.nn.load(hollow("llama", torch.float32), llama[0])
    assert {each.dtype for each in model.parameters()} == {model(IDS).logits.dtype} == {torch.float32}


def test_a_layer_kept_in_float32_gets_its_weight_decoded(tmp_path):
    folder = converted(build("t5", torch.float32), tmp_path)
    wo = qdsl.nn.load(hollow("t5", torch.float16), folder).encoder.block[0].layer[1].DenseReluDense.wo
    stored = qdsl.checkpoints.load_folder(folder)["encoder.block.0.layer.1.DenseReluDense.wo.weight"]
    assert wo.weight.dtype == torch.float32 and torch.equal(wo.weight, stored.dequantize())


def test_experts_of_which_only_some_are_quantized_are_decoded(tmp_path):
    """Where names decide, as they did in release 0.1.0, a glob may skip single experts."""
    edit_json(save(build("mixtral"), tmp_path / "in") / "config.json", model_type="novel")
    convert(tmp_path / "in", NF4, tmp_path / "out", skip=["*.experts.0.w2"])
    found, wanted = (
        decoded_state(model)["model.layers.0.mlp.experts.down_proj"]
        for model in (qdsl.nn.load(hollow("mixtral"), tmp_path / "out"), build("mixtral"))
    )
    assert torch.equal(found[0], wanted[0]) and 0 < gap(found[1:], wanted[1:]) < 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "no place for model.layers.0.self_attn.k_proj.bias"),
        ({"tie_word_embeddings": False}, "differ, and the model ties them"),
        ({"num_hidden_layers": 2}, "no place for model.layers.1."),
        ({"intermediate_size": 64}, r"down_proj.weight' is \[64, 64\], and not \[64, 128\]"),
    ],
)
def test_a_folder_of_another_model_changes_nothing(changes, message, tmp_path):
    model = blank(build("llama"))
    with pytest.raises(qdsl.QdslError, match=f"does not fit the model: .*{message}"):
        qdsl.nn.load(model, converted(build("llama", **changes), tmp_path))
    assert not any(each.any() for each in model.parameters()) and len(list(model.parameters())) == 11


def test_a_bias_that_is_still_zero_is_not_dropped(tmp_path):
    untrained = blank(build("llama", attention_bias=True))
    with pytest.raises(qdsl.QdslError, match=r"no place for model.layers.0.self_attn.k_proj.bias"):
        qdsl.nn.load(build("llama"), converted(untrained, tmp_path))


def test_a_tensor_that_the_folder_lacks(llama):
    with pytest.raises(qdsl.QdslError, match=r"lacks 'model.layers.0.self_attn.q_proj.bias'"):
        qdsl.nn.load(build("llama", attention_bias=True), llama[0])


def test_only_what_the_architecture_does_not_use_may_be_left_out(llama, tmp_path):
    spare = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.1.shared_head.head.weight",
        "mtp.fc.weight",
    ]
    folder = converted(
        build("llama"), tmp_path, more={key: torch.ones(4, 64) for key in [*spare, "model.gain"]}
    )
    assert all(torch.is_tensor(qdsl.checkpoints.load_folder(folder)[key]) for key in spare)
    with pytest.raises(qdsl.QdslError, match=r"no place for model\.gain;"):
        qdsl.nn.load(hollow("llama"), folder)
    assert torch.equal(run("llama", qdsl.nn.load(hollow("llama"), folder, drop=["*.gain"])), llama[1])


def test_a_model_of_plain_torch(tmp_path):
    convert(write_shards(tmp_path / "in", shards=1, layers=1), NF4, tmp_path / "out")
    with torch.device("meta"):
        block = nn.ModuleDict({"proj": nn.Linear(192, 64, bias=False), "norm": nn.RMSNorm(192)})
        model = nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList([block])})})
        unsaved = copy.deepcopy(model)
        unsaved.register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(qdsl.QdslError, match="no checkpoint holds table"):
        qdsl.nn.load(unsaved, tmp_path / "out")
    with pytest.raises(qdsl.QdslError, match="do not cancel"):
        qdsl.nn.load(model, tmp_path / "out", "te_nvfp4_hadamard")
    qdsl.nn.load(model, tmp_path / "out")
    assert block.proj(block.norm(torch.ones(1, 192))).isfinite().all()


@pytest.mark.full
@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("google-bert/bert-base-uncased", "bert"),
        ("openai-community/gpt2", "gpt2"),
        ("google-t5/t5-small", "t5"),
    ],
)
def test_published_checkpoints_with_their_old_names_and_spare_tensors(repository, name, tmp_path):
    original = auto_class(name).from_pretrained(repository)
    convert(repository, qdsl.load("gguf_q8_0"), tmp_path)
    with torch.device("meta"):
        model = auto_class(name).from_config(original.config).eval()
    assert gap(run(name, qdsl.nn.load(model, tmp_path)), run(name, original)) < 0.05
