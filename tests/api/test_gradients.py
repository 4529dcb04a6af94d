"""`fake_quantize` against torch's autograd of the unrounded arithmetic, and against LSQ's formula."""

import re

import pytest
import torch

import qdsl
from qdsl.model.numbers import BF16
from tests.support import stages
from tests.support.library import hadamard
from tests.support.operands import fitting, inputs_of, load
from tests.support.tensors import normal

F32 = torch.float32
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def leaf(*shape, seed=0, dtype=F32):
    return normal(*shape, dtype=dtype, seed=seed).requires_grad_()


def assert_gradients(format, function, x, given=None, backend=None, tolerance=2e-5, **options):
    """`function` gets float64 leaves, and what it returns counts only for its gradients."""
    leaves = {"x": x, **(given or {})}
    exact = {name: value.detach().double().requires_grad_() for name, value in leaves.items()}
    if backend == "gpu":
        leaves = {name: value.detach().cuda().requires_grad_() for name, value in leaves.items()}
        options = {name: value.cuda() if torch.is_tensor(value) else value for name, value in options.items()}
    y = format.fake_quantize(backend=backend, **leaves, **options)
    g = normal(*y.shape, dtype=y.dtype, seed=99)
    found = torch.autograd.grad(y, list(leaves.values()), g.to(y.device))
    wanted = torch.autograd.grad(function(**exact), list(exact.values()), g.double(), materialize_grads=True)
    for name, ours, theirs in zip(leaves, found, wanted, strict=True):
        assert ours.dtype == leaves[name].dtype
        assert (ours.cpu() - theirs).norm() <= tolerance * max(theirs.norm(), 1), name


