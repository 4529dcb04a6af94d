"""What `evaluate` takes beside formats: loaded models, checkpoints, and formats for the KV cache."""

import shutil

import pytest
import torch

import qdsl
from qdsl import QdslError
from qdsl.checkpoints import convert
from qdsl.evaluation import evaluate, originals, perplexity, rounding, scores
from qdsl.evaluation.texts import read_text
from tests.support.architectures import IDS, build, run
from tests.support.models import edit_json, raw_tensors, write_gguf, write_llama
from tests.support.tensors import normal

transformers = pytest.importorskip("transformers")

TEXT = read_text()[:60]
EXACT = "format exact { data: dtype = x decode = data }"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )


def test_a_loaded_model_scores_as_its_folder_and_stays_as_it_is(llama):
    model = load(llama).train()
    before = {key: (each.data_ptr(), each.clone()) for key, each in model.state_dict().items()}
    found, wanted = (evaluate(each, ["nf4", EXACT], TEXT, activations="mxfp8") for each in (model, llama))
    assert found.results == wanted.results
    assert [result.format for result in found.results] == ["nf4", "exact"]
    for key, each in model.state_dict().items():
        assert each.data_ptr() == before[key][0] and torch.equal(each, before[key][1])
    assert model.training and not any(module._forward_pre_hooks for module in model.modules())


def test_a_swapped_model_is_the_original_that_is_scored(llama):
    model, tokenizer = (
        qdsl.nn.swap(load(llama), "gguf_q4_0"),
        transformers.AutoTokenizer.from_pretrained(llama),
    )
    report = evaluate(model, (), TEXT)
    assert report.original_bits_per_weight == 4.5
    assert report.original_perplexity == pytest.approx(perplexity(model, tokenizer, TEXT), rel=1e-2)
    assert isinstance(model.model.layers[0].mlp.up_proj, qdsl.nn.Linear)


def test_the_whole_models_bits_are_those_of_its_checkpoint(llama, tmp_path):
    convert(llama, qdsl.load("compressed_mxfp4"), tmp_path, skip=["*.o_proj"])
    report = evaluate(llama, "compressed_mxfp4", TEXT, skip=["*.o_proj"])
    nbytes = sum(tensor.nbytes for tensor in raw_tensors(tmp_path).values())
    assert report.results[0].model_bits_per_weight == 8 * nbytes / report.parameters
    assert report.original_model_bits_per_weight == 16


def test_checkpoints_are_rows(llama, tmp_path):
    convert(llama, qdsl.load("compressed_nvfp4"), theirs := tmp_path / "theirs")
    (theirs / "qdsl.json").unlink()  # and so it is as llm-compressor leaves it
    made, stored, plain = evaluate(llama, ["compressed_nvfp4", str(theirs), llama], TEXT).results
    assert (stored.method, stored.perplexity, stored.snr_db) == ("stored", made.perplexity, made.snr_db)
    assert (plain.bits_per_weight, plain.kl_divergence) == (16, 0)
    edit_json(shutil.copytree(llama, tmp_path / "other") / "config.json", vocab_size=300)
    with pytest.raises(QdslError, match="is not of this model"):
        evaluate(llama, [tmp_path / "other"], TEXT, progress=pytest.fail)


def test_a_checkpoint_keeps_its_format_for_activations(llama, tmp_path):
    convert(llama, qdsl.load("mxfp8"), tmp_path, activations=qdsl.load("nvfp4"))
    made, stored = evaluate(llama, "mxfp8", TEXT, activations="nvfp4"), evaluate(llama, tmp_path, TEXT)
    assert made.results[0].perplexity == stored.results[0].perplexity
    assert made.sees_later_tokens == stored.sees_later_tokens == ["nvfp4"]


@pytest.mark.parametrize("spec", ["nvfp4", "fp8_block", "mxfp4", "fp8_per_token"])
def test_the_formats_that_see_later_tokens_are_those_in_which_a_later_row_counts(spec):
    format, x = qdsl.load(spec), normal(4, 128)
    changed = format.fake_quantize(x)[0] != format.fake_quantize(torch.cat([x[:3], 13 * x[3:]]))[0]
    assert rounding.sees_later_tokens(format) == changed.any()


