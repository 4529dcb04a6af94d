"""Compares the kernels that two checkouts generate, or lists the hashes of one's sources.

Both generators are given the first checkout's specs, so only a change to the compiler shows. The cases are
every library format with every verb on every target, other variants on the targets in turn, and random specs.
"""

import argparse
import difflib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from importlib import metadata
from itertools import cycle, product
from math import lcm
from pathlib import Path

from planted_faults import copy_package

CHAINS = "rms_norm | fp8_per_token", "add_rms_norm | fp8_per_group", "silu_mul | nvfp4", "mxfp8(block = 1x24)"
REPACKED = "gptq_int4", "mxfp4", "mxfp8", "nvfp4"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path, help="the old one, and optionally the new")
    parser.add_argument("--only", default="", help="a regular expression that chooses cases by their names")
    parser.add_argument("--random", type=int, default=200, help="the number of random specs")
    parser.add_argument("--keep", type=Path, help="a file that holds the old one's results between runs")
    parser.add_argument("--diff", action="store_true", help="show how the sources differ")
    parser.add_argument("--sass", action="store_true", help="compile those that do, for sm_90")
    options = parser.parse_args()
    first, *others = options.checkouts

    if options.keep and options.keep.exists():
        specs, old = json.loads(options.keep.read_text())
    else:
        specs = ask(first, "spec_texts", options.random)
        old = ask(first, "programs", specs, "" if options.keep else options.only)
        if options.keep:
            options.keep.write_text(json.dumps([specs, old]))
    old = {case: program for case, program in old.items() if re.search(options.only, case)}
    if not others:
        for case, (text, _) in old.items():
            print(hashlib.sha256(text.encode()).hexdigest()[:16], case)
        return 0

    new = ask(others[0], "programs", specs, options.only)
    verdicts = {case: verdict(case, old[case], new.get(case), options) for case in old}
    print(", ".join(f"{count} {word}" for word, count in Counter(verdicts.values()).most_common()))
    return int(not set(verdicts.values()) <= {"same", "same SASS"})


def verdict(case, old, new, options):
    if old == new:
        return "same"
    if not new or old[1] != new[1]:
        word = "other launches"
    elif options.sass and " sm_90 " in case:
        word = "same SASS" if sass(old[0]) == sass(new[0]) else "other SASS"
    else:
        word = "other text"
    print(f"{word}: {case}", flush=True)
    if options.diff and new:
        lines = difflib.unified_diff(*("\n".join(each).splitlines() for each in (old, new)), n=0, lineterm="")
        print(*(f"  {line}" for line in list(lines)[2:] if not line.startswith("@@")), sep="\n")
    return word


def sass(text):
    """The instructions that this checkout's NVRTC and headers make of a source."""
    from qdsl.codegen.program import Source
    from qdsl.codegen.targets import TARGETS
    from qdsl.codegen.templates import included_by
    from qdsl.runtime.compile.compilers import compile_source

    tool = next(file for file in metadata.files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump").locate()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compile_source(Source("compared", TARGETS["sm_90"], text, included_by(text))))
        cubin.flush()
        listing = subprocess.run([tool, "--dump-elf", cubin.name], capture_output=True, text=True, check=True)
    return re.findall(r"^\.text\.\w+\n.*?\n\n", listing.stdout, re.MULTILINE | re.DOTALL)


def ask(checkout, function, *arguments):
    """The result of one of the functions below, in a process that imports qdsl from the checkout."""
    call = f"json.dump(source_hashes.{function}(*json.load(sys.stdin)), sys.stdout)"
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-c", f"import json, sys, source_hashes; {call}"],
            cwd=copy_package(Path(folder), checkout),
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parent.resolve())},
            input=json.dumps(arguments),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    return json.loads(done.stdout)


def spec_texts(random):
    from qdsl import formats, lang
    from qdsl.verify import specs
    from qdsl.verify.strategies import drawn

    texts = {name: lang.load(name).export() for name in (*formats(), *CHAINS)}
    return texts | {f"random{seed}": drawn(specs(), seed) for seed in range(random)}


