"""`rows=` and `write`, against calls on rows that torch has gathered."""

import pytest
import torch

import qdsl
from tests.support.devices import SimulatedGpu
from tests.support.operands import load, varied
from tests.support.stages import cos_sin
from tests.support.tensors import bits, normal, stored

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
X, INDEX = varied(40, 256), torch.tensor([39, 3, -1, 3, 40, 17, 0, 1 << 33, 22])
EXISTS = (INDEX >= 0) & (INDEX < 40)
SLOTS = torch.tensor([5, -1, 63, 64, 20, 21, -(1 << 40)])
WRITTEN = (SLOTS >= 0) & (SLOTS < 64)


def gathered(x):
    return torch.where(EXISTS.view(-1, *[1] * (x.dim() - 1)), x[INDEX.clamp(0, 39)], 0)


def on(backend, *values):
    return [value.to("cuda" if backend == "gpu" else "cpu") for value in values]


def cases(*specs):
    """Each spec on the emulator and a GPU, and on a simulator in turn."""
    for number, spec in enumerate(specs):
        yield from ((spec, "emulator"), pytest.param(spec, "gpu", marks=pytest.mark.gpu))
        yield spec, ("sim:sm_90", "sim:gfx950")[number % 2]


@pytest.mark.parametrize(
    ("spec", "backend"), list(cases("nvfp4_swizzled", "silu_mul | fp8_block", "awq_int4"))
)
def test_quantizing_rows_is_quantizing_their_copy(spec, backend):
    x, index = on(backend, X, INDEX)
    q, wanted = load(spec).quantize(x, rows=index, backend=backend), load(spec).quantize(gathered(X))
    assert q.shape == wanted.shape and stored(q) == stored(wanted)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {"offsets": torch.tensor([2, 2, 9], dtype=torch.int32)}),
        (X, {"scale": torch.full((9, 8), 0.25)}),
        (X.T.contiguous().T, {}),
        (X.view(40, 2, 128), {}),
        (X.view(40, 2, 128), {"batched": True}),
    ],
)
def test_rows_combine_with_the_other_arguments(x, options):
    format = load("mxfp8_swizzled")
    q, wanted = format.quantize(x, rows=INDEX, **options), format.quantize(gathered(x), **options)
    assert q.shape == wanted.shape and bits(q.dequantize()) == bits(wanted.dequantize())


def test_an_index_may_be_int32_strided_or_empty():
    format, index = load("mxfp4"), torch.arange(0, 40, 2, dtype=torch.int32)[::3]
    assert stored(format.quantize(X, rows=index)) == stored(format.quantize(X[::6]))
    assert format.quantize(X, rows=index[:0]).dequantize(rows=index).eq(0).all()
    assert not format.quantize(X[:0], rows=index).dequantize().any()


def test_the_gradient_goes_to_the_rows_that_were_taken():
    x = X.float().requires_grad_()
    load("mxfp8").fake_quantize(x, rows=INDEX).sum().backward()
    assert torch.equal(x.grad[:, 0], INDEX[EXISTS].bincount(minlength=40).float())


@pytest.mark.parametrize(("spec", "backend"), list(cases("marlin_int4", "fp8_block", "gguf_q5_0")))
def test_dequantizing_rows_is_indexing_the_values(spec, backend):
    q, index = on(backend, load(spec).quantize(X), INDEX)
    assert bits(q.dequantize(rows=index, backend=backend)) == bits(gathered(q.to("cpu").dequantize()))


def test_rows_that_decode_together_are_taken_afterwards():
    q = qdsl.parse("format f { d: e4m3 = x  let m per column = sum(d)  decode = d - m }").quantize(X)
    out = torch.empty(9, 256)
    assert q.dequantize(rows=INDEX, out=out) is out and bits(out) == bits(gathered(q.dequantize(out.dtype)))


@pytest.mark.parametrize(
    ("spec", "backend"), list(cases("mxfp4_swizzled", "nvfp4", "fp8_block", "gguf_q8_0", "fp8_per_group_tma"))
)
def test_a_write_gives_what_quantizing_the_changed_matrix_does(spec, backend):
    """Under the same scales, where they span rows."""
    old, new = varied(64, 256, seed=1), X[:7]
    cache = load(spec).quantize(old)
    spanning = {"nvfp4": ["outer"], "fp8_block": ["scale"]}.get(spec, [])
    old[SLOTS[WRITTEN]] = new[WRITTEN]
    wanted = load(spec).quantize(old, **{name: cache.values(name) for name in spanning})
    cache, slots, new = on(backend, cache, SLOTS, new)
    assert cache.write(slots, new, backend=backend) is None and stored(cache) == stored(wanted)


def test_x_may_have_another_dtype_and_any_strides_and_a_field_may_be_given():
    cache, x = load("fp8_per_token").quantize(torch.zeros(64, 256).half()), X.float().T.contiguous().T[:7]
    cache.write(SLOTS.clamp(-1, 64).int(), x, scale=0.5)
    wanted = load("fp8_per_token").quantize(x[WRITTEN], scale=0.5).dequantize()
    assert bits(cache.dequantize(torch.float32, rows=SLOTS[WRITTEN])) == bits(wanted)


def test_stochastic_rounding_follows_the_seed_and_the_row_of_x():
    format = load("mx(mode = stochastic)")
    cache = format.quantize(torch.zeros(64, 256), seed=0)
    cache.write(SLOTS, X[:7], seed=5)
    wanted = format.quantize(X[:7], seed=5).dequantize()[WRITTEN]
    assert bits(cache.dequantize(X.dtype, rows=SLOTS[WRITTEN])) == bits(wanted)


