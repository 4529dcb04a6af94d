"""qdsl beside vLLM 0.33.0, torchao 0.18.0 and torch.compile, in one run on one card.

vLLM need not be installed: QDSL_VLLM_LIBRARY names vllm/_C_stable_libtorch.abi3.so from its wheel.
"""

import argparse
import functools
import itertools
import re
import statistics

import torch
from harness import in_turns, save
from peer_jobs import JOBS

from qdsl.timing.clocks import device_us, host_us, rotations
from qdsl.timing.workloads import activations

ROWS, COLS = (1, 16, 128, 2048, 16384), (2880, 4096, 5120, 7168, 8192)
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}


@functools.cache
def contenders(name, dtype):
    """For each shape that a peer takes, qdsl's call and theirs. Each has been compiled and tuned.

    Most rows come first: Triton tunes torchao's 1x128 kernel once for a width, on the first tensor it sees.
    """
    job, found = JOBS[name], {}
    for shape in itertools.product(reversed(ROWS), reversed(COLS)):
        x = torch.randn(shape, dtype=DTYPES[dtype], device="cuda")
        if peers := {peer: call for peer, make in job.peers.items() if (call := make(x))}:
            found[shape] = {"qdsl": job.ours(x), **peers}
            for call in found[shape].values():
                call(x)
    torch.cuda.empty_cache()
    return found


def device_times(name, dtype):
    values = torch.randn(4 * max(ROWS) * max(COLS), dtype=DTYPES[dtype], device="cuda")
    cases = []
    for (rows, cols), calls in contenders(name, dtype).items():
        count = rotations(rows * cols * values.element_size())
        xs = values[: count * rows * cols].view(count, rows, cols).unbind()
        times = {who: device_us(call, xs, rounds=5) for who, call in calls.items()}
        ours, peer = times.pop("qdsl"), min(times, key=times.get)
        case = {"job": name, "rows": rows, "cols": cols, "dtype": dtype}
        cases.append(case | {"us": ours, "peer": peer, "peer_us": times[peer]})
    return cases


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
    parts = list(itertools.product(names, DTYPES))
    found = in_turns(contenders, device_times, parts[::-1])  # the slowest to compile come first
    cases, hosts = [case for part in parts for case in found[part]], list(host_times(names))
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
