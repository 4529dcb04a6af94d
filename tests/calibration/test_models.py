"""Calibrating whole models: by `swap`, by `convert`, and on many architectures."""

import threading

import pytest
import torch

import qdsl
from qdsl import QdslError
from qdsl.calibration import Gptq, layers, layerwise, streaming
from qdsl.calibration.streaming import Streaming
from qdsl.calibration.texts import calibration_windows
from qdsl.checkpoints import convert
from qdsl.evaluation import evaluate
from qdsl.evaluation.texts import read_text
from qdsl.nn.language_models import load_gguf_model
from tests.support.architectures import ARCHITECTURES, IDS, build, decoded_state, gap, hollow, run
from tests.support.models import REAL_MODEL, save, snapshot, write_gguf, write_llama, write_shards
from tests.support.tensors import normal

transformers = pytest.importorskip("transformers")

INT4 = qdsl.load("compressed_w4a16(block = 1x32)")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHORT = Gptq(tokens=256, context=16)
# So few words that the inputs of a random model's layers are as correlated as those of a trained one.
TEXT = Gptq(IDS[0][torch.randint(12, (32, 12), generator=torch.Generator().manual_seed(0))])
READ_TEXT = [name for name, each in ARCHITECTURES.items() if each.inputs in ("text", "pair", "both")]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def sweep(*usual):
    return [pytest.param(name, marks=() if name in usual else pytest.mark.full) for name in READ_TEXT]


def assert_same_weights(found, wanted):
    found, wanted = decoded_state(found), decoded_state(wanted)
    assert [key for key in wanted if not torch.equal(found[key], wanted[key])] == []


@pytest.mark.parametrize("name", sweep("gpt2", "gpt_oss"))
def test_a_calibrated_model_is_nearer_to_the_original(name):
    def outputs(model):
        ids = TEXT.text
        return model(ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})[0]

    nearest, calibrated = (qdsl.nn.swap(build(name), INT4, calibrate=each) for each in (None, TEXT))
    wanted = outputs(build(name))
    assert gap(outputs(calibrated), wanted) < 0.9 * gap(outputs(nearest), wanted)


@pytest.mark.parametrize("kind", [None, "qdsl"])
@pytest.mark.parametrize("name", sweep("mixtral", "nomic_bert"))
def test_a_checkpoint_has_the_weights_that_swap_gives(name, kind, tmp_path):
    """Experts are stored apart, and some models store their layers joined."""
    plan = convert(save(build(name), tmp_path / "in"), INT4, tmp_path / "out", kind=kind, calibrate=TEXT)
    skip = [each.name for each in plan.inventory.layers if each not in plan.chosen]
    wanted = qdsl.nn.swap(build(name).to(DEVICE), INT4, skip=skip, calibrate=TEXT).cpu()
    assert_same_weights(qdsl.nn.load(hollow(name), tmp_path / "out"), wanted)


def test_a_gguf_file_has_the_weights_that_swap_gives(tmp_path):
    model, format = build("llama", torch.float32), qdsl.load("gguf_q4_0_imatrix")
    layers = {"*down*": qdsl.load("gguf_q8_0")}
    done = convert(
        write_gguf(model, tmp_path / "in.gguf"), format, tmp_path / "out.gguf", layers=layers, calibrate=TEXT
    )
    assert str(done).endswith("Calibrated by GPTQ")
    wanted = qdsl.nn.swap(model.to(DEVICE), format, layers=layers, calibrate=TEXT).cpu()
    assert_same_weights(load_gguf_model(tmp_path / "out.gguf", torch.float32), wanted)


def test_a_folder_in_a_format_with_importance(llama, tmp_path):
    convert(llama, qdsl.load("gguf_q4_0_imatrix"), tmp_path, calibrate=TEXT, skip=["*.mlp.*", "*.1.*"])
    with pytest.raises(QdslError, match="'importance' must be given"):
        convert(llama, qdsl.load("gguf_q4_0_imatrix"), tmp_path / "other")
    assert (
        qdsl.checkpoints.load_folder(tmp_path)["model.layers.0.self_attn.q_proj.weight"].nbytes
        == 64 * 64 * 4.5 / 8
    )


