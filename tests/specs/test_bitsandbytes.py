import pytest
import torch

from tests.support.library import assert_same, assert_tensors, quantize, varied
from tests.support.operands import load
from tests.support.tensors import normal


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes.functional")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("block", [64, 256])
def test_nf4(bnb, block, dtype):
    x = varied(32, 512, dtype)
    x[1] = 0
    levels = bnb.get_4bit_type("nf4", "cpu")
    x[2, :16] = torch.cat([(levels[1:] + levels[:-1]) / 2, levels[-1:]])
    data, state = bnb.quantize_4bit(x, blocksize=block, quant_type="nf4")
    q = quantize(f"nf4(block = 1x{block})", x)
    assert_tensors(q, data=data, absmax=state.absmax)
    assert_same(q.dequantize(), bnb.dequantize_4bit(data, state))


def test_blocks_end_with_their_row_unlike_the_peers(bnb):
    x = normal(2, 96)
    state = bnb.quantize_4bit(x, blocksize=64, quant_type="nf4")[1]
    assert (len(quantize("nf4", x)["absmax"]), len(state.absmax)) == (4, 3)
    assert_tensors(quantize("nf4", x.view(1, -1)), absmax=state.absmax)


def test_double_quantization(bnb):
    """The mean is summed in another order, so the second level is compared by value."""
    x = normal(16, 4096, dtype=torch.float32)
    data, state = bnb.quantize_4bit(x, blocksize=64, compress_statistics=True, quant_type="nf4")
    format = load("nf4_double(group = 4xall)")
    q = quantize(format, x)
    assert_tensors(q, data=data)
    torch.testing.assert_close(q["offset"][0], state.offset, rtol=2e-7, atol=0)
    torch.testing.assert_close(q["nested_absmax"], state.state2.absmax, rtol=1e-6, atol=0)
    steps = q["absmax"].view(torch.uint8).int() - state.absmax.int()
    assert steps.abs().max() <= 1 and steps.count_nonzero() <= 2
    theirs = {"absmax": state.absmax, "nested_absmax": state.state2.absmax, "offset": state.offset[None]}
    wrapped = format.wrap(x.shape, dtype=x.dtype, data=data, **theirs)
    assert_same(wrapped.dequantize(), bnb.dequantize_4bit(data, state))
