"""The share of a copy's bandwidth on the shapes and formats that models bring, beside an H200's targets."""

import argparse
import re
import statistics
import time
from typing import NamedTuple

import torch
from bandwidth import load
from harness import in_turns, save

import qdsl
from qdsl.timing.clocks import copy_bytes_per_us, device_us
from qdsl.timing.workloads import operands

ELEMENTS, GROUPS = 2**27, 64

TERNARY = """format ternary {{
  scale: f32 per {block} = max(mean(abs(x)), 1e-5)
  data:  i2 = clamp(x / scale, -1, 1)
  decode = data * scale
}}"""


class Corner(NamedTuple):
    target: float
    spec: str
    cols: int = 8192
    kind: str = ""  # "outer", "heads", "groups" or "dequantize"
    reads: int = 1  # the passes over `x` that it needs


CORNERS = {
    "nvfp4, outer given": Corner(0.88, "nvfp4", kind="outer"),
    "mxfp6": Corner(0.85, "mxfp6"),
    "awq_int4, dequantize": Corner(0.85, "awq_int4", kind="dequantize"),
    "silu_mul, FP8 per group": Corner(0.8, "silu_mul | fp8_per_group"),
    **{
        f"rms_norm, FP8 per token, {cols} wide": Corner(0.88, "rms_norm | fp8_per_token", cols)
        for cols in (2880, 5120, 7168, 8192)
    },
    **{f"FP8 per token, {cols} wide": Corner(0.92, "fp8_per_token", cols) for cols in (576, 5120, 28672)},
    "mxfp8, 4097 wide": Corner(0.6, "mxfp8", 4097),
    "FP8 per token, heads 32 to 39 of 48": Corner(0.85, "fp8_per_token", 128, "heads"),
    **{
        f"{spec}, {GROUPS} groups": Corner(0.85, spec, kind="groups")
        for spec in ("mxfp8", "fp8_per_token", "fp8_block")
    },
    "mxfp8, blocks of 24": Corner(0.65, "mxfp8(block = 1x24)", 7680),
    "mxfp8, blocks of 96": Corner(0.65, "mxfp8(block = 1x96)", 7680),
    "mxfp8, blocks of 96, dequantize": Corner(0.8, "mxfp8(block = 1x96)", 7680, "dequantize"),
    "a sum over the tensor": Corner(0.8, TERNARY.format(block="tensor"), reads=2),
    "a sum over each column": Corner(0.8, TERNARY.format(block="column"), reads=2),
}
HOST_TARGET = 0.5


def inputs(corner, count):
    if corner.kind == "heads":
        shape, part = (32768, 48, corner.cols), (..., slice(32, 40), slice(None))
    else:
        shape, part = (ELEMENTS // corner.cols // 128 * 128, corner.cols), ...
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda")[part] for _ in range(count)]


def ragged(rows):
    ends = torch.rand(GROUPS, generator=torch.Generator().manual_seed(0)).sort().values * rows
    return ends.int().index_fill(0, torch.tensor([GROUPS - 1]), rows)


def work(corner, xs):
    """A corner's call, what it takes in turn, and the bytes that it must move."""
    fmt, x = load(corner.spec), xs[0]
    given = operands(fmt, x.flatten(0, -2)) | ({"outer": 0.002} if corner.kind == "outer" else {})
    given |= {"offsets": ragged(len(x)).to(x.device)} if corner.kind == "groups" else {}
    moved = corner.reads * x.nbytes + fmt.quantize(x, **given).nbytes
    if corner.kind == "dequantize":
        return qdsl.Quantized.dequantize, [fmt.quantize(x, **given) for x in xs], moved
    return lambda x: fmt.quantize(x, **given), xs, moved


def prepare(name):
    call, (x,), _ = work(CORNERS[name], inputs(CORNERS[name], 1))
    call(x)
    torch.cuda.empty_cache()


def bytes_per_us(name):
    call, xs, moved = work(CORNERS[name], inputs(CORNERS[name], 3))
    return moved / device_us(call, xs, 7)


def repeated_over_new():
    """The host's cost of a repeated call, over that of one with a row count that it has not seen."""
    call, x = qdsl.load("fp8_per_token").quantize, torch.randn(512, 256, dtype=torch.bfloat16, device="cuda")

    def seconds(view):
        start = time.perf_counter()
        call(view)
        return time.perf_counter() - start

    repeated, new = ([seconds(x[:rows]) for rows in counts] for counts in ([300] * 200, range(301, 501)))
    return statistics.median(repeated) / statistics.median(new)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corners", default="", help="a pattern for the corners to run")
    parser.add_argument("--json", help="a file for every figure")
    options = parser.parse_args()
    names = [name for name in CORNERS if re.search(options.corners, name)]
    found = in_turns(prepare, bytes_per_us, [(name,) for name in names])
    copy, host = copy_bytes_per_us(inputs(Corner(1, ""), 3)), repeated_over_new()
    save(options.json, shares={name: found[name,] / copy for name in names}, host=host)

    print(torch.cuda.get_device_name())
    for name in names:
        print(f"{name:46} {found[name,] / copy:5.2f} of {CORNERS[name].target}")
    print(f"{'host: a repeated call over a new row count':46} {host:5.2f} of {HOST_TARGET}")


if __name__ == "__main__":
    main()