def test_a_layer_is_calibrated_on_what_the_quantized_layers_before_it_give(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
    x, seen, quantize = normal(6, 5, 64, dtype=torch.float32), [], layers.LayerCalibrator.quantize

    def watch(self, layer, inputs):
        seen.append([rows for (rows,) in inputs])
        return quantize(self, layer, inputs)

    monkeypatch.setattr(layers.LayerCalibrator, "quantize", watch)
    monkeypatch.setattr(layerwise, "BATCH_TOKENS", 10)
    qdsl.nn.swap(model, INT4, calibrate=Gptq(x))
    assert list(map(len, seen)) == [3, 3]
    torch.testing.assert_close(torch.cat(seen[1]), model[:2](x).flatten(0, 1).detach())


def test_importance_is_each_columns_mean_square():
    format, model = qdsl.load("gguf_q4_0_imatrix"), torch.nn.Sequential(torch.nn.Linear(64, 16))
    sizes = 2 ** torch.arange(64.0).remainder(5)
    wanted = format.quantize(model[0].weight.detach(), importance=sizes.square() / 64)
    qdsl.nn.swap(model, format, calibrate=Gptq(sizes.diag()[None]))  # which are not correlated
    assert model[0].quantized.tobytes("blocks") == wanted.tobytes("blocks")


def test_only_one_block_at_a_time_is_on_the_device(monkeypatch):
    model, present, most = build("llama", num_hidden_layers=3), set(), []
    monkeypatch.setattr(Streaming, "_bring", lambda _, new: (present.update(new), most.append(len(present))))
    monkeypatch.setattr(Streaming, "_send_home", lambda _, old: present.difference_update(old))
    qdsl.nn.swap(model, INT4, calibrate=SHORT)
    plain = build("llama", num_hidden_layers=1)
    assert max(most) == len([*plain.parameters(), *plain.buffers()]) and not present


@pytest.mark.gpu
def test_a_model_that_the_gpu_cannot_hold_gives_the_same_checkpoint(llama, tmp_path, monkeypatch):
    convert(llama, INT4, tmp_path / "resident", calibrate=SHORT)
    monkeypatch.setattr(streaming, "RESIDENT_SHARE", 0)
    convert(llama, INT4, tmp_path / "streamed", calibrate=SHORT)
    assert snapshot(tmp_path / "streamed") == snapshot(tmp_path / "resident")


def test_the_sample_follows_its_seed_and_the_models_distribution():
    model = build("llama")
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=list(range(96)))
    state = torch.get_rng_state()
    first, again, other = (
        torch.stack(calibration_windows(model, Gptq(tokens=3000, context=3, seed=seed))) for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other) and first.shape == (1000, 3)
    assert (first[:, 0] == 1).all() and torch.equal(state, torch.get_rng_state())
    logs = model(first[:, :2]).logits[:, -1].float().log_softmax(-1)
    entropy = -(logs.exp() * logs).sum(1).mean().item()
    assert -logs.gather(1, first[:, 2:]).mean().item() == pytest.approx(entropy, abs=0.1)


def test_eval_reports_what_convert_writes(llama, tmp_path):
    options = {"calibrate": SHORT, "layers": {"*.down_proj": qdsl.load("nf4")}}
    format, text = qdsl.load("nvfp4"), read_text()[:100]
    assert "Calibrated by GPTQ" in str(convert(llama, format, tmp_path, **options))
    made, stored = evaluate(llama, [format, tmp_path], text, **options).results
    assert made.method == stored.method == "gptq" and stored.paired_kl_errors == [0, 0]
    for figure in ("perplexity", "kl_divergence", "bits_per_weight", "model_bits_per_weight", "snr_db"):
        assert getattr(made, figure) == pytest.approx(getattr(stored, figure), rel=1e-12)
    tensors = qdsl.checkpoints.load_folder(tmp_path)
    assert (
        len({tensors[f"model.layers.0.self_attn.{name}_proj.weight"]["outer"].item() for name in "qkv"}) == 1
    )