def inputs_for(blocks, rows, cols, dtype=F32):
    shapes = {name: stages.grid_shape(block, rows, cols) for name, block in blocks.items()}
    return {name: leaf(*shape, seed=i + 1, dtype=dtype) for i, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [
        (F32, None),
        (torch.float16, None),
        (torch.bfloat16, "sim:sm_90"),
        pytest.param(F32, "sim:gfx950", marks=pytest.mark.full),
        pytest.param(torch.bfloat16, "gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("stage", stages.LIBRARY)
@pytest.mark.sampled(2)
def test_the_librarys_stages(stage, dtype, backend):
    blocks, function = stages.LIBRARY[stage]
    given = {name: value.squeeze(0) for name, value in inputs_for(blocks, 6, 64, dtype).items()}
    tolerance = max(torch.finfo(dtype).eps, 1e-6)
    assert_gradients(load(f"{stage} | mxfp4"), function, leaf(6, 64, dtype=dtype), given, backend, tolerance)


def random_chain(seed):
    """Two random stages before a format, and what `assert_gradients` takes for them."""
    first, second = stages.random_stage(seed, "a"), stages.random_stage(seed + 1000, "b")
    last = ["nvfp4", "gguf_q4_1", "int8_2of4", "asymmetric_int"][seed % 4]
    format = qdsl.parse(f"{first.text}{second.text}format chain = a | b | {last}")
    given = inputs_for(first.inputs, 4, 32 * second.parts) | inputs_for(second.inputs, 4, 32)

    def function(x, **values):
        for stage in (first, second):
            x = stage.function(x, **{name: values[name] for name in stage.inputs})
        return x

    return format, function, leaf(4, 32 * first.parts * second.parts, seed=seed), given


@pytest.mark.parametrize(
    ("seed", "backend"),
    [
        *((seed, None) for seed in range(12)),
        *(pytest.param(seed, None, marks=pytest.mark.full) for seed in range(12, 199)),
        (3, "sim:gfx950"),
        *(
            pytest.param(seed, f"sim:{('sm_90', 'gfx942')[seed % 2]}", marks=pytest.mark.full)
            for seed in range(40)
        ),
        *(pytest.param(seed, "gpu", marks=pytest.mark.gpu) for seed in range(12)),
    ],
)
@pytest.mark.sampled(2)
def test_random_stages(seed, backend):
    assert_gradients(*random_chain(seed), backend, tolerance=2e-4)


@pytest.mark.parametrize(
    "name", [name for name in qdsl.formats() if not re.search("hadamard|_imatrix", name)]
)
@pytest.mark.sampled(3)
def test_a_plain_format_passes_the_gradient_unchanged(name):
    recipe, shape = load(name).definition.recipe(BF16), fitting(name, 2, 256)
    x, g = leaf(*shape), normal(*shape, dtype=F32, seed=1)
    x.data[0, :128], x.data[1, 0] = 0, torch.inf
    if recipe.arrays:
        pytest.skip("it must be given an array")
    given = {field.name: 1 for field in recipe.fields if field.must_be_given} | inputs_of(name, x)
    assert torch.equal(torch.autograd.grad(load(name).fake_quantize(x, **given), x, g)[0], g)


SCALED = "scale: f32 per 1x16 = amax(y) / 7  data: i4 = y / scale"


@pytest.mark.parametrize(
    ("statements", "function"),
    [
        (f"let y = hadamard(x, 16) {SCALED} decode = data * scale", lambda x, w: hadamard(x, 16)),
        (f"let y = x {SCALED} decode = hadamard(data * scale, 8)", lambda x, w: hadamard(x, 8)),
        (f"let y = hadamard(x, 16) {SCALED} decode = hadamard(data * scale, 16) / 16", lambda x, w: x),
        (f"let y = x * w {SCALED} decode = data * scale", lambda x, w: x * w),
        (f"let y = x + w {SCALED} decode = data * scale", lambda x, w: x + w),
        (
            "let y = hadamard(x * w, 4) data: u1 = where(y > 0, 1, 0) decode = 2 * data - 1",
            lambda x, w: hadamard(x * w, 4),
        ),
        ("s: f32 per row = amax(x) data: e4m3 = x / s decode = data", lambda x, w: x / x.abs().amax(1, True)),
    ],
)
def test_what_a_format_itself_does_to_the_values(statements, function):
    format, x = qdsl.parse(f"format f {{ input w per column {statements} }}"), leaf(4, 32)
    x.data[0, :16] = 0
    assert_gradients(format, function, x, {"w": leaf(32, seed=1)})


def test_a_rotation_that_is_padded_and_cropped():
    def function(x):
        return hadamard(torch.nn.functional.pad(x, (0, 8)), 16)[..., :40] / 4

    assert_gradients(load("primus_mxfp4_hadamard"), function, leaf(2, 3, 40))


def lsq(x, scale, lowest, largest, zero=0, rounded=torch.round):
    """The paper's quantizer for `scale` and `zero`, with a gradient of 1 for `x`."""
    v = (x.detach() / scale + zero).clamp(lowest, largest)
    return (v + (rounded(v) - v).detach() - zero) * scale + x


def fp8(v):
    return v.to(torch.float8_e4m3fn).to(v.dtype)


def test_a_learned_scale_gets_the_code_less_the_value_or_the_code_where_it_saturates():
    scale, x = (
        torch.tensor(0.5, requires_grad=True),
        torch.tensor([[0.625, 1.375, 100, -100]], requires_grad=True),
    )
    load("int8_static").fake_quantize(x, scale=scale).backward(g := torch.tensor([[1.0, 2, 3, 1]]))
    assert scale.grad == -0.25 + 2 * 0.25 + 3 * 127 - 128 and torch.equal(x.grad, g)


@pytest.mark.parametrize("backend", [None, pytest.param("sim:sm_90", marks=pytest.mark.full), GPU])
@pytest.mark.parametrize(
    ("spec", "shape", "size", "function"),
    [
        ("int8_per_token", (4,), 0.01, lambda x, scale: lsq(x, scale[:, None], -128, 127)),
        ("int8_per_token", (), 0.01, lambda x, scale: lsq(x, scale, -128, 127)),
        ("gguf_q8_0", (4, 1), 2**-6, lambda x, scale: lsq(x, scale, -128, 127)),
        ("fp8_static(block = column)", (32,), 0.004, lambda x, scale: lsq(x, scale, -448, 448, 0, fp8)),
        ("primus_fp8_tensorwise", (1,), 0.004, lambda x, scale: lsq(x, scale, -448, 448, 0, fp8)),
        ("mxfp8", (4, 1), 2**-8, lambda x, scale: lsq(x, scale, -448, 448, 0, fp8)),
        (
            "silu_mul | int8_static",
            (),
            0.01,
            lambda x, scale: lsq(stages.LIBRARY["silu_mul"][1](x), scale, -128, 127),
        ),
    ],
)
def test_a_given_scale(spec, shape, size, function, backend):
    scale = torch.full(shape, size, requires_grad=True)
    assert_gradients(load(spec), function, leaf(4, 32), {"scale": scale}, backend, tolerance=2e-4)


def test_a_given_zero_point_and_an_input_that_sets_the_scale():
    format = qdsl.parse("""format f {
      input clip per row
      scale: f32 per row = clip * amax(x) / 8
      zero: f32 per tensor
      data: u4 = x / scale + zero
      decode = (data - zero) * scale
    }""")

    def function(x, clip, zero):
        return lsq(x, clip * x.detach().abs().amax(1, True) / 8, 0, 15, zero)

    given = {
        "clip": torch.full((4, 1), 0.7, requires_grad=True),
        "zero": torch.tensor(6.3, requires_grad=True),
    }
    assert_gradients(format, function, leaf(4, 32), given)


def test_scales_that_columns_pick_and_a_learned_array():
    g_idx, scales = torch.arange(32) % 2, torch.tensor([0.25, 0.125]).repeat(8, 1).requires_grad_()

    def function(x, scales):
        v = x.detach() / scales[:, g_idx]
        return ((v + (v.round() - v).detach() + 8).clamp(0, 15) - 8) * scales[:, g_idx] + x

    format = load("gptq_int4_act_order(block = 1x16)")
    assert_gradients(format, function, leaf(8, 32), {"scales": scales}, g_idx=g_idx.int(), qzeros=7)
    format = qdsl.parse("format f { array book: f32[2]  code: u1 = where(x > 0, 1, 0)  decode = book[code] }")
    book = torch.tensor([-0.8, 0.8], requires_grad=True)
    assert_gradients(format, lambda x, book: book[(x > 0).long()] + x, leaf(4, 32), {"book": book})


def test_the_backward_pass_draws_the_bits_that_the_forward_pass_drew():
    format = qdsl.parse(
        "format f { s: f32 per tensor  data: i8 round stochastic = x / s  decode = data * s }"
    )
    x, s = normal(3, 4, 32, dtype=F32), torch.full((3,), 0.25, requires_grad=True)
    y = format.fake_quantize(x, s=s, batched=True)
    y.sum().backward()
    torch.testing.assert_close(s.grad, ((y - x) / 0.25).sum((1, 2)))


def each_alone(function, rows):
    """Over these slices of the rows of `x`, folded; the other rows give 0."""

    def joined(x, **given):
        flat, y = x.flatten(0, -2), torch.zeros_like(x.flatten(0, -2))
        for number, part in enumerate(rows):
            y[part] = function(flat[part], number, **given) if part.stop > part.start else 0
        return y.view(x.shape)

    return joined


STACKINGS = {
    "batched": ((3, 4, 32), {"batched": True}, [slice(0, 4), slice(4, 8), slice(8, 12)]),
    "counts": ((3, 4, 32), {"counts": torch.tensor([3, 0, 4])}, [slice(0, 3), slice(4, 4), slice(8, 12)]),
    "offsets": ((12, 32), {"offsets": torch.tensor([3, 3, 10])}, [slice(0, 3), slice(3, 3), slice(3, 10)]),
}
STACKED = """
stage mix {
  input gain per column
  let top per tensor = amax(x)
  yield pick(x, 3 - pos(4), 1x4) * gain / top
}
format tiles { scale: f32 per 2x32  data: i4 = x / scale  decode = data * scale }
format chain = mix | tiles
"""


@pytest.mark.parametrize("backend", [None, pytest.param("sim:gfx950", marks=pytest.mark.full), GPU])
@pytest.mark.parametrize("stacking", STACKINGS)
def test_each_matrix_or_group_has_the_gradients_that_it_has_alone(stacking, backend):
    shape, options, rows = STACKINGS[stacking]

    def function(x, number, gain, scale):
        return lsq(x.unflatten(1, (8, 4)).flip(2).flatten(1) * gain / x.abs().max(), scale[number], -8, 7)

    given = {"gain": leaf(32, seed=1), "scale": torch.tensor([0.1, 0.2, 0.05]).view(3, 1, 1).requires_grad_()}
    assert_gradients(qdsl.parse(STACKED), each_alone(function, rows), leaf(*shape), given, backend, **options)
    plain = each_alone(lambda x, _: x, rows)
    assert_gradients(load("nvfp4"), plain, leaf(*shape), backend=backend, tolerance=0, **options)


@pytest.mark.parametrize(
    ("device", "compiler"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_it_compiles_whole_for_any_number_of_rows(device, compiler):
    chain, plain, rotated = map(load, ("silu_mul | rms_norm | int8_static", "mxfp4", "te_nvfp4_hadamard"))

    def step(x, weight, scale):
        y = chain.fake_quantize(rotated.fake_quantize(plain.fake_quantize(x)), weight=weight, scale=scale)
        return y.mul_(2)

    compiled = torch.compile(step, backend=compiler, fullgraph=True, dynamic=True)
    for rows in (5, 9):
        leaves = [
            t.to(device) for t in (leaf(rows, 64), leaf(32, seed=1), torch.tensor(0.02, requires_grad=True))
        ]
        eager, traced = (torch.autograd.grad(f(*leaves).square().sum(), leaves) for f in (step, compiled))
        torch.testing.assert_close(traced, eager, rtol=0, atol=0)


def test_a_residual_that_is_overwritten_still_has_its_gradient():
    format, x, weight, residual = (
        load("add_rms_norm | mxfp8"),
        leaf(4, 32),
        leaf(32),
        normal(4, 32, dtype=F32, seed=1),
    )
    apart = torch.autograd.grad(format.fake_quantize(x, residual=residual, weight=weight).sum(), [x, weight])
    y = format.fake_quantize(x, residual=residual, weight=weight, out={"new_residual": residual})
    torch.testing.assert_close(torch.autograd.grad(y.sum(), [x, weight]), apart, rtol=0, atol=0)


def test_a_rotation_keeps_no_x_and_works_under_torch_func():
    format, x = load("te_nvfp4_hadamard"), leaf(4, 32)
    y = format.fake_quantize(x)
    assert y.grad_fn.saved_tensors == (None,)
    found = torch.func.grad(lambda x: format.fake_quantize(x).sum())(x.detach())
    assert torch.equal(found, torch.autograd.grad(y.sum(), x)[0])


@pytest.mark.parametrize("stage", ["signed_hadamard", "silu_mul"])
def test_a_layer_passes_the_gradient_through_the_stage_of_its_activations(stage):
    w, x, g = (
        normal(48, 32, dtype=F32),
        leaf(8, 64 if stage == "silu_mul" else 32, seed=1),
        leaf(8, 48, seed=2),
    )
    rotates = stage == "signed_hadamard"
    layer = qdsl.nn.Linear(
        load(f"{stage} | " * rotates + "int8_per_token").quantize(w), None, f"{stage} | mxfp8"
    )
    wanted = (x if rotates else stages.LIBRARY[stage][1](x)) @ w.T
    ours, theirs = (torch.autograd.grad(y, x, g)[0] for y in (layer(x), wanted))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def _newton(x):
    v = x
    for i in range(3):
        v = v * v.square().mean(-1, keepdim=True).rsqrt() + i * (v.abs() + 1).log2() + v.sum(-1, keepdim=True)
    return v


def test_a_gradient_passes_through_the_turns_of_a_loop():
    format = qdsl.parse("""stage s {
      let v = x
      for i in range(3) {
        let power per row = mean(v * v)
        let total per row = sum_in_order(v)
        v = v / sqrt(power) + i * log2(abs(v) + 1) + total
      }
      yield v
    } format chain = s | gguf_q4_k""")
    assert_gradients(format, _newton, leaf(2, 256), tolerance=1e-3)


def test_a_loop_that_is_too_long_to_differentiate_is_refused():
    format = qdsl.parse(
        "stage s { let v = x for i in range(9000) { v = v * 0.5 + v * 0.5 } yield v } format c = s | mxfp8"
    )
    with pytest.raises(qdsl.QdslError, match="cannot pass through a loop of over 20000"):
        format.fake_quantize(leaf(1, 32)).sum().backward()
