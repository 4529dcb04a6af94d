"""A model's predictions on windows of tokens, and what they are worth."""

from collections.abc import Iterable, Sequence
from inspect import signature
from math import isqrt, nan
from typing import Any

import torch
from torch import Tensor

from qdsl.evaluation.texts import CONTEXT, TOKENS, read_text
from qdsl.nn.language_models import cut_windows

# Logits are widened to float32 so many at a time.
_PIECE = 1 << 22


def perplexity(
    model: Any, tokenizer: Any, text: str | None = None, *, context: int = CONTEXT, tokens: int = TOKENS
) -> float:
    """A causal language model's perplexity, as `qdsl eval` measures it. The default text is the sample."""
    windows = cut_windows(model, tokenizer, read_text() if text is None else text, context, tokens)
    return perplexity_of([surprise(predict(model, window), window) for window in windows])


@torch.no_grad()
def predict(model: Any, window: Tensor, cache: Any = None) -> Tensor:
    """The logits for each token of a window but the first."""
    name = (
        "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    )  # in older releases
    options = {"use_cache": False} if cache is None else {"use_cache": True, name: cache}
    logits: Tensor = model(window[None].to(model.device), **options).logits
    return logits[0, :-1]


def surprise(logits: Tensor, window: Tensor) -> Tensor:
    """The negative log-likelihood of each predicted token, in nats."""
    pieces = _pieces(logits, window[1:])
    return torch.cat(
        [torch.nn.functional.cross_entropy(z.float(), ids, reduction="none") for z, ids in pieces]
    )


def divergence(original: Tensor, logits: Tensor) -> Tensor:
    """KL(original || other) at each token, in nats."""
    logs = ([each.float().log_softmax(-1) for each in pair] for pair in _pieces(logits, original))
    # Some models rule tokens out with a logit of -inf.
    return torch.cat([torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(-1) for q, p in logs])


def joined(parts: Iterable[Tensor]) -> Tensor:
    """The scores of all the windows' tokens."""
    return torch.cat([part.cpu() for part in parts]).double()


def perplexity_of(surprises: Iterable[Tensor]) -> float:
    return joined(surprises).mean().exp().item()


def standard_error(scores: Tensor) -> float:
    """Of the mean of the tokens' scores. Neighbours are correlated, so it is that of √n runs of √n tokens."""
    if (count := isqrt(len(scores))) < 2:
        return nan
    sums = torch.stack([run.sum() for run in (scores - scores.mean()).tensor_split(count)])
    return (sums.square().sum() * count / (count - 1)).sqrt().item() / len(scores)


def energies(weight: Tensor, decoded: Tensor) -> Tensor:
    """The sums of the squares of a weight and of its error."""
    both = weight.float(), weight.float() - decoded.float()
    return torch.stack([each.square().sum(dtype=torch.float64) for each in both]).cpu()


def snr_db(parts: Iterable[Tensor]) -> float:
    """The signal-to-noise ratio of the weights with these energies, taken together."""
    signal, noise = sum(parts, torch.zeros(2, dtype=torch.float64))
    return (10 * torch.log10(signal / noise)).item() if noise else float("inf")


def _pieces(logits: Tensor, other: Tensor) -> Iterable[Sequence[Tensor]]:
    height = max(_PIECE // logits.shape[1], 1)
    return zip(logits.split(height), other.to(logits.device).split(height), strict=True)
