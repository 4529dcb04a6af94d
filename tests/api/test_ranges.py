"""Ranges of columns, nested records and indexed inputs, against formats and torch code that have none."""

import pickle

import pytest
import torch

import qdsl
from tests.support.operands import check, load, varied
from tests.support.stages import cos_sin, rotated
from tests.support.tensors import bits, normal, stored

BACKENDS = ["emulator", "sim:sm_90", "sim:gfx950+general", pytest.param("gpu", marks=pytest.mark.gpu)]
LEFT = "s: f16 per 1x24 = amax(x) / cols  a: i4 = x / s / 8 + pos(3)  decode = (a - pos(3)) * s * 8"
RIGHT = "pad 1x32  t: f32 per 2x16 = highest(x)  b: e5m2 = hadamard(x, 32) - t  decode = b + t"
MIXED = qdsl.parse(f"format f {{ columns[0:60] {{ {LEFT} }} columns[60:80] {{ {RIGHT} }} }}")
PAGED = """
format f(order = linear) {{
  columns[0:32]  {{ s: f32 per row = amax(x)  a: i8 in order = x / s * 127  decode = a * s / 127 }}
  columns[32:40] {{ b: bf16 = x  decode = b }}
  {}
}}"""
X = varied(8, 80)


def run(call, backend, x, **given):
    device = "cuda" if backend == "gpu" else "cpu"
    return call(x.to(device), backend=backend, **{name: value.to(device) for name, value in given.items()})


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_range_is_a_format_of_its_own(backend):
    halves = zip((LEFT, RIGHT), X.split(60, 1), strict=True)
    parts = [qdsl.parse(f"format f {{ {text} }}").quantize(x) for text, x in halves]
    q = run(MIXED.quantize, backend, X)
    assert stored(q) == stored(parts[0]) | stored(parts[1])
    assert bits(q.dequantize(backend=backend)) == bits(torch.cat([part.dequantize() for part in parts], 1))


@pytest.mark.parametrize("width", [79, 160])
def test_another_width_is_refused(width):
    with pytest.raises(qdsl.QdslError, match=f"needs exactly 80 columns, and has {width}"):
        MIXED.quantize(varied(8, width))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_page_holds_its_tokens_records_and_then_its_other_members(backend):
    paged = qdsl.parse(PAGED.format("record token per 1x40 = b, a  record page per 4x40 = token, s"))
    apart = {
        name: t.view(torch.uint8) for name, t in qdsl.parse(PAGED.format("")).quantize(X[:, :40]).items()
    }
    tokens = torch.cat([apart["b"], apart["a"]], 1)
    q = run(paged.quantize, backend, X[:, :40])
    assert bits(q["page"]) == bits(torch.cat([tokens.view(2, -1), apart["s"].view(2, -1)], 1))


def test_such_a_tensor_is_repacked_cut_joined_pickled_and_saved(tmp_path):
    paged = qdsl.parse(PAGED.format("record token per 1x40 = b, a  record page per 4x40 = token, s"))
    other = qdsl.parse(PAGED.format("").replace("linear", "column_major"))
    q = paged.quantize(X[:, :40])
    assert stored(q.repack(other)) == stored(other.quantize(X[:, :40]))
    assert stored(q[4:]) == stored(paged.quantize(X[4:, :40])) and stored(qdsl.cat([q[:4], q[4:]])) == stored(
        q
    )
    with pytest.raises(qdsl.QdslError):
        q[:, :32]
    qdsl.save_file({"q": q}, tmp_path / "q.safetensors")
    for copy in pickle.loads(pickle.dumps(q)), qdsl.load_file(tmp_path / "q.safetensors")["q"]:
        assert bits(copy.dequantize()) == bits(q.dequantize())


def test_both_halves_of_a_dual_may_have_ranges():
    x = varied(80, 80)
    halves = MIXED.quantize_dual(x, backend="sim:sm_90")
    assert [stored(half) for half in halves] == [stored(MIXED.quantize(each)) for each in (x, x.T)]


@pytest.mark.parametrize(("name", "width"), [("deepseek_v4_kv", 512), ("if4", 256)])
def test_they_multiply(name, width):
    check(None, normal(3, width), load(name).quantize(varied(64, width)), backend="sim:sm_90")


TABLE = qdsl.parse("format f { input t[_, 3]  input i per row  d: f32 = t[i, pos(5) - 1]  decode = d }")


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_indexed_input_is_read_as_an_array_is_at_any_size(backend):
    index = torch.tensor([0, 70_000, -4, 1 << 40, 2])
    for table in normal(70_001, 3), normal(3, 2, dtype=torch.float32).T, normal(1, 3, dtype=torch.float64):
        q = run(TABLE.quantize, backend, torch.zeros(5, 5), t=table, i=index)
        wanted = table[index.clamp(0, len(table) - 1)][:, [0, 0, 1, 2, 2]].float()
        assert list(q) == ["d"] and bits(q["d"]) == bits(wanted)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "'t' must be given"),
        ({"t": 1.0}, "'t'"),
        ({"t": torch.ones(4, 2)}, r"\[_, 3\]"),
        ({"t": torch.ones(3)}, r"\[_, 3\]"),
        ({"t": torch.ones(0, 3)}, "'t'"),
    ],
)
def test_a_wrong_table_is_refused(given, message):
    with pytest.raises(qdsl.QdslError, match=message):
        TABLE.quantize(X, i=0, **given)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_pass_through_ranges_and_rotations(backend):
    x, weight, g = (
        normal(*shape, dtype=torch.float32, seed=len(shape)) for shape in ((4, 576), (512,), (1, 4, 576))
    )
    given = {"position": torch.tensor([3, 0, 9, 9]), "cos_sin": cos_sin(10, 64)}
    leaves = [each.requires_grad_() for each in (x, weight, given["cos_sin"])]
    found = run(load("mla_norm_rope | deepseek_v32_kv").fake_quantize, backend, x, weight=weight, **given)
    latent = torch.nn.functional.rms_norm(x[:, :512], (512,), weight, 1e-6)
    wanted = torch.cat([latent, rotated(x[:, 512:], **given, in_pairs=True)], 1)
    torch.testing.assert_close(*(torch.autograd.grad(y.cpu(), leaves, g[0]) for y in (found, wanted)))
