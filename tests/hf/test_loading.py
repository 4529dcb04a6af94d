"""`from_pretrained` and `save_pretrained`, against `qdsl.nn.load` and `swap`."""

import copy
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

import qdsl
from qdsl.checkpoints import convert, load_folder
from qdsl.evaluation import evaluate, perplexity
from tests.support.architectures import ARCHITECTURES, IDS, auto_class, build, decoded_state, hollow, run
from tests.support.models import REAL_MODEL, edit_json, edit_tensors, raw_tensors, save
from tests.support.specs import MINE
from tests.support.tensors import bits, stored

transformers = pytest.importorskip("transformers")
QdslConfig = pytest.importorskip("qdsl.hf").QdslConfig
Auto = transformers.AutoModelForCausalLM

SAMPLE = "gpt2", "mixtral", "gpt_oss"


def open_whole(name, folder, **options):
    model, report = auto_class(name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def state(model):
    return {key: bits(tensor) for key, tensor in model.state_dict().items()}


def contents(folder):
    return {
        key: stored(t) if isinstance(t, qdsl.Quantized) else bits(t) for key, t in load_folder(folder).items()
    }


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    build("llama").save_pretrained(folder, max_shard_size="40KB")
    return folder


@pytest.fixture(scope="module")
def converted(plain, tmp_path_factory):
    convert(plain, MINE, folder := tmp_path_factory.mktemp("converted"))
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.full) for name in ARCHITECTURES]
)
def test_every_way_in_and_out_keeps_the_same_bits(name, tmp_path):
    convert(save(build(name), tmp_path / "plain"), MINE, tmp_path / "converted")
    wanted = qdsl.nn.load(hollow(name), tmp_path / "converted")
    opened = open_whole(name, tmp_path / "converted")
    quantized = open_whole(name, tmp_path / "plain", quantization_config=QdslConfig(MINE))
    assert state(opened) == state(quantized) == state(wanted)
    for number, model in enumerate([opened, quantized, qdsl.nn.swap(build(name), MINE)]):
        model.save_pretrained(folder := tmp_path / str(number), max_shard_size="20KB")
        again = open_whole(name, folder)
        torch.testing.assert_close(decoded_state(again), decoded_state(model), rtol=0, atol=0)
        if "nomic" not in name and "jina" not in name:  # whose fused weights `convert` stores apart
            assert contents(folder) == contents(tmp_path / "converted")
    assert state(qdsl.nn.load(hollow(name), tmp_path / "0")) == state(wanted)
    wanted.config._is_quantized = True  # as `from_pretrained` sets it; Jamba then computes another way
    assert torch.equal(run(name, opened), run(name, wanted))  # last, since RWKV rescales its weights


@pytest.mark.parametrize("spec", ["marlin_int4(block = 1x32)", "fp8_block(block = 96x32)"])
def test_a_swapped_model_is_saved_also_where_its_stacks_cannot_be_cut(spec, tmp_path):
    model = qdsl.nn.swap(build("qwen3_moe"), spec, "ptpc_fp8")
    for _ in range(2):
        again = open_whole("qwen3_moe", save(model, tmp_path))
        assert torch.equal(run("qwen3_moe", again), run("qwen3_moe", model))
    assert ("model.layers.0.mlp.experts.0.up_proj.weight" in raw_tensors(tmp_path)) == ("marlin" in spec)


@pytest.mark.parametrize(
    ("weights", "activations"), [("ptpc_fp8", "ptpc_fp8"), ("te_nvfp4_hadamard", "te_nvfp4_hadamard")]
)
def test_a_format_for_activations_is_saved_with_the_weights(weights, activations, plain, tmp_path):
    options = {"activations": activations, "skip": ["*.o_proj"]}
    model = Auto.from_pretrained(plain, quantization_config=QdslConfig(weights, **options))
    wanted = run("llama", qdsl.nn.swap(build("llama"), weights, **options))
    for each in (model, open_whole("llama", save(model, tmp_path)), qdsl.nn.load(hollow("llama"), tmp_path)):
        assert torch.equal(run("llama", each), wanted)
        assert type(each.model.layers[0].self_attn.o_proj) is torch.nn.Linear


