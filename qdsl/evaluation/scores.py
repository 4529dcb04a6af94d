"""A model's predictions on windows of tokens, and what they are worth."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from qdsl.evaluation.texts import CONTEXT, TOKENS, cut_windows, read_text


def perplexity(
    model: Any, tokenizer: Any, text: str | None = None, *, context: int = CONTEXT, tokens: int = TOKENS
) -> float:
    """A causal language model's perplexity, as `qdsl eval` measures it. The default text is the sample."""
    windows = cut_windows(model, tokenizer, read_text() if text is None else text, context, tokens)
    return perplexity_of([surprise(predict(model, window), window) for window in windows])


@torch.no_grad()
def predict(model: Any, window: Tensor) -> Tensor:
    """The logits for each token of a window but the first."""
    logits: Tensor = model(window[None].to(model.device), use_cache=False).logits
    return logits[0, :-1]


def surprise(logits: Tensor, window: Tensor) -> Tensor:
    """The negative log-likelihood of each predicted token, in nats."""
    return torch.nn.functional.cross_entropy(logits.float(), window[1:].to(logits.device), reduction="none")


def divergence(original: Tensor, logits: Tensor) -> Tensor:
    """KL(original || other) at each token, in nats."""
    log_p, log_q = (each.to(logits.device).float().log_softmax(-1) for each in (original, logits))
    # Some models rule tokens out with a logit of -inf.
    return torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(-1)


def mean(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)).double().mean()


def perplexity_of(surprises: Sequence[Tensor]) -> float:
    return mean(surprises).exp().item()


def energies(weight: Tensor, decoded: Tensor) -> Tensor:
    """The sums of the squares of a weight and of its error."""
    both = weight.float(), weight.float() - decoded.float()
    return torch.stack([each.square().sum(dtype=torch.float64) for each in both])


def snr_db(parts: Iterable[Tensor]) -> float:
    """The signal-to-noise ratio of the weights with these energies, taken together."""
    signal, noise = torch.stack(list(parts)).sum(0)
    return (10 * torch.log10(signal / noise)).item() if noise else float("inf")
