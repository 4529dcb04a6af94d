import time
from math import inf

import pytest
import torch

import qdsl
from qdsl import QdslError
from qdsl.checkpoints import convert
from qdsl.evaluation import evaluate, perplexity
from qdsl.evaluation.texts import read_text
from tests.support.models import REAL_MODEL, raw_tensors, write_gpt2, write_llama

transformers = pytest.importorskip("transformers")

TEXT = read_text()[:100]
EXACT = qdsl.parse("format exact { data: dtype = x decode = data }")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def named(*specs):
    return {spec: qdsl.load(spec) for spec in specs}


def test_figures_of_three_formats(llama):
    report = evaluate(llama, named("mxfp4", "gguf_q8_0") | {"exact": EXACT}, TEXT, context=64)
    coarse, fine, exact = report.results
    assert (report.tokens, report.context, report.quantized_parameters) == (
        98,
        64,
        2 * 64 * (4 * 64 + 3 * 192),
    )
    assert [result.bits_per_weight for result in report.results] == [4.25, 8.5, 16]
    assert coarse.snr_db < fine.snr_db < exact.snr_db == inf
    assert coarse.kl_divergence > fine.kl_divergence > exact.kl_divergence == 0
    assert exact.perplexity == report.original_perplexity
    weight = raw_tensors(llama)["model.layers.1.mlp.up_proj.weight"]
    error = weight.double() - qdsl.load("mxfp4").fake_quantize(weight).double()
    expected = 20 * torch.log10(weight.double().norm() / error.norm()).item()
    assert coarse.layer_snr_db["model.layers.1.mlp.up_proj"] == pytest.approx(expected)


def test_perplexity_is_that_of_transformers_own_loss(llama):
    model, tokenizer = load(llama)
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"][:, :80].to(DEVICE)
    expected = model(ids, labels=ids).loss.exp().item()
    assert perplexity(model, tokenizer, TEXT, tokens=80) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_every_window_starts_with_bos_and_predicts_all_its_text(adds_bos, llama):
    class Tokenizer:
        bos_token_id = 1

        def __call__(self, text, add_special_tokens=True, **_):
            return {
                "input_ids": [1] * (adds_bos and add_special_tokens) + [int(word) for word in text.split()]
            }

    model, windows = load(llama)[0], []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: windows.extend(args[0].tolist()))
    perplexity(model, Tokenizer(), "3 4 5 6 7 8 9 10", context=4, tokens=7)
    assert windows == [[1, 3, 4, 5], [1, 6, 7, 8], [1, 9]]


def test_rotations_that_cancel_are_no_error(llama):
    rotated = qdsl.load("signed_hadamard | mxfp8")
    (result,) = evaluate(llama, {"": rotated}, TEXT, activations=rotated).results
    assert result.snr_db > 25 and result.kl_divergence < 0.01


def test_a_converted_model_has_the_reported_perplexity(llama, tmp_path):
    pytest.importorskip("compressed_tensors")
    format, skip = qdsl.load("compressed_nvfp4"), ["*.o_proj"]
    convert(llama, format, tmp_path, skip=skip)
    (result,) = evaluate(llama, {"": format}, TEXT, skip=skip).results
    assert perplexity(*load(tmp_path), TEXT) == result.perplexity


def test_activations_are_quantized_at_each_layers_input(llama):
    format = qdsl.load("mxfp4")
    report = evaluate(llama, {"exact": EXACT}, TEXT, activations=format)
    model, tokenizer = load(llama)
    assert report.original_perplexity == perplexity(model, tokenizer, TEXT)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args: format.quantize(args[0]).dequantize())
    assert report.results[0].perplexity == perplexity(model, tokenizer, TEXT) != report.original_perplexity


def test_transposed_weights_and_few_positions(tmp_path):
    report = evaluate(write_gpt2(tmp_path), named("ptpc_fp8"), TEXT, skip=["*.attn.*", "*.c_proj"])
    assert report.context == 48
    assert report.results[0].bits_per_weight == 8 + 32 / 32  # c_fc has 32 inputs and 128 outputs


@pytest.mark.parametrize(
    ("specs", "options", "message"),
    [
        (["mxfp4", "gguf_q4_k"], {}, "gguf_q4_k cannot hold the weights"),
        (["mxfp4"], {"activations": qdsl.load("fp8_static")}, "fp8_static cannot hold the inputs"),
        (["te_nvfp4_hadamard"], {}, "do not cancel"),
        (["mxfp4"], {"activations": qdsl.load("te_nvfp4_hadamard")}, "do not cancel"),
        (["mxfp4"], {"text": "a"}, "2 or more tokens"),
        (["mxfp4"], {"text": ""}, "2 or more tokens"),
    ],
)
def test_refusals_come_before_any_work(specs, options, message, llama):
    with pytest.raises(QdslError, match=message):
        evaluate(llama, named(*specs), progress=pytest.fail, **options)


@pytest.mark.full
def test_six_formats_on_a_real_model_in_ten_minutes():
    start = time.monotonic()
    report = evaluate(REAL_MODEL, named("gguf_q8_0", "mxfp8", "mxfp6", "nvfp4", "mxfp4", "fp3"))
    assert time.monotonic() - start < 600
    divergences = [result.kl_divergence for result in report.results]
    assert divergences == sorted(divergences)
    assert report.results[0].perplexity == pytest.approx(report.original_perplexity, rel=0.01)
