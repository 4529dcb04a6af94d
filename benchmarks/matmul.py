"""[M, 8192] times [28672, 8192] transposed: quantized weights beside bf16 and torch's int4 kernel."""

import argparse

import torch
from harness import save

import qdsl
from qdsl.timing.clocks import device_us

FEATURES, DEPTH, TOKENS = 28672, 8192, (1, 8, 16)
FORMATS = "gptq_int4 symmetric_int mxfp4 nvfp4 fp8_per_token int8_per_token mxfp8 nf4 gguf_q4_0 fp3"


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def times(multiply, weights, tokens=TOKENS):
    return [device_us(lambda w, a=random(m, DEPTH): multiply(a, w), weights) for m in tokens]  # noqa: B008


def torch_int4(count):
    codes = (
        torch.randint(256, (FEATURES, DEPTH // 2), dtype=torch.uint8, device="cuda") for _ in range(count)
    )
    weights, scales = (
        [torch._convert_weight_to_int4pack(c, 8) for c in codes],
        random(DEPTH // 128, FEATURES, 2),
    )
    return times(lambda a, w: torch._weight_int4pack_mm(a, w, 128, scales), weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", help="a file for every figure")
    options = parser.parse_args()
    dense = [random(FEATURES, DEPTH) for _ in range(4)]
    skinny = {"bf16": times(torch.nn.functional.linear, dense), "torch int4": torch_int4(len(dense))}
    for name in FORMATS.split():
        skinny[name] = times(qdsl.matmul, [qdsl.load(name).quantize(w) for w in dense])
    ptpc = qdsl.load("ptpc_fp8")
    (plain,) = times(torch.nn.functional.linear, dense, [4096])
    (scaled,) = times(lambda a, w: qdsl.matmul(ptpc.quantize(a), w), list(map(ptpc.quantize, dense)), [4096])
    save(options.json, tokens=TOKENS, skinny=skinny, large={"bf16": plain, "ptpc_fp8": scaled})

    print(f"{torch.cuda.get_device_name()}: us, and times as fast as bf16, at M =", *TOKENS)
    for name, row in skinny.items():
        print(
            f"{name:16}",
            *(f"{us:7.1f} {base / us:5.2f}" for us, base in zip(row, skinny["bf16"], strict=True)),
        )
    print(f"M = 4096: bf16 {plain:.0f} us, quantize and multiply in FP8 {scaled:.0f}, {plain / scaled:.2f}")


if __name__ == "__main__":
    main()
