"""Someone else's quantizer as a subject."""

import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from qdsl import emulator
from qdsl.api.formats import Format
from qdsl.dispatch.memory import torch_dtype
from qdsl.dispatch.shapes import array_view, dtype_of
from qdsl.emulator.arrays import Values
from qdsl.errors import QdslError
from qdsl.model.calls import SEED, Call
from qdsl.model.numbers import Number
from qdsl.verify.cases import Case
from qdsl.verify.marshalling import Buffers, codes_of
from qdsl.verify.subjects import Fault, wait_for_gpu

Quantizer = Callable[..., Mapping[str, torch.Tensor]]


@dataclass(frozen=True)
class Peer:
    """A user's function. It takes `x`, and by name what else the format needs, and returns the tensors."""

    name: str
    function: Quantizer
    device: torch.device
    ignores_padding: bool = False
    takes_plain_calls_only: ClassVar[bool] = True

    def cost(self, case: Case) -> float:
        return 0

    def run(self, case: Case, call: Call, buffers: Buffers) -> None:
        (matrix,), recipe = case.matrices, case.recipe
        given = {
            name.removesuffix(".given"): tensor_of(node.type, matrix.grids[name]).to(self.device)
            for name, node in case.job.inputs.items()
            if node.type and name != "x"
        }
        given |= {name: _array(case, name, buffers).to(self.device) for name in case.job.arrays}
        for name, table in case.job.tables.items():
            given[name] = tensor_of(table.type, emulator.decode(table.type, case.shared[name])).to(
                self.device
            )
        seed = {SEED: case.seed} if case.job.needs_seed else {}
        # For a format that only decodes, `x` gives no more than the shape.
        values = matrix.grids["x"] if "x" in case.job.inputs else np.zeros((call.rows, call.cols), np.float32)
        x = tensor_of(case.setup.type, values).to(self.device)
        try:
            stored = self.function(x, **given, **seed)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit and pytest.skip too: no result is a finding
            raise Fault(f"it raised {type(error).__name__}: {error}") from error
        finally:
            if self.device.type == "cuda":
                wait_for_gpu()
        if not isinstance(stored, Mapping):
            raise QdslError(f"{self.name} must return a dict of tensors, and not a {type(stored).__name__}")
        if unknown := set(stored) - {
            *(tensor.name for tensor in recipe.tensors),
            *(a.name for a in recipe.arrays),
        }:
            names = ", ".join(tensor.name for tensor in recipe.tensors)
            raise QdslError(f"{self.name} returns {unknown.pop()!r}, but {recipe.name} stores only {names}")
        arrays = {name: given[name] for name in case.job.arrays}
        shape = recipe.frame.shape(call.rows, call.cols)
        wrapped = _format(case.definition).wrap(shape, dtype=x.dtype, **{**arrays, **stored})  # type: ignore[arg-type]
        for tensor in recipe.tensors:
            buffers[tensor.name][:] = np.frombuffer(wrapped.tobytes(tensor.name), np.uint8)


_format = lru_cache(maxsize=16)(Format)


def tensor_of(type: Number, values: Values) -> torch.Tensor:
    """The values as a tensor, bit for bit. torch's own conversions do not promise that of a NaN."""
    words = codes_of(type, values).astype(f"i{type.bits // 8}")
    return torch.from_numpy(words).view(getattr(torch, dtype_of(type).name))


def _array(case: Case, name: str, buffers: Buffers) -> torch.Tensor:
    view = array_view(case.job.arrays[name])
    return torch.from_numpy(buffers[name].copy()).view(torch_dtype(view)).reshape(view.shape)


def load_function(reference: str) -> Quantizer:
    """The function that FILE.py:FUNCTION names. The file may import its neighbours, as a script can."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise QdslError(f"--against takes FILE.py:FUNCTION, and '{reference}' is not that")
    sys.path.insert(0, str(Path(file).absolute().parent))
    try:
        function: Quantizer | None = runpy.run_path(file).get(name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a script may call sys.exit
        raise QdslError(f"{file} cannot be run: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise QdslError(f"{file} has no function '{name}'")
    return function


def find_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise QdslError(f"torch cannot use the device '{name}': {error}") from error
