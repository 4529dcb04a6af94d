import copy

import pytest
import torch
from torch import nn

import qdsl
from qdsl import checkpoints
from tests.support.tensors import normal

TOKENS = torch.arange(12)[None]


def mlp():
    torch.manual_seed(0)
    shared = nn.Linear(32, 32)
    return nn.Sequential(shared, nn.ReLU(), shared, nn.Linear(32, 20), nn.Linear(20, 4))


def kinds(model):
    return [type(layer) for layer in model if not isinstance(layer, nn.ReLU)]


def language_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 128, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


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
        ([4], {}, "must be a Format"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(arguments, options, message):
    model = mlp()
    with pytest.raises(qdsl.QdslError, match=message):
        qdsl.nn.swap(model, *arguments, **options)
    assert kinds(model) == [nn.Linear] * 4


@pytest.mark.parametrize(
    ("family", "spec"), [("llama", "compressed_w4a16"), ("llama", "nf4"), ("gpt2", "mxfp4")]
)
@torch.no_grad()
def test_loading_a_checkpoint_equals_swapping(tmp_path, family, spec):
    original = language_model(family)
    original.save_pretrained(tmp_path / "model")
    checkpoints.convert(tmp_path / "model", qdsl.load(spec), tmp_path / "out")
    hollow = copy.deepcopy(original)
    for parameter in hollow.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta")))
    wanted = qdsl.nn.swap(original, spec)(TOKENS).logits
    assert type(original.lm_head) is nn.Linear
    for model in (language_model(family), hollow):
        qdsl.nn.load(model, tmp_path / "out")
        assert sum(isinstance(layer, qdsl.nn.Linear) for layer in model.modules()) >= 4
        assert torch.equal(model(TOKENS).logits, wanted)
    with pytest.raises(qdsl.QdslError, match="does not fit the model"):
        qdsl.nn.load(mlp(), tmp_path / "out")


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
