"""How long formats' first calls take with an empty cache, once torch is up: python benchmarks/first_call.py

The first figure includes importing qdsl.
"""

import compileall
import os
import tempfile
import time
from importlib.util import find_spec

import torch

SPECS = "mxfp8", "nvfp4", "fp8_per_token"
PRODUCTS = ("gptq_int4", 16), ("gguf_q4_k", 256), ("mxfp4", 4096)
PACKAGES = "qdsl", "lark", "jinja2", "filelock", "platformdirs"


def compile_python() -> None:
    """As pip does on installing. A checkout that has no bytecode would be timed compiling Python too."""
    for spec in filter(None, map(find_spec, PACKAGES)):
        for folder in spec.submodule_search_locations or ():
            compileall.compile_dir(folder, quiet=2)


def main() -> None:
    x = torch.randn(16, 4096, device="cuda").bfloat16()
    torch.cuda.synchronize()
    for spec in SPECS:
        start = time.perf_counter()
        import qdsl

        qdsl.load(spec).quantize(x)
        torch.cuda.synchronize()
        print(f"{spec:16}{time.perf_counter() - start:6.2f} s")
    for spec, rows in PRODUCTS:
        w, a = qdsl.prepack(qdsl.load(spec).quantize(x.repeat(256, 1))), x.repeat(rows // 16, 1)
        torch.cuda.synchronize()
        start = time.perf_counter()
        qdsl.matmul(a, w)
        torch.cuda.synchronize()
        print(f"{spec:16}{time.perf_counter() - start:6.2f} s for a matmul of {rows} rows")


if __name__ == "__main__":
    compile_python()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(QDSL_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache of its own
        main()
