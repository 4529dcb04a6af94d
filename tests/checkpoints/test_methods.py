"""Other programs' checkpoints. tests/data/methods has those of tools that are not installed here."""

import copy
import json
import re
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import qdsl
from qdsl import QdslError, Quantized
from qdsl.checkpoints import convert, load_folder
from qdsl.evaluation import evaluate, perplexity, reports
from tests.support import peers
from tests.support.architectures import build, decoded_state, gap, run
from tests.support.models import edit_json, edit_tensors, raw_tensors, save, write_tokenizer
from tests.support.tensors import normal

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM

DATA = Path(__file__).parents[1] / "data"
RECORDED = sorted(path.parent.name for path in DATA.glob("methods/*/decoded.json"))
UP = "model.layers.0.mlp.up_proj"


def recorded(case, folder=None):
    return shutil.copytree(DATA / "methods" / case, folder / case) if folder else DATA / "methods" / case


def decoded(folder, dtype=None):
    return {key: q.dequantize(dtype) for key, q in load_folder(folder).items() if isinstance(q, Quantized)}


def loaded(folder):
    with torch.device("meta"):
        model = Auto.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    return qdsl.nn.load(model, folder)


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("case", RECORDED)
def test_a_recorded_checkpoint_has_its_tools_weights(case):
    wanted, weights = (
        json.loads((recorded(case) / "decoded.json").read_text())["weights"],
        decoded(recorded(case)),
    )
    assert {
        key: sha256((w.float() + 0).numpy().tobytes()).hexdigest()[:16] for key, w in weights.items()
    } == wanted
    model = loaded(recorded(case))
    assert isinstance(model.get_submodule(UP), qdsl.nn.Linear)
    assert load_folder(recorded(case)).keys() == decoded_state(model).keys()
    assert_equal({key: decoded_state(model)[key] for key in weights}, weights)


