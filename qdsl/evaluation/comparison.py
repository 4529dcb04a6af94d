"""Formats and checkpoints side by side, on one model and one text."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from torch.nn import Module

from qdsl.api.formats import Format, parse
from qdsl.calibration import check_calibration
from qdsl.checkpoints import suitability
from qdsl.checkpoints.calibrated import Gptq, Method, as_calibration
from qdsl.checkpoints.conversion import Progress
from qdsl.checkpoints.layers import by_format
from qdsl.errors import QdslError
from qdsl.evaluation.checkpoints import Checkpoint, is_checkpoint
from qdsl.evaluation.models import Formats, LanguageModel
from qdsl.evaluation.results import Report
from qdsl.evaluation.rounding import sees_later_tokens
from qdsl.evaluation.texts import CONTEXT, TOKENS, read_text
from qdsl.evaluation.trials import Trial
from qdsl.nn.language_models import cut_windows
from qdsl.nn.linear import Spec, as_format

# The label of the row in which only the activations or the KV cache are quantized.
UNQUANTIZED = "unquantized"


def evaluate(
    model: str | Path | Module,
    formats: Mapping[str, Spec] | Iterable[Spec] | Spec = (),
    text: str | None = None,
    *,
    activations: Spec | None = None,
    kv: Spec | None = None,
    skip: Sequence[str] = (),
    layers: Mapping[str, Spec] | None = None,
    calibrate: Method | Sequence[Method] = None,
    tokenizer: Any = None,
    context: int = CONTEXT,
    tokens: int = TOKENS,
    progress: Progress = lambda *_: None,
) -> Report:
    """Score `model` with its layers' weights in each of `formats`, by each method of `calibrate`.

    A format may be a spec, its text or a checkpoint, and the keys of a dict label the results. A loaded
    model is left as it is.
    """
    rows = {
        label: spec if is_checkpoint(spec) else _format(spec) for label, spec in _labelled(formats).items()
    }
    inputs, cache = (None if spec is None else _format(spec) for spec in (activations, kv))
    globs = {glob: _format(spec) for glob, spec in (layers or {}).items()}
    is_one = isinstance(calibrate, str) or not isinstance(calibrate, Sequence)
    methods = [
        as_calibration(each) for each in cast(list[Method], [calibrate] if is_one else calibrate or [None])
    ]
    if (globs or any(methods)) and not any(isinstance(row, Format) for row in rows.values()):
        raise QdslError("--layer and --calibrate need a format to apply to")
    subject = LanguageModel(model, tokenizer, skip)
    plans = {
        label: _plan(subject, row, globs, inputs, methods)
        if isinstance(row, Format)
        else Checkpoint(row, subject)
        for label, row in rows.items()
    }
    if inputs and not any(isinstance(row, Format) for row in rows.values()):
        suitability.check_activations(subject.layers, None, inputs)
    windows = cut_windows(
        subject.plain, subject.tokenizer, read_text() if text is None else text, context, tokens
    )
    trial = Trial(subject, windows, inputs, cache, methods, progress)
    for label, plan in plans.items():
        if isinstance(plan, Checkpoint):
            trial.add_checkpoint(label, plan)
        else:
            for method in methods:
                trial.add_formats(label, plan, method)
    if not plans and (inputs or cache):
        trial.add_formats(UNQUANTIZED, {}, None)
    elements = sum(layer.shape.numel() for layer in subject.layers)
    return Report(
        model=subject.name,
        activations=inputs.name if inputs else None,
        tokens=sum(len(window) - 1 for window in windows),
        context=len(windows[0]),
        parameters=subject.parameters,
        quantized_parameters=elements,
        original_bits_per_weight=8 * sum(map(subject.layer_bytes, subject.layers)) / elements,
        original_perplexity=trial.original_perplexity,
        results=trial.results(),
        original_model_bits_per_weight=8 * subject.nbytes / subject.parameters,
        kv=cache.name if cache else None,
        layers={glob: format.name for glob, format in globs.items()},
        calibration=next((method.describe() for method in methods if method), None),
        sees_later_tokens=[each.name for each in dict.fromkeys(trial.rounders) if sees_later_tokens(each)],
    )


def _labelled(formats: Any) -> dict[str, Spec]:
    if isinstance(formats, Mapping):
        return dict(formats)
    labelled: dict[str, Spec] = {}
    for spec in formats if isinstance(formats, Iterable) and not isinstance(formats, str) else [formats]:
        name = label = (
            str(spec) if isinstance(spec, str | Path) and not _is_text(spec) else _format(spec).name
        )
        while labelled.get(label, spec) != spec:  # two formats may have one name
            label = f"{name} ({len(labelled) + 1})"
        labelled[label] = spec
    return labelled


def _is_text(spec: object) -> bool:
    return isinstance(spec, str) and "format " in spec and ("{" in spec or "=" in spec)


def _format(spec: Spec) -> Format:
    return parse(str(spec)) if _is_text(spec) else as_format(spec)


def _plan(
    subject: LanguageModel,
    format: Format,
    globs: Mapping[str, Format],
    inputs: Format | None,
    methods: Sequence[Gptq | None],
) -> Formats:
    """Each layer's format. Refuses one that does not fit its layers, or cannot be calibrated."""
    groups = by_format(subject.layers, format, globs, subject.aliases)
    formats = {layer: own for own, alike in groups.items() for layer in alike}
    if any(methods):
        check_calibration(formats)
    for own, alike in groups.items():
        suitability.check_formats(alike, own, inputs, calibrated=all(methods))
    return formats
