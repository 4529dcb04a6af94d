"""Inputs, backends and comparisons for the library's tests."""

import numpy as np
import pytest
import torch

from tests.support.operands import load
from tests.support.tensors import normal

BACKENDS = ["emulator", "sim:gfx950", "sim:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)]


def by_encoder(names):
    """The names as parameters. Those that repeat another's statements, or its search, are left to `full`."""
    first = {}
    for name in names:
        statements = load(name).definition.export().rpartition("{")[2].partition("}")[0]
        is_new = first.setdefault(statements, name) == name and not name.endswith("_imatrix")
        yield pytest.param(name, marks=() if is_new else pytest.mark.full)


def varied(rows, cols, dtype=torch.bfloat16, binades=8):
    """Rows of many sizes. Every fourth holds only small multiples of a power of two, which makes ties."""
    x = normal(rows, cols, dtype=torch.float32)
    x[::4] = (x[::4] * 8).round() / 8
    return (x * 2 ** torch.linspace(-binades, binades, rows).round()[:, None]).to(dtype)


def rows_of(*starts, cols=32, dtype=torch.bfloat16):
    """A row for each list of leading values; the rest is zero."""
    return torch.tensor([[*start, *[0] * (cols - len(start))] for start in starts], dtype=dtype)


def quantize(spec, x, backend="emulator", dual=False, **given):
    """On any of BACKENDS, with the result on the CPU."""
    format = load(spec) if isinstance(spec, str) else spec
    if backend == "gpu":
        x, backend = x.cuda(), None
        given = {name: value.to("cuda") if hasattr(value, "to") else value for name, value in given.items()}
    if dual:
        return [half.to("cpu") for half in format.quantize_dual(x, backend=backend, **given)]
    return format.quantize(x, backend=backend, **given).to("cpu")


def dequantize(q, backend, dtype=None):
    return q.to("cuda" if backend == "gpu" else "cpu").dequantize(dtype, backend=backend).cpu()


def decoded(spec, x, **given):
    return quantize(spec, x, **given).dequantize(torch.float32)


def stored(q, name):
    """A tensor's bytes in memory order."""
    return np.frombuffer(q.tobytes(name), np.uint8)


def bytes_of(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def assert_bytes(q, **expected):
    for name, value in expected.items():
        data = bytes_of(value) if isinstance(value, torch.Tensor) else value.reshape(-1).view(np.uint8)
        np.testing.assert_array_equal(stored(q, name), data, err_msg=name)


def assert_same(actual, expected):
    """In dtype, shape and every bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(bytes_of(actual), bytes_of(expected))


def assert_tensors(q, **expected):
    for name, tensor in expected.items():
        assert_same(q[name], tensor)


def placed(codes, offsets, bits, count=None):
    """The little-endian stream of `count` codes in which each of `codes` lies at its offset."""
    codes = np.asarray(codes).astype(np.int64)
    stream = np.zeros(count or codes.size, np.int64)
    stream[offsets] = codes
    return np.packbits(stream[:, None] >> np.arange(bits) & 1, bitorder="little")


def fp8(values, dtype=torch.float8_e4m3fn):
    """Saturating, which torch's own cast is not in every version."""
    top = torch.finfo(dtype).max
    return values.clamp(-top, top).to(dtype)


def block_amax(x, height, width):
    """Of each block, and the same repeated for each element."""
    amax = torch.nn.functional.max_pool2d(x.float().abs()[None], (height, width), ceil_mode=True)[0]
    return amax, amax.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(x), : x.shape[1]]


def hadamard(x, order):
    """Each run of `order` columns times Sylvester's matrix."""
    matrix = torch.ones(1, 1, dtype=x.dtype)
    while len(matrix) < order:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]], dtype=x.dtype), matrix)
    return (x.unflatten(-1, (-1, order)) @ matrix).flatten(-2)


def over(number, tensor):
    """A true division: torch computes `number / tensor` from a reciprocal."""
    return torch.full_like(tensor, number) / tensor
