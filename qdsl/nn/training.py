"""A linear layer whose three products, one forward and two backward, take quantized operands.

Blocks must run along the axis that a product sums over, and each tensor is summed over both of its axes in
turn. So each is quantized both ways in one pass, and only the column halves are kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.dispatch.tasks import require_tensor
from qdsl.errors import QdslError
from qdsl.gemm import matmul
from qdsl.gemm.ops import as_matrix, sum_rows
from qdsl.nn.linear import autocast
from qdsl.nn.recipes import Recipe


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
    wanted = torch.is_grad_enabled()
    needs = wanted and x.requires_grad, wanted and weight.requires_grad
    result: Tensor = _Product.apply(x, weight, bias, offsets, recipe, *needs, backend)  # type: ignore[no-untyped-call]
    return result


class TrainingLinear(torch.nn.Linear):
    """torch's layer, with the same parameters and state, and its products in a recipe's formats."""

    def __init__(self, *sizes: Any, recipe: Recipe, backend: str | None = None, **options: Any) -> None:
        super().__init__(*sizes, **options)
        _check(recipe)
        self.recipe, self.backend = recipe, backend

    def forward(self, input: Tensor) -> Tensor:
        return training_matmul(input, self.weight, self.recipe, self.bias, backend=self.backend)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"


class _Product(torch.autograd.Function):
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
        options = {"backend": backend, "seed": _seed(recipe, x)}
        x_rows, x_cols = _halves(recipe.activations, x, for_weight, offsets=offsets, **options)
        options["seed"] = _seed(recipe, x)
        w_rows, w_cols = _halves(recipe.weights, weight, for_x, batched=offsets is not None, **options)
        kept = [q for q in (x_cols, w_cols) if q is not None]
        ctx.save_for_backward(offsets, *[tensor for q in kept for tensor in q._tensors.values()])
        ctx.x, ctx.weight = _outline(x_cols), _outline(w_cols)
        ctx.recipe, ctx.backend, ctx.dtypes = recipe, backend, (x.dtype, weight.dtype)
        return matmul(x_rows, w_rows, bias, x.dtype, backend, offsets=offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        offsets, *kept = ctx.saved_tensors
        saved = list(kept)  # torch 2.11 traces a starred name as a tuple
        recipe, backend, grouped = ctx.recipe, ctx.backend, offsets is not None
        options = {"backend": backend, "seed": _seed(recipe, gradient), "offsets": offsets}
        rows, cols = _halves(recipe.gradients, gradient, ctx.x is not None, **options)
        of_x = of_weight = of_bias = None
        if cols is not None:
            x_cols = _filled(recipe.activations, ctx.x, saved, offsets=offsets, grouped_columns=grouped)
            of_weight = matmul(cols, x_cols, None, ctx.dtypes[1], backend, offsets=offsets)
        if ctx.weight is not None:
            w_cols = _filled(recipe.weights, ctx.weight, saved, batched=grouped)
            of_x = matmul(rows, w_cols, None, ctx.dtypes[0], backend, offsets=offsets)
        if ctx.needs_input_grad[2]:
            of_bias = sum_rows(as_matrix(gradient), offsets)
        return of_x, of_weight, of_bias, None, None, None, None, None


def _check(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise QdslError(f"recipe must be a Recipe, as qdsl.nn.recipe returns, and not {recipe!r}")


def _seed(recipe: Recipe, like: Tensor) -> Tensor | None:
    """Drawn on the device from torch's generator, so that a replayed graph rounds afresh."""
    return torch.randint(1 << 62, (1,), device=like.device) if recipe.stochastic else None


def _halves(format: Format, x: Tensor, both: bool, **options: Any) -> tuple[Quantized, Quantized | None]:
    return format.quantize_dual(x, **options) if both else (format.quantize(x, **options), None)


def _outline(q: Quantized | None) -> tuple[Any, ...] | None:
    """Autograd must hold the tensors itself, to free and offload them. This is the rest."""
    return None if q is None else (q.shape, q.dtype, list(q._tensors))


def _filled(format: Format, outline: tuple[Any, ...], saved: list[Tensor], **stacking: Any) -> Quantized:
    """Takes its tensors from the front of `saved`."""
    shape, dtype, names = outline
    return Quantized(format, shape, dtype, {name: saved.pop(0) for name in names}, **stacking)
