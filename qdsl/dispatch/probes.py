"""The self-check's probes: a small call that the same kernels can run, its inputs and the right results."""

from collections.abc import Iterator
from dataclasses import replace
from math import lcm, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qdsl import emulator
from qdsl.codegen.gemm.staging import DEPTH
from qdsl.codegen.heuristics import ROW_MULTIPLES
from qdsl.codegen.program import Program
from qdsl.codegen.variant import activations, classify
from qdsl.dispatch.shapes import array_view
from qdsl.emulator.storage import pack, to_stream
from qdsl.model.calls import COUNTS, OFFSETS, SEED, VECTOR_BYTES, Call, OuterRows, Stacking, Strides
from qdsl.model.graph import Input
from qdsl.model.grids import ROWS, ceil_div, round_up
from qdsl.model.jobs import BIAS, X_SCALES, Job, dense
from qdsl.model.numbers import F32, Exponent, Mode, Number
from qdsl.model.storage import Stored

# As the emulator takes them.
Buffers = dict[str, Any]

_MOST_ELEMENTS = 1 << 20
_MOST_MATRICES = 3
_MOST_INNER_ROWS = 5
_MOST_TOKENS = 70
_ONE_HOT_ROUNDS = 4
_INDEXED_ROWS = 128
_RUN = 32  # neighbours that share a magnitude
_SPECIALS = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-39, 3.4e38, -65504], np.float32)


class Probe(NamedTuple):
    """A launch's buffers, and what its outputs must then hold."""

    buffers: Buffers
    wanted: Buffers
    type: Number | None = None  # if there is one, the outputs are values of it, and not bytes
    allowed: Any = 0  # the error of each such value

    def fault(self, found: Buffers) -> str | None:
        """The first output that is wrong."""
        return next((name for name in self.wanted if self.difference(found, name)), None)

    def difference(self, found: Buffers, name: str) -> tuple[int, float, float] | None:
        """The first wrong place in an output, what it holds, and what it should."""
        wanted, values = self.wanted[name], found[name]
        if self.type is None:
            right = values == wanted
        else:
            values = _decoded(self.type, values)
            with np.errstate(invalid="ignore"):
                right = (np.abs(values - wanted) <= self.allowed) | ~np.isfinite(wanted)
        place = int(right.argmin()) if right.size else 0
        return None if right.all() else (place, values[place], wanted[place])


def of(job: Job, call: Call, program: Program) -> Iterator[Probe]:
    return _products(job, call, program) if job.product else _edge_cases(job, call)


def shrunken(job: Job, call: Call) -> Call:
    """A small call for the same kernels. They specialise on the width, so that alone stays as it is."""
    tables = {
        name: tuple(
            n or min(size, _MOST_TOKENS) for n, size in zip(job.tables[name].shape, shape, strict=True)
        )
        for name, shape in call.tables.items()
    }
    call = replace(call, tables=tables, indexed_rows=round_up(_INDEXED_ROWS, job.page_rows), run=1)
    if job.fixed_shape[ROWS]:
        return _with_rows(job, call, call.rows)
    period = lcm(*(n for frame, axis, n, _ in job.multiples if axis == frame.row_axis))
    variant = classify(job, call)
    for rows in (round_up(rows, period) for rows in (37, 48, 128)):
        probe = _with_rows(job, call, rows)
        alike = replace(classify(job, probe), small=variant.small) == variant
        if alike and rows * call.cols <= _MOST_ELEMENTS:
            return probe
    return _with_rows(job, call, (call.rows - 1) % lcm(period, *ROW_MULTIPLES) + 1)


