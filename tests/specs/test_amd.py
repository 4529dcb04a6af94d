"""Primus-Turbo and AITER. The vectors come from their own code, run on a CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch

import qdsl
from tests.support.library import (
    BACKENDS,
    assert_bytes,
    assert_tensors,
    block_amax,
    decoded,
    fp8,
    over,
    placed,
    quantize,
    rows_of,
    stored,
    varied,
)
from tests.support.tensors import normal

inf, nan = torch.inf, torch.nan
RECORDED = np.load(Path(__file__).parents[1] / "data" / "examples.npz")
TOKEN = [1, -0.5, 0.3, -0.0]

# Leading values of a row, its first scale, and its leading data bytes.
MX_VECTORS = {
    "primus_mxfp4": [
        ([6, -0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "7f", "87 22 44 66"),
        ([6.5, 1], "7f", "27"),
        ([7, 1], "80", "16"),
    ],
    "primus_mxfp4_hadamard": [
        ([1, 2, 3, 4], "7e", "a6 0c a6 0c a6 0c a6 0c"),
        ([*range(1, 9), *[0] * 7, -3], "80", "86 99 9b 19 a6 1b 1c 91"),
    ],
    "primus_mxfp8": [
        ([1, -0.5, 0.3], "77", "78 f0 6a"),
        ([480, 1], "7f", "7e 38"),
        ([496, 1], "80", "78 30"),
        ([nan, 1], "77", "fe 78"),
        ([inf, 1], "f7", "7e 00"),
        ([2**-120, -(2**-120)], "00", "00 80"),
    ],
    "primus_mxfp8(element = e5m2)": [([1, -0.5, 0.3], "70", "78 f4 71")],
    "aiter_mxfp4(rule = floor_scale)": [([6.5, 1], "7f", "27"), ([7, 1], "7f", "27"), ([5, 1], "7f", "26")],
    "aiter_mxfp4": [([6.5, 1], "80", "15"), ([7, 1], "80", "16"), ([5, 1], "7f", "26")],
    "aiter_mxfp4(rule = even_scale)": [([6.5, 1], "7f", "27"), ([7, 1], "80", "16"), ([5, 1], "7f", "26")],
    "aiter_mxfp4(rule = ceil_scale)": [([6.5, 1], "80", "15"), ([7, 1], "80", "16"), ([5, 1], "80", "14")],
}
ROW_VECTORS = [
    ("aiter_fp8_per_token(element = e4m3fnuz)", TOKEN, 0x3B888889, "7f f7 71 00"),
    ("ptpc_fp8_fnuz240", TOKEN, 0x3B888889, "7f f7 71 00"),
    ("ptpc_fp8_fnuz224", TOKEN, 0x3B924925, "7e f6 70 00"),
    ("aiter_fp8_per_token", TOKEN, 0x3B124925, "7e f6 70 80"),
    ("primus_fp8_rowwise_reference", [3, -1, 0.5], 0x3BDB6DB6, "7e f1 69"),
]


def by_row(q, name):
    return [row.tobytes().hex(" ") for row in stored(q, name).reshape(q.shape[0], -1)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spec", MX_VECTORS)
def test_mx_vectors(spec, backend):
    starts, *expected = zip(*MX_VECTORS[spec], strict=True)
    q = quantize(spec, rows_of(*starts), backend)
    for name, texts in zip(("scale", "data"), expected, strict=True):
        assert tuple(row[: len(text)] for row, text in zip(by_row(q, name), texts, strict=True)) == texts


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("spec", "row", "scale", "data"), ROW_VECTORS, ids=[v[0] for v in ROW_VECTORS])
def test_row_vectors(spec, row, scale, data, backend):
    q = quantize(spec, torch.tensor([row]), backend)
    assert (q["scale"].view(torch.int32).tolist(), by_row(q, "data")) == ([[scale]], [data])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "scales", "start"), [("primus_mxfp4_2d", "7f7f7f", "02"), ("primus_mxfp4", "7f7d00", "06")]
)
def test_a_tile_shares_its_scale(name, scales, start, backend):
    q = quantize(name, rows_of([6], [1], *[[]] * 30), backend)
    assert "".join(row[:2] for row in by_row(q, "scale")[:3]) == scales
    assert by_row(q, "data")[1][:2] == start


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name", ["primus_mxfp4_shuffled", "primus_mxfp4_shuffled_2d", "primus_mxfp4_hadamard"]
)
def test_recorded_bytes_with_their_column_halves(name, backend):
    x = torch.from_numpy(RECORDED[f"{name}.x"]).bfloat16()
    dual = f"{name}.T.data" in RECORDED
    halves = quantize(name, x, backend, dual=True) if dual else [quantize(name, x, backend)]
    for q, key in zip(halves, (name, f"{name}.T"), strict=False):
        assert_bytes(q, data=RECORDED[f"{key}.data"], scale=RECORDED[f"{key}.scale"])


def test_shapes_and_dtypes():
    rowwise, colwise = quantize("primus_mxfp4_shuffled", normal(48, 96), dual=True)
    shapes = [q[name].shape for q in (rowwise, colwise) for name in ("data", "scale")]
    assert shapes == [(48, 64), (256, 8), (96, 64), (256, 8)]
    kinds = [(t.dtype, t.shape) for f in "48" for _, t in quantize(f"primus_mxfp{f}", normal(3, 160)).items()]
    scale = torch.float8_e8m0fnu, (3, 8)
    assert kinds == [scale, (torch.float4_e2m1fn_x2, (3, 128)), scale, (torch.float8_e4m3fn, (3, 256))]


def scale_offset(r, c, width):
    return (
        32 * width * (r // 32) + 256 * (c // 8) + 64 * (c % 4) + 4 * (r % 16) + 2 * (c // 4 % 2) + r // 16 % 2
    )


def data_offset(r, b, width):
    return 16 * width * (r // 16) + 256 * (b // 16) + 16 * (r % 16) + b % 16


def test_the_offset_formulas():
    scales = {(1, 0): 4, (16, 0): 1, (0, 1): 64, (0, 4): 2, (0, 8): 256, (32, 0): 512, (49, 13): 839}
    data = {(0, 15): 15, (1, 0): 16, (0, 16): 256, (0, 32): 512, (16, 0): 1024, (19, 53): 1845}
    assert {cell: scale_offset(*cell, 16) for cell in scales} == scales
    assert {cell: data_offset(*cell, 64) for cell in data} == data


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["primus_mxfp4", "primus_mxfp8", "aiter_mxfp4"])
def test_shuffles_follow_the_offset_formulas_and_dequantize(name, backend):
    for cols, width in (96, 8), (448, 16):
        x = varied(64, cols)
        plain, shuffled = quantize(name, x), quantize(f"{name}_shuffled", x, backend)
        scale, data = (stored(plain, tensor).reshape(64, -1) for tensor in ("scale", "data"))
        assert_bytes(
            shuffled, scale=placed(scale, scale_offset(*np.indices(scale.shape), width), 8, 256 * width)
        )
        if name.startswith("primus"):
            data = placed(data, data_offset(*np.indices(data.shape), data.shape[1]), 8)
        assert_bytes(shuffled, data=data)
        assert torch.equal(shuffled.dequantize(), plain.dequantize())


@pytest.mark.parametrize(("element", "man", "top"), [("e2m1", 1, 2), ("e4m3", 3, 8), ("e5m2", 2, 15)])
def test_primus_scales_for_every_finite_bf16_maximum(element, man, top):
    codes = torch.arange(0x7F80, dtype=torch.int32)
    x = codes.short().view(torch.bfloat16)[:, None]
    q = quantize("primus_mxfp4" if element == "e2m1" else f"primus_mxfp8(element = {element})", x)
    expected = (((codes << 16) + (1 << 22 - man) >> 23) - top).clamp(min=0)
    np.testing.assert_array_equal(stored(q, "scale")[::4], expected)


def test_where_primus_mx_knowingly_differs():
    fp4 = quantize("primus_mxfp4", rows_of([nan, 1], [inf, 1], [2**-126]))
    assert stored(fp4, "scale")[::4].tolist() == [255, 254, 0]
    assert fp4.dequantize()[2, 0] == 2**-126
    lone_nan = quantize("primus_mxfp8", rows_of([nan] * 32))
    assert (stored(lone_nan, "scale")[0], stored(lone_nan, "data")[0]) == (0, 0xFE)


def test_stochastic_rounding_leaves_the_scale_alone():
    x = varied(8, 128)
    nearest, drawn = quantize("primus_mxfp4", x), quantize("primus_mxfp4_stochastic", x, seed=1)
    assert drawn.tobytes("scale") == nearest.tobytes("scale")
    assert drawn.tobytes("data") != nearest.tobytes("data")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("name", "block", "least", "shape"),
    [
        ("tensorwise", (130, 300), 1e-12, (1,)),
        ("rowwise", (1, 300), 1e-12, (130, 1)),
        ("blockwise", (1, 128), 1e-4, (130, 3)),
        ("blockwise_2d", (128, 128), 1e-4, (2, 3)),
    ],
)
def test_primus_fp8(name, block, least, shape, dtype):
    x = varied(130, 300, binades=45)
    element = str(dtype).removeprefix("torch.float8_").removesuffix("fn")
    per_block, per_element = (over(torch.finfo(dtype).max, a.clamp(min=least)) for a in block_amax(x, *block))
    q = quantize(f"primus_fp8_{name}(element = {element})", x)
    assert_tensors(q, scale=(1 / per_block).view(shape), data=fp8(x * per_element, dtype))


def test_primus_fp8_lets_nan_and_inf_show():
    assert decoded("primus_fp8_rowwise", rows_of([nan, 1], [inf, 1])).isnan().all()


@pytest.mark.parametrize(("element", "floored"), [("e2m1", 0x5C), ("e4m3", 0x55), ("e4m3fnuz", 0x56)])
def test_aiter_scales_of_zero_inf_and_nan(element, floored):
    x = rows_of([], [inf], [nan])
    assert stored(quantize(f"aiter_mx(element = {element})", x), "scale").tolist() == [0, 255, 255]
    assert stored(quantize(f"aiter_mx(element = {element}, least_amax = 1e-10)", x), "scale")[0] == floored


def test_aiter_int8_truncates_and_a_zero_row_has_scale_1():
    q = quantize("aiter_int8_per_token", torch.tensor([[127, 1.9, -1.9], [0, 0, 0]]))
    assert (q["scale"].tolist(), q["data"].tolist()) == ([[1], [1]], [[127, 1, -1], [0, 0, 0]])


def test_aiter_per_tensor_is_safe_on_zeros():
    q = quantize("aiter_fp8_per_tensor", rows_of([]))
    assert (q["scale"].tolist(), stored(q, "data").any()) == ([1], False)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_the_tensors_dtype_says_which_fp8_a_target_takes(target):
    q = quantize(f"fp8_per_tensor(element = {qdsl.fp8_type(target)})", torch.ones(1, 1), scale=1.0)
    expected = (torch.float8_e4m3fnuz, 0x40) if target == "gfx942" else (torch.float8_e4m3fn, 0x38)
    assert (q["data"].dtype, stored(q, "data")) == expected
