"""Scoring one version of a model after another against the original."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.calibration.texts import calibration_windows
from qdsl.checkpoints import layers, suitability
from qdsl.checkpoints.calibrated import GPTQ, NEAREST, Gptq
from qdsl.checkpoints.conversion import Progress
from qdsl.checkpoints.layers import Layer
from qdsl.errors import QdslError
from qdsl.evaluation import originals, scores
from qdsl.evaluation.checkpoints import Checkpoint
from qdsl.evaluation.models import Formats, LanguageModel, decoded
from qdsl.evaluation.results import Result
from qdsl.evaluation.rounding import round_inputs, rounding_cache, unrotated
from qdsl.nn.language_models import working_copy

T = TypeVar("T")


class Trial:
    """The original's predictions, and the results so far."""

    def __init__(
        self,
        subject: LanguageModel,
        windows: list[Tensor],
        inputs: Format | None,
        cache: Format | None,
        methods: Sequence[Gptq | None],
        progress: Progress,
    ) -> None:
        self.subject, self.windows, self.progress = subject, windows, progress
        self.inputs, self.cache = inputs, cache
        self.rounders = [each for each in (inputs, cache) if each]  # all that activations have passed through
        if cache:  # it may not fit
            self._predict(subject.model, windows[0][:2])
        self._texts = {
            method: calibration_windows(subject.plain, method, subject.tokenizer, progress=progress)
            for method in methods
            if method
        }
        self._originals, surprises = [], []
        for window in self._shown("original", windows, len(windows)):
            logits, again = originals.record(subject.model, window)
            self._originals.append(again)
            surprises.append(scores.surprise(logits, window))
        self._surprises = scores.joined(surprises)
        self.original_perplexity = scores.perplexity_of(surprises)
        self._rows: list[tuple[Result, Tensor]] = []  # with each token's divergence

    def results(self) -> list[Result]:
        return [
            replace(result, paired_kl_errors=[scores.standard_error(own - other) for _, other in self._rows])
            for result, own in self._rows
        ]

    def add_formats(self, label: str, formats: Formats, method: Gptq | None) -> None:
        """Scores the model with the values that `convert` would give its layers."""
        subject, repacked = self.subject, self.subject.repacked(formats)
        fresh, unreached = {key: each for key, each in formats.items() if key not in repacked}, list[Layer]()
        made: Iterable[tuple[Layer, list[Quantized]]] = subject.rounded(fresh)
        if method:
            found, unreached = subject.calibrated(fresh, self._texts[method], self._progress_of(label))
            made = found.items()
        sizes, energies = {layer: subject.layer_bytes(layer) for layer in subject.layers}, {}
        before = sum(sizes.values())
        for layer, parts in self._shown(f"{label}: weights", chain(repacked.items(), made), len(formats)):
            original, sizes[layer] = subject.original(layer), sum(part.nbytes for part in parts)
            subject.assign(
                layer, values := original if layer in repacked else decoded(parts, original.device)
            )
            if self.inputs and not suitability.keeps_values(formats[layer]):
                values = unrotated(values.float(), self.inputs)
            energies[layer] = scores.energies(original, values)
        model = working_copy(subject.model) if self.inputs else subject.model
        if self.inputs:
            round_inputs(model, subject.layers, self.inputs)
        self._score(
            label,
            model,
            energies,
            bits_per_weight=8 * sum(sizes.values()) / sum(layer.shape.numel() for layer in sizes),
            model_bits_per_weight=8 * (subject.nbytes - before + sum(sizes.values())) / subject.parameters,
            method=(GPTQ if method else NEAREST) if formats else "",
            rounded_twice=sum(layer.key in subject.stored for layer in fresh),
            unreached=[layer.name for layer in unreached],
        )

    def add_checkpoint(self, label: str, checkpoint: Checkpoint) -> None:
        subject, loaded = self.subject, checkpoint.load()
        own = {
            layer.key: layer for layer in layers.replaceable(loaded.model) if layer.key in loaded.quantized
        }
        energies = {
            layer: scores.energies(
                subject.original(layer), layer.oriented(loaded.model.get_parameter(layer.key))
            )
            for layer in subject.layers
            if layer.key in own and own[layer.key].shape == layer.shape
        }
        # A checkpoint's own format for activations goes before that of the other rows.
        for format, alike in (
            loaded.inputs or ({self.inputs: list(own.values())} if self.inputs else {})
        ).items():
            round_inputs(loaded.model, alike, format)
            self.rounders.append(format)
        self._score(
            label,
            loaded.model,
            energies,
            bits_per_weight=loaded.bits_per_weight,
            model_bits_per_weight=8 * loaded.nbytes / subject.parameters,
            method=checkpoint.method,
        )

    def _score(self, label: str, model: Any, energies: dict[Layer, Tensor], **figures: Any) -> None:
        surprises, divergences = [], []
        windows = self._shown(f"{label}: text", self.windows, len(self.windows))
        with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(0)  # for activations that round stochastically
            for window, original in zip(windows, self._originals, strict=True):
                logits = self._predict(model, window)
                surprises.append(scores.surprise(logits, window))
                divergences.append(scores.divergence(original(), logits))
        surprise, divergence = scores.joined(surprises), scores.joined(divergences)
        perplexity = scores.perplexity_of(surprises)
        result = Result(
            format=label,
            snr_db=scores.snr_db(energies.values()),
            layer_snr_db={
                layer.name: scores.snr_db([energies[layer]])
                for layer in self.subject.layers
                if layer in energies
            },
            perplexity=perplexity,
            perplexity_error=perplexity * scores.standard_error(surprise - self._surprises),
            kl_divergence=divergence.mean().item(),
            kl_error=scores.standard_error(divergence),
            **figures,
        )
        self._rows.append((result, divergence))

    def _predict(self, model: Any, window: Tensor) -> Tensor:
        if not self.cache:
            return scores.predict(model, window)
        logits = scores.predict(model, window, cache := rounding_cache(model, self.cache))
        if not cache.updates:
            raise QdslError(f"a {type(model).__name__} has no KV cache that a format could hold")
        return logits

    def _progress_of(self, label: str) -> Progress:
        return lambda what, done, total: self.progress(f"{label}: {what}", done, total)

    def _shown(self, what: str, steps: Iterable[T], count: int) -> Iterator[T]:
        for done, step in enumerate(steps, 1):
            yield step
            self.progress(what, done, count)
