import pickle
import re
import runpy
from pathlib import Path

import pytest
import torch

import qdsl
from qdsl.nn import Recipe, TrainingLinear, recipe, training_matmul
from tests.support import stages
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
    of_x, of_w, of_bias = torch.autograd.grad(y, (x, w, bias), g)
    assert not any(each.any() for each in (y[50:], of_x[50:], of_w[1], of_bias[1]))

    def operands(x, w, g, **groups):
        """Of the three GEMMs."""
        x_rows, x_cols = own.activations.quantize_dual(x, **groups)
        w_rows, w_cols = own.weights.quantize_dual(w, batched=bool(groups))
        g_rows, g_cols = own.gradients.quantize_dual(g, **groups)
        return (x_rows, w_rows), (g_rows, w_cols), (g_cols, x_cols)

    # The bounds are those of the grouped paths, which need not be the ones that an expert alone would take.
    grouped = zip(operands(x, w, g, offsets=offsets), (bias, None, None), strict=True)
    choices = [qdsl.explain_matmul(*pair, added, F32, offsets=offsets) for pair, added in grouped]
    for expert, rows in ((0, slice(37)), (2, slice(37, 50))):
        fprop, dgrad, wgrad = operands(x[rows], w[expert], g[rows])
        assert_within_bound(y[rows], choices[0], *fprop, bias[expert])
        assert_within_bound(of_x[rows], choices[1], *dgrad)
        assert_within_bound(of_w[expert], choices[2], *wgrad)
        torch.testing.assert_close(of_bias[expert], g[rows].sum(0), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_each_gemm_may_have_its_own_formats_or_none(device):
    first, second, third = map(load, ("mxfp8", "nvfp4", "nf4"))
    x, w = leaves((48, 64), (32, 64), device=device)
    g = varied(48, 32, dtype=F32).to(device)
    for own, dgrad, wgrad in (
        (Recipe(first, second, third, wgrad=None), (third, second), (None, None)),
        (
            Recipe(fprop=(first, second), dgrad=(None, third), wgrad=(second, None)),
            (None, third),
            (second, None),
        ),
        (Recipe(first, second, dgrad=None, wgrad=[third, second]), (None, None), (third, second)),
    ):
        y = training_matmul(x, w, own)
        found = y, *torch.autograd.grad(y, (x, w), g)
        wanted = ((first, second), dgrad, wgrad), ((x, w), (g, w.T), (g.T, x.T))
        for result, formats, tensors in zip(found, *wanted, strict=True):
            pairs = zip(formats, map(torch.detach, tensors), strict=True)
            assert_product(result, *(format.quantize(each) if format else each for format, each in pairs))


@pytest.mark.parametrize("offsets", [None, torch.tensor([5, 24], dtype=torch.int32)])
def test_weight_only_training_passes_straight_through_the_rounding(offsets):
    format = load("gguf_q4_0")
    x, w = leaves((24, 64), (40, 64) if offsets is None else (2, 40, 64))
    rounded, g = format.quantize(w.detach()).dequantize().requires_grad_(), normal(24, 40, dtype=F32)
    y = training_matmul(x, w, Recipe(weights=format), offsets=offsets)
    wanted = x @ rounded.T if offsets is None else torch.cat([x[:5] @ rounded[0].T, x[5:] @ rounded[1].T])
    torch.testing.assert_close(
        (y, *torch.autograd.grad(y, (x, w), g)), (wanted, *torch.autograd.grad(wanted, (x, rounded), g))
    )


@pytest.mark.parametrize("device", DEVICES)
def test_nvfp4_is_nvidias_recipe(device, monkeypatch):
    """Tiles for the weight, stochastic rounding for gradients alone, and a rotation in the weight's GEMM."""
    monkeypatch.setattr(qdsl.api.quantizing, "_drawn_seed", lambda _: 5)
    x, w = leaves((48, 64), (32, 64), device=device)
    g = varied(48, 32, dtype=F32).to(device)
    y = training_matmul(x, w, recipe("nvfp4"))
    y.backward(g)
    tiles, stochastic = load("te_nvfp4_2d"), "te_nvfp4(mode = stochastic)"
    assert torch.equal(tiles.fake_quantize(w).T, tiles.fake_quantize(w.T))
    rows, cols = load(stochastic).quantize_dual(g, colwise=load(f"signed_hadamard | {stochastic}"), seed=5)
    assert_product(y, load("te_nvfp4").quantize(x), tiles.quantize(w))
    assert_product(x.grad, rows, tiles.quantize(w.T))
    assert_product(w.grad, cols, load("te_nvfp4_hadamard").quantize(x.T))


def test_stochastic_gradients_follow_torchs_seed_and_average_out():
    own = Recipe(load("mxfp8"), load("mxfp8"), recipe("mxfp4").gradients)
    x, g = leaves((4, 32))[0], normal(4, 32, dtype=F32, seed=5)

    def gradient(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(training_matmul(x, torch.eye(32), own), x, g)[0]

    draws = torch.stack([gradient(seed) for seed in range(36)])
    assert torch.equal(draws[0], gradient(0))
    assert (draws.mean(0) - g).norm() < (draws[0] - g).norm() / 4


STAGES = """
stage norm { let r per row = sqrt(sum(x * x) / cols) yield x / r }
stage twice { yield 2 * x }
stage clip { yield clamp(x, -1, 1) }
stage unscaled { yield hadamard(x, 16) }
stage quarter { yield x / 4 }
format fine = int8_per_token
format rotates {
  pad 1x32
  s: f32 per row = amax(hadamard_16(x)) / 127
  d: i8 = hadamard_16(x) / s
  decode = d * s
}
format doubles { d: f16 = 2 * x decode = d }
format own = %s
"""
TURNED = "signed_hadamard | fine"
turn, silu_mul = stages.LIBRARY["signed_hadamard"][1], stages.LIBRARY["silu_mul"][1]


def recipe_of(*chains):
    return Recipe(*(qdsl.parse(STAGES % chain) for chain in chains))


def norm(x):
    return x / x.square().mean(-1, True).sqrt()


def assert_trains_as(function, own, shapes, multiply=training_matmul, **options):
    x, w, bias = operands = leaves(*shapes)
    ours, theirs = multiply(x, w, own, bias, **options), function(x, w, bias)
    g = normal(*theirs.shape, dtype=F32, seed=7)
    for found, wanted in zip(
        *((y, *torch.autograd.grad(y.mul_(1), operands, g)) for y in (ours, theirs)), strict=True
    ):
        assert (found - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize(
    ("chains", "shape", "depth", "function"),
    [
        ([TURNED] * 3, (32, 48), 48, lambda x, w: x @ w.T),
        ([TURNED] * 3, (2, 11, 40), 40, lambda x, w: x @ w.T),
        (["rotates"] * 3, (21, 40), 40, lambda x, w: x @ w.T),
        (["quarter | unscaled | fine"] * 3, (32, 48), 48, lambda x, w: x @ w.T),
        (["norm | fine", "twice | fine", "fine"], (8, 48), 48, lambda x, w: norm(x) @ (2 * w).T),
        (
            [f"silu_mul | {TURNED}", f"norm | {TURNED}", TURNED],
            (8, 96),
            48,
            lambda x, w: silu_mul(x) @ norm(w).T,
        ),
        (
            ["signed_hadamard | clip | fine", TURNED, TURNED],
            (8, 48),
            48,
            lambda x, w: turn(x).clamp(-1, 1) @ turn(w).T,
        ),
    ],
)
def test_gradients_pass_through_stages_and_rotations(chains, shape, depth, function):
    assert_trains_as(lambda x, w, b: function(x, w) + b, recipe_of(*chains), (shape, (24, depth), (24,)))


@pytest.mark.parametrize("first", ["rotates", "norm | rotates", TURNED])
def test_rotations_cancel_in_groups_of_any_size(first):
    def function(x, w, b):
        x = norm(x) if "norm" in first else x
        return torch.cat([x[:21] @ w[0].T + b[0], x[21:26] @ w[2].T + b[2], torch.zeros(2, 24)])

    shapes, offsets = ((28, 32), (3, 24, 32), (3, 24)), torch.tensor([21, 21, 26], dtype=torch.int32)
    assert_trains_as(
        function, recipe_of(first, *[first.removeprefix("norm | ")] * 2), shapes, offsets=offsets
    )


def test_stages_and_rotations_compile_whole():
    own, compiled = (
        recipe_of(f"norm | {TURNED}", TURNED, TURNED),
        torch.compile(training_matmul, backend="aot_eager", fullgraph=True),
    )
    assert_trains_as(lambda x, w, b: norm(x) @ w.T + b, own, ((10, 32), (24, 32), (24,)), compiled)


@pytest.mark.parametrize("offsets", [None, torch.tensor([21], dtype=torch.int32)])
def test_a_gemms_own_rotation_is_padded_and_compiles_beside_plain_operands(offsets):
    turned, compiled = (
        qdsl.parse(STAGES % TURNED),
        torch.compile(training_matmul, backend="aot_eager", fullgraph=True),
    )
    own, lead = (
        Recipe(fprop=(None, load("int8_per_token")), dgrad=None, wgrad=(turned, turned)),
        () if offsets is None else (1,),
    )
    shapes, multiply = ((21, 40), (*lead, 24, 40), (*lead, 24)), training_matmul if lead else compiled
    assert_trains_as(lambda x, w, b: x @ w.view(24, 40).T + b, own, shapes, multiply, offsets=offsets)


def test_a_stage_on_the_gradients_changes_them():
    x, g = leaves((4, 32))[0], 3 * normal(4, 32, dtype=F32, seed=1)
    y = training_matmul(x, torch.eye(32), recipe_of("fine", "fine", "clip | fine"))
    torch.testing.assert_close(torch.autograd.grad(y, x, g)[0], g.clamp(-1, 1), rtol=0, atol=0.01)


def test_a_recipe_that_release_0_1_0_pickled_opens():
    old, own = object.__new__(Recipe), recipe("hybrid")
    vars(old).update(
        activations=own.activations, weights=own.weights, gradients=own.gradients, stochastic=False
    )
    assert pickle.loads(pickle.dumps(old)).operands == own.operands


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
        (lambda: recipe("fp6"), "the recipes are e4m3, e5m2, hybrid, mxfp8, mxfp4, nvfp4"),
        (lambda: recipe("hybrid", "tpu"), "unknown target"),
        (lambda: Recipe("mxfp8", load("mxfp8"), load("mxfp8")), "activations must be a Format"),
        (lambda: recipe_of(TURNED, "fine", TURNED), "do not cancel"),
        (lambda: recipe_of(TURNED, TURNED, "fine"), "do not cancel"),
        (lambda: recipe_of(TURNED, TURNED, "rotates"), "do not cancel"),
        (lambda: recipe_of("doubles", "fine", "fine"), "move that from the format into a stage"),
        (
            lambda: training_matmul(normal(2, 20), normal(3, 30), recipe_of(*[TURNED] * 3)),
            "equal last dimensions",
        ),
        (lambda: Recipe(wgrad=load("mxfp8")), "wgrad must be a pair"),
        (lambda: Recipe(dgrad=(load("te_nvfp4_hadamard"), None)), "do not cancel"),
        (lambda: Recipe(weights=load("te_nvfp4_hadamard")), "do not cancel"),
        (lambda: Recipe(dgrad=(qdsl.parse(STAGES % "norm | fine"), None)), "a stage of a tensor's format"),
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
    assert [name for name, *_ in rows] == ["bf16", "hybrid", "mxfp8", "nvfp4"]
    for _, first, held_out, gap in rows:
        assert float(held_out) < float(first) - 0.25 and abs(float(gap)) < 1
