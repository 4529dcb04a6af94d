import pytest
import torch

import qdsl


def stored(right):
    text = f"layout l = (R r:2) (C c:2) -> {right} format f {{ v: u8 in l = x decode = v }}"
    return qdsl.parse(text).quantize(torch.tensor([[1.0, 2, 3]]))["v"]


def test_a_second_arrow_gives_the_shape_and_moves_no_byte():
    assert stored("R C r c -> (R r) (C c)").tolist() == [[1, 2, 0, 0], [3, 0, 0, 0]]


@pytest.mark.parametrize(
    ("right", "message"),
    [("R C r c -> (R r) C", "'c' is not placed"), ("C (R r c) -> (R r) (C c) as transposed", "reshaped")],
)
def test_a_bad_shape_is_refused(right, message):
    with pytest.raises(qdsl.QdslError, match=message):
        stored(right)


def test_a_shape_that_could_not_be_decoded_is_not_quantized():
    format = qdsl.parse("format f { data: e4m3 = x decode = hadamard(data, 16) }")
    with pytest.raises(qdsl.QdslError, match="hadamard needs a multiple of 16 columns, and has 8"):
        format.quantize(torch.ones(2, 8))
    with pytest.raises(qdsl.QdslError, match="hadamard needs a multiple of 16 rows, and has 2"):
        format.quantize_dual(torch.ones(2, 16))
