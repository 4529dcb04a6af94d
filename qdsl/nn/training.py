"""A linear layer whose three GEMMs, one forward and two backward, take quantized operands.

Blocks must run along the axis that a GEMM sums over, and each tensor is summed over both of its axes in
turn. So each is quantized both ways in one pass, and only the column halves are kept for the backward pass.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from qdsl.api.formats import Format
from qdsl.api.gradients import is_sharded
from qdsl.api.quantized import Outline, Quantized, autocast
from qdsl.dispatch.tasks import require_tensor
from qdsl.dispatch.torch_private import is_fsdp_managed
from qdsl.errors import QdslError
from qdsl.gemm import matmul
from qdsl.gemm.ops import as_matrix, sum_rows
from qdsl.nn.recipes import GRADIENT, INPUT, WEIGHT, Operand, Recipe

# A tensor and its transpose. Each is quantized, plain or, where no GEMM needs it, None.
Halves = tuple[Any, Any]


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
    return _linear(x, weight, bias, offsets, _Settings(recipe, backend))


class TrainingLinear(torch.nn.Linear):
    """torch's layer, with the same parameters and state, and its GEMMs in a recipe's formats."""

    def __init__(self, *sizes: Any, recipe: Recipe, backend: str | None = None, **options: Any) -> None:
        super().__init__(*sizes, **options)
        _check(recipe)
        self.recipe, self.backend = recipe, backend

    def forward(self, input: Tensor) -> Tensor:
        settings = _Settings(self.recipe, self.backend, keeps_weight=is_fsdp_managed(self))
        return _linear(input, self.weight, self.bias, None, settings)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"


class TrainingConv1D(torch.nn.Module):
    """The same for GPT-2's linear layer, whose weight is [inputs, outputs]."""

    def __init__(self, weight: Tensor, bias: Tensor, recipe: Recipe, backend: str | None = None) -> None:
        super().__init__()
        self.weight, self.bias, self.recipe, self.backend = weight, bias, recipe, backend

    def forward(self, x: Tensor) -> Tensor:
        settings = _Settings(self.recipe, self.backend, keeps_weight=is_fsdp_managed(self))
        return _linear(x, self.weight.T, self.bias, None, settings)

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, recipe={self.recipe}"


class _Settings(NamedTuple):
    recipe: Recipe
    backend: str | None
    # FSDP frees a weight between the passes, and a quantized copy would keep it all on every rank.
    keeps_weight: bool = False
    sharding: Any = None  # a parallel.Sharding, if the operands are this rank's shards

    def quantize(self, role: int, x: Tensor, rowwise: bool, colwise: bool, offsets: Tensor | None) -> Halves:
        """One of the tensors as its GEMMs take it: itself, and its transpose, where each is wanted."""
        operand = self.recipe.operands[role]
        first, second = operand.rowwise if rowwise else None, operand.colwise if colwise else None
        given: dict[str, Any] = {"batched": offsets is not None} if role == WEIGHT else {"offsets": offsets}
        whole, given["backend"] = x, self.backend
        if self.sharding is not None and (first is not None or second is not None):
            whole, given["seed"] = self.sharding.distributed(role, x, [first, second])
        if second is None:
            cols: Any = None if not colwise else x.mT if role == WEIGHT else as_matrix(x).T
        elif operand.grouped is not None and offsets is not None and role != WEIGHT:
            rotation, rest = cast(tuple[Format, Format], operand.grouped)
            # Each group starts on a whole run, so all can be rotated as one.
            rotated = rotation.fake_quantize(as_matrix(x).T, backend=self.backend).T
            cols = self.recipe.no_rows.quantize_dual(rotated, colwise=rest, **given)[1]
        elif first is None:
            cols = self.recipe.no_rows.quantize_dual(whole, colwise=second, **given)[1]
        else:
            return first.quantize_dual(whole, colwise=second, **given)
        return (x if rowwise else None) if first is None else first.quantize(whole, **given), cols


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, settings: _Settings
) -> Tensor:
    _check(recipe := settings.recipe)
    x, weight = autocast(require_tensor("x", x)), require_tensor("weight", weight)
    if weight.dim() != (2 if offsets is None else 3):
        raise QdslError(
            f"'weight' must be [N, K], or [experts, N, K] with offsets=, and is {list(weight.shape)}"
        )
    x = _staged(recipe.operands[INPUT], x, offsets=offsets, backend=settings.backend)
    weight = _staged(recipe.operands[WEIGHT], weight, batched=offsets is not None, backend=settings.backend)
    if x.shape[-1:] != weight.shape[-1:]:
        shapes = f"'x' is {list(x.shape)} and 'weight' is {list(weight.shape)}"
        raise QdslError(f"x @ weight.T needs equal last dimensions, but {shapes}")
    if not (is_sharded(x) or is_sharded(weight)):
        return _local(x, weight, bias, offsets, recipe.orders, settings)
    import qdsl.nn.parallel as parallel

    sharding, x, weight = parallel.localize(x, weight, offsets, recipe)
    local = _local(x, weight, None, None, sharding.orders, settings._replace(sharding=sharding))
    return sharding.result(local, bias)


