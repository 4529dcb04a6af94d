"""What a call costs the host for a row count that it has not seen, beside a repeated call."""

import statistics
import time

import torch

import qdsl

REPEATED, NEW = [300] * 200, range(301, 501)


def median_us(call, operands):
    def us(operand):
        start = time.perf_counter()
        call(operand)
        return 1e6 * (time.perf_counter() - start)

    return statistics.median(map(us, operands))


def main():
    x = torch.randn(512, 1024, dtype=torch.bfloat16, device="cuda")
    weights = {spec: qdsl.load(spec).quantize(x) for spec in ("gptq_int4", "ptpc_fp8")}
    jobs = {"matmul gptq_int4": (lambda a: qdsl.matmul(a, weights["gptq_int4"]), lambda a: a)}
    jobs["matmul ptpc_fp8"] = lambda a: qdsl.matmul(a, weights["ptpc_fp8"]), qdsl.load("ptpc_fp8").quantize
    for spec in ("fp8_per_token", "fp8_per_tensor", "fp8_per_group_tma", "nvfp4_swizzled"):
        jobs[f"quantize {spec}"] = qdsl.load(spec).quantize, lambda a: a
        jobs[f"dequantize {spec}"] = qdsl.Quantized.dequantize, qdsl.load(spec).quantize
    print(f"{torch.cuda.get_device_name()}: us for a repeated call, and for a new row count")
    for name, (call, make) in jobs.items():
        repeated, new = (median_us(call, [make(x[:rows]) for rows in counts]) for counts in (REPEATED, NEW))
        print(f"{name:32} {repeated:6.1f} {new:6.1f}")


if __name__ == "__main__":
    main()
