"""Passing a running model's activations and KV cache through formats."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import lcm
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qdsl.api.formats import Format
from qdsl.checkpoints import suitability
from qdsl.checkpoints.extras import require
from qdsl.checkpoints.layers import Layer
from qdsl.errors import QdslError
from qdsl.model import graph
from qdsl.model.grids import WHOLE, Range
from qdsl.model.numbers import BF16
from qdsl.nn.plain_models import PlainModel
from qdsl.transforms import rotations


def round_inputs(model: Any, layers: Sequence[Layer], format: Format) -> None:
    """From now on the layers' inputs pass through the format. Experts need qdsl's layer for that."""
    view = PlainModel(model)
    view.commit(view.new_layers({layer: () for layer in layers if layer.is_stack}, format, None))
    for layer in layers:
        if not layer.is_stack:
            view.real_module(layer).register_forward_pre_hook(partial(_round_input, format))


def sees_later_tokens(format: Format) -> bool:
    """Whether a row's values depend on other rows, as they do under a scale for the whole tensor."""
    nodes = graph.walk(field.codes for field in format.definition.recipe(BF16).fields)
    return any(
        node.grid.block.rows > node.args[0].grid.block.rows
        if isinstance(node, graph.Reduce)
        else isinstance(node, graph.Pick) and node.block.rows > 1
        for node in nodes
    )


@torch.enable_grad()
def unrotated(values: Tensor, format: Format) -> Tensor:
    """The values as a plain operand meets them. The transpose of the format's rotation is its gradient."""
    x = torch.ones_like(values, dtype=torch.float32, requires_grad=True)
    return torch.autograd.grad(format.fake_quantize(x, seed=0), x, values.float())[0].to(values.dtype)


def rounding_cache(model: Any, format: Format) -> Any:
    """An empty KV cache for the model, whose keys and values pass through the format as they enter."""

    class RoundingCache(require("transformers", "evaluating a model").DynamicCache):  # type: ignore[misc]
        updates = 0

        def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **named: Any) -> Any:
            self.updates += 1
            return super().update(*_round_states(format, key_states, value_states), *args, **named)

    return RoundingCache(config=model.config)


def _round_input(format: Format, _: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return format.fake_quantize(args[0]), *args[1:]


def _round_states(format: Format, keys: Tensor, values: Tensor) -> Sequence[Tensor]:
    """The states are [batch, heads, tokens, size]. They make rows in the first way that the format takes."""

    def by_token(states: Tensor) -> Tensor:
        return _round_rows(format, states.flatten(2)).view(states.shape)

    def apart(round: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        return [round(each.transpose(1, 2)).transpose(1, 2) for each in (keys, values)]

    def joined() -> Sequence[Tensor]:
        both = _round_rows(format, torch.cat([keys, values], -1).transpose(1, 2)).transpose(1, 2)
        return both.tensor_split([keys.shape[-1]], -1)

    ways: list[Callable[[], Sequence[Tensor]]]
    ways = [partial(apart, by_token), partial(apart, partial(_round_rows, format)), joined]
    first, *others = ways[::-1] if _has_column_ranges(format) else ways
    try:
        return first()
    except QdslError as error:
        for way in others:
            with suppress(QdslError):
                return way()
        sizes = f"{keys.shape[1]} heads with keys of {keys.shape[3]} and values of {values.shape[3]}"
        raise QdslError(f"{format.name} cannot hold a KV cache of {sizes}: {error}") from None


def _round_rows(format: Format, x: Tensor) -> Tensor:
    """Rows of zeros fill the last page. A rotation is undone, as that of the queries would undo it."""
    recipe, rows = format.definition.recipe(BF16), x.flatten(0, -2)
    page = lcm(*(each.record.rows for each in recipe.tensors if each.record and each.record.rows < WHOLE))
    decoded = format.fake_quantize(pad(rows, (0, 0, 0, -len(rows) % page)))
    if not suitability.keeps_values(format):
        if not rotations.are_exact(recipe, recipe):
            raise QdslError("a stage changes the values, and attention does not undo that")
        decoded = unrotated(decoded, format)
    return decoded[: len(rows)].view(x.shape)


def _has_column_ranges(format: Format) -> bool:
    fields = format.definition.recipe(BF16).fields
    return any(isinstance(step, Range) for field in fields for step in field.codes.grid.frame.steps)
