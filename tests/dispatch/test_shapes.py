"""The expected shapes are the peers' own, or follow by hand from a layout's pattern."""

import pytest

import qdsl
from qdsl.dispatch.shapes import Geometry, tensor_view
from qdsl.model.calls import Stacking
from qdsl.model.numbers import BF16


def view(fmt, name, *geometry):
    (tensor,) = (t for t in fmt.definition.recipe(BF16).tensors if t.name == name)
    return tensor_view(tensor, Geometry(*geometry))


@pytest.mark.parametrize(
    ("spec", "name", "shape", "expected"),
    [
        ("mxfp4", "data", (3, 64), "float4_e2m1fn_x2 [3, 32]"),
        ("mxfp4", "data", (2, 3, 33), "float4_e2m1fn_x2 [6, 17]"),
        ("mxfp4", "scale", (3, 33), "float8_e8m0fnu [3, 2]"),
        ("mxfp6", "data", (3, 32), "uint8 [3, 24]"),
        ("mxfp8_swizzled", "scale", (130, 160), "float8_e8m0fnu [256, 8]"),
        ("ptpc_fp8_fnuz240", "data", (5,), "float8_e4m3fnuz [1, 5]"),
        ("fp8_per_group_column_major", "scale", (6, 384), "float32 [6, 3] with strides (1, 6)"),
        ("fp8_per_group_tma", "scale", (6, 384), "float32 [6, 3] with strides (1, 8)"),
        ("fp8_per_group_ue8m0", "scale", (6, 640), "int32 [6, 2] with strides (1, 8)"),
        ("awq_int4", "qweight", (64, 256), "int32 [256, 8]"),
        ("gptq_int4", "qweight", (64, 256), "int32 [32, 64]"),
        ("marlin_int4", "data", (64, 256), "int32 [16, 128]"),
        ("gguf_q4_0", "blocks", (3, 64), "uint8 [3, 36]"),
        ("mxfp8", "data", (0, 64), "float8_e4m3fn [0, 64]"),
    ],
)
def test_library_tensors_have_their_peers_shapes(spec, name, shape, expected):
    assert str(view(qdsl.load(spec), name, shape)) == expected


def test_planes_and_types_that_torch_lacks_are_unsigned_words():
    fmt = qdsl.parse("""
        type wide = float(exp = 6, man = 9)
        format f { w: wide = x  v: i8 = x  plane lo = v[0:3]  plane hi = v[3:8]  decode = v * w }""")
    found = [str(view(fmt, name, (2, 8))) for name in ("w", "lo", "hi")]
    assert found == ["uint16 [2, 8]", "uint8 [2, 3]", "uint8 [2, 5]"]


def test_a_last_dimension_that_ends_inside_a_word_gives_flat_bytes():
    fmt = qdsl.parse("layout l = R C -> C R as i32  format f { v: u4 in l = x  decode = v }")
    assert [str(view(fmt, "v", (rows, 3))) for rows in (16, 5)] == ["int32 [3, 2]", "uint8 [8]"]


def test_each_matrix_of_a_batch_keeps_its_hidden_padding():
    found = view(qdsl.load("fp8_per_group_tma"), "scale", (2, 5, 6, 384), Stacking.BATCH)
    assert (found.shape, found.strides, found.nbytes) == ((2, 5, 6, 3), (120, 24, 1, 8), 10 * 24 * 4)


@pytest.mark.parametrize(
    ("spec", "name", "shape"),
    [
        ("mxfp8", "data", (10, 64)),
        ("mxfp8", "scale", (10, 2)),
        ("fp8_per_tensor", "scale", (3, 1)),
        ("fp8_per_group_column_major", "scale", (10,)),
        ("mxfp8_swizzled", "scale", (3 * 512,)),
    ],
)
def test_groups_by_offsets_keep_rows_where_they_can(spec, name, shape):
    assert view(qdsl.load(spec), name, (10, 64), Stacking.OFFSETS, 3).shape == shape
