"""Recent formats, against their peers' recorded bytes or their formulas in float64."""

import re
from importlib.resources import files

import numpy as np
import pytest
import torch

from tests.support.fuzzing import DATA
from tests.support.library import assert_bytes, assert_same, decoded, quantize, varied
from tests.support.tensors import normal

RECENT = dict(np.load(DATA / "recent.npz"))
X = normal(16, 256, dtype=torch.float32) * torch.logspace(-1, 1, 16)[:, None]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def blocks(x, size):
    return x.double().unflatten(1, (-1, size))


def top(x):
    return x.abs().amax(-1, keepdim=True)


def nearest(x, levels):
    levels = torch.as_tensor(levels).double()
    return levels[(x[..., None] - levels).abs().argmin(-1)]


def fp4(x):
    return nearest(x.abs(), E2M1) * x.sign()


def e4m3(x):
    return x.float().to(torch.float8_e4m3fn).double()


def binade(x):
    return 2 ** x.log2().floor()


def better(x, first, second):
    errors = [(each - x).square().sum(-1, keepdim=True) for each in (first, second)]
    return torch.where(errors[1] < errors[0], second, first)


def if4(x):
    x, outer = blocks(x, 16), x.abs().max().double() / 2688
    step = e4m3(top(x) / 6 / outer) * outer
    return better(x, fp4(x / step) * step, (x / step * 7 / 6).round().clamp(-7, 7) * step * 6 / 7)


def razer(x):
    x, outer = blocks(x, 16), x.abs().max().double() / 2688
    step = e4m3(top(x) / 6 / outer) * outer
    return better(x, *(nearest(x / step, [*E2M1, *-E2M1, special]) * step for special in (-5, 5)))


def mxfp4_plus(x):
    x = blocks(x, 32)
    step = binade(top(x)) / 4
    largest = nearest(x.abs() / step, torch.arange(4, 8, 0.5)) * x.sign()
    return torch.where(x.abs() == top(x), largest, fp4(x / step)) * step


def microexponents(bits):
    def formula(x):
        shared, pairs = binade(top(blocks(x, 16)))[..., None], blocks(x, 16).unflatten(2, (8, 2))
        step = torch.where(top(pairs) < shared, shared / 2, shared) * 2.0 ** (1 - bits)
        return (pairs / step).round().clamp(1 - 2**bits, 2**bits - 1) * step

    return formula


def hif4(x):
    def bf16(v):
        return v.bfloat16().double()

    x = blocks(x, 64).unflatten(2, (8, 2, 4))
    seventh = bf16(x.abs().amax((2, 3, 4), keepdim=True) * bf16(torch.tensor(1 / 7)))
    scale = (seventh / binade(seventh) * 4).round() * binade(seventh) / 4
    y = x * bf16(1 / scale)
    factor = 1 + (y.abs().amax((3, 4), keepdim=True) >= 4)
    factor = factor * (1 + (top(y) / factor >= 2))
    return ((y.abs() / factor * 4 + 0.5).floor().clamp(max=7) / 4) * y.sign() * factor * scale


def nvint4(x):
    x, outer = blocks(x, 16), x.abs().max().double() / 448 / 7
    step = e4m3(top(x) / 7 / outer) * outer
    return (x / step).round().clamp(-7, 7) * step


def fp4_ue5m3(x):
    x = blocks(x, 16)
    step = (top(x) / 6 / binade(top(x) / 6) * 8).round() * binade(top(x) / 6) / 8
    return fp4(x / step) * step


def clipped_int4(x):
    x = blocks(x, 64)
    steps = ((top(x) / 7 * (1 - i / 100)).half().double() for i in range(40))
    best, *others = ((x / step).round().clamp(-8, 7) * step for step in steps)
    for other in others:
        best = better(x, best, other)
    return best


FORMULAS = {f.__name__: f for f in (if4, razer, mxfp4_plus, hif4, nvint4, fp4_ue5m3, clipped_int4)}
FORMULAS |= {"mx9": microexponents(7), "mx6": microexponents(4), "mx4": microexponents(2)}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_values_are_the_formulas(name):
    torch.testing.assert_close(decoded(name, X), FORMULAS[name](X).flatten(1).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "bits"), [("mx9", 9), ("mx6", 6), ("mx4", 4), ("hif4", 4.5), ("mxfp4_plus", 4.5)]
)
def test_the_bits_for_each_element(name, bits):
    assert quantize(name, X).nbytes * 8 == bits * X.numel()


def test_nvfp4_per_token_is_nvfp4_of_each_row_alone():
    x = varied(8, 64)
    assert_same(decoded("nvfp4_per_token", x), torch.cat([decoded("nvfp4", row[None]) for row in x]))


def test_a_codebook_gives_each_vector_its_nearest_point():
    book = normal(256, 2, dtype=torch.float16, seed=1) * 3
    closest = torch.cdist(X.view(-1, 2).double(), book.double()).argmin(1)
    assert_same(decoded("vector_codebook", X, book=book), book[closest].view_as(X).float())


@pytest.mark.parametrize("case", ["bfloat16.4.64", "float32.3.32", "float16.8.64"])
def test_mlx(case):
    dtype, bits, group = case.split(".")
    x = torch.tensor(RECENT["x"]).to(getattr(torch, dtype))
    q = quantize(f"mlx_affine(element = u{bits}, block = 1x{group})", x)
    assert_bytes(q, **{name: RECENT[f"mlx.{case}.{name}"] for name in q})


@pytest.mark.parametrize(("bits", "start"), [(4, "rint"), (2, "identity")])
def test_hqq(bits, start):
    q = quantize(f"hqq(element = u{bits}, scale_type = f32, start = {start})", torch.tensor(RECENT["x"][:16]))
    data, scale, zero = (torch.tensor(RECENT[f"hqq.{bits}.{n}"]).flatten() for n in ("data", "scale", "zero"))
    assert_same(q.values("data").flatten(), data.float())
    assert_same(q["scale"].flatten(), scale)
    torch.testing.assert_close(q["zero"].flatten(), zero, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize(("name", "lines"), [("clipped_int4", 10), ("if4", 15)])
def test_a_spec_is_short_with_its_functions(name, lines):
    text = "".join(file.read_text() for file in files("qdsl.specs").iterdir() if file.name.endswith(".qdsl"))
    body = re.search(rf"^format {name}\b.*?^}}", text, re.MULTILINE | re.DOTALL)[0]
    assert len(body.splitlines()) + len({*re.findall(r"\b_\w+", body)}) < lines
