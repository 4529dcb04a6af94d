"""What a conversion knows of calibration: its settings, and the layers that it has finished."""

from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.checkpoints.files import is_intact, load_file, save_file
from qdsl.checkpoints.layers import Layer, some
from qdsl.errors import QdslError

NEAREST, GPTQ = METHODS = "nearest", "gptq"
CALIBRATED_NOTE = "Calibrated by GPTQ"

# The tokens that a model samples for itself, the most that are taken from a text, and those in a window.
SAMPLED_TOKENS, TEXT_TOKENS, SAMPLED_CONTEXT, TEXT_CONTEXT = 16384, 262144, 256, 2048


@dataclass(frozen=True, eq=False)
class Gptq:
    """The settings of GPTQ. `text` may be token ids, [windows, tokens]; without one, the model samples."""

    text: str | Tensor | None = None
    tokens: int | None = None
    context: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | Tensor | None):
            raise QdslError(
                f"a calibration text must be a str or a tensor, and not a {type(self.text).__name__}"
            )
        if isinstance(self.text, Tensor) and (self.text.dim() < 2 or not self.text.numel()):
            raise QdslError(
                f"a calibration text's ids must be [windows, tokens], and are {list(self.text.shape)}"
            )
        if not all(
            each is None or (isinstance(each, int) and each >= 2) for each in (self.tokens, self.context)
        ):
            raise QdslError("calibration needs a whole number of tokens, and windows of 2 or more")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 1 << 63:
            raise QdslError(f"a seed must be a whole number from 0 to 2**63 - 1, and not {self.seed!r}")

    @property
    def sizes(self) -> tuple[int, int]:
        """The tokens in all, and in a window."""
        usual = (SAMPLED_TOKENS, SAMPLED_CONTEXT) if self.text is None else (TEXT_TOKENS, TEXT_CONTEXT)
        return self.tokens or usual[0], self.context or usual[1]

    def describe(self) -> dict[str, Any]:
        """All that decides the result, for a manifest."""
        content = str(self.text.tolist()) if isinstance(self.text, Tensor) else self.text
        origin = {"seed": self.seed} if content is None else {"text": sha256(content.encode()).hexdigest()}
        return {"method": GPTQ, "tokens": self.sizes[0], "context": self.sizes[1], **origin}


# The argument `calibrate`.
Method = Gptq | str | None


def as_calibration(method: Method) -> Gptq | None:
    """The settings, or None for rounding to nearest."""
    if isinstance(method, Gptq):
        return method
    if method not in (None, *METHODS):
        raise QdslError(f"unknown calibration {method!r}; the methods are {' and '.join(METHODS)}")
    return Gptq() if method == GPTQ else None


def calibration_package() -> Any:
    """`qdsl.calibration`, which runs models and so builds on the packages that ask for it."""
    return import_module("qdsl.calibration")


def unreached_note(names: Sequence[str]) -> list[str]:
    """What is said of the layers that calibration's text never reached."""
    return [f"The text never reached {some(names)}, which are rounded to nearest"] if names else []


class CannotStart(QdslError):
    """The model or the text does not serve, and nothing is staged that another run could resume."""


class StagedLayers(MutableMapping[Layer, list[Quantized]]):
    """The parts of calibrated layers, in a file for each, so that a conversion resumes where it stopped."""

    def __init__(self, folder: Path, layers: Sequence[Layer]) -> None:
        self._paths = {layer: folder / f"{number}.safetensors" for number, layer in enumerate(layers)}
        # The experts of a few stacks are asked for in turn.
        self._load = lru_cache(maxsize=4)(load_file)

    def discard_damaged(self) -> None:
        for layer in [layer for layer in self if not is_intact(self._paths[layer])]:
            del self[layer]

    def __contains__(self, layer: Any) -> bool:
        return layer in self._paths and self._paths[layer].exists()

    def __getitem__(self, layer: Layer) -> list[Any]:
        return list(self._load(self._paths[layer]).values())

    def __setitem__(self, layer: Layer, parts: list[Quantized]) -> None:
        save_file({str(number): part for number, part in enumerate(parts)}, self._paths[layer])

    def __delitem__(self, layer: Layer) -> None:
        self._paths[layer].unlink()

    def __iter__(self) -> Iterator[Layer]:
        return filter(self.__contains__, self._paths)

    def __len__(self) -> int:
        return sum(1 for _ in self)
