import pytest

import qdsl
from qdsl.checkpoints import chunked, quantize_weight
from tests.support.tensors import normal, stored

SPANNING = """
format spanning {
  let mean per column = sum(x) / rows
  centre: f32 per column = mean
  scale: f32 per tensor = peak(x - mean) / 7
  data: i4 = (x - centre) / scale
  decode = data * scale + centre
}
"""
UNCUT = [
    "format f { data: i8 round stochastic = x * 9 decode = data }",
    "format f { scale: f32 per 3x8 = amax(x) data: e4m3 = x / scale decode = data * scale }",
    "layout l = R C -> -R C format f { data: i8 in l = x * 9 decode = data }",
    "layout l = (h:2 R) C -> h R C format f { data: i8 in l = x * 9 decode = data }",
    "layout l = R C -> C R format f { data: i3 in l = x decode = data }",
    "format f { s: f32 per tensor = amax(x) d: i8 = x * 9 decode = d record r per tensor = s, d }",
]


@pytest.fixture
def wholes(monkeypatch):
    """Makes strips of 128 rows, and notes each weight that is taken whole instead."""
    taken = []
    monkeypatch.setattr(chunked, "STRIP_ELEMENTS", 0)
    monkeypatch.setattr(
        chunked, "quantize_weight", lambda *args: taken.append(args) or quantize_weight(*args)
    )
    return taken


def assert_as_whole(format, target, rows=300):
    weight = normal(rows, 256)
    whole = quantize_weight(format, weight)
    expected = whole if format == target else whole.repack(target)
    assert stored(chunked.quantize_as(format, weight, target)) == stored(expected)


@pytest.mark.parametrize(
    "spec", ["nvfp4_swizzled", "marlin_int4", "awq_int4", "gguf_q5_0", "fp8_per_group_tma", "fp8_block"]
)
def test_strips_give_the_bytes_of_the_whole(spec, wholes):
    assert_as_whole(qdsl.load(spec), qdsl.load(spec))
    assert not wholes


def test_reductions_that_span_the_strips(wholes):
    assert_as_whole(qdsl.parse(SPANNING), qdsl.parse(SPANNING), rows=700)
    assert not wholes


def test_each_strip_is_repacked(wholes):
    assert_as_whole(qdsl.load("nvfp4_swizzled"), qdsl.load("nvfp4"))
    assert not wholes


@pytest.mark.parametrize("text", UNCUT)
def test_a_format_that_cannot_be_cut_takes_the_weight_whole(text, wholes):
    assert_as_whole(qdsl.parse(text), qdsl.parse(text))
    assert wholes


@pytest.mark.full
@pytest.mark.parametrize("name", qdsl.formats())
def test_every_library_format(name, wholes):
    format = qdsl.load(name)
    try:
        quantize_weight(format, normal(1, 256))
    except qdsl.QdslError as error:
        pytest.skip(str(error))
    assert_as_whole(format, format)
