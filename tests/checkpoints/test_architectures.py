"""Every scheme of compressed-tensors on many architectures, read back by transformers and by qdsl."""

import copy
import json
import re
from itertools import product

import pytest
import torch

import qdsl
from qdsl.checkpoints import convert
from qdsl.evaluation import evaluate
from tests.support.architectures import (
    ARCHITECTURES,
    IDS,
    MIXTURES,
    auto_class,
    build,
    decoded_state,
    gap,
    hollow,
    plain_share,
    run,
)
from tests.support.models import SCHEMES, write_tokenizer

FP8, BLOCKS, W8A8, W4A16, ASYMMETRIC, NVFP4, MXFP4 = SCHEMES
PACKED = {W4A16, ASYMMETRIC, NVFP4, MXFP4}
# transformers decodes each expert from its codes and one scale, which it broadcasts if they are FP8.
NOT_JOINED = {BLOCKS, W8A8, ASYMMETRIC, NVFP4}
APART = set(MIXTURES) - {"gpt_oss", "granitemoe", "llama4_text", "jetmoe"}

# What is not written as compressed-tensors by default. A test shows that transformers fails on each.
FAILS_IN_TRANSFORMERS = dict.fromkeys(APART, NOT_JOINED)
# GPT-2 stores its weights transposed, and Falcon's keys and values do not fill the blocks that vLLM wants.
OWN_KIND = FAILS_IN_TRANSFORMERS | {"gpt2": set(SCHEMES), "falcon": {BLOCKS}}

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
IN_EVERY_DTYPE = "llama", "mixtral", "llama4_text", "llava", "t5", "nomic_bert"

SAMPLE = {
    ("llama", NVFP4, F16),
    ("gpt_bigcode", W4A16, BF16),
    ("mixtral", W4A16, BF16),
    ("qwen3_moe", NVFP4, BF16),
    ("gpt_oss", FP8, BF16),
    ("llama4_text", ASYMMETRIC, BF16),
    ("mamba", W8A8, BF16),
    ("llava", FP8, BF16),
    ("bert", BLOCKS, BF16),
    ("nomic_bert", FP8, BF16),
    ("t5", MXFP4, BF16),
}
SWEEP = [
    pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.full)
    for case in (*product(ARCHITECTURES, SCHEMES, [BF16]), *product(IN_EVERY_DTYPE, SCHEMES, [F16, F32]))
]


def assert_stands_for(model, name, original):
    """Its weights are the original's but for rounding, and it computes as a plain model with them does."""
    state, wanted = decoded_state(model), original.state_dict()
    assert state.keys() == wanted.keys()
    assert [
        key
        for key in state
        if not torch.equal(state[key], wanted[key]) and not gap(state[key], wanted[key]) < 0.2
    ] == []
    twin = build(name, original.dtype)
    twin.load_state_dict(state)
    assert gap(run(name, model), run(name, twin)) < 0.03


def in_transformers(name, folder):
    """The model's weights, which a first call unpacks, and its output."""
    model, report = auto_class(name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    output = run(name, model)
    if ARCHITECTURES[name].inputs == "pair":
        auto_class(name).from_pretrained(folder).generate(IDS, max_new_tokens=1)
    state = model.state_dict()
    for prefix, experts in model.named_modules():
        if type(experts).__name__ == "SequentialLlama4TextExperts":
            gate, up, down = (
                torch.stack([getattr(each, f"{part}_proj").weight.T for each in experts])
                for part in ("gate", "up", "down")
            )
            state |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], -1), f"{prefix}.down_proj": down}
    return state, output


