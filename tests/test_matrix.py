"""Every format against the emulator. The rows follow from specs/ and the table of targets."""

import os
from functools import cache
from itertools import combinations, cycle, product
from math import gcd

import numpy as np
import pytest
import torch
from safetensors import safe_open

import qdsl
from qdsl import lang
from qdsl.codegen.targets import TARGETS
from qdsl.model.numbers import BF16
from qdsl.verify.cases import Verb
from qdsl.verify.input_limits import DTYPE_NAMES, Limits
from tests.support.fuzzing import DATA, assert_clean, examples

FORMATS = qdsl.formats()
SIMULATORS = [*(f"sim:{name}" for name in TARGETS), "sim:sm_90+portable", "sim:gfx950+general"]
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
VECTORS = dict(np.load(DATA / "examples.npz"))
MODEL, WEIGHT = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.11.mlp.down_proj.weight"


def pruned():
    """A Latin square gives each format every dtype and every verb. Simulators of both vendors take turns."""
    verbs, many = list(Verb), len(SIMULATORS)
    stride = next(stride for stride in range(many // 3 + 1, many) if gcd(stride, many) == 1)
    simulators = cycle(SIMULATORS[i * stride % many] for i in range(many))
    for (i, name), (j, dtype) in product(enumerate(FORMATS), enumerate(DTYPE_NAMES)):
        yield name, dtype, verbs[(i // len(verbs) + j) % len(verbs)], next(simulators)


def test_the_pruned_matrix_has_every_pair_but_format_and_simulator():
    rows, axes = list(pruned()), [FORMATS, DTYPE_NAMES, Verb, SIMULATORS]
    for a, b in set(combinations(range(4), 2)) - {(0, 3)}:
        assert {(row[a], row[b]) for row in rows} == set(product(axes[a], axes[b]))
    vendors = {(name, simulator.startswith("sim:gfx")) for name, _, _, simulator in rows}
    assert vendors == set(product(FORMATS, [False, True]))


@pytest.mark.parametrize(("name", "dtype", "verb", "simulator"), list(pruned()))
@pytest.mark.sampled(3)
def test_pruned(name, dtype, verb, simulator):
    limits = Limits((dtype,), verbs=(verb,))
    assert_clean(lang.load(name), simulator, 2, limits, seed=DTYPE_NAMES.index(dtype))


@pytest.mark.full
@pytest.mark.parametrize(("name", "dtype", "simulator"), list(product(FORMATS, DTYPE_NAMES, SIMULATORS)))
def test_whole(name, dtype, simulator):
    seed = SIMULATORS.index(simulator) * len(DTYPE_NAMES) + DTYPE_NAMES.index(dtype)
    assert_clean(lang.load(name), simulator, 15, Limits((dtype,)), seed)


@pytest.mark.full
@pytest.mark.parametrize(("name", "simulator"), list(zip(FORMATS, cycle(["sim:sm_90", "sim:gfx950"]))))
def test_under_the_sanitizers(name, simulator, monkeypatch):
    monkeypatch.setenv("QDSL_SANITIZE", "1")
    assert_clean(lang.load(name), simulator, 15)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "count"), [("gpu", 70), ("gpu+portable", 30)])
@pytest.mark.parametrize("name", [*FORMATS, *(f"example {name}" for name in examples())])
def test_on_the_gpu(name, backend, count):
    assert_clean(examples().get(name.partition(" ")[2]) or lang.load(name), backend, count)


def device_of(backend):
    return "cuda" if backend == "gpu" else "cpu"


@pytest.mark.parametrize("backend", ["emulator", "sim:sm_90", "sim:gfx950", GPU])
@pytest.mark.parametrize("name", sorted({key.split(".")[0] for key in VECTORS}))
def test_other_projects_bytes(name, backend):
    format, dtype = qdsl.Format(examples()[name]), getattr(torch, str(VECTORS[f"{name}.dtype"]))
    x = torch.from_numpy(VECTORS[f"{name}.x"]).to(device_of(backend), dtype)
    halves = {name: x, f"{name}.T": x.T} if f"{name}.T.data" in VECTORS else {name: x}
    for half, values in halves.items():
        q = format.quantize(values, backend=backend)
        assert {key: q.tobytes(key) for key in q} == {key: VECTORS[f"{half}.{key}"].tobytes() for key in q}


@cache
def real_weight():
    """QDSL_TEST_WEIGHTS names a safetensors file that holds WEIGHT, for machines without a network."""
    path = os.environ.get("QDSL_TEST_WEIGHTS")
    path = path or pytest.importorskip("huggingface_hub").hf_hub_download(MODEL, "model.safetensors")
    with safe_open(path, "pt") as file:
        return file.get_tensor(WEIGHT)


def operands_for(format, x):
    """What the format must be given is cut from the weights too."""
    recipe = format.definition.recipe(BF16)
    shapes = {
        node.name: node.grid.shape(*x.shape) for node in recipe.inputs if node.name not in recipe.defaults
    }
    shapes |= {f.name: f.codes.grid.shape(*x.shape) for f in recipe.fields if f.must_be_given}
    shapes |= {array.name: array.shape for array in recipe.arrays}
    given = {name: 20 * x.flatten()[: np.prod(shape)].reshape(shape).abs() for name, shape in shapes.items()}
    return given | {array.name: given[array.name].half() for array in recipe.arrays}


@pytest.mark.parametrize("backend", [pytest.param("sim:sm_90", marks=pytest.mark.full), GPU])
@pytest.mark.parametrize("name", examples())
def test_a_real_weight_matrix(name, backend):
    format, x, device = qdsl.Format(examples()[name]), real_weight(), device_of(backend)
    given = operands_for(format, x)
    expected = format.quantize(x, seed=1, **given)
    q = format.quantize(x.to(device), seed=1, backend=backend, **{k: v.to(device) for k, v in given.items()})
    assert [key for key in q if q.tobytes(key) != expected.tobytes(key)] == []
    decoded = q.dequantize(backend=backend).cpu()
    assert torch.equal(decoded.view(torch.int16), expected.dequantize().view(torch.int16))
