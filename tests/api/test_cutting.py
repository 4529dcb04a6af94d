"""Cuts and joins against the same operation on the decoded values, and against quantizing the part alone."""

import itertools
from contextlib import suppress

import pytest
import torch

import qdsl
from qdsl.dispatch import ops, requests
from qdsl.model.grids import WHOLE
from qdsl.model.numbers import BF16
from tests.support.operands import fitting, load, quantized, varied
from tests.support.tensors import bits, normal, stored

# Between them: planes, records, padding, hidden padding, an alternative, picks, arrays and a tensor's scale.
SAMPLE = (
    *("marlin_int4", "gptq_int3", "gguf_q5_0", "gguf_q4_k", "nf4", "nvfp4_swizzled", "fp8_block"),
    *("fp8_per_group_ue8m0", "primus_mxfp4_shuffled", "marlin_int4_2of4", "aqlm_2x8", "gptq_int4_act_order"),
)
LIBRARY = [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.full) for name in qdsl.formats()]


def values(q):
    return q.dequantize(torch.float32)


def assert_holds(q, wanted):
    assert q.shape == wanted.shape and bits(values(q)) == bits(wanted.contiguous())


def block_side(name, dim):
    sides = (field.codes.grid.block[dim] for field in load(name).definition.recipe(BF16).fields)
    return max([8 if dim else fitting(name, 1, 256)[0], *(side for side in sides if side != WHOLE)])


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", LIBRARY)
def test_every_layout_is_cut_between_blocks_and_joined_again(name, dim):
    q, side = quantized(name, varied(*fitting(name, *((384, 256), (24, 768))[dim]))), block_side(name, dim)
    if "act_order" in name and dim == 1:
        with pytest.raises(qdsl.QdslError, match="cuts through the row blocks from which `decode` picks"):
            q.narrow(1, 128, 128)
        return
    if dim == 1 and (q.shape[1] != 768 or 2 * side > 768):
        pytest.skip("the format has one width, or blocks that are wider than this")
    whole = values(q)
    bounds = 0, side, 2 * side, q.shape[dim]
    parts = [q.narrow(dim, start, end - start) for start, end in itertools.pairwise(bounds)]
    for part, start in zip(parts, bounds, strict=False):
        assert_holds(part, whole.narrow(dim, start, part.shape[dim]))
    assert stored(qdsl.cat(parts, dim)) == stored(q)
    assert_holds(qdsl.cat([parts[1], parts[0]], dim), torch.cat(whole.split(side, dim)[1::-1], dim))


@pytest.mark.parametrize("name", ["marlin_int4", "mxfp4_swizzled", "awq_int4", "primus_mxfp8_shuffled"])
def test_a_cut_has_the_bytes_of_that_part_quantized_alone(name):
    x = varied(80, 384, dtype=torch.float16)
    for key in (slice(8, 72), slice(None, 128)), (slice(3, None, 2), slice(128, None)):
        assert stored(load(name).quantize(x)[key]) == stored(load(name).quantize(x[key]))


USERS = """
layout backwards = (R r:3) (C c:2) -> C -R r -c
format odd { scale: f16 per 2x6 in backwards = amax(x) / 3  data: i3 in backwards = x / scale
  decode = data * scale }
format mixed { data: f16 = hadamard(x, 4)  decode = hadamard(data, 4) / 4 }
format padded { pad 1x4  data: f16 = hadamard(x, 4)  decode = hadamard(data, 4) / 4 }
format placed { data: f16 = x - pos(3)  decode = data + pos(3) }
format normed { data: f16 = x  let top per 1x6 = amax(data)  decode = data / top }
format counted { data: f16 = x * cols  decode = data / cols }
"""


@pytest.mark.parametrize(
    ("name", "starts"),
    [("odd", 6), ("mixed", 4), ("padded", 4), ("placed", 3), ("normed", 6), ("counted", 12)],
)
def test_any_cut_keeps_its_values_or_is_refused(name, starts):
    q = qdsl.parse(USERS, name).quantize(normal(5, 10 if name == "padded" else 12))
    kept = set()
    for dim in (0, 1):
        for start, end in itertools.combinations(range(q.shape[dim] + 1), 2):
            with suppress(qdsl.QdslError):
                assert_holds(q.narrow(dim, start, end - start), values(q).narrow(dim, start, end - start))
                kept.add((dim, start, end))
    assert {(0, 2, 5), *((1, start, start + starts) for start in range(0, 11 - starts, starts))} <= kept


@pytest.mark.parametrize("options", [{}, {"batched": True}, {"counts": torch.tensor([[4, 0, 2], [9, 1, 3]])}])
@pytest.mark.parametrize(
    "key", [1, (-1, 2), slice(1, None), (0, slice(None, None, 2)), (..., slice(1, 3), slice(32, 96))], ids=str
)
def test_leading_dimensions_are_indexed_as_torch_does(key, options):
    q = load("nvfp4_swizzled").quantize(normal(2, 3, 4, 96), **options)
    assert_holds(q[key], values(q)[key])


