"""The instructions that quantizing bf16 takes for each element on sm_90, from the disassembly. Needs no GPU.

A count is of a thread's usual way through each tiled kernel: the one with the most loads and stores that
calls no routine for extreme operands. A loop counts once, and a lane that idles counts too.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.programs import disassembly, job_of, program_of

INSTRUCTION = re.compile(r"(?P<label>\.L\w+):|/\*\w+\*/\s+(?P<guard>@\S+ )?\s*(?P<name>\w+)(?P<rest>.*) ;")
COSTS = {"CALL": 10**6, "LDG": -1000, "STG": -1000, "STS": -1000}


def usual_way(code):
    """The names of the instructions on the cheapest way from the first to an exit."""
    lines = list(INSTRUCTION.finditer(code))
    labels = {line["label"]: number for number, line in enumerate(lines)}
    ways = {len(lines): (10**9, ())}
    for number, line in reversed(list(enumerate(lines))):
        choices = [ways[number + 1]]
        if line["name"] == "EXIT":
            choices = [(0, ()), *choices * bool(line["guard"])]
        elif line["name"] == "BRA" and (target := labels[re.search(r"\.L\w+", line["rest"])[0]]) > number:
            choices = [ways[target], *choices * bool(line["guard"] or "," in line["rest"])]
        cost, names = min(choices)
        ways[number] = (
            (cost + COSTS.get(line["name"], 1), (line["name"], *names)) if line["name"] else (cost, names)
        )
    return ways[0][1]


def for_each_element(spec, cols):
    program, counts = program_of(job_of(spec), shape=(16384, cols)), Counter()
    code = disassembly(program.source)
    for launch, summary in zip(program.host.launches, program.summary, strict=True):
        if tile := re.search(r"tiles of (\d+)x(\d+)", summary):
            elements = int(tile[1]) * min(int(tile[2]), cols)
            for name in usual_way(code[launch.kernel]):
                counts[name] += launch.threads / elements
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="+", metavar="SPEC")
    parser.add_argument("--cols", type=int, default=8192)
    options = parser.parse_args()
    for spec in options.specs:
        counts = for_each_element(spec, options.cols)
        commonest = ", ".join(f"{name} {count:.1f}" for name, count in counts.most_common(6))
        print(f"{spec:32} {counts.total():5.1f}  {commonest}", flush=True)


if __name__ == "__main__":
    main()
