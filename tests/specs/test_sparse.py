import numpy as np
import pytest
import torch
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass

from tests.support.library import assert_bytes, assert_tensors, decoded, placed, quantize
from tests.support.tensors import normal


def sparse_codes(rows, cols):
    """Whole numbers that both element types hold, with none, one or two in each group of four."""
    order = normal(rows * cols // 4, 4, dtype=torch.float32, seed=1).argsort(dim=1).view(rows, cols)
    return torch.where(order < 2, (normal(rows, cols, dtype=torch.float32) * 1.5).round(), 0) + 0


@pytest.mark.parametrize(("name", "dtype"), [("int8_2of4", torch.int8), ("fp8_2of4", torch.float8_e4m3fn)])
def test_torchs_conversion(name, dtype):
    x = sparse_codes(48, 128)
    data, meta = sparse_semi_structured_from_dense_cutlass(x.to(dtype).view(torch.int8))
    q = quantize(name, x, scale=1.0)
    assert_tensors(q, data=data.view(dtype), meta=meta)
    assert torch.equal(q.dequantize(), x)


@pytest.mark.parametrize("name", ["int8_2of4_sm90", "fp8_2of4_sm90"])
def test_the_sm90_places_and_their_order(name):
    x = sparse_codes(70, 160)
    filled = {(): (0, 0), (0,): (0, 3), (1,): (1, 3), (2,): (2, 3), (3,): (0, 3)}
    found = (tuple(np.flatnonzero(group)) for group in x.numpy().reshape(-1, 4))
    places = np.array([filled.get(nonzero, nonzero) for nonzero in found]).reshape(70, 40, 2)
    n, g = np.indices((70, 40))
    offsets = (g // 32 * 128 + n) * 32 + g % 32
    q = quantize(name, x, scale=1.0)
    assert_bytes(q, meta=placed(places[..., 0] + 4 * places[..., 1], offsets, 4, 128 * 64))
    assert torch.equal(q.values("data"), x.view(70, 40, 4).gather(2, torch.from_numpy(places)).view(70, 80))
    assert torch.equal(q.dequantize(), x)


@pytest.mark.parametrize("name", ["int8_2of4", "fp8_2of4_sm90", "marlin_int4_2of4"])
def test_a_dense_group_keeps_its_two_largest_and_the_first_of_equals(name):
    x = torch.tensor([[1.0, -5, 2, 4, 3, 3, -3, 3]])
    assert decoded(name, x, scale=1.0).tolist() == [[0, -5, 0, 4, 3, 3, 0, 0]]
