"""A small call that the same kernels can run, and inputs for it that are aimed at their edges."""

from collections.abc import Iterator
from dataclasses import replace
from math import lcm
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qdsl import emulator
from qdsl.codegen.variant import ROW_MULTIPLES, classify
from qdsl.dispatch.shapes import array_view
from qdsl.model.calls import COUNTS, OFFSETS, SEED, VECTOR_BYTES, Call, Stacking, Strides
from qdsl.model.graph import Input
from qdsl.model.grids import round_up
from qdsl.model.jobs import Job
from qdsl.model.numbers import Mode

# As the emulator takes them.
Buffers = dict[str, Any]

_MOST_ELEMENTS = 1 << 20
_MOST_MATRICES = 3
_RUN = 32  # neighbours that share a magnitude
_SPECIALS = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-39, 3.4e38, -65504], np.float32)


def shrunken(job: Job, call: Call) -> Call:
    """Kernels specialise on the width, so only the rows, the matrices and the gaps between them shrink."""
    period = lcm(*(n for frame, axis, n, _ in job.multiples if axis == frame.row_axis))
    variant = classify(job, call)
    for rows in (round_up(rows, period) for rows in (37, 48, 128)):
        probe = _with_rows(job, call, rows)
        alike = replace(classify(job, probe), small=variant.small) == variant
        if alike and rows * call.cols <= _MOST_ELEMENTS:
            return probe
    return _with_rows(job, call, (call.rows - 1) % lcm(period, *ROW_MULTIPLES) + 1)


def edge_cases(job: Job, call: Call) -> Iterator[Buffers]:
    """Finite values first, since one NaN would blank all that shares its scale."""
    random = np.random.default_rng(0)
    for extreme in (False, True):
        sizes = {name: call.nbytes(tensor) for name, tensor in job.sources.items()}
        sizes |= {name: array_view(array).nbytes for name, array in job.arrays.items()}
        sizes |= {output.tensor.name: call.nbytes(output.tensor) for output in job.outputs}
        buffers: Buffers = {name: random.integers(0, 256, size, np.uint8) for name, size in sizes.items()}
        buffers |= {name: _input(node, call, random, extreme) for name, node in job.inputs.items()}
        seed = random.integers(1 << 63, size=1)
        buffers[SEED] = int(seed[0]) if call.seed_by_value else seed.view(np.uint8)
        ends = np.sort(random.integers(0, call.rows, call.matrices, np.int32, endpoint=True))
        ends[-1] = call.rows
        if call.stacking in (Stacking.COUNTS, Stacking.OFFSETS):
            buffers[COUNTS if call.stacking is Stacking.COUNTS else OFFSETS] = ends.view(np.uint8)
        yield buffers


def _with_rows(job: Job, call: Call, rows: int) -> Call:
    strides = {}
    for name, own in call.strides.items():
        down, across = (round_up(n, VECTOR_BYTES) for n in job.inputs[name].grid.shape(rows, call.cols))
        # What is left over a whole vector decides which loads are aligned.
        enough = zip(own, (down * across, across, down), strict=True)
        strides[name] = Strides(*(min(stride, most + stride % VECTOR_BYTES) for stride, most in enough))
    return replace(call, rows=rows, strides=strides, matrices=min(call.matrices, _MOST_MATRICES))


def _input(node: Input, call: Call, random: np.random.Generator, extreme: bool) -> Any:
    if node.type is None:
        return 1.5
    extents = call.matrices, *node.grid.shape(call.rows, call.cols)
    count = 1 + sum((n - 1) * stride for n, stride in zip(extents, call.strides[node.name], strict=True))
    codes = emulator.encode(node.type, _values(count, random, extreme), Mode.EVEN)
    return codes.astype(f"u{node.type.bits // 8}").view(np.uint8)


def _values(count: int, random: np.random.Generator, extreme: bool) -> NDArray[np.float32]:
    """Half have so few digits that they land on ties."""
    values = random.standard_normal(count)
    values = np.where(random.random(count) < 0.5, np.rint(values * 16) / 16, values)
    exponents = random.integers(*((-150, 125) if extreme else (-6, 6)), count // _RUN + 1)
    values = np.ldexp(values, exponents.repeat(_RUN)[:count]).astype(np.float32)
    special = random.random(count) < (1 / (8 * _RUN) if extreme else 0)
    return np.where(special, random.choice(_SPECIALS, count), values)
