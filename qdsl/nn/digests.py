"""A layer's `format_digest`, which keeps the state of one format from loading into a layer of another.

Many formats have tensors of the same names and sizes, which would load and decode to nonsense.
"""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from qdsl import lang
from qdsl.api.formats import Format, restore
from qdsl.api.quantized import Quantized
from qdsl.errors import QdslError
from qdsl.model.numbers import BF16, F16, F32
from qdsl.transforms.meanings import meaning

KEY = "format_digest"

_TYPES = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}


def digest(weight: Quantized) -> Tensor:
    """A hash of the weight's shape, dtype and format, less the format's encoder."""
    return torch.tensor(
        _digest(_meaning(weight.format, weight), weight), dtype=torch.uint8, device=weight.device
    )


def admit(
    state: dict[str, Tensor], prefix: str, weight: Quantized, buffers: Mapping[str, str], key: str = KEY
) -> None:
    """Refuses a state that was not saved from weights like these, and brings one of release 0.1.0 up to date.

    `buffers` names the buffer that holds each of the weight's tensors, and `key` that of the digest.
    """
    saved = state.get(prefix + key)
    if saved is None or saved.is_meta:
        return
    own = _meaning(weight.format, weight)
    if saved.tolist() == (current := _digest(own, weight)):
        return
    texts = weight.format.definition.export(), _released_text(weight.format)
    text = next(
        (text for text in texts if saved.tolist() == _digest(" ".join(text.splitlines()), weight)), None
    )
    if text is None:
        raise QdslError(
            f"the state of '{prefix.removesuffix('.') or 'the layer'}' was saved from weights of another "
            f"format, shape or dtype than its {weight}"
        )
    keys = {name: prefix + buffer for name, buffer in buffers.items()}
    if _meaning(released := restore(text), weight) != own and state.keys() >= set(keys.values()):
        tensors: dict[str, Any] = {name: state[key] for name, key in keys.items()}
        moved = released.wrap(weight.shape, dtype=weight.dtype, **tensors).repack(weight.format)
        state.update({key: moved.raw(name) for name, key in keys.items()})
    state[prefix + key] = saved.new_tensor(current)


def _meaning(format: Format, weight: Quantized) -> str:
    return meaning(format.definition.recipe(_TYPES[weight.dtype]), weight.shape[-1])


def _digest(format: str, weight: Quantized) -> list[int]:
    """The bytes of a digest. `format` is the format's meaning, or in release 0.1.0 its whole text."""
    return list(sha256(" ".join(map(str, (format, weight.dtype, *weight.shape))).encode()).digest()[:16])


@lru_cache(maxsize=64)
def _released_text(format: Format) -> str:
    return lang.released_text(format.definition)
