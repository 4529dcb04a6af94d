"""Cases as files. Each holds its spec, so it replays anywhere."""

import io
import json
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from qdsl import lang
from qdsl.emulator.arrays import Values
from qdsl.errors import QdslError
from qdsl.model.calls import Stacking
from qdsl.model.numbers import Number
from qdsl.runtime.compile.builds import digest
from qdsl.runtime.compile.cache import cache_dir, publish
from qdsl.verify import footprints
from qdsl.verify.cases import Case, Indexing, Matrix, Memory, Setup, Verb, fitted

_MOST = footprints.Footprint(1 << 26, 1 << 29)  # no run draws more


def path_for(definition: lang.Definition, conditions: str) -> Path:
    """Where the last mismatch of a format is kept. `conditions` tell apart runs that draw other cases."""
    return cache_dir() / "mismatches" / f"{definition.name}-{digest(definition.export(), conditions)[:8]}.npz"


def save(case: Case, path: Path) -> None:
    heights = [matrix.rows for matrix in case.matrices]
    about = {
        "spec": case.definition.export(),
        "setup": asdict(case.setup),
        "seed": case.seed,
        "rows": heights,
    }
    arrays: dict[str, Any] = {f"shared/{name}": values for name, values in case.shared.items()}
    for index, matrix in enumerate(case.matrices):
        arrays |= {f"{index}/{name}": values for name, values in matrix.grids.items()}
    file = io.BytesIO()
    np.savez_compressed(file, about=json.dumps(about), **arrays)
    publish(path, file.getvalue())


def load(path: Path) -> Case:
    # zip, zlib, NumPy and JSON each have errors of their own for damaged bytes.
    with path.open("rb") as file, suppress(Exception), np.load(file) as archive:
        if _is_whole(case := _case(dict(archive))):
            return case
    raise QdslError(f"{path}: damaged, or not a case that `qdsl fuzz` saved")


def _case(arrays: dict[str, Any]) -> Case:
    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}

    about = json.loads(str(arrays["about"]))
    kinds = {"verb": Verb, "stacking": Stacking, "memory": Memory, "misaligned": tuple, "given": tuple}
    kinds |= {"indexing": Indexing} if "indexing" in about["setup"] else {}
    setup = Setup(**about["setup"] | {name: kind(about["setup"][name]) for name, kind in kinds.items()})
    matrices = tuple(Matrix(rows, under(f"{index}/")) for index, rows in enumerate(about["rows"]))
    return Case(lang.restore(about["spec"]), setup, matrices, under("shared/"), about["seed"])


def _is_whole(case: Case) -> bool:
    """Whether the case can run: its call is legal, and it has every array that the job reads."""
    setup, job, heights = case.setup, case.job, [matrix.rows for matrix in case.matrices]
    fits = {
        Stacking.SINGLE: heights == [setup.rows],
        Stacking.BATCH: set(heights) == {setup.rows},
        Stacking.COUNTS: max(heights) <= setup.rows,
        Stacking.OFFSETS: sum(heights) <= setup.rows,
    }
    numbers = [setup.rows, setup.cols, case.seed, *heights]
    if not all(type(n) is int and 0 <= n < 2**64 for n in numbers) or len(setup.misaligned) != 2:
        return False
    size = footprints.of_job(job, setup.rows, setup.cols)
    if not (fits[setup.stacking] and setup == fitted(case.definition, setup) and size.within(_MOST)):
        return False
    fields = {field.name: field.codes.type for field in case.recipe.fields if setup.verb is Verb.DEQUANTIZE}
    grids = (
        _holds(matrix.grids[name], grid.shape(matrix.rows, setup.cols), fields.get(name))
        for matrix in case.matrices
        for name, grid in case.grids.items()
    )
    arrays = (_holds(case.shared[name], array.shape, array.type) for name, array in job.arrays.items())
    scalars = (_holds(case.shared[name], (), None) for name, node in job.inputs.items() if not node.type)
    tables = (
        _holds(
            own := case.shared[name],
            tuple(n or m or 1 for n, m in zip(table.shape, own.shape, strict=True)),
            table.type,
        )
        for name, table in job.tables.items()
    )
    return all(chain(grids, arrays, scalars, tables))


def _holds(array: Values, shape: tuple[int, ...], codes_of: Number | None) -> bool:
    """Whether an array has this shape, and either codes of a type or float32 values."""
    if codes_of is None:
        return array.shape == shape and array.dtype == np.float32
    return (
        array.shape == shape and array.dtype == np.uint32 and int(array.max(initial=0)) >> codes_of.bits == 0
    )


def keep(case: Case, path: Path) -> bool:
    """Saves a case, and returns whether that worked. A read-only cache must not cost the report."""
    try:
        save(case, path)
    except OSError:
        return False
    return True


def kept(path: Path, definition: lang.Definition) -> list[Case]:
    """The format's saved case, or none if the file is missing, damaged or another format's."""
    try:
        case = load(path)
    except (OSError, QdslError):
        return []
    return [case] if case.definition.export() == definition.export() else []