def test_batches_join_along_every_dimension():
    a, b = (load("mxfp4_swizzled").quantize(normal(2, 3, 64, seed=seed), batched=True) for seed in (0, 1))
    for dim in (0, 1, -1):
        assert_holds(qdsl.cat([a, b], dim), torch.cat([values(a), values(b)], dim))


def test_a_cut_has_memory_of_its_own_and_may_be_empty_or_on_the_meta_device():
    q = load("nvfp4").quantize(normal(4, 8, 64), batched=True)
    for part in (q[1:2], q[:, 2:4], q[:], q[2:2], q[:, :0], q.narrow(-1, -16, 0)):
        assert sum(each.untyped_storage().nbytes() for _, each in part.items()) == part.nbytes
        assert values(part).shape == part.shape
    assert qdsl.cat([q.to("meta")[0], q.to("meta")[1]]).shape == (16, 64)


def test_a_compiled_function_may_cut():
    q = load("mxfp4").quantize(normal(4, 64))
    swapped = torch.compile(lambda q: values(qdsl.cat([q[2:], q.narrow(0, 0, 2)])), backend="eager")
    assert torch.equal(swapped(q), values(q).roll(2, 0))


def test_what_a_stage_stores_is_cut_along():
    x = normal(4, 64)
    q = load("add_rms_norm | mxfp8").quantize(x, residual=x, weight=torch.ones(64))
    assert torch.equal(q[1:3, 32:]["new_residual"], 2 * x[1:3, 32:])
    gated = load("silu_mul | mxfp8").quantize(normal(4, 128))
    assert_holds(gated[1:, 32:], values(gated)[1:, 32:])


def of(name, rows=4, cols=64, seed=0, **options):
    return quantized(name, normal(rows, cols, seed=seed), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: of("mxfp8")[:, 16:], "cuts through the 1x32 blocks of 'scale'"),
        (lambda: of("gguf_q4_0")[:, :16], "record 'blocks' needs a multiple of 32"),
        (
            lambda: qdsl.cat([of("nvfp4"), of("nvfp4", seed=1)]),
            "differ in 'outer', which has one value per tensor",
        ),
        (lambda: qdsl.cat([of("ptpc_fp8"), of("ptpc_fp8", seed=1)], 1), "differ in 'scale'"),
        (lambda: qdsl.cat([of("fp8_block"), of("fp8_block", seed=1)]), "one value per 128x128"),
        (lambda: qdsl.cat([of("mxfp8"), of("mxfp4")]), "differ in format"),
        (lambda: qdsl.cat([of("mxfp8"), of("mxfp8", cols=32)]), "differ in shape"),
        (lambda: qdsl.cat([of("mxfp8"), torch.ones(4, 64)]), "one part is a Tensor"),
        (lambda: qdsl.cat([]), "one or more"),
        (lambda: of("mxfp8", offsets=torch.tensor([1, 4]))[:2], "only the device knows"),
        (lambda: of("mxfp8").narrow(0, 3, 2), "has no 2 entries from 3 on"),
        (lambda: of("mxfp8").narrow(2, 0, 1), "has no dimension 2"),
        (lambda: of("mxfp8")[::-1], "must be positive"),
        (lambda: of("mxfp8")[0, 0], "takes a slice"),
        (lambda: of("mxfp8")[:1.5], "1.5 is not one"),
    ],
)
def test_what_cannot_keep_its_values_is_refused(call, message):
    with pytest.raises(qdsl.QdslError, match=message):
        call()


def test_parts_must_have_one_codebook():
    q = of("aqlm_2x8")
    other = q.format.wrap(q.shape, **dict(q.items()) | {"codebooks": -q["codebooks"]})
    with pytest.raises(qdsl.QdslError, match="differ in 'codebooks'"):
        qdsl.cat([q, other])


@pytest.mark.parametrize("backend", ["sim:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "marlin_int4" else pytest.mark.full)
        for name in (*SAMPLE, "fp3")
    ],
)
def test_the_kernels_unpack_and_pack_as_the_emulator_does(name, backend):

    q = quantized(name, varied(72, 256))
    recipe, device = q.format.definition.recipe(BF16), "cuda" if backend == "gpu" else "cpu"
    operands = {tensor.name: q[tensor.name] for tensor in recipe.tensors}
    for verb in (requests.UNPACK, requests.PACK):
        wanted = ops.run(q._request(verb, "", None), q.shape, operands, {}, ())
        moved = {
            key: each.view(torch.uint8).to(device) if each.itemsize == 1 else each.to(device)
            for key, each in operands.items()
        }
        found = ops.run(q._request(verb, "", backend), q.shape, moved, {}, ())
        assert all(bits(found[key].cpu()) == bits(wanted[key]) for key in wanted)
        operands = wanted
