"""A run of `qdsl fuzz`: shows progress, and reports and keeps each mismatch."""

import shlex
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from qdsl import lang
from qdsl.errors import QdslError
from qdsl.verify import fuzzing, products, random_specs, saved_cases
from qdsl.verify.cases import Case
from qdsl.verify.evidence import Inconclusive, conclusive
from qdsl.verify.exhaustive import Sweep
from qdsl.verify.input_limits import Limits
from qdsl.verify.mismatch_reports import report
from qdsl.verify.mismatches import Mismatch, compare
from qdsl.verify.shrinking import shrink
from qdsl.verify.strategies import drawn
from qdsl.verify.subjects import Crash, Kernels, Subject

EXAMPLES_PER_RANDOM_SPEC = 3 * fuzzing.INPUTS_PER_SETUP  # one setup for each verb


@dataclass
class Session:
    """One run, with the count of what went wrong in it."""

    subject: Subject
    options: list[str]  # that choose the subject on the command line
    limits: Limits
    seed: int
    shrinks: bool
    multiplies: bool = True
    mismatches: int = 0
    inconclusive: int = 0
    crashed: bool = False

    def fuzz(self, definition: lang.Definition, examples: int | None) -> None:
        with self._unless_inconclusive(definition.name):
            count = examples or fuzzing.default_count(definition, self.subject, self.limits)
            cases = fuzzing.conclusive_cases(definition, self.subject, count, self.seed, self.limits)
            if self._run(definition, definition.name, cases, count):
                self._multiply(
                    definition, definition.name, round(count / products.EXAMPLES_PER_PRODUCT), self.seed
                )

    def fuzz_random_specs(self, specs: int, examples: int | None) -> None:
        """Tests so many specs. Some store only constants, and count against the run only if all do."""
        before = self.inconclusive
        for number in range(specs):
            text, title = drawn(random_specs.specs(), self.seed << 32 | number), f"random spec {number}"
            definition, count = lang.parse(text), examples or EXAMPLES_PER_RANDOM_SPEC
            with self._unless_inconclusive(title):
                cases = fuzzing.conclusive_cases(
                    definition, self.subject, count, self.seed, self.limits, each_direction=False
                )
                multiplied = round(count / products.EXAMPLES_PER_PRODUCT), self.seed << 32 | number
                if not (
                    self._run(definition, title, cases, count)
                    and self._multiply(definition, title, *multiplied)
                ):
                    print(text, flush=True)
        if self.inconclusive - before < specs:
            self.inconclusive = before

    def exhaust(self, definition: lang.Definition) -> None:
        dtypes = [dtype for dtype in self.limits.dtypes if dtype != "f32"]
        if not dtypes:
            raise QdslError("--exhaustive tries every value of bf16 and f16, and --dtype leaves out both")
        for dtype in dtypes:
            with self._unless_inconclusive(title := f"{definition.name}, every {dtype}"):
                sweep = Sweep(definition, dtype, self.limits, stacked=not self.subject.takes_plain_calls_only)
                self._run(definition, title, conclusive(sweep, len(sweep)), len(sweep))

    def replay(self, path: Path) -> None:
        case = saved_cases.load(path)
        if not self._can_run(case):
            raise QdslError(f"{path}: this case is not one that --against can run")
        if mismatch := compare(case, self.subject):
            self._tell(mismatch, path)
        else:
            print(f"{case.definition.name}: the saved case is clean on {self.subject.name}")

    def _can_run(self, case: Case) -> bool:
        return case.setup.is_plain or not self.subject.takes_plain_calls_only

    @contextmanager
    def _unless_inconclusive(self, title: str) -> Iterator[None]:
        try:
            yield
        except Inconclusive as reason:
            self.inconclusive += 1
            print(f"{title}: inconclusive, since {reason}", flush=True)

    def _run(self, definition: lang.Definition, title: str, cases: Iterable[Case], count: int) -> bool:
        """Compares the last mismatch and then the cases, and returns whether no new one was found."""
        if self.crashed:
            return True
        start, console, compared, mismatch = time.monotonic(), Console(stderr=True), 0, None
        path = saved_cases.path_for(definition, f"{self.subject.name} {self.limits}")
        saved = filter(self._can_run, saved_cases.kept(path, definition))
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            for case in chain(saved, bar.track(cases, count, description=escape(title))):
                if mismatch := compare(case, self.subject):
                    break
                compared += 1
        if not mismatch:
            took = f"{time.monotonic() - start:.1f} s"
            print(f"{title}: {compared} cases clean on {self.subject.name} ({took})", flush=True)
            return True
        if self.shrinks and not isinstance(mismatch.difference, Crash):
            mismatch = shrink(mismatch, self.subject, self.limits)
        self._tell(mismatch, path if saved_cases.keep(mismatch.case, path) else None)
        return False

    def _multiply(self, definition: lang.Definition, title: str, count: int, seed: int) -> bool:
        """Tests the generated GEMM on so many products, and returns whether all were right."""
        if self.crashed or not (self.multiplies and count and isinstance(self.subject, Kernels)):
            return True
        start, compared = time.monotonic(), 0
        for case in products.cases(definition, self.subject, count, seed, self.limits):
            if fault := products.fault(case, self.subject):
                self.mismatches += 1
                print(f"{title}: the matmul on {self.subject.name} is wrong\n  {case}\n  {fault}", flush=True)
                return False
            compared += 1
        took = f"{time.monotonic() - start:.1f} s"
        outcome = (
            f"{compared} cases clean on {self.subject.name} ({took})" if compared else "too large to run"
        )
        print(f"{title}, matmul: {outcome}", flush=True)
        return True

    def _tell(self, mismatch: Mismatch, path: Path | None) -> None:
        self.mismatches += 1
        self.crashed = isinstance(mismatch.difference, Crash)
        print(report(mismatch))
        if path:
            print("  replay:", shlex.join(["qdsl", "fuzz", "--replay", str(path), *self.options]), flush=True)
        if self.crashed:
            print("The process cannot use the GPU after that, so nothing more is run.")
