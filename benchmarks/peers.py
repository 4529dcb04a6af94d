"""qdsl beside vLLM 0.22.0, torchao 0.18.0 and torch.compile, in one run on one card.

vLLM need not be installed: QDSL_VLLM_LIBRARY names vllm/_C_stable_libtorch.abi3.so from its wheel.
"""

import argparse
import itertools
import re
import statistics
import sys

import torch
from harness import save, warm
from peer_jobs import JOBS

from qdsl.timing.clocks import device_us, host_us
from qdsl.timing.workloads import activations

ROWS, COLS = (1, 16, 128, 2048, 16384), (2880, 4096, 7168, 8192)
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}


def contenders(name, x):
    """qdsl's call, and that of each peer that takes the case."""
    job = JOBS[name]
    peers = {peer: call for peer, make in job.peers.items() if (call := make(x))}
    return {"qdsl": job.ours(x), **peers} if peers else {}


def run_once(name, cols):
    """A job at one width, for which Triton tunes once in each process."""
    for rows, dtype in itertools.product(ROWS, DTYPES.values()):
        x = torch.randn(rows, cols, dtype=dtype, device="cuda")
        for call in contenders(name, x).values():
            call(x)


def device_times(names):
    """Most rows first: Triton tunes torchao's 1x128 kernel once for a width, on the first tensor it sees."""
    for rows, cols, dtype in itertools.product(reversed(ROWS), COLS, DTYPES):
        print(f"timing {dtype} [{rows}, {cols}]", file=sys.stderr)
        xs = activations((rows, cols), DTYPES[dtype])
        for name in names:
            times = {who: device_us(call, xs) for who, call in contenders(name, xs[0]).items()}
            if times:
                ours, peer = times.pop("qdsl"), min(times, key=times.get)
                case = {"job": name, "rows": rows, "cols": cols, "dtype": dtype}
                yield case | {"us": ours, "peer": peer, "peer_us": times[peer]}


def host_times(names):
    """The contenders take turns, since the host's speed drifts."""
    x, *_ = xs = activations((128, 8192), torch.bfloat16)
    for name in (name for name in names if "vLLM" in JOBS[name].peers):
        ours, theirs = JOBS[name].ours(x), JOBS[name].peers["vLLM"](x)
        calls = {"us": ours, "out_us": JOBS[name].ours(x, into=ours(x)), "vllm_us": theirs}
        turns = [{key: host_us(call, xs, rounds=5) for key, call in calls.items()} for _ in range(15)]
        yield {"job": name} | {key: statistics.median(turn[key] for turn in turns) for key in calls}


def speedup(cases):
    return statistics.geometric_mean(case["peer_us"] / case["us"] for case in cases)


def is_loss(case):
    return case["us"] > max(1.03 * case["peer_us"], case["peer_us"] + 0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", default="", help="a pattern for the jobs to run")
    parser.add_argument("--json", help="a file for every figure")
    options = parser.parse_args()
    names = [name for name in JOBS if re.search(options.jobs, name)]
    warm(run_once, itertools.product(reversed(names), COLS))  # the slowest to compile come first
    hosts, cases = list(host_times(names)), list(device_times(names))
    save(options.json, device=cases, host=hosts)

    print(f"{torch.cuda.get_device_name()}: times as fast as the fastest peer, by rows", *ROWS)
    for name in names:
        by_rows = ([c for c in cases if (c["job"], c["rows"]) == (name, rows)] for rows in ROWS)
        print(f"{name:20}", *(f"{speedup(some):6.2f}" if some else "     -" for some in by_rows))
    print(f"geometric mean of {len(cases)} cases: {speedup(cases):.2f}")
    for case in filter(is_loss, cases):
        print("loss: {job} {dtype} [{rows}, {cols}] {us:.2f} us, {peer} {peer_us:.2f}".format(**case))
    for host in hosts:
        print("host: {job:20} {us:5.1f} us, {out_us:5.1f} with out=, vLLM {vllm_us:5.1f}".format(**host))


if __name__ == "__main__":
    main()
