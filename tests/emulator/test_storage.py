import numpy as np
import pytest

from qdsl.model import jobs
from qdsl.model.calls import Call
from tests.support.emulation import dequantize, launch, quantize, recipe_of

CASES = {
    "linear rows start on bytes": ("", "v: u4 = x", [[1, 2, 3], [4, 5, 6]], {"v": "2103 5406"}),
    "codes straddle bytes": ("", "v: u3 = x", [[7, 0, 5, 1]], {"v": "4703"}),
    "wide codes are little-endian": ("", "v: i16 = x", [[-2, 258]], {"v": "feff 0201"}),
    "any other layout is one stream": (
        "layout l = R C -> C R",
        "v: u4 in l = x",
        [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
        {"v": "4127 8563 09"},
    ),
    "padding and a backward axis": (
        "layout l = (R r:2) (C c:2) -> R C r -c",
        "v: u8 in l = x",
        [[1, 2, 3]],
        {"v": "02010000 00030000"},
    ),
    "the unsized axis need not be the slowest": (
        "layout l = R (h:2 C) -> R C h",
        "v: u8 in l = x",
        [[1, 2, 3, 4, 5]],
        {"v": "0104 0205 0300"},
    ),
    "planes, one wider than the field": (
        "",
        "v: i5 = x plane low = v[0:1] plane high = v[1:9]",
        [[-1, 2, 3]],
        {"low": "05", "high": "0f0101"},
    ),
    "a record of 2D blocks": (
        "layout l = (R r:2) (C c:2) -> R C c r",
        "a: u8 per 2x2 = amax(x) v: u4 in l = x record both per 2x2 = a, v",
        [[1, 2, 3, 4], [5, 6, 7, 8]],
        {"both": "06 5162 08 7384"},
    ),
    "a record for each row": (
        "",
        "a: u16 per row = amax(x) v: u4 = x record both per row = v, a",
        [[1, 2], [4, 3]],
        {"both": "21 0200 34 0400"},
    ),
}


@pytest.mark.parametrize(("definitions", "statements", "x", "expected"), CASES.values(), ids=CASES)
def test_known_bytes_both_ways(definitions, statements, x, expected):
    recipe = recipe_of(f"{statements} decode = v", definitions)
    expected = {name: np.frombuffer(bytes.fromhex(text), np.uint8) for name, text in expected.items()}
    np.testing.assert_equal(quantize(recipe, x), expected)
    assert dequantize(recipe, np.shape(x), expected).tolist() == x


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (0, 0)])
@pytest.mark.parametrize(("definitions", "statements"), [case[:2] for case in CASES.values()], ids=CASES)
def test_empty_shapes(definitions, statements, shape):
    recipe = recipe_of(f"{statements} decode = v", definitions)
    stored = quantize(recipe, np.ones(shape))
    assert not any(data.any() for data in stored.values())
    assert dequantize(recipe, shape, stored).shape == shape


def test_bits_of_a_plane_past_the_fields_width_are_not_read():
    recipe = recipe_of("v: u6 = x plane all = v[0:8] decode = v")
    assert dequantize(recipe, (1, 1), {"all": np.array([0xC5], np.uint8)}) == 5


def test_a_given_array_is_a_stream_of_codes():
    recipe = recipe_of("array book: i4[2, 3] v: u8 decode = book[v, pos(3)]")
    stored = {"book": np.array([0x21, 0xF3, 0xDE], np.uint8), "v": np.array([1, 0, 1], np.uint8)}
    assert dequantize(recipe, (1, 3), stored).tolist() == [[-1, 2, -3]]


def test_a_repack_keeps_the_codes_of_nan():
    source = recipe_of("v: e4m3 = x decode = v")
    target = recipe_of("v: e4m3 in l = x decode = v", "layout l = R C -> C R")
    codes = jobs.stored_codes(source, source.fields[0], ".from")
    job = jobs.Job("repack", (jobs.Output(target.tensors[0], (codes,)),))
    stored = launch(job, Call(2, 2), **{"v.from": np.array([0xFF, 1, 2, 3], np.uint8)})
    assert stored["v"].tolist() == [0xFF, 2, 1, 3]


@pytest.mark.parametrize(("rows", "first"), [(2, [1, 0]), (4, [1, 0]), (5, [0, 1])])
def test_a_layouts_alternative_applies_by_the_count_of_tiles(rows, first):
    layouts = "layout other = (R r:2) C -> R C -r  layout own = (R r:2) C -> R C r, or other if R <= 2"
    recipe, x = recipe_of("d: u8 in own = x  decode = d", layouts), np.arange(rows)[:, None]
    stored = quantize(recipe, x)
    assert stored["d"][:2].tolist() == first
    np.testing.assert_array_equal(dequantize(recipe, x.shape, stored), x)