@pytest.mark.parametrize(
    ("name", "double", "storage"),
    [("llama", True, "uint8"), ("gpt2", False, "bfloat16"), ("opt", True, "uint8")],
)
def test_bitsandbytes(name, double, storage, tmp_path):
    bitsandbytes, _ = map(pytest.importorskip, ("bitsandbytes", "accelerate"))

    def dequantize(codes, state):
        """A block to a row, since its CPU kernel misreads blocks that run on."""
        blocks = copy.deepcopy(state)
        blocks.shape = torch.Size((state.shape.numel() // 64, 64))
        return bitsandbytes.functional.dequantize_4bit(codes, blocks).view(state.shape)

    settings = {"bnb_4bit_use_double_quant": double, "bnb_4bit_quant_storage": storage}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    # Blocks of 64 run on from one row of 96 into the next.
    original = build(name, ffn_dim=96) if name == "opt" else build(name, vocab_size=64)
    model = Auto.from_pretrained(
        save(original, tmp_path / "plain"), quantization_config=config, device_map="cpu"
    )
    wanted = {
        key: dequantize(each.data, each.quant_state)
        for key, each in model.named_parameters()
        if hasattr(each, "quant_state")
    }
    assert_equal(decoded(save(model, tmp_path / "nf4")), wanted)
    assert gap(run(name, loaded(tmp_path / "nf4")), run(name, original)) < 0.3


@pytest.mark.parametrize("name", sorted(path.stem for path in peers.FOLDER.glob("[ag][wp]*.npz")))
def test_the_tensors_of_autoawq_and_autogptq(name, tmp_path):
    tensors = {key.partition("_")[2]: each for key, each in peers.recorded(name).items()}
    stored = {
        f"layer.{key}": tensors[key] for key in ("qweight", "qzeros", "scales", "g_idx") if key in tensors
    }
    save_file(stored, tmp_path / "model.safetensors")
    config = {
        "quantization_config": {"quant_method": name.partition("_")[0], "group_size": 128, "sym": False}
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_equal(decoded(tmp_path), {"layer.weight": tensors["decoded"]})


def block_fp8(name, folder, **changes):
    """transformers' quantizer on the linear layers and the experts, and the weights that it decodes."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config, wanted = transformers.FineGrainedFP8Config(weight_block_size=(32, 32)), {}
    quantizer = FineGrainedFP8HfQuantizer(config)

    def quantize(state):
        made = {}
        for key in filter(re.compile(r"proj(\.weight)?$|w[123]\.weight").search, state):
            (_, codes), (_, scale) = parts = Fp8Quantize(quantizer)._quantize_one(key, state[key]).items()
            wanted[key] = Fp8Dequantize(quantizer)._dequantize_one(codes, scale, torch.bfloat16)
            made |= parts
        return made

    build(name).save_pretrained(folder, **changes)
    edit_tensors(folder / "model.safetensors", quantize)
    edit_json(folder / "config.json", quantization_config=config.to_dict())
    return wanted


@pytest.mark.parametrize(
    ("name", "changes"), [("mixtral", {}), ("qwen3_moe", {"save_original_format": False}), ("gpt_oss", {})]
)
def test_block_fp8_with_experts_apart_stacked_and_transposed(name, changes, tmp_path):
    wanted = block_fp8(name, tmp_path / "fp8", **changes)
    assert_equal(decoded(tmp_path / "fp8"), wanted)
    build(name).save_pretrained(tmp_path / "plain", **changes)
    edit_tensors(tmp_path / "plain" / "model.safetensors", lambda _: wanted)
    state = Auto.from_pretrained(tmp_path / "plain").state_dict()
    assert_equal(decoded_state(loaded(tmp_path / "fp8")), state)
    plan = convert(tmp_path / "fp8", qdsl.load("fp8_block(block = 32x32)"), tmp_path / "out")
    assert plan.rounded_twice == 2 * (name == "gpt_oss")  # whose experts have their blocks transposed
    for key, weight in decoded_state(loaded(tmp_path / "out")).items():
        assert gap(weight, state[key]) <= 0.01 * (name == "gpt_oss")


def test_gpt_oss(tmp_path):
    """Its tool needs a GPU to write, so the codes are random, and transformers decodes them."""
    pytest.importorskip("accelerate")

    def pack(state):
        made, random = {}, torch.Generator().manual_seed(0)
        for key in (key for key in state if key.endswith("_proj")):
            experts, inputs, outputs = state[key].shape
            shape = experts, outputs, inputs // 32
            made[f"{key}_blocks"] = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
            made |= {
                key: None,
                f"{key}_scales": torch.randint(119, 124, shape, generator=random, dtype=torch.uint8),
            }
        return made

    edit_tensors(save(build("gpt_oss"), tmp_path) / "model.safetensors", pack)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    wanted = Auto.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).state_dict()
    assert_equal(decoded_state(loaded(tmp_path)), wanted)
    plan = convert(tmp_path, qdsl.load("mxfp4_swizzled"), tmp_path / "out", skip=["*.self_attn.*"])
    assert "2 layers were repacked" in str(plan)
    assert_equal(decoded_state(loaded(tmp_path / "out")), wanted)


PRESETS = "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16", "MXFP8A16", "NVFP4A16"


@pytest.mark.parametrize(
    "preset", [pytest.param(each, marks=() if each == "W4A16_ASYM" else pytest.mark.full) for each in PRESETS]
)
def test_compressed_tensors(preset, tmp_path):
    """Its own package quantizes, with scales from each block's range."""
    tensors = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = build("llama", hidden_size=256, num_attention_heads=4, num_key_value_heads=4)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        down, across = layer.weight_scale.shape
        blocks = layer.weight.detach().unflatten(1, (across, -1)).unflatten(0, (down, -1))
        if outer := hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
        ranges = blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights
        layer.weight_scale.data, zero = calculate_qparams(
            *ranges, layer.weight_global_scale if outer else None
        )
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero
    compressor = tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save(model, tmp_path))
    compressor.decompress_model(model)
    weights = decoded(tmp_path)
    assert len(weights) == 7
    assert_equal(weights, {key: model.get_parameter(key).data for key in weights})


@pytest.mark.parametrize(
    ("case", "spec", "is_repacked"),
    [
        ("awq", "marlin_int4_zero_point(block = 1x32)", True),
        ("awq", "compressed_w4a16_asym(block = 1x32)", True),
        ("awq", "marlin_int4(block = 1x32)", False),  # only the zero points tell
        ("awq", "awq_int4(block = 1x64)", False),
        ("gptq", "gguf_q4_0", True),
        ("gptq", "asymmetric_int(block = 1x16, scale_type = f32)", True),
        ("gptq_act_order", "nf4", False),
        ("compressed_fp8_static", "ptpc_fp8", True),
        ("compressed_nvfp4", "compressed_nvfp4", True),
        ("modelopt_nvfp4", "nvfp4_swizzled", True),
        ("modelopt_fp8", "mxfp4", False),
    ],
)
@pytest.mark.sampled(2)
def test_convert_repacks_or_says_that_it_rounds_again(case, spec, is_repacked, tmp_path):
    said = str(convert(recorded(case), qdsl.load(spec), tmp_path))
    assert ("7 layers were repacked" in said, "a second time" in said) == (is_repacked, not is_repacked)
    before = decoded(recorded(case), torch.float32 if is_repacked else None)
    if is_repacked:
        assert_equal(decoded(tmp_path, torch.float32), before)
    else:
        assert_equal(decoded(tmp_path), {key: qdsl.load(spec).fake_quantize(w) for key, w in before.items()})
    pytest.importorskip("qdsl.hf")
    assert gap(run("llama", Auto.from_pretrained(tmp_path)), run("llama", loaded(tmp_path))) < 0.03
    assert not list(tmp_path.glob("*quant*_config.json"))


def test_a_skipped_layer_is_decoded_and_a_format_needs_no_encoder(tmp_path):
    folder = recorded("gptq_act_order", tmp_path)
    edit_settings(folder, meta=None)  # as AutoGPTQ would have it, so that every zero point fits
    convert(folder, qdsl.load("gptq_int4_act_order(block = 1x32)"), tmp_path / "out", skip=["*.up_proj"])
    up = load_folder(tmp_path / "out")[f"{UP}.weight"]
    assert_equal(decoded(tmp_path / "out") | {f"{UP}.weight": up}, decoded(folder))


def test_a_folder_of_release_0_1_0_is_converted_for_the_hosts(tmp_path):
    pytest.importorskip("qdsl.hf")
    (folder,) = DATA.glob("**/llama_fp3")
    assert "were repacked" in str(convert(folder, qdsl.load("fp3"), tmp_path))
    assert_equal(decoded_state(Auto.from_pretrained(tmp_path)), decoded_state(loaded(folder)))


def test_scales_that_vllm_would_misread_stay_out_of_compressed_tensors(tmp_path):
    folder = recorded("compressed_nvfp4", tmp_path)
    edit_tensors(folder / "model.safetensors", lambda _: {f"{UP}.weight_global_scale": torch.ones(1)})
    plan = convert(folder, qdsl.load("compressed_nvfp4"), tmp_path / "out")
    assert plan.scheme is None and "whose scales differ" in str(plan)


def test_eval_measures_a_quantized_model_as_it_is(tmp_path):
    folder = write_tokenizer(recorded("gptq", tmp_path))
    formats, text = {name: qdsl.load(name) for name in ("gguf_q4_0", "nf4")}, "#$%&'()*+,-." * 3
    report = evaluate(folder, formats, text)
    same, other = report.results
    wanted = perplexity(loaded(folder), transformers.AutoTokenizer.from_pretrained(folder), text)
    assert report.original_perplexity == same.perplexity == pytest.approx(wanted, rel=0.01)
    assert report.original_bits_per_weight == 4 + 20 / 32 and other.kl_divergence > same.kl_divergence == 0
    assert "nf4 quantizes 7 layers a second time" in reports.summary(report)


def test_older_tools_files(tmp_path):
    """Their settings are beside config.json. AutoGPTQ names the weights after them, and adds biases."""
    for case in ("gptq", "modelopt_nvfp4"):
        edit_json(recorded(case, tmp_path) / "config.json", quantization_config=None)
    (tmp_path / "gptq/model.safetensors").rename(weights := tmp_path / "gptq/gptq_model-4bit-32g.safetensors")
    edit_tensors(weights, lambda _: {f"{UP}.bias": torch.zeros(128)})
    for case in ("gptq", "modelopt_nvfp4"):
        assert_equal(decoded_state(loaded(tmp_path / case)), decoded_state(loaded(recorded(case))))


def test_the_parts_of_a_weight_may_lie_in_different_shards(tmp_path):
    folder, state = recorded("awq", tmp_path), raw_tensors(recorded("awq"))
    (folder / "model.safetensors").unlink()
    homes = {key: f"{number % 3}.safetensors" for number, key in enumerate(sorted(state))}
    for name in set(homes.values()):
        save_file({key: state[key] for key in homes if homes[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    convert(folder, qdsl.load("awq_int4(block = 1x32)"), tmp_path / "out")
    assert_equal(decoded(tmp_path / "out"), decoded(recorded("awq")))


@pytest.mark.parametrize(
    ("case", "settings", "tensors", "message"),
    [
        ("awq", {"quant_method": "hqq"}, {}, "does not read the method 'hqq'; it reads awq, gptq"),
        ("awq", {"version": "GEMV"}, {}, "awq with the version 'GEMV'"),
        ("awq", {}, {f"{UP}.qzeros": None}, f"there is no '{UP}.qzeros'"),
        ("awq", {}, {f"{UP}.scales": normal(3, 128)}, r"\[128, 3\] scales do not fit \[128, 64\] weights"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "gptq with the checkpoint_format 'marlin'"),
        ("modelopt_fp8", {"quant_algo": "W4A8_AWQ"}, {}, "quant_algo 'W4A8_AWQ'"),
        ("modelopt_fp8", {}, {f"{UP}.weight_scale": None}, f"'{UP}.weight' .* is a quantizer's"),
        ("compressed_int3", {"format": "marlin-24"}, {}, "the format 'marlin-24'"),
        ("compressed_int3", {"sparsity_config": {"format": "sparse-bitmask"}}, {}, "sparse-bitmask"),
        (
            "compressed_int3",
            {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            {},
            "transforms",
        ),
        ("awq", {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, {}, "'fp4'"),
    ],
)
def test_what_is_unknown_is_refused_by_name(case, settings, tensors, message, tmp_path):
    folder = recorded(case, tmp_path)
    edit_settings(folder, **settings)
    edit_tensors(folder / "model.safetensors", lambda _: tensors)
    for call in (load_folder, lambda folder: convert(folder, qdsl.load("nf4"), tmp_path / "out")):
        with pytest.raises(QdslError, match=message):
            call(folder)
    assert not (tmp_path / "out").exists()