def _local(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    orders: Sequence[int],
    settings: _Settings,
) -> Tensor:
    """`orders` has what the sizes that the three GEMMs sum over must be multiples of."""
    sizes = weight.shape[-1], weight.shape[-2], prod(list(x.shape[:-1]))
    places, shape = None, (*x.shape[:-1], weight.shape[-2])
    is_ragged = any(size % order for size, order in zip(sizes, orders, strict=True))
    if is_ragged or (offsets is not None and orders[2] > 1):
        x, weight, bias, offsets, places = _in_whole_runs(as_matrix(x), weight, bias, offsets, orders)
    wanted = torch.is_grad_enabled()
    needs = wanted and x.requires_grad, wanted and weight.requires_grad
    result: Tensor = _Gemms.apply(x, weight, bias, offsets, settings, *needs)  # type: ignore[no-untyped-call]
    return result if places is None else result[:, : shape[-1]][places.view(shape[:-1])]


def _in_whole_runs(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, orders: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor]:
    """The operands with each axis and group padded to whole runs, and where the rows of `x` went.

    A rotation cancels only in those.
    """
    rows, (outputs, depth), order = x.shape[0], weight.shape[-2:], orders[2]
    if offsets is None:
        places, x = torch.arange(rows, device=x.device), _padded(x, -rows % order, 0)
    else:
        places, offsets = _aligned(offsets, rows, order)
        x = x.new_zeros((rows // order + offsets.shape[0] + 1) * order, depth).index_copy(0, places, x)
    deeper, taller = -depth % orders[0], -outputs % orders[1]
    bias = None if bias is None else pad(bias, (0, taller))
    return _padded(x, 0, deeper), _padded(weight, taller, deeper), bias, offsets, places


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
        settings: _Settings,
        for_x: bool,
        for_weight: bool,
    ) -> Tensor:
        # An unquantized weight is kept as it is, and not as a copy in the dtype of `x`.
        later = for_x and (settings.keeps_weight or settings.recipe.operands[WEIGHT].colwise is None)
        x_rows, x_cols = settings.quantize(INPUT, x, True, for_weight, offsets)
        w_rows, w_cols = settings.quantize(WEIGHT, weight, True, for_x and not later, offsets)
        # Autograd must hold the tensors itself, to free and offload them.
        kept = [_flattened(each) for each in (x_cols, weight if later else w_cols)]
        ctx.save_for_backward(offsets, *[tensor for tensors, _ in kept for tensor in tensors.values()])
        ctx.outlines = [(list(tensors), outline) for tensors, outline in kept]
        ctx.settings, ctx.later, ctx.dtypes = settings, later, (x.dtype, weight.dtype)
        return matmul(x_rows, _as(w_rows, x.dtype), bias, x.dtype, settings.backend, offsets=offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        offsets, settings, backend = saved.pop(0), ctx.settings, ctx.settings.backend
        x_cols, w_cols = [
            _unflattened({name: saved.pop(0) for name in names}, outline) for names, outline in ctx.outlines
        ]
        if ctx.later:
            w_cols = settings.quantize(WEIGHT, w_cols, False, True, offsets)[1]
        staged = _staged(settings.recipe.operands[GRADIENT], gradient, offsets=offsets, backend=backend)
        rows, cols = settings.quantize(GRADIENT, staged, w_cols is not None, x_cols is not None, offsets)
        of_x = of_weight = of_bias = None
        if x_cols is not None:
            of_weight = matmul(cols, x_cols, None, ctx.dtypes[1], backend, offsets=offsets)
        if w_cols is not None:
            of_x = matmul(rows, _as(w_cols, ctx.dtypes[0]), None, ctx.dtypes[0], backend, offsets=offsets)
        if ctx.needs_input_grad[2]:
            of_bias = sum_rows(as_matrix(gradient), offsets)
        return of_x, of_weight, of_bias, None, None, None, None


def _check(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise QdslError(f"recipe must be a Recipe, as qdsl.nn.recipe returns, and not {recipe!r}")


def _staged(operand: Operand, x: Tensor, **options: Any) -> Tensor:
    return x if operand.stages is None else operand.stages.fake_quantize(x, **options)


def _as(weight: Any, dtype: torch.dtype) -> Any:
    return weight if isinstance(weight, Quantized) else weight.to(dtype)


def _flattened(half: Tensor | Quantized | None) -> tuple[dict[str, Tensor], Outline | None]:
    return half.flatten() if isinstance(half, Quantized) else ({} if half is None else {"plain": half}, None)


def _unflattened(tensors: dict[str, Tensor], outline: Outline | None) -> Any:
    return tensors.get("plain") if outline is None else outline.unflatten(tensors)
