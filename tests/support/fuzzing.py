"""Fuzzing from tests, and the formats to fuzz."""

from functools import cache
from pathlib import Path

from qdsl import lang
from qdsl.verify import fuzzing
from qdsl.verify.input_limits import Limits
from qdsl.verify.mismatch_reports import report
from qdsl.verify.mismatches import compare
from qdsl.verify.subjects import Kernels

DATA = Path(__file__).parents[1] / "data"
ANYTHING = Limits()


@cache
def examples():
    """The definitions in tests/data/examples, by name."""
    return {d.name: d for path in sorted((DATA / "examples").rglob("*.qdsl")) for d in lang.load_all(path)}


def assert_clean(definition, backend, count, limits=ANYTHING, seed=0):
    """Fails on the first mismatch, unshrunk: a fault that fails every row of a matrix would take hours."""
    subject = Kernels(backend)
    for case in fuzzing.conclusive_cases(definition, subject, count, seed, limits, each_direction=False):
        mismatch = compare(case, subject)
        assert not mismatch, f"{report(mismatch)}\n{definition.export()}"