def _edge_cases(job: Job, call: Call) -> Iterator[Probe]:
    """Inputs aimed at the edges. Finite ones come first, since a NaN blanks all that shares its scale."""
    random = np.random.default_rng(0)
    for extreme in (False, True):
        sizes = {name: call.nbytes(tensor) for name, tensor in job.sources.items()}
        sizes |= {name: array_view(array).nbytes for name, array in job.arrays.items()}
        sizes |= {output.tensor.name: call.nbytes(output.tensor) for output in job.outputs}
        buffers: Buffers = {name: random.integers(0, 256, size, np.uint8) for name, size in sizes.items()}
        buffers |= {name: _input(node, call, random, extreme) for name, node in job.inputs.items()}
        for name, table in job.tables.items():
            buffers[name] = _encoded(table.type, _values(prod(call.tables[name]), random, extreme))
        seed = random.integers(1 << 63, size=1)
        buffers[SEED] = int(seed[0]) if call.seed_by_value else seed.view(np.uint8)
        ends = np.sort(random.integers(0, call.rows, call.matrices, np.int32, endpoint=True))
        ends[-1] = call.rows
        if call.stacking in (Stacking.COUNTS, Stacking.OFFSETS):
            buffers[COUNTS if call.stacking is Stacking.COUNTS else OFFSETS] = ends.view(np.uint8)
        if job.index:  # no row twice, and a few out of range
            entries = random.permutation(max(call.indexed_rows, call.all_rows) // call.run + 2) - 1
            buffers[job.index.name] = entries.astype(f"i{job.index.type.bits // 8}").view(np.uint8)
        wanted = {output.tensor.name: buffers[output.tensor.name].copy() for output in job.outputs}
        emulator.run(job, call, buffers | wanted)
        yield Probe(buffers, wanted)


def _products(job: Job, call: Call, program: Program) -> Iterator[Probe]:
    """Random weights by one-hot rows, which must pick them out exactly, and then by rows of signs."""
    random, product, x_type = np.random.default_rng(0), job.product, activations(job).type
    assert product and x_type
    type = F32 if program.multiplication and program.multiplication.scales_sums else x_type
    buffers, decoding = _random_weights(job, call, random), dense(job.name, job.roots[0].args[0], type)
    buffers["out"] = np.empty(call.nbytes(decoding.outputs[0].tensor), np.uint8)
    emulator.run(decoding, call, buffers)
    weights = _decoded(type, buffers["out"]).reshape(call.matrices, call.rows, -1)
    depth, ends = weights.shape[-1], np.arange(1, call.matrices + 1) * call.tokens // call.matrices
    owners = np.searchsorted(ends, np.arange(call.tokens), "right")
    bias = random.integers(-2, 3, weights.shape[:2]) * bool(product.bias)
    masks = np.ones((1, depth), bool)  # the columns of each matrix of `out`
    if groups := call.column_groups:
        ends = np.arange(1, groups + 1) * (depth // DEPTH) // groups
        masks = np.searchsorted(ends, np.arange(depth) // DEPTH, "right") == np.arange(groups)[:, None]
    buffers[OFFSETS] = ends.astype(np.int32).view(np.uint8)
    buffers["out"] = np.full(len(masks) * call.tokens * call.rows * product.out.bits // 8, 0x7F, np.uint8)
    buffers |= {BIAS: _encoded(product.bias, bias)} if product.bias else {}
    one_hot = np.arange(depth) == random.integers(depth, size=(_ONE_HOT_ROUNDS, call.tokens, 1))
    scales = (
        2.0 ** random.integers(-1, 2, (call.tokens, ceil_div(depth, product.block)))
        if product.codes
        else None
    )
    buffers |= {} if scales is None else {X_SCALES: _encoded(F32, scales)}
    for codes in (*one_hot, random.choice([-1, 1], (call.tokens, depth))):
        x = codes if scales is None else codes * scales[:, np.arange(depth) // product.block]
        with np.errstate(invalid="ignore"):
            rows = ((m, row * mask) for mask in masks for m, row in zip(owners, x, strict=True))
            exact = np.concatenate([weights[m] @ row + bias[m] for m, row in rows])
        wanted = _decoded(product.out, _encoded(product.out, exact))
        # Matrix instructions may flush the subnormals of float16.
        allowed = 2.0**-14 * np.abs(x).sum(1).max()
        if codes.dtype != bool:
            error = depth * 2.0**-21 + 2.0**-10 * bool(product.codes)
            sizes = np.tile(np.abs(weights).sum(2)[owners].ravel(), len(masks))
            allowed += np.abs(wanted) / 64 + error * sizes
            wanted[2 * sizes > F32.largest] = np.nan  # a sum may overflow on the way
        padded = np.pad(codes, ((0, 0), (0, call.strides["x"].row - depth)))
        padded = padded.reshape(call.tokens, -1, DEPTH).swapaxes(0, 1) if groups else padded
        yield Probe(buffers | {"x": _encoded(x_type, padded)}, {"out": wanted}, product.out, allowed)


def _random_weights(job: Job, call: Call, random: np.random.Generator) -> Buffers:
    """Stored tensors in which narrow fields take any value of theirs, and the others moderate ones."""

    def codes(type: Number, shape: tuple[int, ...]) -> Any:
        values = emulator.decode(type, random.integers(0, 1 << type.bits, shape))
        moderate = random.uniform(0.25, 4, shape)
        narrow = type.bits <= 8 and not isinstance(type, Exponent)
        return emulator.encode(type, np.where((np.abs(values) <= 256) & narrow, values, moderate))

    def matrix(tensor: Stored) -> Any:
        fields = [codes(plane.type, plane.grid.shape(call.rows, call.cols)) for plane in tensor.planes]
        return pack(tensor, fields, call.rows, call.cols)

    stored = {n: np.concatenate([matrix(t) for _ in range(call.matrices)]) for n, t in job.sources.items()}
    arrays = {n: to_stream(codes(a.type, (1, prod(a.shape))), a.type.bits)[0] for n, a in job.arrays.items()}
    return stored | arrays


def _encoded(type: Number, values: Any) -> Any:
    with np.errstate(over="ignore"):
        codes = emulator.encode(type, np.asarray(values, np.float32), Mode.EVEN)
    return codes.astype(f"u{type.bits // 8}").ravel().view(np.uint8)


def _decoded(type: Number, data: Any) -> Any:
    return emulator.decode(type, data.view(f"u{type.bits // 8}")).astype(np.float64)


def _with_rows(job: Job, call: Call, rows: int) -> Call:
    strides = dict(call.strides)
    for name in strides.keys() & job.inputs.keys():
        own = strides[name]
        down, across = (
            round_up(n, VECTOR_BYTES)
            for n in job.inputs[name].grid.shape(
                max(rows, call.indexed_rows * job.inputs[name].indexed), call.cols
            )
        )
        outer = tuple(OuterRows(min(n, _MOST_INNER_ROWS), _cut(step, down * across)) for n, step in own.outer)
        strides[name] = Strides(
            _cut(own.matrix, down * across), _cut(own.row, across), _cut(own.col, down), outer
        )
    if job.product and job.product.codes:
        strides[X_SCALES] = Strides(
            0, ceil_div(activations(job).grid.shape(rows, call.cols)[1], job.product.block), 1
        )
    matrices, tokens = min(call.matrices, _MOST_MATRICES), min(call.tokens, _MOST_TOKENS)
    groups = min(call.column_groups, _MOST_MATRICES)
    return replace(call, rows=rows, strides=strides, matrices=matrices, tokens=tokens, column_groups=groups)


def _cut(stride: int, enough: int) -> int:
    """A stride cut to about `enough`. What is left over a whole vector decides which loads are aligned."""
    return min(stride, enough + stride % VECTOR_BYTES)


def _input(node: Input, call: Call, random: np.random.Generator, extreme: bool) -> Any:
    if node.type is None:
        return 1.5
    matrices, rows, cols = (
        (1, call.indexed_rows, call.cols)
        if node.indexed
        else (call.matrices, *node.grid.shape(call.rows, call.cols))
    )
    own = call.strides[node.name]
    count = (
        1 + (matrices - 1) * own.matrix + own.of_row(np.arange(rows)).max(initial=0) + (cols - 1) * own.col
    )
    return _encoded(node.type, _values(count, random, extreme))


def _values(count: int, random: np.random.Generator, extreme: bool) -> NDArray[np.float32]:
    """Random values, half of which have so few digits that they land on ties."""
    values = random.standard_normal(count)
    values = np.where(random.random(count) < 0.5, np.rint(values * 16) / 16, values)
    exponents = random.integers(*((-150, 125) if extreme else (-6, 6)), count // _RUN + 1)
    values = np.ldexp(values, exponents.repeat(_RUN)[:count]).astype(np.float32)
    special = random.random(count) < (1 / (8 * _RUN) if extreme else 0)
    return np.where(special, random.choice(_SPECIALS, count), values)
