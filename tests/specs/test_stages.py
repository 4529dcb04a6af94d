import re
from functools import cache
from importlib.resources import files
from itertools import cycle

import pytest
import torch
from torch.nn import functional

import qdsl
from qdsl import lang
from qdsl.model.numbers import BF16
from qdsl.verify.cases import Verb
from qdsl.verify.input_limits import Limits
from tests.support.fuzzing import assert_clean
from tests.support.library import assert_same
from tests.support.operands import fitting, inputs_of, load
from tests.support.stages import cos_sin, rotated
from tests.support.tensors import normal

X, WEIGHT, POSITION = normal(4, 512), normal(1, 512, seed=1)[0], torch.tensor([7, 0, 4999, 300])
STAGES = {
    "rms_norm": {"weight": WEIGHT},
    "add_rms_norm": {"weight": WEIGHT, "residual": normal(4, 512, seed=2)},
    "silu_mul": {},
    "smooth": {"smoothing": WEIGHT.float()},
    "signed_hadamard": {},
    "gemma_rms_norm": {"weight": WEIGHT},
    "head_rms_norm": {"weight": WEIGHT[:128]},
    "layer_norm": {"weight": WEIGHT, "bias": WEIGHT.flip(0)},
    "gelu_mul": {},
    "gelu_tanh_mul": {},
    "clamped_swiglu": {},
    "rope": {"position": POSITION, "cos_sin": cos_sin(5000, 128)},
}
# What the formats need that encode x but cannot find their own scales.
GIVEN = {"scale": 0.05, "zero": 3, "scales": 0.25, "qzeros": 1, "g_idx": 1}


@cache
def exactly(stage):
    """A format that stores what a stage passes on, as the field `y`."""
    return qdsl.parse(f"format exact {{ y: f32 = x decode = y }} format chain = {stage} | exact")


@cache
def yielded(stage, dtype=torch.bfloat16):
    return exactly(stage).quantize(X.to(dtype), **STAGES[stage])


def missing(name):
    return {field.name for field in load(name).definition.recipe(BF16).fields if field.must_be_given}


def test_every_stage_is_listed():
    texts = (file.read_text() for file in files("qdsl.specs").iterdir() if file.name.endswith(".qdsl"))
    found = {name for text in texts for name in re.findall(r"^stage (\w+)", text, re.M)}
    assert found == {*STAGES, "mla_norm_rope"}


def takes_any_stage(name):
    """Whether it needs no codebook, and none of the shapes of a cache."""
    is_free = fitting(name, 4, 512) == (4, 512) and fitting(name, 4, 256) == (4, 256)
    return is_free and missing(name) <= GIVEN.keys() and not load(name).definition.recipe(BF16).arrays


ENCODERS = list(filter(takes_any_stage, qdsl.formats()))
CHAINS = [f"{stage} | {name}" for name in ENCODERS for stage in STAGES]
# The stages take turns.
MANY_CHAINS, SOME_CHAINS = CHAINS[:: 3 * len(STAGES) + 1], CHAINS[:: 10 * len(STAGES) + 1]
QUANTIZING = Limits(verbs=(Verb.QUANTIZE,))


@pytest.mark.parametrize(
    "chain", [pytest.param(chain, marks=() if chain in MANY_CHAINS else pytest.mark.full) for chain in CHAINS]
)
def test_every_stage_chains_with_every_format_that_encodes(chain):
    stage, name = chain.split(" | ")
    given = (
        {field: GIVEN[field] for field in missing(name)} | inputs_of(name, yielded(stage)["y"]) | {"seed": 5}
    )
    # In float32, a format that computes in `dtype` sees the same numbers fused or not.
    fused = qdsl.load(chain).quantize(X.float(), **STAGES[stage], **given)
    apart = load(name).quantize(yielded(stage, torch.float32)["y"], **given)
    assert {t: fused.tobytes(t) for t in apart} == {t: apart.tobytes(t) for t in apart}


