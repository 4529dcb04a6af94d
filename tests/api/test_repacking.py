import pytest
import torch

import qdsl
from qdsl.dispatch.shapes import Geometry, array_view, tensor_view
from qdsl.model.numbers import F32
from tests.support.operands import fitting
from tests.support.tensors import bits, normal, stored

W = normal(64, 256, dtype=torch.float16)


def quantized(spec, **given):
    return qdsl.load(spec).quantize(W, **given)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("mxfp8", "mxfp8_swizzled"),
        ("mxfp4", "mxfp4_swizzled"),
        ("aiter_mxfp4", "aiter_mxfp4_shuffled"),
        ("primus_mxfp4_shuffled", "primus_mxfp4"),
        ("nvfp4_swizzled", "nvfp4"),
        ("symmetric_int", "marlin_int4"),
        ("fp8_2of4", "fp8_2of4"),
    ],
)
def test_another_layout_has_the_bytes_of_quantizing_to_it(source, target):
    assert stored(quantized(source).repack(qdsl.load(target))) == stored(quantized(target))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("awq_int4", "marlin_int4_zero_point"),
        ("gptq_int4", "marlin_int4"),
        ("gptq_int4", "marlin_int4_zero_point"),
        ("gptq_int8", "marlin_int8"),
        ("marlin_int4", "gptq_int4"),
        ("marlin_int4", "awq_int4"),
        ("marlin_int4", "gguf_q4_0"),
        ("mxfp4", "primus_mxfp4_shuffled"),
        ("fp8_block", "fp8_per_group_tma"),
        ("silu_mul | mxfp8", "mxfp8_swizzled"),
        ("mxfp8", "silu_mul | mxfp8_swizzled"),
    ],
)
def test_values_are_kept(source, target):
    q = quantized(source)
    repacked = q.repack(qdsl.load(target))
    assert repacked.format == qdsl.load(target)
    assert bits(repacked.dequantize(torch.float32)) == bits(q.dequantize(torch.float32))


@pytest.mark.parametrize("target", ["marlin_int4", "marlin_int4_zero_point"])
def test_kernels_repack_as_the_emulator_does(target):
    q, other = quantized("gptq_int4"), qdsl.load(target)
    assert stored(q.repack(other, backend="sim:sm_90")) == stored(q.repack(other))


def test_fields_pair_by_their_place_in_decode_and_not_by_name():
    source = qdsl.parse("format a { p: f16 per 1x4 = amax(x)  q: i4 = x / p * 7  decode = q * p / 7 }")
    target = qdsl.parse("format b { q: f16 per 1x4  p: u4  decode = q * (p - 8) / 7 }")
    q = source.quantize(W)
    repacked = q.repack(target)
    assert torch.equal(repacked["q"], q["p"]) and torch.equal(repacked.values("p"), q.values("q") + 8)


def test_arrays_and_groups_are_carried_over():
    text = "format {0} {{ array {0}s: f32[4]  code: u2 in {1}  decode = {0}s[code] }}"
    source, target = qdsl.parse(text.format("a", "linear")), qdsl.parse(text.format("b", "swizzle_8x4"))
    codes, offsets = torch.arange(15).view(5, 3) % 4, torch.tensor([2, 5])
    q = source.quantize(
        torch.zeros(5, 3), code=codes, offsets=offsets, **{"as": torch.tensor([0.0, 10, 20, 30])}
    )
    assert torch.equal(q.repack(target).dequantize(), codes * 10.0)


def one_zero_point(value):
    zeros = torch.full((64, 2), 7)
    zeros[63, 1] = value
    return {"qzeros": zeros}


@pytest.mark.parametrize(
    ("source", "given", "target", "reason"),
    [
        ("mxfp8", {}, "mxfp4", "'data' is e4m3 in the first, and e2m1 in the second"),
        ("mxfp4", {}, "mx(element = e2m1, block = 1x64)", "'scale' is per 1x32, and in the second per 1x64"),
        ("mxfp4", {}, "nvfp4", "where the first decodes with 'scale', the second has '\\*'"),
        ("gptq_int4", {}, "marlin_int8", "differ in range"),
        ("mxfp8", {}, "add_rms_norm | mxfp8", "nothing in mxfp8 tells what 'new_residual' holds"),
        ("gptq_int4", one_zero_point(6), "marlin_int4", "no field for 'qzeros', which is not 7 throughout"),
        (
            "gptq_int4",
            one_zero_point(15),
            "marlin_int4_zero_point",
            "'zero' would have to hold a value that u4",
        ),
        ("awq_int4", one_zero_point(0), "gptq_int4", "'qzeros' would have to hold a value that u4"),
    ],
)
def test_a_repack_that_would_change_values_is_refused(source, given, target, reason):
    with pytest.raises(qdsl.QdslError, match=f"cannot repack {source} as .* and keep its values: .*{reason}"):
        quantized(source, **given).repack(qdsl.load(target))


def test_paddings_must_agree_at_this_shape():
    with pytest.raises(qdsl.QdslError, match=r"pads this shape to \[64, 96\], and the second to \[64, 128\]"):
        qdsl.load("mxfp4").quantize(W[:, :96]).repack(qdsl.load("primus_mxfp4"))


@pytest.mark.full
def test_every_repack_in_the_library_keeps_arbitrary_codes_or_is_refused():
    library, random, kept = list(map(qdsl.load, qdsl.formats())), torch.Generator().manual_seed(0), 0
    for source in library:
        recipe, shape = source.definition.recipe(F32), fitting(source.name, 3, 256)
        views = {tensor.name: tensor_view(tensor, Geometry(shape)) for tensor in recipe.tensors}
        views |= {array.name: array_view(array) for array in recipe.arrays}
        noise = {
            name: torch.randint(256, (view.nbytes,), generator=random).byte() for name, view in views.items()
        }
        q = source.wrap(shape, dtype=torch.float32, **noise)
        expected = bits(q.dequantize())
        for target in library:
            try:
                repacked = q.repack(target)
            except qdsl.QdslError as error:
                assert str(error).startswith("cannot repack") and source != target
            else:
                assert bits(repacked.dequantize()) == expected, (source, target)
                kept += 1
    assert kept > 2 * len(library)
