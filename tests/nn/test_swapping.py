import operator

import pytest
import torch
from torch import nn

import qdsl
from tests.support.architectures import IDS, auto_class, build, decoded_state, gap, run
from tests.support.models import Adapted, save
from tests.support.tensors import normal


def mlp():
    torch.manual_seed(0)
    shared = nn.Linear(32, 32)
    return nn.Sequential(shared, nn.ReLU(), shared, nn.Linear(32, 20), nn.Linear(20, 4))


def kinds(model):
    return [type(layer) for layer in model if not isinstance(layer, nn.ReLU)]


def swapped_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, qdsl.nn.Linear)]


def test_a_swapped_model_computes_with_the_decoded_weights():
    model, reference, x = mlp().eval(), mlp(), normal(3, 32, dtype=torch.float32)
    assert qdsl.nn.swap(model, "mxfp4", skip=["4"]) is model
    assert kinds(model) == [qdsl.nn.Linear] * 3 + [nn.Linear]
    assert model[0] is model[2] and not model[0].training
    for i in (0, 3):
        reference[i].weight.data = qdsl.load("mxfp4").quantize(reference[i].weight).dequantize()
    torch.testing.assert_close(model(x), reference(x))


def test_a_model_on_the_meta_device_takes_a_swapped_ones_state():
    hollow, x = qdsl.nn.swap(mlp().to("meta"), "nf4"), normal(3, 32, dtype=torch.float32)
    model = qdsl.nn.swap(mlp(), "nf4")
    hollow.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert torch.equal(hollow(x), model(x))


def test_a_recipe_keeps_the_parameters():
    model = mlp()
    before = model.state_dict(keep_vars=True)
    qdsl.nn.swap(model, qdsl.nn.recipe("hybrid"))
    assert kinds(model) == [qdsl.nn.TrainingLinear] * 4
    assert [(n, id(p)) for n, p in model.state_dict(keep_vars=True).items()] == [
        (n, id(p)) for n, p in before.items()
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["gguf_q4_0"], {}, "cannot hold the weights of these layers:\n  4:"),
        (["mxfp4", "rms_norm | mxfp8"], {}, "cannot hold the inputs"),
        (["mxfp4"], {"skip": "head"}, "no layer matches 'head'"),
        (["te_nvfp4_hadamard"], {"skip": "4"}, "do not cancel"),
        (["mxfp4", "primus_mxfp4_hadamard"], {}, "do not cancel"),
        (
            [qdsl.parse("format f { data: i8 = x decode = data }")],
            {},
            "cannot hold 0: its weights are wiped out",
        ),
        ([4], {}, "must be a Format"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(arguments, options, message):
    model = mlp()
    with pytest.raises(qdsl.QdslError, match=message):
        qdsl.nn.swap(model, *arguments, **options)
    assert kinds(model) == [nn.Linear] * 4


def test_a_subclass_of_linear_is_taken_and_the_head_is_not(caplog):
    with caplog.at_level("INFO", "qdsl"):
        names = swapped_names(qdsl.nn.swap(build("falcon"), "mxfp4"))
    assert len(names) == 4 and "lm_head" not in names
    assert "88% of the parameters quantized" in caplog.text


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_a_model_that_was_swapped_before_is_quantized_from_its_values(name):
    twice, reference = qdsl.nn.swap(build(name), "mxfp8"), build(name)
    reference.load_state_dict(decoded_state(twice))
    for model in (twice, reference):
        qdsl.nn.swap(model, "nf4")
    assert torch.equal(run(name, twice), run(name, reference))


def test_recipes_and_formats_follow_each_other():
    model, x = qdsl.nn.swap(mlp(), qdsl.nn.recipe("mxfp8")), normal(3, 32, dtype=torch.float32)
    assert torch.equal(qdsl.nn.swap(model, "mxfp8")(x), qdsl.nn.swap(mlp(), "mxfp8")(x))
    weight = model[3].weight.dequantize()
    qdsl.nn.swap(model, qdsl.nn.recipe("hybrid"), skip=["4"])
    assert kinds(model) == [qdsl.nn.TrainingLinear] * 3 + [qdsl.nn.Linear]
    assert torch.equal(model[3].weight, weight) and list(model[3].state_dict()) == ["weight", "bias"]


def test_a_recipe_trains_a_weight_that_is_stored_transposed():
    model, x = build("gpt2").float(), normal(3, 64, dtype=torch.float32)
    stored = model.transformer.h[0].mlp.c_fc
    weight, recipe = stored.weight.detach().T.contiguous().requires_grad_(), qdsl.nn.recipe("mxfp8")
    found = qdsl.nn.swap(model, recipe).transformer.h[0].mlp.c_fc(x)
    wanted = qdsl.nn.training_matmul(x, weight, recipe, stored.bias)
    (found.square() + wanted.square()).sum().backward()
    torch.testing.assert_close((found, stored.weight.grad.T), (wanted, weight.grad))
    again, once = (qdsl.nn.swap(each, "nf4") for each in (model, build("gpt2").float()))
    assert torch.equal(run("gpt2", again), run("gpt2", once))


@pytest.mark.parametrize("weights", ["mxfp8", qdsl.nn.recipe("mxfp8")])
def test_hooks_and_all_else_that_a_layer_had_are_kept(weights):
    model, calls = nn.Sequential(nn.Linear(32, 32)), []
    model[0].register_buffer("seen", torch.ones(1))
    model[0].note = "mine"
    zeroing = model[0].register_forward_hook(lambda _, args, result: result * 0)
    model[0].register_forward_pre_hook(lambda *_: calls.append("before"), with_kwargs=True)
    model[0].register_full_backward_hook(lambda *_: calls.append("backward"))
    model[0].register_load_state_dict_pre_hook(lambda layer, *_: calls.append(layer))
    result = qdsl.nn.swap(model, weights)(x := torch.ones(2, 32, requires_grad=True))
    result.sum().backward()
    model.load_state_dict(model.state_dict())
    assert not result.any() and calls == ["before", "backward", model[0]]
    assert model[0].note == "mine" and "0.seen" in model.state_dict()
    zeroing.remove()
    assert model(x).any()


@pytest.mark.parametrize("names", [("base_layer", "lora_A", "lora_B"), ("frozen", "down", "up")])
def test_adapters_are_left_alone(names):
    model, wanted = build("llama"), qdsl.nn.swap(build("llama"), "nvfp4")
    attention = model.model.layers[0].self_attn
    attention.v_proj = Adapted(attention.v_proj, *names)
    qdsl.nn.swap(model, "nvfp4", skip=[f"*.{names[1]}"])
    assert swapped_names(attention.v_proj) == [names[0]]
    assert torch.equal(run("llama", model), run("llama", wanted))


@torch.no_grad()
def test_a_parent_that_reads_the_weight_works():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True), 2
    ).eval()
    wanted = model(x := torch.randn(2, 5, 64))
    assert len(swapped_names(qdsl.nn.swap(model, "gguf_q8_0"))) == 6
    assert 0 < gap(model(x), wanted) < 0.01


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.data.clamp_(0, 1),
        lambda w: nn.init.normal_(w),
        lambda w: setattr(w, "data", 0),
        lambda w: operator.setitem(w, 0, 0),
        lambda w: operator.imul(w, 2),
        lambda w: torch.ones(20, 32, out=w),
    ],
)
def test_a_parent_that_writes_the_weight_is_refused_by_name(write):
    with pytest.raises(qdsl.QdslError, match="the weight of '3' is quantized"):
        write(qdsl.nn.swap(mlp(), "mxfp8")[3].weight)


