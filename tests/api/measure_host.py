"""Prints what calls cost the host: `python -m tests.api.measure_host`.

Without a GPU nothing is compiled or launched, so the figures are those of the Python around the launch.
"""

import os
import tempfile
import time
import timeit

import torch

CALLS = {
    "quantize": "fmt.quantize(x, backend='gpu')",
    "quantize, out=": "fmt.quantize(x, out=q, backend='gpu')",
    "with an input": "normed.quantize(x, weight=weight, backend='gpu')",
    "quantize_dual": "fmt.quantize_dual(x, backend='gpu')",
    "dequantize": "q.dequantize(backend='gpu')",
    "two torch.empty": "torch.empty(16, 1, device=device), torch.empty(16, 4096, device=device)",
}


class IdleDevice:
    def __init__(self, target):
        self.target = target

    def prepare(self, program, call, names):
        return lambda *words: None


def main():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    x = torch.randn(16, 4096, device=device).bfloat16()
    wait = torch.cuda.synchronize if x.is_cuda else lambda: None
    wait()

    start = time.perf_counter()
    import qdsl
    from qdsl.api import backends
    from qdsl.codegen.targets import TARGETS

    if not x.is_cuda:
        backends.gpu_of = lambda _: IdleDevice(TARGETS["sm_90"])
    for spec in ("mxfp8", "nvfp4", "fp8_per_token"):
        fmt = qdsl.load(spec)
        q = fmt.quantize(x, backend="gpu")
        wait()
        print(f"{'first call, ' + spec:28}{time.perf_counter() - start:7.2f} s")
        start = time.perf_counter()

    names = globals() | locals() | {"normed": qdsl.load("rms_norm | fp8_per_token"), "weight": x[0]}
    for label, call in CALLS.items():
        # Few enough launches that the driver's queue never fills and makes the host wait.
        seconds = min(timeit.repeat(call, wait, number=200, repeat=100, globals=names)) / 200
        print(f"{label:28}{seconds * 1e6:7.2f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["QDSL_CACHE_DIR"] = cache
        main()
