import re
import runpy
from pathlib import Path

import pytest
import torch

import qdsl
from qdsl.nn import Recipe, TrainingLinear, recipe, training_matmul
from tests.support.operands import assert_within_bound, load, varied
from tests.support.tensors import normal, stored

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
F32 = torch.float32


def leaves(*shapes, device="cpu"):
    return [normal(*shape, dtype=F32, seed=i).to(device).requires_grad_() for i, shape in enumerate(shapes)]


def assert_product(found, a, w, bias=None, offsets=None):
    choice = qdsl.explain_matmul(a, w, bias, found.dtype, offsets=offsets)
    assert_within_bound(found, choice, a, w, bias, offsets)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["e4m3", "e5m2", "hybrid", "mxfp8", "mixed"])
def test_each_product_takes_operands_quantized_along_the_axis_it_sums(name, device):
    own = Recipe(*map(load, ("ptpc_fp8", "mxfp4", "nvfp4"))) if name == "mixed" else recipe(name)
    x, w, bias = leaves((2, 24, 96), (80, 96), (80,), device=device)
    g = varied(48, 80, dtype=F32).to(device)
    y = training_matmul(x, w, own, bias)
    y.backward(g.view(2, 24, 80))
    rows = x.view(48, 96)
    assert_product(y, own.activations.quantize(x), own.weights.quantize(w), bias)
    assert_product(x.grad.view(48, 96), own.gradients.quantize(g), own.weights.quantize(w.T))
    assert_product(w.grad, own.gradients.quantize(g.T), own.activations.quantize(rows.T))
    torch.testing.assert_close(bias.grad, g.sum(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["hybrid", "mxfp8"])
def test_each_expert_trains_as_it_would_alone(name, device):
    own, offsets = recipe(name), torch.tensor([37, 37, 50], dtype=torch.int32, device=device)
    x, w, bias = leaves((53, 40), (3, 24, 40), (3, 24), device=device)
    g = varied(53, 24, dtype=F32).to(device)
    y = training_matmul(x, w, own, bias, offsets=offsets)
    found = y, *torch.autograd.grad(y, (x, w, bias), g)
    first, last = (training_matmul(x[s], w[i], own, bias[i]) for i, s in ((0, slice(37)), (2, slice(37, 50))))
    y = torch.cat([first, last, x.new_zeros(3, 24)])
    torch.testing.assert_close(found, (y, *torch.autograd.grad(y, (x, w, bias), g)), rtol=1e-4, atol=1e-4)


def test_stochastic_gradients_follow_torchs_seed_and_average_out():
    own = Recipe(load("mxfp8"), load("mxfp8"), recipe("mxfp4").gradients)
    x, g = leaves((4, 32))[0], normal(4, 32, dtype=F32, seed=5)

    def gradient(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(training_matmul(x, torch.eye(32), own), x, g)[0]

    draws = torch.stack([gradient(seed) for seed in range(36)])
    assert torch.equal(draws[0], gradient(0))
    assert (draws.mean(0) - g).norm() < (draws[0] - g).norm() / 4


def test_only_the_column_halves_are_kept():
    x, w = leaves((64, 32), (32, 32))
    for operands, nbytes in (
        ((x, w), (64 + 32) * 33),
        ((x, w.detach()), 32 * 33),
        ((x.detach(), w), 64 * 33),
    ):
        saved = training_matmul(*operands, recipe("mxfp8", "sm_90")).grad_fn.saved_tensors
        assert sum(tensor.nbytes for tensor in saved if tensor is not None) == nbytes


@pytest.mark.parametrize(
    ("target", "forward", "backward"),
    [
        ("sm_90", torch.float8_e4m3fn, torch.float8_e5m2),
        ("gfx942", torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
        ("gfx950", torch.float8_e4m3fn, torch.float8_e5m2),
    ],
)
def test_recipes_take_the_flavour_of_the_target(target, forward, backward):
    hybrid, mx = recipe("HYBRID", target), recipe("mxfp8", target)
    formats = hybrid.activations, hybrid.weights, mx.gradients, hybrid.gradients
    assert [each.quantize(normal(1, 32))["data"].dtype for each in formats] == [forward] * 3 + [backward]


def test_blackwell_gets_its_scales_swizzled():
    x, swizzled = varied(40, 64), load("mxfp8_swizzled(rule = rceil_scale)")
    assert stored(recipe("mxfp8", "sm_100a").weights.quantize(x)) == stored(swizzled.quantize(x))


@pytest.mark.parametrize("device", DEVICES)
def test_the_layer_compiles_whole_under_autocast(device):
    layer = TrainingLinear(64, 32, recipe=recipe("hybrid"), device=device)
    (x,) = leaves((48, 64), device=device)
    compiled = torch.compile(layer, backend="aot_eager" if device == "cpu" else "inductor", fullgraph=True)
    results = []
    for each in (layer, compiled):
        with torch.autocast(device, torch.bfloat16):
            y = each(x)
        results.append((y, *torch.autograd.grad(y, (x, layer.weight), y.detach())))
    assert [tensor.dtype for tensor in results[0]] == [torch.bfloat16, F32, F32]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: recipe("fp6"), "the recipes are e4m3, e5m2, hybrid, mxfp8, mxfp4"),
        (lambda: recipe("hybrid", "tpu"), "unknown target"),
        (lambda: Recipe("mxfp8", load("mxfp8"), load("mxfp8")), "activations must be a Format"),
        (lambda: TrainingLinear(4, 4, recipe="hybrid"), "must be a Recipe"),
        (lambda: training_matmul(normal(2, 4), normal(2, 3, 4), recipe("hybrid")), "with offsets="),
        (lambda: training_matmul(normal(2, 4), normal(3, 5), recipe("hybrid")), "equal last dimensions"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(qdsl.QdslError, match=message):
        make()


def test_the_benchmark_learns_in_every_recipe(capsys):
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks/training.py")
    script["main"](["--tiny"])
    rows = re.findall(r"^(\w+) +([\d.]+) .* \| ([\d.]+) ([-+][\d.]+)%", capsys.readouterr().out, re.MULTILINE)
    assert [name for name, *_ in rows] == ["bf16", "hybrid", "mxfp8"]
    for _, first, held_out, gap in rows:
        assert float(held_out) < float(first) - 0.25 and abs(float(gap)) < 1
