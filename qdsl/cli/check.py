"""qdsl check: what is wrong with a spec, or may surprise its author. It needs no GPU and no torch."""

import sys
from collections.abc import Iterator

import typer

from qdsl import lang
from qdsl.cli import BAD_INPUT
from qdsl.cli.options import Specs
from qdsl.errors import QdslError
from qdsl.model.numbers import BF16, DTYPES

TYPICAL_SIDE, TYPICAL_TARGET = 4096, "sm_90"


def command(specs: Specs) -> None:
    """Report errors, finite input that decodes to NaN or Inf, and kernels that will be slow."""
    failed = False
    for spec in specs:
        try:
            for definition in lang.load_all(spec):
                for dtype in DTYPES:
                    definition.recipe(dtype)
                for remark in list(_remarks(definition)) or ["ok"]:
                    print(f"{definition.name}: {remark}", flush=True)
        except QdslError as error:
            print(error, file=sys.stderr)
            failed = True
    if failed:
        raise typer.Exit(BAD_INPUT)


def _remarks(definition: lang.Definition) -> Iterator[str]:
    """What each search finds. One that is skipped says so, and the format is then not called ok."""
    from qdsl.verify.evidence import Inconclusive

    yield from (f"warning: {remark}" for remark in definition.remarks)
    for sought, search in (("NaN and Inf", _overflows), ("slow kernels", _slow_paths)):
        try:
            yield from search(definition)
        except Inconclusive as reason:
            yield f"note: the search for {sought} was skipped, because {reason}"


def _overflows(definition: lang.Definition) -> Iterator[str]:
    from qdsl.verify.overflows import witnesses

    yield from (f"warning: {witness}" for witness in witnesses(definition))


def _slow_paths(definition: lang.Definition) -> Iterator[str]:
    from qdsl.codegen import generate
    from qdsl.codegen.targets import TARGETS
    from qdsl.runtime.aot.kernel_sets import dense_call, plain_jobs
    from qdsl.verify import deadlines
    from qdsl.verify.cases import nearest_shape

    for job in plain_jobs(definition.recipe(BF16), BF16):
        rows, cols = nearest_shape(job, TYPICAL_SIDE, TYPICAL_SIDE)
        with deadlines.generating():
            program = generate(job, dense_call(job, rows, cols), TARGETS[TYPICAL_TARGET])
        if reason := program.general_because:
            verb = job.name.partition("_")[0]
            yield f"note: {verb} takes the slow general path on [{rows}, {cols}], because {reason}"
