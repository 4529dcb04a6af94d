"""Which of a model's weights are quantized, and how. Converting and evaluating share this."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.errors import QdslError

NAMES_SHOWN = 3

_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
# Tables, and the routers of experts, whose small errors change which expert runs.
_KEPT = re.compile(r"embed|relative_attention_bias|lm_head|router|[._]gate$")
# Their layers are transformers' Conv1D, whose weight is [inputs, outputs].
_TRANSPOSING_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


def matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The two-dimensional float weights of a state dict, by their layers' names."""
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.dim() == 2 and tensor.is_floating_point()
    }


def choose_layers(tensors: Mapping[str, Tensor], skip: Sequence[str] = ()) -> list[str]:
    """The layers to quantize: the projections in numbered blocks, less those that match a glob in `skip`."""
    names = list(matrices(tensors))
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise QdslError(f"no layer matches '{pattern}'; the layers are {_some(names)}")
    projections = (name for name in names if _IN_A_BLOCK.search(name) and not _KEPT.search(name))
    chosen = [name for name in projections if not any(fnmatchcase(name, pattern) for pattern in skip)]
    if not chosen:
        raise QdslError(
            "there is no layer to quantize: none is a bf16, f16 or f32 matrix in a numbered block"
        )
    return chosen


def is_transposed(config: Mapping[str, Any]) -> bool:
    """Whether a model stores its weights as the transposes of what `torch.nn.Linear` would."""
    return config.get("model_type") in _TRANSPOSING_MODELS


def quantize_weight(format: Format, weight: Tensor) -> Quantized:
    """`weight` is [outputs, inputs]. The seed is fixed, so that every run and rank gives the same codes."""
    q = format.quantize(weight.detach(), seed=0)
    if q.shape != weight.shape:
        raise QdslError("a stage of the format changes the shape")
    return q


def check_layers(weights: Mapping[str, Tensor], attempt: Callable[[Tensor], object], heading: str) -> None:
    """Runs `attempt` on the meta device, and refuses with the names of the layers on which it fails."""
    alike = defaultdict(list)
    for name, weight in weights.items():
        alike[weight.shape, weight.dtype].append(name)
    refused: dict[str, list[str]] = defaultdict(list)
    for names in alike.values():
        try:
            attempt(weights[names[0]].to("meta"))
        except QdslError as error:
            refused[str(error)] += names
    if refused:
        lines = (f"  {_some(names)}:\n    {reason}" for reason, names in refused.items())
        raise QdslError("\n".join([f"{heading}:", *lines]))


def _some(names: Sequence[str]) -> str:
    rest = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
