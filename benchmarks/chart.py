"""Draws the manual's chart from the files that peers.py and bandwidth.py write with --json."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def beside_peers(axes, cases):
    """A mark for each case, so that a loss cannot hide in a mean."""
    jobs = list(dict.fromkeys(case["job"] for case in cases))
    for lane, rows in enumerate(sorted({case["rows"] for case in cases})):
        some = [case for case in cases if case["rows"] == rows]
        heights = [jobs.index(case["job"]) + (lane - 2) / 7 for case in some]
        axes.plot([case["peer_us"] / case["us"] for case in some], heights, ".", label=str(rows))
    axes.axvline(1, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="Times as fast as the fastest peer")
    axes.set_xticks([1, 1.5, 2, 3, 5, 8], labels=["1", "1.5", "2", "3", "5", "8"])
    axes.set_yticks(range(len(jobs)), labels=jobs)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.legend(title="Rows", loc="upper right")


def beside_a_copy(axes, results):
    for group, name, line in (("library", "library", "-"), ("users", "users' formats", ":")):
        for call, color in (("quantize", "C0"), ("dequantize", "C1")):
            shares = sorted(100 * r["of_copy"] for r in results if (r["group"], r["call"]) == (group, call))
            ranks = [100 * (i + 0.5) / len(shares) for i in range(len(shares))]
            axes.plot(ranks, shares, line, color=color, label=f"{name}, {call}")
    axes.set(xlabel="Formats, slowest first (%)", ylabel="Share of a copy's bandwidth (%)", ylim=(0, 110))
    axes.legend(loc="lower right")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("peers", "bandwidth", "out"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    peers, bandwidth = (json.loads(path.read_text()) for path in (options.peers, options.bandwidth))
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    beside_peers(left, peers["device"])
    beside_a_copy(right, bandwidth["results"])
    for axes, run in ((left, peers), (right, bandwidth)):
        axes.set_title(run["card"])
        axes.grid(alpha=0.3)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
