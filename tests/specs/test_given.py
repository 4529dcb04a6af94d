"""Codes follow a given field, or the field is refused."""

import pytest
import torch

import qdsl
from qdsl.model.numbers import BF16
from qdsl.transforms.given_fields import require_followed
from tests.support.library import by_encoder, quantize
from tests.support.operands import fitting, inputs_of, load
from tests.support.tensors import normal

X = normal(8, 256, dtype=torch.float32)


def computed_scales(name):
    """The fields that are coarser than the codes and hold a magnitude."""
    fields = load(name).definition.recipe(BF16).fields
    if any(field.must_be_given for field in fields) or "_tq" in name:  # three levels keep too little
        return []
    coarse = (f.name for f in fields if f.codes.grid.block.cols > 4 and not hasattr(f.codes.type, "lowest"))
    return [field for field in coarse if field not in ("zero", "biases", "norm")]


@pytest.mark.parametrize("name", list(by_encoder(filter(computed_scales, qdsl.formats()))))
def test_the_librarys_codes_follow_a_given_scale(name):
    """Codes that ignored it would decode to other values: too large by half, or a whole 1 too low."""
    x = normal(*fitting(name, 8, 256), dtype=torch.float32) * (torch.arange(256) % 2 if "2of4" in name else 1)
    given = inputs_of(name, x) | {"seed": 0}
    own = quantize(name, x, **given)
    wanted = own.dequantize()
    for field in computed_scales(name):
        values = own.values(field)
        other = {"minimum": values - 1, "weight_global_scale": values / 1.5}.get(field, values * 1.5)
        found = quantize(name, x, **given, **{field: other}).dequantize()
        assert abs((found * wanted).sum() / wanted.square().sum() - 1) < (0.4 if "int2" in name else 0.1), (
            field
        )
        assert abs((found - wanted).mean()) < 0.1, field


@pytest.mark.parametrize(
    ("name", "field"), [("hqq", "zero"), ("mlx_affine", "biases"), ("turboquant_kv", "zero")]
)
def test_codes_follow_a_given_offset(name, field):
    """Codes that ignored it would all be off by a whole step or more, and here few are clipped."""
    found = quantize(name, X, **{field: quantize(name, X).values(field) + 1}).dequantize()
    assert (found - X)[:, 128:].abs().median() < 0.15


@pytest.mark.parametrize("name", ["gguf_tq1_0", "gguf_tq2_0"])
def test_ternary_codes_follow_a_given_scale(name):
    assert torch.equal(quantize(name, X, d=0.5).dequantize(), (X * 2).round().clamp(-1, 1) / 2)


def own_format(statements):
    return qdsl.parse(f"format f {{ let d per 1x32 = amax(x) / 127 {statements} }}")


@pytest.mark.parametrize(
    "statements",
    [
        "s: f16 per 1x32 = d  data: i8 = x / d  decode = data * s",
        "s: f16 per 1x32 = d  data: i8 = where(s == 0, 0, x / d)  decode = data * s",
        "s: f32 per tensor = 0.1  data: i8 = x * 10  decode = data * s",
        "s: f16 per row = lowest(x)  data: u8 = (x + 4) * 10  decode = data * 0.1 + s",
        "s: f16 per 1x32 = d  data: i2 = where(abs(x) > 40 * d, where(x < 0, -1, 1), 0)  decode = data * s",
        "s: f32 per tensor = 2  b: f16 per 1x32 = d / 2  data: i8 = x / d  decode = data * b * s",
    ],
)
def test_a_field_that_the_codes_ignore_is_refused(statements):
    with pytest.raises(qdsl.QdslError, match="'s' cannot be given to f: 'data' is computed without it"):
        own_format(statements).quantize(X, s=0.5)
    with pytest.raises(qdsl.QdslError, match="'s' cannot be given"):
        own_format(statements).quantize_dual(X, s=(None, 0.5))


@pytest.mark.parametrize(
    ("statements", "given"),
    [
        ("s: f16 per 1x32 = d  data: i8 = x / d  decode = data * s", "s data"),
        ("s: f16 per 1x32 = d  data: i8 = x / s  decode = data * s", "data"),
        ("s: f16 per 1x32 = d  data: i8 = x / where(given(s), s, d)  decode = data * s", "s"),
        ("s: f16 per 1x32 = d  data: u1 = where(x < 0, 0, 1)  decode = (2 * data - 1) * s", "s"),
        ("s: f16 per 1x32 = d  sign: u1 = x  data: u7 = abs(x) / s  decode = (2 * sign - 1) * data * s", "s"),
        (
            "s: u1 per 1x32 = 0  data: i8 = x * where(s == 0, 8, 16)  decode = data / where(s == 0, 8, 16)",
            "s",
        ),
        ("s: f32 per tensor = 2  b: f16 per 1x32 = d / s  data: i8 = x / d  decode = data * b * s", "s"),
        ("note: f16 per row = amax(x)  data: e4m3 = x  decode = data", "note"),
        ("gain: f16 per row  data: e4m3 = x  decode = data * gain", "gain"),
    ],
)
def test_other_fields_may_be_given(statements, given):
    q = own_format(statements).quantize(X, **dict.fromkeys(given.split(), 1))
    assert all(q.values(name).eq(1).all() for name in given.split())


@pytest.mark.parametrize("name", list(by_encoder(qdsl.formats())))
def test_no_field_of_the_library_is_refused(name):
    recipe = load(name).definition.recipe(BF16)
    fields = recipe.fields[:1] if name == "gguf_tq1_0" else recipe.fields  # its codes are three fields
    fields = [field for field in fields if field.name != "norm"]  # TurboQuant's codes are a direction
    assert [require_followed(recipe, [field.name]) for field in fields] == [None] * len(fields)


def test_a_spec_can_ask_whether_a_field_is_given():
    text = (
        "s: u8 per row = 1  t: u8 = where(given(s) and x > 0, 2, 3)  u: u8 = where(given(s), 4, 5) decode = t"
    )
    for given, expected in ({}, [3, 5]), ({"s": 1}, [2, 4]):
        q = own_format(text).quantize(torch.ones(1, 1), **given)
        assert [q["t"].item(), q["u"].item()] == expected
