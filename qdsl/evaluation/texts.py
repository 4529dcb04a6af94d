"""The text that a model is scored on, cut into windows of tokens."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qdsl.errors import QdslError

CONTEXT, TOKENS = 512, 8192


def read_text(path: Path | None = None) -> str:
    """A UTF-8 file, or the included sample."""
    file = path or files("qdsl.evaluation") / "sample.txt"
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise QdslError(f"{path}: cannot be read as UTF-8 text; save it in that encoding") from error


def cut_windows(model: Any, tokenizer: Any, text: str, context: int, tokens: int) -> list[Tensor]:
    """The first `tokens` tokens, in windows that do not overlap and that the model has positions for.

    Each starts with BOS if the tokenizer has one: some models predict badly in a window without it.
    """
    bos = getattr(tokenizer, "bos_token_id", None)
    start = torch.tensor([] if bos is None else [bos], dtype=torch.int64)
    encoded = tokenizer(text, add_special_tokens=bos is None, verbose=False)["input_ids"]
    ids = torch.tensor(encoded[:tokens], dtype=torch.int64)
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or context
    length = min(context, longest) if longest > 0 else context
    windows = [torch.cat([start, run]) for run in ids.split(max(length - len(start), 1))]
    if not (windows := [window for window in windows if len(window) > 1]):
        raise QdslError(f"scoring needs a window of 2 or more tokens, and the text has {len(ids)}")
    return windows
