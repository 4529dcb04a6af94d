"""Each mistake is a QdslError that names its cause."""

import re

import numpy as np
import pytest
import torch

import qdsl
from tests.support.tensors import normal

MXFP8, TMA, NORMED = map(qdsl.load, ("mxfp8", "fp8_per_group_tma", "rms_norm | mxfp8"))
X = normal(4, 64)
Q = MXFP8.quantize(X)
ROWS = torch.tensor([1, 4])
BYTES = torch.zeros(256, dtype=torch.uint8)

MISTAKES = {
    "x must be bfloat16, float16 or float32, and is torch.float64": lambda: MXFP8.quantize(X.double()),
    "'x' must be a tensor, and not a ndarray": lambda: MXFP8.quantize(np.zeros((4, 64))),
    "'x' must be a dense tensor": lambda: MXFP8.quantize(X.to_sparse()),
    "x needs 1 or more dimensions, and has 0": lambda: MXFP8.quantize(X[0, 0]),
    "a batch needs 2 or more dimensions": lambda: MXFP8.quantize(X[0], batched=True),
    "mxfp8 has no field, input or array 'scal'; it has scale, data": lambda: MXFP8.quantize(X, scal=1),
    "'scale' has shape [4, 3], which does not broadcast to its grid [4, 2]": lambda: MXFP8.quantize(
        X, scale=torch.ones(4, 3)
    ),
    "'scale' must be a tensor or a number, and not a list": lambda: MXFP8.quantize(X, scale=[1]),
    "'scale' must hold one real number": lambda: MXFP8.quantize(X, scale=torch.tensor(1j)),
    "'scale' is on meta, but 'x' is on cpu": lambda: MXFP8.quantize(X, scale=torch.ones((), device="meta")),
    "no expression for 'scale', so it must be given": lambda: qdsl.load("fp8_static").quantize(X),
    "'weight' must be given": lambda: NORMED.quantize(X),
    "'codebook' must be float16 [65536, 8]": lambda: qdsl.parse(
        "format f { array codebook: f16[65536, 8]  c: u16 per 1x8  decode = codebook[c, pos(8)] }"
    ).quantize(X, c=0, codebook=X),
    "'seed' must be an int or an int64 tensor": lambda: MXFP8.quantize(X, seed=1.5),
    "a 'seed' tensor must be one int64": lambda: MXFP8.quantize(X, seed=ROWS),
    "record 'blocks' needs a multiple of 32 columns": lambda: qdsl.load("gguf_q4_0").quantize(X[:, :40]),
    "unknown backend 'cuda'": lambda: MXFP8.quantize(X, backend="cuda"),
    "unknown backend 'emulator+portable'": lambda: MXFP8.quantize(X, backend="emulator+portable"),
    "unknown target 'sm_1'": lambda: MXFP8.quantize(X, backend="sim:sm_1"),
    "the tensors are on 'cpu'": lambda: MXFP8.quantize(X, backend="gpu"),
    "out= must be a Quantized or a dict": lambda: MXFP8.quantize(X, out=X),
    "out= is in format mxfp8": lambda: TMA.quantize(X, out=Q),
    "mxfp8 has no stored tensor 'zero'": lambda: MXFP8.quantize(X, out={"zero": X}),
    "'data' must be a tensor, and not a NoneType": lambda: MXFP8.quantize(X, out={"data": None}),
    "'scale' must be float8_e8m0fnu [3, 2], or its 6 bytes as uint8, and is float8_e8m0fnu [4, 2]": lambda: (
        MXFP8.quantize(X[:3], out=Q)
    ),
    "'data' in out= is expanded": lambda: MXFP8.quantize(X, out={"data": BYTES[:64].expand(4, 64)}),
    "'scale' and 'data' in out= overlap": lambda: MXFP8.quantize(
        X, out={"data": BYTES, "scale": BYTES[8:16]}
    ),
    "colwise must be a Format": lambda: MXFP8.quantize_dual(X, colwise="mxfp4"),
    "out= must be a pair": lambda: MXFP8.quantize_dual(X, out=Q),
    "'scale' of the column half has shape [4, 2]": lambda: MXFP8.quantize_dual(X, scale=torch.ones(4, 2)),
    "'counts' has 2 values, for 3 matrices": lambda: MXFP8.quantize(normal(3, 4, 32), counts=ROWS),
    "'offsets' must be int32 or int64": lambda: MXFP8.quantize(X, offsets=ROWS.float()),
    "'offsets' must be a tensor, and not a list": lambda: MXFP8.quantize(X, offsets=[1, 4]),
    "neither batched= nor counts=": lambda: MXFP8.quantize(X, offsets=ROWS, counts=ROWS),
    "'scale' is missing": lambda: MXFP8.wrap(X.shape, data=Q["data"]),
    "no stored tensor 'scales'": lambda: MXFP8.wrap(X.shape, scales=X, **Q),
    "'data' must be float8_e4m3fn [4, 64]": lambda: MXFP8.wrap(X.shape, data=Q["data"].T, scale=Q["scale"]),
    "a shape must be a sequence of sizes": lambda: MXFP8.wrap((-4, 64), **Q),
    "the dtype to dequantize to must be": lambda: Q.dequantize(torch.int8),
    "is 'float32', which is not a torch.dtype": lambda: Q.dequantize("float32"),
    "a Format is made by qdsl.load": lambda: qdsl.Format("mxfp8"),
    "mxfp8 has no field 'zero'": lambda: Q.values("zero"),
    "moves only to a device": lambda: Q.to(torch.float16),
    "other must be a Format": lambda: Q.repack("mxfp8_swizzled"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(qdsl.QdslError, match=re.escape(message)):
        MISTAKES[message]()


def test_a_refused_call_writes_nothing():
    scale = torch.full((8,), 0x7F, dtype=torch.uint8)
    with pytest.raises(qdsl.QdslError):
        MXFP8.quantize(X, out={"scale": scale, "data": BYTES[:255]})
    assert scale.tolist() == [0x7F] * 8
