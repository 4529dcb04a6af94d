"""The original model's predictions, kept without a logit for each token and word."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qdsl.evaluation import scores


def record(model: Any, window: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    """The window's logits, and a function that gives them again, whatever happens to the model's blocks.

    It keeps only what the output head was given, unless that turns out not to decide the logits.
    """
    head, seen = model.get_output_embeddings(), list[Tensor]()
    with ExitStack() as stack:
        if head is not None:
            stack.enter_context(head.register_forward_pre_hook(lambda _, args: seen.extend(args[:1])))
        logits = scores.predict(model, window)
    if len(seen) == 1 and torch.equal((again := partial(_replay, model, seen[0].cpu(), window))(), logits):
        return logits, again
    return logits, logits.cpu().detach


def _replay(model: Any, hidden: Tensor, window: Tensor) -> Tensor:
    """Runs the model on one token with `hidden` put into its head, so that its own code caps or scales."""

    def substitute(_: object, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return hidden.to(args[0].device), *args[1:]

    with model.get_output_embeddings().register_forward_pre_hook(substitute):
        return scores.predict(model, window[:1])
