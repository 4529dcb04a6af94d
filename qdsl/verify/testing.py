"""Strategies and an assertion for a user's pytest files."""

from collections.abc import Mapping, Sequence
from itertools import count, cycle
from math import prod
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from torch import Tensor

from qdsl.api.formats import Format, require_format
from qdsl.api.quantized import Quantized
from qdsl.dispatch.tasks import FLOATS, float_name
from qdsl.emulator.arrays import Values
from qdsl.emulator.storage import from_stream
from qdsl.errors import QdslError
from qdsl.model.graph import Input
from qdsl.model.numbers import BF16
from qdsl.verify import strategies
from qdsl.verify.cases import ABSENT, Case, Matrix, Setup, givable, job_of
from qdsl.verify.evidence import Inconclusive, conclusive
from qdsl.verify.examples import example
from qdsl.verify.input_limits import Limits
from qdsl.verify.mismatch_reports import report
from qdsl.verify.mismatches import compare
from qdsl.verify.peers import Peer, tensor_of
from qdsl.verify.random_specs import specs
from qdsl.verify.sizing import sized
from qdsl.verify.textures import Texture

__all__ = ["assert_matches", "specs", "tensors"]


def tensors(
    format: Format,
    *,
    dtypes: Sequence[torch.dtype] | None = None,
    multiple: tuple[int, int] | None = None,
    finite: bool = False,
    magnitudes: tuple[float, float] | None = None,
) -> st.SearchStrategy[Tensor]:
    """Matrices on the CPU that are aimed at the format's ties and edges. The options are `qdsl fuzz`'s.

    Raises where a test on them could not fail, or the format is too large to run.
    """
    definition = require_format("format", format).definition
    names = None if dtypes is None else [float_name("a dtype", dtype) for dtype in dtypes]
    limits = Limits.of(names, multiple, finite, magnitudes)

    def case(shape: tuple[int, int], dtype: str, texture: Texture) -> Case:
        return example(definition, sized(definition, Setup(*shape, dtype=dtype), limits), texture, limits)

    try:
        trials = zip(cycle(limits.dtypes), (Texture(n, binades=(0, 1) if n % 2 else None) for n in count()))
        list(conclusive((case((4, 256), *trial) for trial in trials), 1))
    except Inconclusive as reason:
        raise QdslError(f"{definition.name} cannot be tested, since {reason}") from None
    cases = st.builds(case, strategies.shapes, st.sampled_from(limits.dtypes), strategies.textures)
    return cases.map(lambda drawn: tensor_of(drawn.setup.type, drawn.matrices[0].grids["x"]))


def assert_matches(
    format: Format,
    x: Tensor,
    stored: Mapping[str, Tensor],
    /,
    *,
    ignore_padding: bool = False,
    seed: int = 0,
    **given: Any,
) -> None:
    """Fails with a report unless `stored` has the bytes of `format.quantize(x, **given)`."""
    __tracebackhide__ = True  # for pytest
    # Whatever is wrong with the arguments, this says it.
    reference = require_format("format", format).quantize(x, seed=seed, backend="emulator", **given)
    case = _case(reference, x, given, seed)
    mismatch = compare(case, Peer("the result", lambda *_, **__: stored, torch.device("cpu"), ignore_padding))
    if mismatch:
        raise AssertionError(report(mismatch))


def _case(reference: Quantized, x: Tensor, given: Mapping[str, Any], seed: int) -> Case:
    definition = reference.format.definition
    kinds = tuple("f32" if name in given else ABSENT for name in givable(definition.recipe(BF16)))
    setup = Setup(prod(x.shape[:-1]), x.shape[-1], dtype=FLOATS[x.dtype], given=kinds)
    job, values = job_of(definition, setup), {**definition.recipe(setup.type).defaults, **given}
    inputs = {name: _on_grid(node, values, setup) for name, node in job.inputs.items() if name != "x"}
    shared = {name: grid for name, grid in inputs.items() if not job.inputs[name].type}
    for name, array in job.arrays.items():
        data = np.frombuffer(reference.tobytes(name), np.uint8)
        shared[name] = from_stream(data[None], array.type.bits, prod(array.shape))
    matrix = Matrix(setup.rows, inputs | {"x": _floats(x).reshape(setup.rows, setup.cols)})
    return Case(definition, setup, (matrix,), shared, seed % 2**64)


def _floats(value: Tensor | float) -> Values:
    return torch.as_tensor(value).detach().cpu().float().numpy()


def _on_grid(node: Input, values: Mapping[str, Tensor | float], setup: Setup) -> Values:
    array, shape = _floats(values[node.name.removesuffix(".given")]), node.grid.shape(setup.rows, setup.cols)
    if not node.type:
        return array
    return array.reshape(shape) if array.size == prod(shape) else np.broadcast_to(array, shape)
