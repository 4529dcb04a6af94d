"""Cases as files. Each holds its spec, so it replays anywhere."""

import io
import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from qdsl import lang
from qdsl.errors import QdslError
from qdsl.model.calls import Stacking
from qdsl.runtime.compile.builds import digest
from qdsl.runtime.compile.cache import cache_dir, publish
from qdsl.verify.cases import Case, Matrix, Memory, Setup, Verb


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
    try:
        with np.load(path) as file:
            return _case(dict(file))
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise QdslError(f"{path}: not a case that `qdsl fuzz` saved") from error


def _case(arrays: dict[str, Any]) -> Case:
    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}

    about = json.loads(str(arrays["about"]))
    kinds = {"verb": Verb, "stacking": Stacking, "memory": Memory, "misaligned": tuple, "given": tuple}
    setup = Setup(**about["setup"] | {name: kind(about["setup"][name]) for name, kind in kinds.items()})
    matrices = tuple(Matrix(rows, under(f"{index}/")) for index, rows in enumerate(about["rows"]))
    return Case(lang.restore(about["spec"]), setup, matrices, under("shared/"), about["seed"])


def keep(case: Case, path: Path) -> bool:
    """A cache that cannot be written costs the replay, and not the report."""
    try:
        save(case, path)
    except OSError:
        return False
    return True


def kept(path: Path) -> list[Case]:
    """Nothing if the file is missing or damaged."""
    try:
        return [load(path)]
    except (OSError, QdslError):
        return []