def test_a_layer_kept_in_float32_still_runs_in_float32(tmp_path):
    model = auto_class("t5").from_pretrained(save(build("t5", torch.float16), tmp_path))
    wo = model.encoder.block[0].layer[1].DenseReluDense.wo
    wo.weight.data *= 1e5  # so that its results pass the largest float16
    wanted = model.encoder(IDS).last_hidden_state
    assert gap(qdsl.nn.swap(model.encoder, "gguf_q8_0")(IDS).last_hidden_state, wanted) < 0.03


def test_save_pretrained_writes_no_weights_that_would_reload_as_noise(tmp_path):
    model = build("llama")
    qdsl.nn.swap(model.model.layers, "gguf_q8_0")
    with pytest.raises(qdsl.QdslError, match="qdsl convert"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.full
def test_smollm2_generates_text_with_the_perplexity_that_eval_reports():
    transformers = pytest.importorskip("transformers")
    from qdsl import evaluation

    name, format, options = "HuggingFaceTB/SmolLM2-135M-Instruct", qdsl.load("gguf_q4_1"), {"tokens": 512}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    qdsl.nn.swap(model.to("cuda" if torch.cuda.is_available() else "cpu"), format)
    (reported,) = evaluation.evaluate(name, {"": format}, **options).results
    found = evaluation.perplexity(model, tokenizer, **options)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to(model.device), max_new_tokens=8, do_sample=False)
    answer = tokenizer.decode(tokens[0, -8:])
    print(f"perplexity {found:.3f}, reported {reported.perplexity:.3f}: {answer!r}")
    assert "Paris" in answer
    # The two sum in different orders, and every layer rounds to bfloat16.
    assert found == pytest.approx(reported.perplexity, rel=0.01)