def test_the_dtype_and_the_head_are_the_callers(plain, converted):
    wide = Auto.from_pretrained(plain, dtype=torch.float32, quantization_config=QdslConfig("nf4"))
    assert state(wide) == state(qdsl.nn.swap(build("llama").float(), "nf4"))
    assert Auto.from_pretrained(converted, dtype=torch.float16)(IDS).logits.dtype == torch.float16
    trunk = transformers.AutoModel.from_pretrained(converted)
    assert state(trunk) == state(Auto.from_pretrained(converted).model)


def test_a_layer_kept_in_float32_gets_its_weight_decoded(tmp_path):
    convert(save(build("t5", torch.float32), tmp_path / "plain"), MINE, tmp_path / "out")
    wo = open_whole("t5", tmp_path / "out", dtype=torch.float16).encoder.block[0].layer[1].DenseReluDense.wo
    weight = load_folder(tmp_path / "out")["encoder.block.0.layer.1.DenseReluDense.wo.weight"]
    assert wo.weight.dtype == torch.float32 and torch.equal(wo.weight, weight.dequantize())


def test_weights_from_other_files_are_quantized_too(tmp_path):
    build("llama").config.save_pretrained(tmp_path)
    torch.save(build("llama").state_dict(), tmp_path / "pytorch_model.bin")
    model = Auto.from_pretrained(tmp_path, quantization_config=QdslConfig(MINE))
    assert state(model) == state(qdsl.nn.swap(build("llama"), MINE))


@pytest.mark.parametrize("on_the_fly", [False, True])
@pytest.mark.parametrize("name", ["qwen2", "gpt_oss"])
def test_a_device_map_may_offload(name, on_the_fly, tmp_path):
    pytest.importorskip("accelerate")
    convert(save(build(name), tmp_path / "plain"), MINE, tmp_path / "converted")
    options = {"quantization_config": QdslConfig(MINE)} if on_the_fly else {}
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options |= {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path / "disk"}
    model = open_whole(name, tmp_path / ("plain" if on_the_fly else "converted"), **options)
    wanted = run(name, qdsl.nn.load(hollow(name), tmp_path / "converted"))
    assert torch.equal(run(name, model), wanted) and model.model.layers[0].self_attn.q_proj.bias.is_meta
    with pytest.warns(match="offloaded"):
        assert contents(save(model, tmp_path / "saved")) == contents(tmp_path / "converted")


def test_an_automatic_device_map_counts_the_quantized_size(tmp_path):
    pytest.importorskip("accelerate")
    original = build("llama", num_hidden_layers=8)
    options = {"device_map": "auto", "max_memory": {"cpu": original.get_memory_footprint() * 6 // 10}}
    model = Auto.from_pretrained(save(original, tmp_path), quantization_config=QdslConfig(MINE), **options)
    assert not any(each.is_meta for each in model.parameters())
    assert model.get_memory_footprint() < options["max_memory"]["cpu"]


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.full),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_it_generates_under_torch_compile(name, device, backend, tmp_path):
    options = {"quantization_config": QdslConfig(MINE), "device_map": device}
    model = Auto.from_pretrained(save(build(name, torch.float32), tmp_path), **options)
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    wanted = model.generate(IDS.to(device), disable_compile=True, **options)
    if device == "cpu":  # on a GPU, `generate` compiles by itself
        model.forward = torch.compile(model.forward, fullgraph=True, backend=backend, dynamic=False)
    assert torch.equal(model.generate(IDS.to(device), **options), wanted)


def test_it_is_copied_and_dequantized(converted):
    model = Auto.from_pretrained(converted)
    twin = copy.deepcopy(model).dequantize()
    assert type(twin.model.layers[0].mlp.up_proj) is torch.nn.Linear and not hasattr(twin, "hf_quantizer")
    torch.testing.assert_close(twin.state_dict(), decoded_state(model), rtol=0, atol=0)


def test_saving_into_the_converted_folder_replaces_its_model(plain, tmp_path):
    convert(plain, MINE, tmp_path)
    model = qdsl.nn.swap(Auto.from_pretrained(tmp_path), "nf4")
    assert state(Auto.from_pretrained(save(model, tmp_path))) == state(model)
    assert state(qdsl.nn.load(hollow("llama"), tmp_path)) == state(model)


def test_what_is_damaged_or_does_not_fit_is_refused(plain, converted, tmp_path):
    with pytest.raises(qdsl.QdslError, match=r"is \[64, 128\], and not \[64, 96\]"):
        Auto.from_pretrained(converted, intermediate_size=96)
    with pytest.raises(qdsl.QdslError, match="cannot hold the weights of these layers"):
        Auto.from_pretrained(plain, quantization_config=QdslConfig("rms_norm | mxfp8"))
    with pytest.raises(qdsl.QdslError, match="has no such weights"):
        Auto.from_pretrained(save(build("llama"), tmp_path), config=saved_config(converted))
    part = "model.layers.0.mlp.up_proj.weight:scale"
    edit_tensors(
        save(Auto.from_pretrained(converted), tmp_path) / "model.safetensors", lambda _: {part: None}
    )
    with pytest.raises(qdsl.QdslError, match=f"lacks '{part}'"):
        Auto.from_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_json(tmp_path / "config.json", quantization_config=settings | {"version": 99})
    with pytest.raises(qdsl.QdslError, match="upgrade qdsl"):
        Auto.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "slip", [{"formats": []}, {"activations": 3}, {"plain": 7}, {"weights_file": 5}], ids=str
)
def test_a_damaged_configuration_is_refused_by_its_entry(slip, converted, tmp_path):
    folder = shutil.copytree(converted, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | slip)
    for call in (Auto.from_pretrained, load_folder, lambda folder: convert(folder, MINE, tmp_path / "out")):
        with pytest.raises(qdsl.QdslError, match=f"damaged: its '{next(iter(slip))}'"):
            call(folder)


