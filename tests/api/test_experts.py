"""Counts and offsets, against quantizing each group alone."""

import pytest
import torch

import qdsl
from tests.support.tensors import bits, normal, stored

BACKENDS = [None, "sim:sm_90"]
SIZES = [3, 0, 37, 5]
OFFSETS = torch.tensor(SIZES).cumsum(0).int()
COUNTS = torch.tensor([1, 0, 7, 3], dtype=torch.int32)


def assert_groups(q, alone):
    for name in q:
        live = b"".join(one.tobytes(name) for one in alone)
        assert q.tobytes(name) == live.ljust(len(q.tobytes(name)), b"\0")


@pytest.mark.parametrize("backend", BACKENDS)
def test_offsets_store_each_group_as_if_alone(backend):
    x, fmt = normal(sum(SIZES), 48), qdsl.load("nvfp4_swizzled")
    q, alone = fmt.quantize(x, offsets=OFFSETS, backend=backend), list(map(fmt.quantize, x.split(SIZES)))
    assert_groups(q, alone)
    assert (q["data"].shape, q["outer"].shape, q["scale"].dim()) == ((45, 24), (4, 1), 1)
    expected = torch.cat([one.dequantize() for one in alone])
    assert bits(fmt.wrap(x.shape, offsets=OFFSETS.long(), **q).dequantize(backend=backend)) == bits(expected)


def test_given_values_follow_the_rows_or_the_groups():
    x, by_row, by_group = normal(sum(SIZES), 8), torch.arange(1.0, 46), torch.arange(1.0, 5)
    q = qdsl.load("fp8_static(block = row)").quantize(x, offsets=OFFSETS, scale=by_row)
    assert torch.equal(q.values("scale").flatten(), by_row)
    q = qdsl.load("fp8_static").quantize(x, offsets=OFFSETS, scale=by_group)
    assert torch.equal(q["scale"].flatten(), by_group)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_column_half_of_groups_is_each_groups_transpose(backend):
    x, fmt = normal(sum(SIZES), 16), qdsl.load("mxfp4")
    _, colwise = fmt.quantize_dual(x, offsets=OFFSETS, backend=backend)
    alone = [fmt.quantize(group.T) for group in x.split(SIZES)]
    assert_groups(colwise, alone)
    assert bits(colwise.dequantize(backend=backend)) == bits(
        torch.cat([q.dequantize() for q in alone], dim=1)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_record_that_spans_the_rows_has_room_for_every_groups_scale(backend):
    fmt = qdsl.parse("""format f {
      scale: f32 per row = amax(x)  data: i2 = x / scale
      record blocks per row = scale, data  decode = data * scale
    }""")
    x, sizes = normal(4, 8), [1, 0, 2, 1]
    _, colwise = fmt.quantize_dual(x, offsets=torch.tensor(sizes).cumsum(0).int(), backend=backend)
    assert_groups(colwise, [fmt.quantize(group.T) for group in x.split(sizes)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_past_a_count_change_nothing_and_decode_to_zero(backend):
    x, fmt = normal(4, 8, 32), qdsl.load("nvfp4")
    dead = torch.arange(8)[:, None] >= COUNTS[:, None, None]
    q = fmt.quantize(x.masked_fill(dead, torch.nan), counts=COUNTS, backend=backend)
    assert stored(q) == stored(fmt.quantize(x, counts=COUNTS))
    expected = torch.zeros_like(x)
    for expert, count in enumerate(COUNTS):
        expected[expert, :count] = fmt.quantize(x[expert, :count]).dequantize()
    assert bits(q.dequantize(backend=backend)) == bits(expected)


def test_the_column_half_counts_columns():
    x, fmt = normal(4, 8, 16), qdsl.load("int8_per_token_azp")
    _, colwise = fmt.quantize_dual(x, counts=COUNTS)
    expected = torch.zeros_like(x.mT)
    for expert, count in enumerate(COUNTS):
        expected[expert, :, :count] = fmt.quantize(x[expert, :count].T).dequantize()
    assert bits(colwise.dequantize()) == bits(expected)


def test_a_multiple_of_rows_that_only_the_device_knows_is_refused():
    x, rotated = normal(64, 32), qdsl.load("signed_hadamard | mxfp4")
    with pytest.raises(qdsl.QdslError, match="hadamard needs a multiple of 16 rows, and with offsets="):
        rotated.quantize_dual(x, offsets=OFFSETS)
    padded = qdsl.parse("format f { pad 1x16  v: f32 = hadamard(x, 16)  decode = v }")
    _, colwise = padded.quantize_dual(x[:45], offsets=OFFSETS)
    assert_groups(colwise, [padded.quantize(group.T) for group in x[:45].split(SIZES)])
