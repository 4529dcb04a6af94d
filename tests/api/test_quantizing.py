from pathlib import Path

import numpy as np
import pytest
import torch

import qdsl
from tests.support.tensors import bits, normal, stored

DATA = Path(__file__).parents[1] / "data"
BACKENDS = [None, "sim:sm_90", "sim:gfx950+portable", "sim:sm_90+general"]

# Stores what it is given, so that a test can read back how each value was broadcast.
ECHO = qdsl.parse("""
    format echo {
      input element = 0
      input by_row per row = 0
      input by_column per column = 0
      input by_tensor per tensor = 0.5
      total: f32 = x + element + by_row + by_column + by_tensor
      decode = total
    }""")


@pytest.mark.parametrize("backend", BACKENDS)
def test_both_halves_have_the_peers_bytes(backend):
    vectors, name = np.load(DATA / "examples.npz"), "primus_mxfp4_shuffled"
    x = torch.from_numpy(vectors[f"{name}.x"]).bfloat16()
    rowwise, colwise = qdsl.load(f"{DATA}/examples/primus.qdsl:{name}").quantize_dual(x, backend=backend)
    assert stored(rowwise) == {field: vectors[f"{name}.{field}"].tobytes() for field in rowwise}
    assert stored(colwise) == {field: vectors[f"{name}.T.{field}"].tobytes() for field in colwise}


@pytest.mark.parametrize("backend", BACKENDS)
def test_stored_tensors_are_what_torch_computes(backend):
    x = normal(5, 256)
    q = qdsl.load("fp8_per_group_tma").quantize(x, backend=backend)
    scale = x.float().abs().view(5, 2, 128).amax(-1) / 448
    spread = scale.repeat_interleave(128, 1)
    data = (x.float() / spread).to(torch.float8_e4m3fn)
    assert bits(q["scale"]) == bits(q.values("scale", backend=backend)) == bits(scale)
    assert bits(q["data"]) == bits(data)
    assert bits(q.dequantize(backend=backend)) == bits((data.float() * spread).bfloat16())


