"""Draws the manual's chart of the matmul from the file that gemm.py writes with --json."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

SHAPE = [4096, 14336]
ROWS = "qdsl mxfp4", "Humming MXFP4", "Marlin MXFP4", "qdsl gguf_q4_0", "qdsl nf4", "qdsl ptpc_fp8 x FP8"
TICKS = 0.4, 0.6, 0.8, 1, 1.5, 2, 3


def beside_bf16(axes, table):
    for name in ROWS:
        speedups = [plain / us for plain, us in zip(table["us"]["bf16"], table["us"][name], strict=True)]
        axes.plot(table["tokens"], speedups, ".-" if "qdsl" in name else ".:", label=name)
    axes.axhline(1, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel=f"Rows, by weights of {SHAPE}", ylabel="Times as fast as bf16")
    axes.set_xticks(table["tokens"], labels=table["tokens"])
    axes.legend()


def beside_peers(axes, jobs):
    """A mark for each case, so that a loss cannot hide in a mean."""
    for place, ratios in enumerate(jobs.values()):
        axes.plot(ratios, [place + (number % 7 - 3) / 20 for number in range(len(ratios))], ".", color="C0")
    axes.axvline(1, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="Times as fast as the fastest peer")
    axes.set_xticks(TICKS, labels=TICKS)
    axes.set_yticks(range(len(jobs)), labels=jobs)
    axes.invert_yaxis()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("results", "out"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    run = json.loads(options.results.read_text())
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    beside_bf16(left, next(table for table in run["tables"] if table["shape"] == SHAPE))
    beside_peers(right, run["jobs"])
    for axes in (left, right):
        axes.set_title(run["card"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