def test_an_interrupted_conversion_resumes_at_its_layer(llama, tmp_path, monkeypatch):
    def interrupt(what, done, _):
        if (what, done) == ("calibrating", 9):
            raise KeyboardInterrupt

    threads, later = threading.active_count(), []
    with pytest.raises(KeyboardInterrupt):
        convert(llama, INT4, tmp_path / "resumed", calibrate=SHORT, progress=interrupt)
    assert threading.active_count() == threads
    for other in (None, Gptq(tokens=256, context=16, seed=1)):
        with pytest.raises(QdslError, match="with other options"):
            convert(llama, INT4, tmp_path / "resumed", calibrate=other)
    convert(llama, INT4, tmp_path / "whole", calibrate=SHORT)
    (tmp_path / "resumed/.unfinished/.calibrated/3.safetensors").write_bytes(b"damaged")
    quantize = layers.LayerCalibrator.quantize
    monkeypatch.setattr(layers.LayerCalibrator, "quantize", lambda *args: later.append(1) or quantize(*args))
    monkeypatch.setattr(transformers.GenerationMixin, "generate", pytest.fail)
    convert(llama, INT4, tmp_path / "resumed", calibrate=SHORT)
    assert len(later) == 14 - 9 + 1
    assert snapshot(tmp_path / "resumed") == snapshot(tmp_path / "whole")


def test_layers_that_no_text_reaches_are_rounded_to_nearest(caplog):
    nearest, calibrated = (qdsl.nn.swap(build("llava"), INT4, calibrate=each) for each in (None, TEXT))
    assert "never reached model.vision_tower" in caplog.text
    assert_same_weights(calibrated.model.vision_tower, nearest.model.vision_tower)
    assert gap(run("llava", calibrated), run("llava", build("llava"))) < 0.5


def test_a_failure_in_the_model_leaves_it_as_it_was():
    model, threads = build("llama"), threading.active_count()
    with (
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        qdsl.nn.swap(model, INT4, calibrate=TEXT)
    assert (
        torch.equal(run("llama", model), run("llama", build("llama"))) and threading.active_count() == threads
    )
    model.model.layers[0].post_attention_layernorm.weight.data[0] = torch.inf
    with pytest.raises(QdslError, match="gate_proj: its inputs are not finite"):
        qdsl.nn.swap(model, INT4, calibrate=TEXT)


@pytest.mark.parametrize(
    ("name", "calibrate", "message"),
    [
        ("llama", lambda: "awq", "unknown calibration 'awq'"),
        ("llama", lambda: Gptq(IDS + 96), "integers from 0 to 95"),
        ("llama", lambda: Gptq(IDS[0]), r"must be \[windows, tokens\]"),
        ("llama", lambda: Gptq(tokens=0), "2 or more"),
        ("bert", lambda: "gptq", "cannot write its own text"),
        ("vit", lambda: "gptq", "reads no text"),
    ],
)
def test_mistakes(name, calibrate, message):
    with pytest.raises(QdslError, match=message):
        qdsl.nn.swap(build(name), INT4, calibrate=calibrate())


def test_a_refused_conversion_writes_nothing(llama, tmp_path):
    with pytest.raises(QdslError, match=r"cannot run .* to calibrate it"):
        convert(write_shards(tmp_path / "in"), INT4, tmp_path / "out", calibrate="gptq")
    with pytest.raises(QdslError, match="must be given"):
        convert(llama, qdsl.load("fp8_static"), tmp_path / "out", calibrate="gptq")
    with pytest.raises(QdslError, match="2 or more tokens"):
        convert(llama, INT4, tmp_path / "out", calibrate=Gptq(""))
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_gptq_takes_a_third_off_a_real_models_divergence():
    nearest, calibrated = evaluate(REAL_MODEL, "nvfp4", calibrate=["nearest", "gptq"]).results
    assert calibrated.kl_divergence < 0.7 * nearest.kl_divergence