def programs(specs, only):
    """For each case, the source and what the host is told of it."""
    from qdsl.codegen import generate
    from qdsl.codegen.targets import TARGETS

    found, turns = {}, cycle(TARGETS)
    for name in specs:
        is_random = name.startswith("random")
        for verb, job in jobs_of(name, specs):
            cases = list(variants(job))
            plain = [] if is_random else product(cases[:1], TARGETS)
            others = cases[len(name) % 4 :: 4] if is_random else cases[1:]
            for (variant, call, tuning), target in [*plain, *zip(others, turns, strict=False)]:
                if re.search(only, case := f"{name} {verb} {target} {variant}"):
                    chosen = TARGETS[target].portable if variant == "portable" else TARGETS[target]
                    p = generate(job, call, chosen, tuning)
                    found[case] = (
                        p.source.text,
                        repr((not p.general_because, p.in_place, p.launches(call), p.host)),
                    )
    return found


def jobs_of(name, specs):
    from qdsl import QdslError, lang
    from qdsl.model import jobs
    from qdsl.model.numbers import BF16, F16, F32
    from qdsl.runtime.aot.kernel_sets import plain_jobs
    from qdsl.transforms.repacking import repacking

    recipe = lang.parse(specs[name]).recipe(BF16)
    *quantizing, dequantizing = plain_jobs(recipe, BF16)
    for job in quantizing:
        yield from (("quantize", job), ("dual", jobs.dual(job, job)))
    yield "dequantize", dequantizing
    yield "values", jobs.values(recipe, recipe.fields[0])
    yield "multiply", jobs.multiply(recipe, BF16, jobs.Product(BF16))
    yield "multiply_grouped", jobs.multiply(recipe, F16, jobs.Product(F32, F16, grouped=True))
    for source in (*REPACKED, name):
        try:
            yield f"repack_{source}", repacking(lang.parse(specs[source]).recipe(BF16), recipe).job
            return
        except QdslError:
            continue


def variants(job):
    """Names, calls and tunings. The first is for a large, dense matrix."""
    from qdsl.codegen import Tuning
    from qdsl.model.calls import Stacking, Strides
    from qdsl.runtime.aot.kernel_sets import dense_call

    def call(rows, cols, tokens=1, **options):
        step = lcm(*(multiple for _, _, multiple, _ in job.multiples))
        rounded = (-(-size // step) * step for size in (rows, cols))
        fixed = getattr(job, "fixed_shape", (None, None))  # an older checkout has none
        plain = dense_call(job, *(own or size for own, size in zip(fixed, rounded, strict=True)))
        if job.product:
            plain = replace(plain, strides={"x": Strides(0, plain.cols, 1)}, tokens=tokens)
            options |= {"stacking": Stacking.BATCH, "matrices": 8} if job.product.grouped else {}
        return replace(plain, **options)

    large, default = call(16384, 8192), Tuning()
    stored = [*(output.tensor.name for output in job.outputs), *job.sources]
    yield "large", large, default
    yield "ragged", call(1001, 2890, tokens=100), default
    yield "unaligned", replace(large, alignment={"x": 2} | dict.fromkeys(stored, 1)), default
    yield "portable", large, default
    yield "general", call(1001, 2890), Tuning(general=True)
    if job.product:
        yield "16 tokens", call(4096, 14336, tokens=16), default
        return
    yield "small", call(3, 4096), default
    yield "long", call(512, 1 << 17), default
    yield "empty", call(0, 256), default
    yield "staged", large, Tuning(staged=True, threads=256)
    if job.inputs:
        by_columns = {name: Strides(0, 1, large.rows) for name in large.strides}
        yield "by columns", replace(large, strides=by_columns), default
    for stacking in list(Stacking)[1:]:
        yield stacking, call(2048, 7168, stacking=stacking, matrices=8, seed_by_value=False), default


if __name__ == "__main__":
    sys.exit(main())