def test_attention_sees_the_quantized_keys_and_values(llama):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attention(module, query, key, value, *others, **named):
        rounded = (qdsl.load("mxfp4").fake_quantize(each.contiguous()) for each in (key, value))
        return sdpa_attention_forward(module, query, *rounded, *others, **named)

    transformers.AttentionInterface.register("rounded", attention)
    (model := load(llama)).set_attn_implementation("rounded")
    (result,) = evaluate(llama, (), TEXT, kv="mxfp4").results
    assert result.perplexity == perplexity(model, transformers.AutoTokenizer.from_pretrained(llama), TEXT)
    assert (result.format, result.bits_per_weight) == ("unquantized", 16) and result.kl_divergence > 0


@pytest.mark.parametrize(
    ("spec", "heads", "sizes", "most"),
    [
        ("signed_hadamard | mxfp8", 2, (32, 32), 0.05),
        ("nvfp4_kv", 2, (32, 32), 0.15),
        ("turboquant_kv", 2, (128, 128), 0.15),
        ("deepseek_v32_kv", 1, (512, 64), 0.05),
        ("deepseek_v32_indexer", 2, (128, 128), 0.05),
    ],
)
def test_caches_with_rotations_pages_and_joined_keys_and_values(spec, heads, sizes, most):
    states = [normal(1, heads, 5, size, seed=seed) for seed, size in enumerate(sizes)]
    found = rounding.rounding_cache(build("llama"), qdsl.load(spec)).update(*states, 0)
    errors = [
        ((after - before).norm() / before.norm()).item() for after, before in zip(found, states, strict=True)
    ]
    assert errors[0] > 0 and max(errors) < most


def test_a_cache_that_cannot_be_held_is_refused(llama):
    with pytest.raises(QdslError, match="gguf_q4_k cannot hold a KV cache of 2 heads"):
        evaluate(llama, "nf4", TEXT, kv="gguf_q4_k", progress=pytest.fail)
    with pytest.raises(QdslError, match="has no KV cache"):
        evaluate(
            build("mamba"), (), TEXT[:9], kv="mxfp8", tokenizer=lambda *_, **__: {"input_ids": [3, 4, 5]}
        )


@pytest.mark.parametrize("name", ["gemma2", "mamba"])
def test_the_originals_logits_are_made_again_from_what_its_head_was_given(name):
    """Gemma caps its logits after the head."""
    model = build(name)
    logits, again = originals.record(model, IDS[0])
    qdsl.nn.swap(model, "mxfp4")
    assert torch.equal(again(), logits) and not torch.equal(run(name, model)[0, :-1], logits.float())
    assert [each.shape for each in again.args if torch.is_tensor(each)] == [(1, 12, 64), (12,)]


def test_standard_errors_allow_for_correlated_neighbours():
    """Of 250,000 standard normals, it is 1 / 500. Saying each one 10 times over must not shrink that."""
    values = normal(250_000, dtype=torch.float64)
    assert scores.standard_error(values) == pytest.approx(1 / 500, rel=0.1)
    assert scores.standard_error(values.repeat_interleave(10)) == pytest.approx(1 / 500, rel=0.1)


def test_a_paired_error_is_less_than_either_rows_own(llama):
    first, second = evaluate(llama, {"a": "mxfp4", "b": "mxfp4_swizzled"}, TEXT).results
    assert first.kl_error == second.kl_error > 0 == first.paired_kl_errors[1]


def test_a_gguf_file_is_a_row(llama, tmp_path):
    write_gguf(load(llama).cpu(), tmp_path / "f32.gguf")
    convert(tmp_path / "f32.gguf", qdsl.load("gguf_q4_0"), tmp_path / "q4.gguf")
    made, stored = evaluate(llama, ["gguf_q4_0", tmp_path / "q4.gguf"], TEXT).results
    assert (stored.bits_per_weight, stored.perplexity, stored.snr_db) == (4.5, made.perplexity, made.snr_db)
