"""GPTQ's error feedback, in any format.

Columns are rounded one after another, and each takes up what it can of the errors before it. With the
Hessian factored as (1 + F) D (1 + F).T, where F is strictly upper triangular, the value to round in column
j is w[j] + errors[:j] @ F[:j, j]. That is GPTQ's update, in a form that needs no inverse. The scales stay
those of the weight as it was, so the columns can go in any order, and those with the largest inputs go first.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qdsl import emulator
from qdsl.api.formats import Format
from qdsl.api.quantized import Outline, Quantized
from qdsl.checkpoints.chunked import Shared
from qdsl.dispatch.raw_jobs import run_job
from qdsl.dispatch.tasks import FLOATS, task_for
from qdsl.model.calls import SEED
from qdsl.model.grids import count_blocks
from qdsl.transforms.rounding_steps import Step, first_column, rounding_steps

# The columns between two GEMMs that pass on all the errors so far.
CHUNK = 128


class Matrix:
    """A weight with its statistics in a format, under which other values can be encoded in its place."""

    def __init__(self, format: Format, weight: Tensor, shared: Shared, backend: str | None = None) -> None:
        operands = {SEED: 0, **shared.operands, "x": weight}
        task = task_for(shared.request, weight.shape, operands)
        self.parts = rounding_steps(shared.request._replace(dtype=FLOATS[weight.dtype]).recipe, task.job)
        self.weight, self.backend, self._outline = (
            weight,
            backend,
            Outline(format, weight.shape, weight.dtype),
        )
        job = self.parts.statistics
        self.statistics = run_job(job, task.defaults | operands, backend) if job.outputs else {}

    def encode(self, values: Tensor) -> Quantized:
        operands = {SEED: 0, **self.statistics, "x": values.float().contiguous()}
        return self._outline.unflatten(run_job(self.parts.encoding, operands, self.backend))

    def by_row(self, name: str, height: int) -> Tensor:
        """A statistic of blocks of this height, repeated for each of the weight's rows."""
        values = self.statistics[name]
        return values[torch.arange(len(self.weight), device=values.device) // height]


class _Run(NamedTuple):
    """Columns that are encoded together. In most formats that is one."""

    step: Step
    columns: range


@torch.no_grad()
def quantize_with_feedback(matrices: Sequence[Matrix], hessians: Tensor) -> list[Quantized]:
    """The weights with their own scales, and codes that make each `errors @ hessian @ errors.T` small.

    They have one format and width. Their rows are dealt out evenly to the positive definite Hessians.
    """

    def batched(tensors: Iterator[Tensor]) -> Tensor:
        return torch.cat(list(tensors)).float().reshape(len(hessians), -1, hessians.shape[1])

    def losses(errors: Tensor) -> Tensor:
        return (errors @ hessians).mul_(errors).sum(-1, keepdim=True)

    exact = batched(each.weight for each in matrices)
    adjusted, errors = _feed_back(matrices, exact, hessians)
    nearest = batched(m.encode(m.weight).dequantize(torch.float32, backend=m.backend) for m in matrices)
    # Where codes saturate, errors can grow from column to column. Such a row is left to plain rounding.
    chosen = torch.where(losses(errors) < losses(exact - nearest), adjusted, exact)
    return list(map(Matrix.encode, matrices, chosen.flatten(0, 1).split([len(m.weight) for m in matrices])))


def _feed_back(matrices: Sequence[Matrix], weights: Tensor, hessians: Tensor) -> tuple[Tensor, Tensor]:
    """The values to round in place of the weights', and the errors that then remain."""
    diagonals = hessians.diagonal(dim1=1, dim2=2)
    energy = (diagonals / diagonals.mean(1, keepdim=True)).sum(0).tolist()
    runs = sorted(_runs(matrices[0], len(energy)), key=lambda run: -sum(energy[j] for j in run.columns))
    ranked = [j for run in runs for j in sorted(run.columns, key=lambda j: -energy[j])]
    order = torch.tensor(ranked, device=weights.device)
    back = order.argsort()
    feedback, round_run = _factor(hessians, order), _Rounding(matrices)
    # From here on the weights are [columns, batch, rows], with the columns in the order of rounding.
    exact = weights.permute(2, 0, 1)[order].contiguous()
    adjusted, errors = exact.clone(), torch.empty_like(exact)
    targets, sources = adjusted.transpose(0, 1), errors.transpose(0, 1)
    flat_exact, flat_adjusted, flat_errors = (each.flatten(1).T for each in (exact, adjusted, errors))
    count, done = max(CHUNK // max(len(run.columns) for run in runs), 1), 0
    for chunk in (runs[first : first + count] for first in range(0, len(runs), count)):
        start, stop = done, done + sum(len(run.columns) for run in chunk)
        targets[:, start:stop].baddbmm_(feedback[:, start:stop, :start], sources[:, :start])
        for run in chunk:
            here = slice(done, done := done + len(run.columns))
            for j in range(here.start, here.stop):
                targets[:, j : j + 1].baddbmm_(feedback[:, j : j + 1, start:j], sources[:, start:j])
                if len(run.columns) == 1:
                    torch.sub(
                        flat_exact[:, here], round_run(run, flat_adjusted[:, here]), out=flat_errors[:, here]
                    )
                else:  # the format takes the run's columns in their own order
                    places = back[run.columns.start : run.columns.stop]
                    flat_errors[:, places] = flat_exact[:, places] - round_run(run, flat_adjusted[:, places])
    return adjusted[back].permute(1, 2, 0), errors[back].permute(1, 2, 0)


class _Rounding:
    """Gives the values that a run's columns of all the matrices decode to."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        parts, self.backend = matrices[0].parts, matrices[0].backend
        self.statistics = {}
        for name, grid in ((out.tensor.name, out.tensor.grid) for out in parts.statistics.outputs):
            if any(name in step.job.inputs for step in parts.steps):
                values = torch.cat([each.by_row(name, grid.block.rows) for each in matrices])
                self.statistics[name] = values.T.contiguous().T, first_column(grid), grid.block.cols

    def __call__(self, run: _Run, x: Tensor) -> Tensor:
        operands = {"x": x}
        for name in run.step.job.inputs:
            if name in self.statistics:
                values, start, side = self.statistics[name]
                first = (run.columns.start - start) // side
                operands[name] = values[:, first : first + count_blocks(len(run.columns), side)]
        if self.backend or not x.is_cpu:
            return run_job(run.step.job, operands, self.backend)["out"]
        # On so few values, the emulator would spend half its time on packing bytes.
        arrays = {name: tensor.numpy() for name, tensor in operands.items()}
        (decoded,) = emulator.evaluate(run.step.job.roots[0].args, len(x), len(run.columns), arrays)
        return torch.from_numpy(decoded.copy())


def _runs(matrix: Matrix, cols: int) -> Iterator[_Run]:
    for step in matrix.parts.steps:
        stop = min(step.stop, cols)
        for first in range(step.start, stop, step.width):
            yield _Run(step, range(first, min(first + step.width, stop)))


def _factor(hessians: Tensor, order: Tensor) -> Tensor:
    """(1 + F).T for the columns in this order, from the Cholesky factor of the Hessian in the reverse one."""
    reverse = order.flip(0)
    lower: Tensor = torch.linalg.cholesky(hessians[:, reverse[:, None], reverse])
    return lower.div_(lower.diagonal(dim1=1, dim2=2)[:, None].clone()).mT.flip(1, 2).contiguous()
