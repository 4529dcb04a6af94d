"""Whether the cases of a run could have shown a fault. A run that compared only zeros is not clean."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from qdsl import emulator
from qdsl.emulator.arrays import Values
from qdsl.errors import QdslError
from qdsl.verify.cases import Case, Verb
from qdsl.verify.examples import operands

SPARE_CASES = 40


class Inconclusive(QdslError):
    """A format could not be tested in a way that might have failed."""


def is_informative(case: Case) -> bool:
    """Whether the right result has a value that is not zero, and that zeros as input would not give too."""
    for matrix in case.matrices:
        varied = ["x"] if "x" in case.job.inputs else case.grids
        zeros = matrix.grids | {name: np.zeros_like(matrix.grids[name]) for name in varied}
        results, baseline = (_results(case, matrix.rows, grids) for grids in (matrix.grids, zeros))
        changed = (not np.array_equal(a, b, equal_nan=True) for a, b in zip(results, baseline, strict=True))
        if any(changed) and any(map(np.any, results)):
            return True
    return False


def conclusive(cases: Iterable[Case], count: int, *, each_direction: bool = True) -> Iterator[Case]:
    """The first `count` cases, and where none of them is informative, a later one that is.

    Quantizing and dequantizing are judged apart, or else either one will do. Raises `Inconclusive` at the
    end if the spare cases did not help.
    """
    informed: dict[str, bool] = {}
    for number, case in enumerate(islice(cases, count + SPARE_CASES)):
        direction = Verb.DEQUANTIZE if case.setup.verb is Verb.DEQUANTIZE else Verb.QUANTIZE
        key = direction.value if each_direction else "the format"
        if number < count:
            informed[key] = informed.get(key, False) or is_informative(case)
            yield case
        elif not informed.get(key, True) and is_informative(case):
            informed[key] = True
            yield case
        if number + 1 >= count and all(informed.values()):
            return
    vain = " and ".join(key for key, found in informed.items() if not found)
    raise Inconclusive(f"on these inputs {vain} gives nothing but zeros, or what zeros give")


def _results(case: Case, rows: int, grids: dict[str, Values]) -> list[Values]:
    """The values of the stored codes, so that -0 is a zero."""
    codes = emulator.evaluate(case.job.roots, rows, case.setup.cols, operands(case, grids))
    planes = (plane for output in case.job.outputs for plane in output.tensor.planes)
    return [emulator.decode(plane.type, grid) for plane, grid in zip(planes, codes, strict=True)]