def saved_config(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["weights_file"] = None
    return config


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_host_that_does_not_know_the_method_fails(name, tmp_path):
    """As transformers does without `import qdsl.hf`."""
    convert(save(build(name), tmp_path / "plain"), MINE, tmp_path / "converted")
    for folder in (
        tmp_path / "converted",
        save(Auto.from_pretrained(tmp_path / "converted"), tmp_path / "saved"),
    ):
        edit_json(folder / "config.json", quantization_config={"quant_method": "another"})
        with pytest.raises((OSError, RuntimeError)):
            Auto.from_pretrained(folder)


@pytest.mark.full
def test_without_the_import_loading_fails(converted, tmp_path):
    program = "import sys, qdsl, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    for folder in (converted, save(Auto.from_pretrained(converted), tmp_path)):
        done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
        assert done.returncode and "Unknown quantization type, got qdsl" in done.stderr


@pytest.mark.full
def test_quantizing_never_holds_the_plain_model(tmp_path):
    original = build("llama", hidden_size=1024, intermediate_size=2048, num_hidden_layers=40)
    program = """if True:
        import sys, qdsl.hf, transformers
        config = qdsl.hf.QdslConfig("mxfp4")
        transformers.LlamaForCausalLM.from_pretrained(sys.argv[1], quantization_config=config)
        print(open("/proc/self/status").read())
    """
    folders = save(build("llama"), tmp_path / "small"), save(original, tmp_path / "large")
    reports = (subprocess.check_output([sys.executable, "-c", program, each], text=True) for each in folders)
    small, large = (1024 * int(re.search(r"VmHWM:\s*(\d+)", report)[1]) for report in reports)
    assert large - small < 0.6 * original.get_memory_footprint()


@pytest.mark.full
def test_smollm2_generates_with_the_perplexity_that_eval_reports(tmp_path):
    convert(REAL_MODEL, MINE, tmp_path / "converted")
    model, tokenizer = (
        Auto.from_pretrained(tmp_path / "converted"),
        transformers.AutoTokenizer.from_pretrained(REAL_MODEL),
    )
    reported = evaluate(REAL_MODEL, {"": MINE}, tokens=256).results[0].perplexity
    assert perplexity(model, tokenizer, tokens=256) == pytest.approx(reported, rel=0.005)
    prompt = tokenizer("The capital of Italy is Rome. The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=2, do_sample=False)[0])
    assert contents(save(model, tmp_path / "saved")) == contents(tmp_path / "converted")