@pytest.mark.parametrize(
    ("chain", "backend"),
    [
        *(
            pytest.param(chain, backend, marks=() if chain in SOME_CHAINS else pytest.mark.full)
            for chain, backend in zip(CHAINS, cycle(["sim:sm_90", "sim:gfx950"]))
        ),
        *(pytest.param(chain, "gpu", marks=pytest.mark.gpu) for chain in CHAINS[:: 10 * len(STAGES) + 1]),
    ],
)
@pytest.mark.sampled(2)
def test_a_chains_kernels_equal_the_emulator(chain, backend):
    assert_clean(lang.load(chain), backend, 2, QUANTIZING)


@pytest.mark.parametrize("stage", ["rms_norm", "add_rms_norm"])
def test_norms_round_twice_to_dtype(stage):
    h = X.float() + STAGES[stage].get("residual", 0)
    expected = functional.rms_norm(h.double(), (512,), eps=1e-6).bfloat16() * WEIGHT
    assert_same(yielded(stage)["y"], expected.float())


def test_the_new_residual_can_replace_the_old():
    residual = STAGES["add_rms_norm"]["residual"].clone()
    chain = qdsl.load("add_rms_norm | fp8_per_token")
    apart = chain.quantize(X, weight=WEIGHT, residual=residual)
    in_place = chain.quantize(X, weight=WEIGHT, residual=residual, out={"new_residual": residual})
    assert_same(residual, X + STAGES["add_rms_norm"]["residual"])
    assert_same(in_place["data"], apart["data"])


def test_silu_mul():
    gate, up = X.double().chunk(2, dim=1)
    torch.testing.assert_close(
        yielded("silu_mul")["y"].double(), functional.silu(gate) * up, rtol=4e-7, atol=0
    )


def test_smooth():
    assert_same(yielded("smooth")["y"], X.float() * WEIGHT.float())


@pytest.mark.parametrize(
    ("stage", "function"),
    [
        ("gemma_rms_norm", lambda x: functional.rms_norm(x, (512,), 1 + WEIGHT.double(), 1e-6)),
        ("layer_norm", lambda x: functional.layer_norm(x, (512,), WEIGHT.double(), WEIGHT.flip(0).double())),
        ("rope", lambda x: rotated(x, **STAGES["rope"])),
    ],
)
def test_stages_that_round_once_to_dtype(stage, function):
    assert_same(yielded(stage)["y"], function(X.double()).bfloat16().float())


def test_each_head_is_normed_alone():
    heads = functional.rms_norm(X.double().view(-1, 128), (128,), eps=1e-6).bfloat16() * WEIGHT[:128]
    assert_same(yielded("head_rms_norm")["y"], heads.view_as(X).float())


@pytest.mark.parametrize(("stage", "approximate"), [("gelu_mul", "none"), ("gelu_tanh_mul", "tanh")])
def test_gelu(stage, approximate):
    gate = torch.cat([torch.linspace(-5, 9, 1001), torch.tensor([-1e30, -30, 1e30])])[:, None]
    found = exactly(stage).quantize(torch.cat([gate, torch.full_like(gate, 3)], 1))["y"]
    wanted = 3 * functional.gelu(gate.double(), approximate=approximate)
    torch.testing.assert_close(found.double(), wanted, rtol=4e-6, atol=1e-12)


def test_clamped_swiglu():
    gate, up = (5 * X).double()[:, ::2].clamp(max=7), (5 * X).double()[:, 1::2].clamp(-7, 7)
    found = exactly("clamped_swiglu").quantize(5 * X)["y"].double()
    torch.testing.assert_close(found, (up + 1) * gate * torch.sigmoid(1.702 * gate), rtol=3e-6, atol=0)


def test_deepseeks_latent_is_normed_and_its_key_rotated_in_pairs():
    x, given = normal(4, 576), {"position": POSITION, "cos_sin": cos_sin(5000, 64)}
    latent = functional.rms_norm(x[:, :512].double(), (512,), eps=1e-6).bfloat16() * WEIGHT
    key = rotated(x[:, 512:].double(), **given, in_pairs=True).bfloat16()
    found = exactly("mla_norm_rope").quantize(x, weight=WEIGHT, **given)["y"]
    assert_same(found, torch.cat([latent, key], 1).float())
