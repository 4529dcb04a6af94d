"""A run of `qdsl fuzz`: shows progress, and reports and keeps each mismatch."""

import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.progress import track

from qdsl import lang
from qdsl.errors import QdslError
from qdsl.verify import fuzzing, saved_cases
from qdsl.verify.cases import Case
from qdsl.verify.exhaustive import Sweep
from qdsl.verify.input_limits import Limits
from qdsl.verify.mismatch_reports import report
from qdsl.verify.mismatches import Mismatch, compare
from qdsl.verify.random_specs import specs
from qdsl.verify.shrinking import shrink
from qdsl.verify.strategies import drawn
from qdsl.verify.subjects import Crash, Subject

EXAMPLES_PER_RANDOM_SPEC = 3 * fuzzing.INPUTS_PER_SETUP  # one setup for each verb


@dataclass
class Session:
    subject: Subject
    options: list[str]  # that choose the subject on the command line
    limits: Limits
    seed: int
    shrinks: bool
    mismatches: int = 0
    crashed: bool = False

    def fuzz(self, definition: lang.Definition, examples: int | None, title: str = "") -> bool:
        count = examples or fuzzing.EXAMPLES
        cases = fuzzing.cases(definition, self.subject, count, self.seed, self.limits)
        return self._run(definition, title or definition.name, cases, count)

    def fuzz_random_spec(self, number: int, examples: int | None) -> None:
        text = drawn(specs(), self.seed << 32 | number)
        if not self.fuzz(lang.parse(text), examples or EXAMPLES_PER_RANDOM_SPEC, f"random spec {number}"):
            print(text, flush=True)

    def exhaust(self, definition: lang.Definition) -> None:
        dtypes = [dtype for dtype in self.limits.dtypes if dtype != "f32"]
        if not dtypes:
            raise QdslError("--exhaustive tries every value of bf16 and f16, and --dtype leaves out both")
        for dtype in dtypes:
            sweep = Sweep(definition, dtype, self.limits, stacked=not self.subject.takes_plain_calls_only)
            self._run(definition, f"{definition.name}, every {dtype}", sweep, len(sweep))

    def replay(self, path: Path) -> None:
        case = saved_cases.load(path)
        if self.subject.takes_plain_calls_only and not case.setup.is_plain:
            raise QdslError(f"{path}: this case is not one that --against can run")
        if mismatch := compare(case, self.subject):
            self._tell(mismatch, path)
        else:
            print(f"{case.definition.name}: the saved case is clean on {self.subject.name}")

    def _run(self, definition: lang.Definition, title: str, cases: Iterable[Case], count: int) -> bool:
        if self.crashed:
            return True
        start, console = time.monotonic(), Console(stderr=True)
        path = saved_cases.path_for(definition, f"{self.subject.name} {self.limits}")
        saved = saved_cases.kept(path)
        shown = track(
            cases, escape(title), count, console=console, transient=True, disable=not console.is_terminal
        )
        mismatch = next(filter(None, (compare(case, self.subject) for case in chain(saved, shown))), None)
        if mismatch:
            if self.shrinks and not isinstance(mismatch.difference, Crash):
                mismatch = shrink(mismatch, self.subject, self.limits)
            self._tell(mismatch, path if saved_cases.keep(mismatch.case, path) else None)
        else:
            took = f"{time.monotonic() - start:.1f} s"
            print(f"{title}: {count + len(saved)} cases clean on {self.subject.name} ({took})", flush=True)
        return not mismatch

    def _tell(self, mismatch: Mismatch, path: Path | None) -> None:
        self.mismatches += 1
        self.crashed = isinstance(mismatch.difference, Crash)
        print(report(mismatch))
        if path:
            print("  replay:", shlex.join(["qdsl", "fuzz", "--replay", str(path), *self.options]), flush=True)
        if self.crashed:
            print("The process cannot use the GPU after that, so nothing more is run.")
