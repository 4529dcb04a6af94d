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
from tests.support.library import assert_same, normal
from tests.support.operands import inputs_of, load

X, WEIGHT = normal(4, 512), normal(1, 512, seed=1)[0]
STAGES = {
    "rms_norm": {"weight": WEIGHT},
    "add_rms_norm": {"weight": WEIGHT, "residual": normal(4, 512, seed=2)},
    "silu_mul": {},
    "smooth": {"smoothing": WEIGHT.float()},
    "signed_hadamard": {},
}
# What the formats need that encode x but cannot find their own scales.
GIVEN = {"scale": 0.05, "zero": 3, "scales": 0.25, "qzeros": 1, "g_idx": 1}


@cache
def yielded(stage, dtype=torch.bfloat16):
    """What a stage passes on, as the field `y`, and its own fields."""
    text = f"format exact {{ y: f32 = x decode = y }} format chain = {stage} | exact"
    return qdsl.parse(text).quantize(X.to(dtype), **STAGES[stage])


def missing(name):
    return {field.name for field in load(name).definition.recipe(BF16).fields if field.must_be_given}


def test_every_stage_is_listed():
    texts = (file.read_text() for file in files("qdsl.specs").iterdir() if file.name.endswith(".qdsl"))
    assert {name for text in texts for name in re.findall(r"^stage (\w+)", text, re.M)} == set(STAGES)


ENCODERS = [name for name in qdsl.formats() if missing(name) <= GIVEN.keys()]
CHAINS = [f"{stage} | {name}" for name in ENCODERS for stage in STAGES]
# The stages take turns.
MANY_CHAINS, SOME_CHAINS = CHAINS[:: 2 * len(STAGES) + 1], CHAINS[:: 20 * len(STAGES) + 1]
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