@pytest.mark.parametrize("backend", ["emulator", "sim:sm_90", GPU])
def test_a_write_runs_the_stages_and_stores_their_fields_through_out(backend):
    chain, x = load("add_rms_norm | rope | fp8_per_token"), X[:7]
    given = {"residual": X[7:14].clone(), "weight": X[20], "position": INDEX[:7], "cos_sin": cos_sin(50, 128)}
    wanted = chain.quantize(x, **given)
    data, scale, slots, x = on(backend, torch.zeros(64, 256).byte(), torch.zeros(64), SLOTS, x)
    cache = chain.wrap((64, 256), data=data, scale=scale)
    given = dict(zip(given, on(backend, *given.values()), strict=True))
    cache.write(slots, x, out={"new_residual": given["residual"]}, backend=backend, **given)
    assert bits(given["residual"]) == bits(wanted["new_residual"])
    assert bits(cache.dequantize(rows=slots[WRITTEN])) == bits(wanted.dequantize()[WRITTEN])
    assert scale.count_nonzero() == WRITTEN.sum()


@pytest.mark.parametrize("backend", ["emulator", "sim:sm_90"])
def test_a_stages_field_that_it_does_not_yield_from_still_spans_its_tokens(backend):
    chain = qdsl.parse(
        "stage noted { top: f32 per 4x1 = amax(x)  yield x }  format f = noted | fp8_per_token"
    )
    cache, top = (
        chain.wrap((64, 256), data=torch.zeros(64, 256).byte(), scale=torch.zeros(64)),
        torch.zeros(2, 256),
    )
    cache.write(SLOTS, X[:7], out={"top": top}, backend=backend)
    assert torch.equal(top, torch.stack([part.abs().amax(0) for part in X[:7].float().split(4)]))


def test_an_unproven_gpu_checks_these_kernels_before_it_uses_them():
    gpu, chain = SimulatedGpu("gfx950"), load("rope | fp8_per_token")
    given = {"position": INDEX[:7], "cos_sin": cos_sin(50, 128)}
    ours, theirs = (chain.wrap((64, 256), **load("fp8_per_token").quantize(varied(64, 256))) for _ in "ab")
    ours.write(SLOTS, X[:7], backend=gpu.backend, **given)
    theirs.write(SLOTS, X[:7], **given)
    assert bits(ours.dequantize(rows=INDEX, backend=gpu.backend)) == bits(theirs.dequantize(rows=INDEX))
    assert gpu.runs == 6


def own(statements):
    return qdsl.parse(f"format f {{ {statements} }}").quantize(normal(64, 5))


@pytest.mark.parametrize(
    ("cache", "reason"),
    [
        (lambda: load("awq_int4").quantize(normal(64, 128)), "two rows share a byte"),
        (lambda: own("d: u4 in flat = x  decode = d"), "two rows share a byte"),
        (lambda: own("s: f32 per tensor = amax(x)  d: e4m3 = x / 2  decode = d * s"), "ignore 's'"),
        (lambda: own("let s per 4x1 = amax(x)  d: e4m3 = x / s  decode = d"), "neighbouring rows"),
        (lambda: own("d: e4m3 = x / rows  decode = d"), "the number of rows"),
        (lambda: own("d: f32 per column = sum(x)  decode = d"), "every field spans rows"),
        (lambda: load("mxfp8").quantize(normal(2, 32, 32), batched=True), "holds several"),
    ],
)
def test_a_cache_whose_rows_are_not_separate_is_refused_and_kept(cache, reason):
    before = stored(cache := cache())
    with pytest.raises(qdsl.QdslError, match=reason):
        cache.write(SLOTS, torch.ones(7, cache.shape[-1]))
    assert stored(cache) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: q.write(SLOTS[:3], X[:7]), "'slots' has 3 values, for the 7 rows"),
        (lambda q: q.write(SLOTS.float(), X[:7]), "vector of int32 or int64"),
        (lambda q: q.write([1], X[:1]), "must be a .*tensor"),
        (lambda q: q.write(SLOTS, X[:7, :128]), "must have 256 columns"),
        (lambda q: q.write(SLOTS, X[:7], outer=1.0), "'outer' spans rows"),
        (lambda q: q.write(SLOTS, X[:7], out={"data": q["data"]}), "what the stages store"),
        (lambda q: q.write(SLOTS, X[:7], scales=1), "scales"),
        (lambda q: q.write(SLOTS.to("meta"), X[:7]), "meta"),
        (lambda q: q.dequantize(rows=INDEX[None]), "vector of int32 or int64"),
        (lambda q: q.format.quantize(X, rows=EXISTS), "vector of int32 or int64"),
        (lambda q: q.format.quantize(X[0], rows=INDEX), "2 or more dimensions"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(qdsl.QdslError, match=message):
        call(load("nvfp4").quantize(normal(64, 256)))


def test_a_write_that_would_miss_the_wrapped_memory_is_refused():
    cache = load("fp8_kv").wrap((64, 256), data=torch.zeros(64, 512).byte()[:, :256], scale=torch.ones(1))
    with pytest.raises(qdsl.QdslError, match="wrap had to copy 'data'"):
        cache.write(SLOTS, X[:7])
