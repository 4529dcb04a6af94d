"""qdsl eval: what formats do to a language model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from qdsl import lang
from qdsl.api.formats import Format, load
from qdsl.cli import options
from qdsl.cli.options import Activations, Model, Skip
from qdsl.cli.progress import show_progress
from qdsl.errors import QdslError
from qdsl.runtime.outputs import check_output


def command(
    model: Model,
    specs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SPEC",
            help="Formats, files of them, or checkpoints.",
            autocompletion=options.complete_spec,
        ),
    ] = None,
    text: Annotated[Path | None, typer.Option(help="A UTF-8 file to score. Default: a short sample.")] = None,
    activations: Activations = None,
    kv: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help="A format for the KV cache.", autocompletion=options.complete_spec),
    ] = None,
    skip: Skip = None,
    layer: options.LayerFormats = None,
    calibrate: Annotated[list[str] | None, options.CALIBRATE_OPTION] = None,
    calibration_text: options.CalibrationText = None,
    calibration_tokens: options.CalibrationTokens = None,
    calibration_context: options.CalibrationContext = None,
    calibration_seed: options.CalibrationSeed = None,
    context: Annotated[int, typer.Option(min=2, help="Tokens in a window.")] = 512,
    tokens: Annotated[int, typer.Option(min=2, help="The most tokens of the text to use.")] = 8192,
    layers: Annotated[bool, typer.Option("--layers", help="Also print each layer's SNR.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write all the figures to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot quality against bits in this file.")] = None,
) -> None:
    """Measure what formats do to a language model: bits, noise, perplexity and KL divergence.

    The model may be quantized already. Without a SPEC it is measured as it is.
    Give --calibrate twice for a row by each method.
    """
    formats = dict(pair for spec in specs or () for pair in _labelled(spec))
    inputs, cache = (load(spec) if spec else None for spec in (activations, kv))
    globs = options.parse_layer_formats(layer)
    _check_outputs(
        [path for path in (json, plot) if path], [path for path in (text, calibration_text) if path]
    )
    methods = options.parse_calibrations(
        calibrate or ["nearest"], calibration_text, calibration_tokens, calibration_context, calibration_seed
    )

    from qdsl.evaluation import evaluate, plots, reports, texts

    if plot:
        plots.check_plot(plot)
    sample = texts.read_text(text)
    with show_progress() as progress:
        report = evaluate(
            model,
            formats,
            sample,
            activations=inputs,
            kv=cache,
            skip=skip or (),
            layers=globs,
            calibrate=methods,
            context=context,
            tokens=tokens,
            progress=progress,
        )
    if layers:
        print(reports.by_layer(report), end="\n\n")
    print(reports.summary(report))
    if json:
        reports.save_json(report, json)
    if plot:
        plots.save_plot(report, plot)


def _labelled(spec: str) -> Iterator[tuple[str, Format | str]]:
    """The spec's formats, labelled as they were typed, since two files may have formats of one name."""
    from qdsl.evaluation.checkpoints import is_checkpoint

    if is_checkpoint(spec):
        yield spec, spec
        return
    definitions = lang.load_all(spec)
    for definition in definitions:
        yield spec if len(definitions) == 1 else f"{spec}:{definition.name}", Format(definition)


def _check_outputs(paths: list[Path], texts: list[Path]) -> None:
    """Refuses, before the work, a path that could not be written after it."""
    for path in paths:
        if [other.resolve() for other in (*paths, *texts)].count(path.resolve()) > 1:
            raise QdslError(f"{path} is given for two of --text, --calibration-text, --json and --plot")
        check_output(path)
