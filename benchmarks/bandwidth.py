"""The share of a copy's bandwidth that formats reach on bf16 [16384, 8192], in one run on one card."""

import argparse
import itertools
import random
import re
import statistics

import torch
from harness import save, warm
from torch.autograd import DeviceType

import qdsl
from qdsl.model.numbers import BF16
from qdsl.runtime.aot.kernel_sets import USUAL_WIDTH, usual_width
from qdsl.timing.clocks import copy_bytes_per_us, device_us
from qdsl.timing.workloads import TimedCall, Workload, activations, can_encode, needed_bytes, workload

SHAPE = 16384, 8192

# Beyond each library format as it comes: (spec, call, fields that are given).
EXTRAS = [
    ("mxfp8(block = 1x16)", "quantize", ()),
    ("mxfp8(element = e5m2)", "quantize", ()),
    ("mxfp8(block = 32x32)", "quantize", ()),
    ("nvfp4", "quantize", ("outer",)),
    ("mxfp8", "dual", ()),
    ("mxfp8_swizzled", "dual", ()),
    ("primus_mxfp4_shuffled", "dual", ()),
    *(
        (f"{stage} | {fmt}", "quantize", ())
        for stage in ("rms_norm", "add_rms_norm", "silu_mul")
        for fmt in ("fp8_per_token", "fp8_per_group")
    ),
    ("gptq_int4", "repack", ("marlin_int4_zero_point",)),
    ("gptq_int4", "repack", ("marlin_int4",)),
]

USERS_FORMAT = """
type e1m1 = float(exp = 1, man = 1, bias = 0)
type e3m3 = float(exp = 3, man = 3)
type e3m4 = float(exp = 3, man = 4)
format {element}_{block}_{scale}_{layout} {{
  scale: {scale} round up per {block} in {layout} = max(amax(x), 1e-3) / largest({element})
  data:  {element} = x / scale
  decode = data * scale
}}
"""
USERS_CHOICES = {
    "element": "e4m3 e5m2 e4m3fnuz e3m4 e3m3 e3m2 e2m3 e2m1 e1m1 i8 i6 i5 i4 i3 i2",
    "block": "1x8 1x16 1x32 1x64 1x128 1x256 16x16 32x32 64x64 row",
    "scale": "f32 f16 bf16 e8m0 e4m3",
    "layout": "linear column_major swizzle_128x4 swizzle_8x4 amd_scales",
}


def users_formats(count=60):
    """A seeded sample of what people might write."""
    rng = random.Random(0)
    draws = ({key: rng.choice(words.split()) for key, words in USERS_CHOICES.items()} for _ in range(count))
    return [USERS_FORMAT.format(**draw) for draw in draws]


def cases():
    """(group, spec, call, details)"""
    for group, specs in (("library", qdsl.formats()), ("users", users_formats())):
        specs = (spec for spec in specs if usual_width(load(spec).definition.recipe(BF16)) == USUAL_WIDTH)
        for spec, verb in itertools.product(specs, ("quantize", "dequantize")):
            if verb == "dequantize" or can_encode(load(spec)):
                yield group, spec, verb, ()
    yield from (("extras", *extra) for extra in EXTRAS)


def load(spec):
    return qdsl.parse(spec) if "{" in spec else qdsl.load(spec)


def prepare(spec, verb, details, xs):
    if verb != "repack":
        return workload(load(spec), TimedCall(verb), xs, details)
    target = qdsl.load(*details)
    return Workload(lambda q: q.repack(target), [load(spec).quantize(x) for x in xs])


def run_once(_, spec, verb, details):
    prepare(spec, verb, details, [torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda")]).plan()


def kernel_us(work):
    """A repack may wait for a check of its input, which no graph can hold: this is its kernels' time.

    They overlap, since one may be launched while it still waits for another.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        outputs = [work.call(each) for each in work.inputs]
        torch.cuda.synchronize()
    spans = (event.time_range for event in profile.events() if event.device_type == DeviceType.CUDA)
    busy = reached = 0
    for start, end in sorted((span.start, span.end) for span in spans):
        busy, reached = busy + max(end - max(start, reached), 0), max(end, reached)
    return busy / len(outputs)


def measure(chosen):
    xs = activations(SHAPE, torch.bfloat16)
    copy = copy_bytes_per_us(xs)
    for group, spec, verb, details in chosen:
        work = prepare(spec, verb, details, xs)
        if verb == "repack":
            both = work.inputs[0], work.call(work.inputs[0])
            nbytes, us = sum(tensor.nbytes for q in both for _, tensor in q.items()), kernel_us(work)
        else:
            nbytes, us = needed_bytes(work.plan()), device_us(work.call, work.inputs, rounds=5)
        name = ", ".join([load(spec).name if group == "users" else spec, *details])
        yield {"group": group, "format": name, "call": verb, "us": us, "of_copy": nbytes / us / copy}


def scaling():
    """How much longer ten times the rows take. Small inputs go first: after large ones they time high."""
    specs = "mxfp8", "mxfp4", "fp8_per_token", "fp8_per_tensor", "rms_norm | fp8_per_group"

    def times(rows):
        xs = activations((rows, SHAPE[1]), torch.bfloat16)
        return [device_us(w.call, w.inputs, 5) for w in (prepare(s, "quantize", (), xs) for s in specs)]

    for spec, once, tenfold in zip(specs, times(SHAPE[0]), times(10 * SHAPE[0]), strict=True):
        yield {"format": spec, "ratio": tenfold / once}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for 'GROUP SPEC CALL'")
    parser.add_argument("--json", help="a file for every figure")
    options = parser.parse_args()
    chosen = [case for case in cases() if re.search(options.only, " ".join(case[:3]), re.DOTALL)]
    warm(run_once, chosen)
    results, ratios = list(measure(chosen)), list(scaling())
    save(options.json, results=results, scaling=ratios)

    print(torch.cuda.get_device_name())
    for (group, call), some in itertools.groupby(
        sorted(results, key=lambda r: (r["group"], r["call"])), lambda r: (r["group"], r["call"])
    ):
        shares = {result["format"]: result["of_copy"] for result in some}
        shown = (name for name in sorted(shares, key=shares.get) if group == "extras" or shares[name] < 0.85)
        print(f"{group}, {call}: median {statistics.median(shares.values()):.0%} of {len(shares)}")
        print("  " + "; ".join(f"{name} {shares[name]:.0%}" for name in shown))
    print("ten times the rows:", *(f"{ratio['ratio']:.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
