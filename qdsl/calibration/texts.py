"""The text that a model is calibrated on: one that is given, or one that it writes itself."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from qdsl.calibration.streaming import Streaming
from qdsl.checkpoints import architectures
from qdsl.checkpoints.calibrated import Gptq
from qdsl.checkpoints.conversion import Progress
from qdsl.checkpoints.extras import require
from qdsl.errors import QdslError
from qdsl.model.grids import ceil_div
from qdsl.nn.language_models import cut_windows, load_tokenizer, longest_window

# The tokens that are sampled side by side, which bounds the size of the KV cache.
BATCH_TOKENS = 1 << 15


def calibration_windows(
    model: Any,
    settings: Gptq,
    tokenizer: Any = None,
    device: torch.device | None = None,
    progress: Progress = lambda *_: None,
) -> list[Tensor]:
    """The windows of tokens. Without a `tokenizer`, that in the model's own folder reads the text."""
    is_known, (tokens, context) = architectures.is_known(model), settings.sizes
    if isinstance(settings.text, Tensor):
        if is_known:
            _check_ids(model, settings.text)
        return list(settings.text)
    if not is_known or model.main_input_name != "input_ids":
        raise QdslError(f"a {type(model).__name__} reads no text; give its inputs, as in Gptq(text=tensor)")
    if settings.text is not None:
        return cut_windows(
            model, tokenizer or load_tokenizer(model.name_or_path), settings.text, context, tokens
        )
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise QdslError(
            f"a {type(model).__name__} cannot write its own text; give one with --calibration-text"
        )
    length = longest_window(model, min(context, tokens))
    return list(_sample(model, ceil_div(tokens, length), length, settings.seed, device, progress))


def _check_ids(model: Any, ids: Tensor) -> None:
    if model.main_input_name != "input_ids":
        return
    size = model.config.get_text_config().vocab_size
    if ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64) or ids.min() < 0 or ids.max() >= size:
        raise QdslError(f"a calibration text's ids must be a matrix of integers from 0 to {size - 1}")
    if (longest := longest_window(model, ids.shape[1])) < ids.shape[1]:
        raise QdslError(f"the model has {longest} positions, and the calibration windows have {ids.shape[1]}")


@torch.no_grad()
def _sample(
    model: Any, windows: int, length: int, seed: int, device: torch.device | None, progress: Progress
) -> Tensor:
    """Windows from the model's own distribution. Each starts with BOS, if any, and a random token."""
    transformers, config = require("transformers", "sampling a text"), model.config.get_text_config()
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(config.vocab_size, (windows, 2), generator=generator)
    if isinstance(bos := getattr(config, "bos_token_id", None), int) and 0 <= bos < config.vocab_size:
        starts[:, 0] = bos
    if length == 2:
        return starts
    batches, steps = starts.split(max(BATCH_TOKENS // length, 1)), count(1)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Leaves a greedy search one token to choose, which is drawn from our own generator."""
        progress("sampling", next(steps), len(batches) * (length - 2))
        cumulative = logits.softmax(-1).cumsum(-1)
        points = torch.rand(len(logits), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points).clamp(max=logits.shape[1] - 1)
        return torch.zeros_like(logits).scatter_(1, tokens, 1)

    # The model's own settings would end a window early, or favour some tokens.
    own, model.generation_config = model.generation_config, transformers.GenerationConfig()
    options = {"max_new_tokens": length - 2, "logits_processor": [draw]}
    try:
        with Streaming(model, device) as streaming:
            streaming.follow_calls()
            prompts = (batch.to(model.get_input_embeddings().weight.device) for batch in batches)
            texts = (model.generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in prompts)
            return torch.cat([text.cpu() for text in texts])
    finally:
        model.generation_config = own