VIEWS = {
    "transposed": lambda: normal(40, 6).T,
    "sliced": lambda: normal(12, 90)[::2, 3:83:2],
    "expanded": lambda: normal(1, 40).expand(6, 40),
    "folded": lambda: normal(2, 3, 50)[..., :40],
    "unfoldable": lambda: normal(3, 2, 40).transpose(0, 1),
    "lazily negated": lambda: normal(6, 40, dtype=torch.float32).to(torch.cfloat).mul(1j).conj().imag,
    "vector": lambda: normal(40),
    "no rows": lambda: normal(0, 3, 40),
    "no columns": lambda: normal(3, 0),
    "parameter": lambda: torch.nn.Parameter(normal(6, 40)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_leading_dimensions_fold_whatever_the_strides(view):
    x, fmt = VIEWS[view](), qdsl.load("mxfp4")
    q = fmt.quantize(x)
    matrix = x.detach().contiguous().view(x.shape[:-1].numel(), x.shape[-1])
    assert stored(q) == stored(fmt.quantize(matrix))
    assert (q.shape, q.dequantize().shape, q.dequantize().dtype) == (x.shape, x.shape, x.dtype)


def test_a_batch_is_its_matrices_one_after_another():
    x, fmt = normal(3, 2, 5, 40).transpose(0, 1), qdsl.load("nvfp4_swizzled")
    q = fmt.quantize(x, batched=True)
    alone = [fmt.quantize(matrix) for matrix in x.flatten(0, 1)]
    assert stored(q) == {name: b"".join(one.tobytes(name) for one in alone) for name in q}
    assert bits(q.dequantize()) == bits(torch.stack([one.dequantize() for one in alone]).view(x.shape))


@pytest.mark.parametrize(
    ("name", "shape", "meant", "batched"),
    [
        ("by_row", (6,), (2, 3, 1), False),
        ("by_row", (6, 1), (2, 3, 1), False),
        ("by_row", (2, 3), (2, 3, 1), False),
        ("by_row", (2, 3, 1), (2, 3, 1), False),
        ("by_row", (3,), (3, 1), True),
        ("by_row", (2, 3), (2, 3, 1), True),
        ("by_column", (6,), (6,), False),
        ("by_column", (2, 6), (2, 1, 6), True),
        ("by_tensor", (), (), False),
        ("by_tensor", (2,), (2, 1, 1), True),
        ("element", (2, 3, 6), (2, 3, 6), False),
        ("element", (3, 6), (3, 6), False),
        ("element", (2, 1, 6), (2, 1, 6), True),
    ],
)
def test_inputs_broadcast_to_their_grids(name, shape, meant, batched):
    x, value = normal(2, 3, 6, dtype=torch.float32), normal(*shape, dtype=torch.float32, seed=1)
    q = ECHO.quantize(x, batched=batched, **{"by_tensor": 0, name: value})
    assert torch.equal(q.dequantize(), x + value.view(meant))


@pytest.mark.parametrize(
    "value",
    [
        3,
        3.0,
        np.float32(3),
        *(torch.tensor(3).to(dtype) for dtype in (torch.int32, torch.int64, torch.float16)),
    ],
    ids=repr,
)
def test_an_input_is_a_number_or_a_tensor_of_any_real_dtype(value):
    assert ECHO.quantize(torch.ones(1, 1), element=value)["total"].item() == 4.5


def test_a_given_field_is_stored_with_its_own_type_and_mode():
    q = qdsl.load("mxfp8").quantize(torch.full((2, 32), 6.0), scale=torch.tensor([[3.0], [0.5]]))
    assert q.values("scale").tolist() == [[2], [0.5]]
    assert q.values("data")[:, 0].tolist() == [3, 12]


def test_a_given_array_is_kept_with_the_tensor():
    fmt = qdsl.parse("format f { array book: f16[4, 2]  code: u2 per 1x2  decode = book[code, pos(2)] }")
    book = torch.arange(8, dtype=torch.float16).view(4, 2)
    q = fmt.quantize(torch.zeros(1, 4), code=torch.tensor([[3, 1]]), book=book)
    assert q["book"] is book and q.dequantize().tolist() == [[6, 7, 2, 3]]
    assert fmt.wrap(q.shape, **q).dequantize().tolist() == [[6, 7, 2, 3]]


def test_a_split_narrows_the_shape():
    fmt = qdsl.load("silu_mul | mxfp8")
    q = fmt.quantize(normal(2, 3, 128))
    assert q.shape == q.dequantize().shape == (2, 3, 64)
    assert bits(fmt.wrap(q.shape, **q).dequantize()) == bits(q.dequantize())


@pytest.mark.parametrize("seed", [7, 2**63 + 7])
def test_a_seed_means_the_same_as_a_number_and_as_a_tensor(seed):
    x, fmt = normal(4, 64), qdsl.load("mx(mode = stochastic)")
    as_tensor = torch.tensor(seed, dtype=torch.uint64).view(torch.int64)
    assert stored(fmt.quantize(x, seed=seed)) == stored(fmt.quantize(x, seed=as_tensor))
    assert stored(fmt.quantize(x, seed=seed)) != stored(fmt.quantize(x, seed=0))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_seed_that_is_not_given_comes_from_torchs_generator(compiled):
    def draws(x):
        return fmt.quantize(x).dequantize(), plain.quantize_dual(x, colwise=fmt)[1].dequantize().T

    x, fmt, plain = normal(32, 64), qdsl.load("mxfp4(mode = stochastic)"), qdsl.load("mxfp4")
    draws = torch.compile(draws, backend="aot_eager", fullgraph=True) if compiled else draws
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = torch.stack([torch.stack(draws(x)) for _ in range(50)]).float()
        torch.manual_seed(0)
        assert torch.equal(torch.stack(draws(x)), found[0])
        state = torch.get_rng_state()
        plain.quantize(x)
        assert torch.equal(torch.get_rng_state(), state)
    # One draw errs by about 0.16, and the mean of 50 independent ones by a seventh of that, but for clipping.
    assert all((mean - x).norm() / x.float().norm() < 0.08 for mean in found.mean(0))


@pytest.mark.parametrize("batched", [False, True])
def test_the_column_half_is_the_transpose_in_a_format_of_its_own(batched):
    x, rows, cols = normal(2, 20, 48), qdsl.load("mxfp8"), qdsl.load("nvfp4")
    rowwise, colwise = rows.quantize_dual(x, colwise=cols, batched=batched, outer=0.01)
    expected = cols.quantize(x.mT if batched else x.flatten(0, 1).T, batched=batched, outer=0.01)
    assert stored(rowwise) == stored(rows.quantize(x, batched=batched))
    assert (stored(colwise), colwise.shape) == (stored(expected), expected.shape)
    assert bits(colwise.dequantize()) == bits(expected.dequantize())


def test_a_pair_gives_each_half_its_own_value():
    x, fmt = normal(3, 5), qdsl.load("fp8_per_token")
    rowwise, colwise = fmt.quantize_dual(x, scale=(None, torch.arange(1.0, 6)))
    assert stored(rowwise) == stored(fmt.quantize(x))
    assert colwise["scale"].flatten().tolist() == [1, 2, 3, 4, 5]


def test_fake_quantize_gives_the_decoded_values_and_passes_the_gradient():
    x, fmt = torch.tensor([[float("inf"), -0.0, 1e-3, 300]], requires_grad=True), qdsl.load("fp8_static")
    y = fmt.fake_quantize(x, scale=1)
    assert bits(y) == bits(torch.tensor([[448, -0.0, 2**-9, 288]]))
    y.mul_(torch.arange(4)).sum().backward()
    assert x.grad.tolist() == [[0, 1, 2, 3]]
