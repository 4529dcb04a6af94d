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
    """The first `tokens` tokens, in windows that do not overlap and that the model has positions for."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"][:tokens], dtype=torch.int64)
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or context
    windows = [window for window in ids.split(max(min(context, longest), 1)) if len(window) > 1]
    if not windows:
        raise QdslError(f"scoring needs a window of 2 or more tokens, and the text has {len(ids)}")
    return windows
