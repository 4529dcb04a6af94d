"""Formats side by side on one model and one text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.checkpoints import weights
from qdsl.checkpoints.conversion import Progress
from qdsl.evaluation import scores
from qdsl.evaluation.models import LanguageModel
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
    rounded_twice: int = 0  # the layers of a quantized checkpoint whose values the format cannot hold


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
    subject = LanguageModel(model, skip)
    for format in formats.values():
        weights.check_formats(list(subject.weights), format, activations)
    text = read_text() if text is None else text
    windows = cut_windows(subject.model, subject.tokenizer, text, context, tokens)
    trial = _Trial(subject, windows, activations, progress)
    results = [trial.run(label, format) for label, format in formats.items()]
    return Report(
        model=str(model),
        activations=activations.name if activations else None,
        tokens=sum(len(window) - 1 for window in windows),
        context=len(windows[0]),
        parameters=subject.model.num_parameters(),
        quantized_parameters=trial.elements,
        original_bits_per_weight=trial.bits_per_weight(sum(map(subject.nbytes, subject.weights))),
        original_perplexity=scores.perplexity_of(list(map(scores.surprise, trial.original, windows))),
        results=results,
    )


class _Trial:
    """The original's predictions, with which those in each format are compared."""

    def __init__(
        self, subject: LanguageModel, windows: list[Tensor], inputs: Format | None, progress: Progress
    ) -> None:
        self.subject, self.windows, self.inputs, self.progress = subject, windows, inputs, progress
        self.elements = sum(weight.numel() for weight in subject.weights.values())
        shown = self._shown("original", windows, len(windows))
        self.original = [scores.predict(subject.model, window).cpu() for window in shown]
        if inputs:
            subject.round_inputs(inputs)

    def bits_per_weight(self, nbytes: int) -> float:
        return 8 * nbytes / self.elements

    def run(self, label: str, format: Format) -> Result:
        nbytes, energies, twice = self._round_weights(label, format)
        surprises, divergences = [], []
        windows = self._shown(f"{label}: text", self.windows, len(self.windows))
        device = self.subject.model.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(0)  # for activations that round stochastically
            for window, original in zip(windows, self.original, strict=True):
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
            rounded_twice=twice,
        )

    def _round_weights(self, label: str, format: Format) -> tuple[int, dict[str, Tensor], int]:
        """Gives the model the format's values. Returns their bytes, their energies and `rounded_twice`."""
        subject, nbytes, twice = self.subject, 0, 0
        energies = {layer.name: torch.empty(0) for layer in subject.weights}  # in the model's order
        for layer, parts, is_repacked in self._shown(
            f"{label}: weights", subject.round_weights(format), len(energies)
        ):
            nbytes += sum(part.nbytes for part in parts)
            twice += layer.key in subject.stored and not is_repacked
            decoded = subject.weights[layer]
            if self.inputs and not weights.keeps_values(format):
                decoded = _unrotated(decoded, self.inputs)
            energies[layer.name] = scores.energies(subject.original(layer), decoded)
        return nbytes, energies, twice

    def _shown(self, what: str, steps: Iterable[T], count: int) -> Iterator[T]:
        for done, step in enumerate(steps, 1):
            yield step
            self.progress(what, done, count)


@torch.enable_grad()
def _unrotated(weight: Tensor, inputs: Format) -> Tensor:
    """The weight as a plain input meets it. The transpose of the inputs' rotation is their gradient."""
    x = torch.ones_like(weight, dtype=torch.float32, requires_grad=True)
    return torch.autograd.grad(inputs.fake_quantize(x, seed=0), x, weight.float())[0]