@pytest.mark.parametrize(("name", "spec", "dtype"), SWEEP, ids=str)
def test_a_checkpoint_is_right_wherever_it_is_offered(name, spec, dtype, tmp_path):
    pytest.importorskip("compressed_tensors")
    original, out = build(name, dtype), tmp_path / "out"
    original.save_pretrained(tmp_path / "in")
    plan = convert(tmp_path / "in", qdsl.load(spec), out)
    assert "by their names" not in str(plan)
    loaded = qdsl.nn.load(hollow(name, dtype), out)
    assert_stands_for(loaded, name, original)
    assert f"{1 - plain_share(loaded, original):.0%} of the parameters" in str(plan)
    assert (plan.scheme is None) == (spec in OWN_KIND.get(name, ())), str(plan)
    if plan.scheme is None:
        pytest.importorskip("qdsl.hf")
        loaded.config._is_quantized = True  # as from_pretrained marks it, which makes Jamba round otherwise
        assert torch.equal(run(name, auto_class(name).from_pretrained(out)), run(name, loaded))
        return
    state, output = in_transformers(name, out)
    # compressed-tensors expands 4-bit floats through bf16.
    through_bf16 = decoded_state(copy.deepcopy(loaded).bfloat16()) if spec in (NVFP4, MXFP4) else {}
    for key, weight in decoded_state(loaded).items():
        allowed = weight, through_bf16.get(key, weight).to(weight.dtype)
        assert any(torch.equal(state[key].to(weight.dtype), each) for each in allowed), key
    # transformers also rounds the activations of the 8-bit schemes.
    assert gap(output, run(name, loaded)) < (0.03 if spec in PACKED else 0.3)


@pytest.mark.parametrize(
    ("name", "spec", "dtype"),
    [case for case in SWEEP if case.values[1] in FAILS_IN_TRANSFORMERS.get(case.values[0], ())],
    ids=str,
)
def test_what_is_kept_from_transformers_it_would_get_wrong(name, spec, dtype, tmp_path):
    pytest.importorskip("compressed_tensors")
    original, out = build(name, dtype), tmp_path / "out"
    original.save_pretrained(tmp_path / "in")
    plan = convert(tmp_path / "in", qdsl.load(spec), out, kind="compressed-tensors")
    assert "transformers does not open it" in str(plan)
    with pytest.raises(ValueError, match="transformers cannot read this checkpoint"):
        auto_class(name).from_pretrained(out)
    loaded = qdsl.nn.load(hollow(name, dtype), out)
    assert_stands_for(loaded, name, original)
    config = json.loads((out / "config.json").read_text())
    del config["transformers_weights"]
    (out / "config.json").write_text(json.dumps(config))
    with pytest.raises((AssertionError, AttributeError, RuntimeError, KeyError)):
        state, _ = in_transformers(name, out)
        assert all(gap(state[key], weight) < 0.2 for key, weight in original.named_parameters())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("deepseek_v3", "granitemoe") else pytest.mark.full)
        for name in ARCHITECTURES
    ],
)
def test_all_four_quantize_the_same_weights_alike(name, tmp_path):
    original, format = build(name), qdsl.load("nvfp4")
    original.save_pretrained(tmp_path / "in")
    plan = convert(tmp_path / "in", format, tmp_path / "out")
    swapped, loaded = qdsl.nn.swap(build(name), format), qdsl.nn.load(hollow(name), tmp_path / "out")
    torch.testing.assert_close(
        decoded_state(loaded), decoded_state(swapped), rtol=0, atol=0, check_dtype=False
    )
    assert_stands_for(swapped, name, original)
    share = 1 - plain_share(swapped, original)
    assert re.search(r"(\d+%) of the parameters", str(plan))[1] == f"{share:.0%}"
    if name in (*MIXTURES, "llama4", "qwen3_vl_moe"):
        assert not [key for key, each in swapped.named_parameters() if "expert" in key and each.dim() == 3]
        report = evaluate(
            write_tokenizer(tmp_path / "in"), {"": format}, "a-few-words", activations=qdsl.load("mxfp8")
        )
        assert report.quantized_parameters / report.parameters == pytest.approx(share)
        assert 15 < report.results[0].snr_db < 25 and report.results[0].kl_divergence < 0.5
