"""A linear layer whose three GEMMs, one forward and two backward, take quantized operands.

Blocks must run along the axis that a GEMM sums over, and each tensor is summed over both of its axes in
turn. So each is quantized both ways in one pass, and only the column halves are kept for the backward pass.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from qdsl.api.quantized import Quantized, autocast
from qdsl.dispatch.tasks import require_tensor
from qdsl.errors import QdslError
from qdsl.gemm import matmul
from qdsl.gemm.ops import as_matrix, sum_rows
from qdsl.nn.recipes import Operand, Recipe


def training_matmul(
    x: Tensor,
    weight: Tensor,
    recipe: Recipe,
    bias: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x @ weight.T + bias` in the dtype of `x`. With `offsets`, `weight` is a stack of experts."""
    _check(recipe)
    x, weight = autocast(require_tensor("x", x)), require_tensor("weight", weight)
    if weight.dim() != (2 if offsets is None else 3):
        raise QdslError(
            f"'weight' must be [N, K], or [experts, N, K] with offsets=, and is {list(weight.shape)}"
        )
    x = _staged(recipe.operands[0], x, offsets=offsets, backend=backend)
    weight = _staged(recipe.operands[1], weight, batched=offsets is not None, backend=backend)
    if x.shape[-1:] != weight.shape[-1:]:
        shapes = f"'x' is {list(x.shape)} and 'weight' is {list(weight.shape)}"
        raise QdslError(f"x @ weight.T needs equal last dimensions, but {shapes}")
    sizes = *weight.shape[-2:], prod(list(x.shape[:-1]))
    places, shape = None, (*x.shape[:-1], weight.shape[-2])
    if recipe.order > 1 and (offsets is not None or any(size % recipe.order for size in sizes)):
        x, weight, bias, offsets, places = _in_whole_runs(as_matrix(x), weight, bias, offsets, recipe.order)
    wanted = torch.is_grad_enabled()
    needs = wanted and x.requires_grad, wanted and weight.requires_grad
    result: Tensor = _Gemms.apply(x, weight, bias, offsets, recipe, *needs, backend)  # type: ignore[no-untyped-call]
    return result if places is None else result[:, : shape[-1]][places.view(shape[:-1])]


class TrainingLinear(torch.nn.Linear):
    """torch's layer, with the same parameters and state, and its GEMMs in a recipe's formats."""

    def __init__(self, *sizes: Any, recipe: Recipe, backend: str | None = None, **options: Any) -> None:
        super().__init__(*sizes, **options)
        _check(recipe)
        self.recipe, self.backend = recipe, backend

    def forward(self, input: Tensor) -> Tensor:
        return training_matmul(input, self.weight, self.recipe, self.bias, backend=self.backend)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"


def _in_whole_runs(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, order: int
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor]:
    """The operands with each axis and group padded to a multiple of `order`, and where the rows of `x` went.

    A rotation cancels only in whole runs.
    """
    rows, (outputs, depth) = x.shape[0], weight.shape[-2:]
    if offsets is None:
        places, x = torch.arange(rows, device=x.device), _padded(x, -rows % order, 0)
    else:
        places, offsets = _aligned(offsets, rows, order)
        x = x.new_zeros(rows + offsets.shape[0] * (order - 1), depth).index_copy(0, places, x)
    x, weight = _padded(x, 0, -depth % order), _padded(weight, -outputs % order, -depth % order)
    return x, weight, None if bias is None else pad(bias, (0, -outputs % order)), offsets, places


def _padded(matrix: Tensor, rows: int, cols: int) -> Tensor:
    return pad(matrix, (0, cols, 0, rows)) if rows or cols else matrix


def _aligned(offsets: Tensor, rows: int, order: int) -> tuple[Tensor, Tensor]:
    """Where each row goes when every group starts on a multiple of `order`, and the groups' new ends."""
    ends = offsets.clamp(0, rows).cummax(0).values
    shifts = pad((-ends.diff(prepend=ends.new_zeros(1)) % order).cumsum(0), (1, 0))
    numbers = torch.arange(rows, device=ends.device)
    return numbers + shifts[torch.searchsorted(ends, numbers, right=True)], ends + shifts[1:]


class _Gemms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        recipe: Recipe,
        for_x: bool,
        for_weight: bool,
        backend: str | None,
    ) -> Tensor:
        activations, weights, _ = recipe.operands
        x_rows, x_cols = _halves(activations, x, for_weight, offsets=offsets, backend=backend)
        w_rows, w_cols = _halves(weights, weight, for_x, batched=offsets is not None, backend=backend)
        # Autograd must hold the tensors itself, to free and offload them.
        kept = [({}, None) if q is None else q.flatten() for q in (x_cols, w_cols)]
        ctx.save_for_backward(offsets, *[tensor for tensors, _ in kept for tensor in tensors.values()])
        ctx.outlines = [(list(tensors), outline) for tensors, outline in kept]
        ctx.recipe, ctx.backend, ctx.dtypes = recipe, backend, (x.dtype, weight.dtype)
        return matmul(x_rows, w_rows, bias, x.dtype, backend, offsets=offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        offsets, operand, backend = saved.pop(0), ctx.recipe.operands[2], ctx.backend
        x_cols, w_cols = [
            None if outline is None else outline.unflatten({name: saved.pop(0) for name in names})
            for names, outline in ctx.outlines
        ]
        staged = _staged(operand, gradient, offsets=offsets, backend=backend)
        rows, cols = _halves(operand, staged, x_cols is not None, offsets=offsets, backend=backend)
        of_x = of_weight = of_bias = None
        if cols is not None and x_cols is not None:
            of_weight = matmul(cols, x_cols, None, ctx.dtypes[1], backend, offsets=offsets)
        if w_cols is not None:
            of_x = matmul(rows, w_cols, None, ctx.dtypes[0], backend, offsets=offsets)
        if ctx.needs_input_grad[2]:
            of_bias = sum_rows(as_matrix(gradient), offsets)
        return of_x, of_weight, of_bias, None, None, None, None, None


def _check(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise QdslError(f"recipe must be a Recipe, as qdsl.nn.recipe returns, and not {recipe!r}")


def _staged(operand: Operand, x: Tensor, **options: Any) -> Tensor:
    return x if operand.stages is None else operand.stages.fake_quantize(x, **options)


def _halves(operand: Operand, x: Tensor, both: bool, **options: Any) -> tuple[Quantized, Quantized | None]:
    format = operand.format
    return format.quantize_dual(x, **options) if both else (format.quantize(x, **options), None)
