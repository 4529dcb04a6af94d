from pathlib import Path

import pytest
import torch

import qdsl
from qdsl.checkpoints import convert, load_folder
from qdsl.checkpoints.schemes import find_scheme
from tests.support.models import REAL_MODEL, SCHEMES, raw_tensors, write_llama

FUSED = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]

# Other names, another order, signed codes and a layout of its own.
OWN_INT4 = """
format mine {
  step: dtype per 1x32 in by_group = amax(x) / 7
  code: i4 = x / step
  decode = step * code
}
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def title(format, dtype=torch.bfloat16):
    scheme = find_scheme(format, {dtype})
    return scheme and scheme.title


def as_fused(format, weights, name):
    """A weight's values when it is quantized as one matrix with those that engines fuse it with."""
    parent, layer, _ = name.rsplit(".", 2)
    group = next((each for each in FUSED if layer in each), [layer])
    parts = [weights[f"{parent}.{each}.weight"] for each in group]
    whole = format.quantize(torch.cat(parts)).dequantize()
    return whole.split([len(part) for part in parts])[group.index(layer)]


def check_in_transformers(model, format, out, prompt="Once upon"):
    """Returns the text that the converted model generates."""
    pytest.importorskip("compressed_tensors")
    transformers = pytest.importorskip("transformers")
    plan = convert(model, format, out, kind="compressed-tensors")
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(found.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    tokens = loaded.generate(**inputs, max_new_tokens=4, min_new_tokens=4, do_sample=False)[0]
    assert len(tokens) == inputs["input_ids"].shape[1] + 4
    linears = {name for name, module in loaded.named_modules() if isinstance(module, torch.nn.Linear)}
    assert set(plan.layers) == linears - {"lm_head"}
    state, ours = loaded.state_dict(), load_folder(out)
    raw = raw_tensors(Path(plan.source.folder))
    for name, weight in raw.items():
        if name.removesuffix(".weight") in plan.layers:
            weight = as_fused(format, raw, name)
            assert torch.equal(ours[name].dequantize(), weight), name
        assert state[name].dtype == weight.dtype and torch.equal(state[name], weight), name
    return tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        *SCHEMES.items(),
        ("mxfp4_swizzled", "MXFP4"),
        ("marlin_int4(scale_type = bf16)", "W4A16"),
        ("marlin_int4", None),  # f16 scales would be rounded to bf16
        ("ptpc_fp8", None),
        ("nvfp4", None),  # its global scale multiplies
        ("mxfp4(block = 1x16)", None),
        ("compressed_w4a16(block = 2x64)", None),
        ("nf4", None),
    ],
)
def test_the_scheme_that_a_format_fits(spec, expected):
    assert title(qdsl.load(spec)) == expected


def test_structure_decides_and_names_do_not():
    assert title(qdsl.parse(OWN_INT4)) == "W4A16"
    assert title(qdsl.parse(OWN_INT4.replace("mine", "compressed_w4a16").replace("i4", "i3"))) is None
    assert title(qdsl.load("ptpc_fp8"), torch.float32) == "FP8 channel"


@pytest.mark.parametrize(
    "spec",
    [
        *(pytest.param(spec, marks=pytest.mark.full) for spec in SCHEMES),
        "compressed_w4a16(block = row)",
        "mxfp4_swizzled",
    ],
)
def test_transformers_loads_the_same_weights(spec, llama, tmp_path):
    check_in_transformers(llama, qdsl.load(spec), tmp_path)


def test_a_users_format_on_a_model_with_a_head_of_its_own(tmp_path):
    check_in_transformers(write_llama(tmp_path / "in", tied=False), qdsl.parse(OWN_INT4), tmp_path / "out")


def test_skipped_layers_stay_plain_in_transformers(llama, tmp_path):
    pytest.importorskip("compressed_tensors")
    transformers = pytest.importorskip("transformers")
    convert(llama, qdsl.load("compressed_mxfp4"), tmp_path, skip=["*.1.mlp.*"])
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    name = "model.layers.1.mlp.up_proj.weight"
    assert not any(found.values())
    assert torch.equal(loaded.get_parameter(name), raw_tensors(llama)[name])


@pytest.mark.full
@pytest.mark.parametrize("spec", SCHEMES)
def test_a_real_model_still_answers(spec, tmp_path):
    question = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
    prompt = f"{question}<|im_start|>assistant\nThe capital of France is"
    assert "Paris" in check_in_transformers(REAL_MODEL, qdsl.load(spec), tmp_path, prompt)
