"""Formats side by side on one model and one text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from qdsl.api.formats import Format
from qdsl.checkpoints.conversion import Progress
from qdsl.checkpoints.layers import quantize_weight
from qdsl.evaluation import scores
from qdsl.evaluation.models import Subject
from qdsl.evaluation.texts import CONTEXT, TOKENS, cut_windows, read_text

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    format: str
    bits_per_weight: float  # all that is stored: scales, zero points and padding too
    snr_db: float
    perplexity: float
    kl_divergence: float  # from the original's predictions, in nats a token
    layer_snr_db: dict[str, float]


@dataclass(frozen=True)
class Report:
    model: str
    activations: str | None
    tokens: int  # that were predicted
    context: int
    parameters: int
    quantized_parameters: int
    original_bits_per_weight: float
    original_perplexity: float
    results: list[Result]


def evaluate(
    model: str | Path,
    formats: Mapping[str, Format],
    text: str | None = None,
    *,
    activations: Format | None = None,
    skip: Sequence[str] = (),
    context: int = CONTEXT,
    tokens: int = TOKENS,
    progress: Progress = lambda *_: None,
) -> Report:
    """Score `model` with its layers' weights in each of `formats`, whose keys label the results."""
    subject = Subject(model, skip)
    for format in formats.values():
        subject.check(format, "weights")
    if activations:
        subject.check(activations, "inputs")
    text = read_text() if text is None else text
    windows = cut_windows(subject.model, subject.tokenizer, text, context, tokens)
    trial = _Trial(subject, windows, progress)
    with subject.quantizing_inputs(activations) if activations else nullcontext():
        results = [trial.run(label, format) for label, format in formats.items()]
    return Report(
        model=str(model),
        activations=activations.name if activations else None,
        tokens=sum(len(window) - 1 for window in windows),
        context=len(windows[0]),
        parameters=subject.model.num_parameters(),
        quantized_parameters=trial.elements,
        original_bits_per_weight=trial.bits_per_weight(sum(w.nbytes for w in subject.weights.values())),
        original_perplexity=scores.perplexity_of(list(map(scores.surprise, trial.original, windows))),
        results=results,
    )


class _Trial:
    def __init__(self, subject: Subject, windows: list[Tensor], progress: Progress) -> None:
        self.subject, self.windows, self.progress = subject, windows, progress
        self.elements = sum(weight.numel() for weight in subject.weights.values())
        self.original = [scores.predict(subject.model, w).cpu() for w in self._shown("original", windows)]

    def bits_per_weight(self, nbytes: int) -> float:
        return 8 * nbytes / self.elements

    def run(self, label: str, format: Format) -> Result:
        nbytes, energies = self._round_weights(label, format)
        surprises, divergences = [], []
        for window, original in zip(self._shown(f"{label}: text", self.windows), self.original, strict=True):
            logits = scores.predict(self.subject.model, window)
            surprises.append(scores.surprise(logits, window))
            divergences.append(scores.divergence(original, logits))
        return Result(
            format=label,
            bits_per_weight=self.bits_per_weight(nbytes),
            snr_db=scores.snr_db(energies.values()),
            perplexity=scores.perplexity_of(surprises),
            kl_divergence=scores.mean(divergences).item(),
            layer_snr_db={layer: scores.snr_db([pair]) for layer, pair in energies.items()},
        )

    def _round_weights(self, label: str, format: Format) -> tuple[int, dict[str, Tensor]]:
        """Gives the model the format's values. Returns their size in bytes, and each layer's energies."""
        nbytes, energies = 0, {}
        for layer, weight in self._shown(f"{label}: weights", list(self.subject.weights.items())):
            original = self.subject.originals[layer].to(weight.device)
            q = quantize_weight(format, original)
            weight.copy_(q.dequantize())
            nbytes += sum(len(q.tobytes(part)) for part in q)
            energies[layer] = scores.energies(original, weight)
        return nbytes, energies

    def _shown(self, what: str, steps: Sequence[T]) -> Iterator[T]:
        for done, step in enumerate(steps, 1):
            yield step
            self.progress(what, done, len(steps))
