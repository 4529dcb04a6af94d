"""qdsl eval: what formats do to a language model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from qdsl import lang
from qdsl.api.formats import Format, load
from qdsl.cli.options import SPEC_ARGUMENT, Activations, Model, Skip
from qdsl.cli.progress import show_progress
from qdsl.errors import QdslError
from qdsl.runtime.outputs import check_output


def command(
    model: Model,
    specs: Annotated[list[str] | None, SPEC_ARGUMENT] = None,
    text: Annotated[Path | None, typer.Option(help="A UTF-8 file to score. Default: a short sample.")] = None,
    activations: Activations = None,
    skip: Skip = None,
    context: Annotated[int, typer.Option(min=2, help="Tokens in a window.")] = 512,
    tokens: Annotated[int, typer.Option(min=2, help="The most tokens of the text to use.")] = 8192,
    layers: Annotated[bool, typer.Option("--layers", help="Also print each layer's SNR.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write all the figures to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot quality against bits in this file.")] = None,
) -> None:
    """Measure what formats do to a language model: bits, noise, perplexity and KL divergence.

    The model may be quantized already. Without a SPEC it is measured as it is.
    """
    formats = dict(pair for spec in specs or () for pair in _labelled(spec))
    inputs = load(activations) if activations else None
    _check_outputs([path for path in (json, plot) if path], text)

    from qdsl.evaluation import evaluate, reports, texts

    if plot:
        reports.check_plot(plot)
    sample = texts.read_text(text)
    with show_progress() as progress:
        report = evaluate(
            model,
            formats,
            sample,
            activations=inputs,
            skip=skip or (),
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
        reports.save_plot(report, plot)


def _labelled(spec: str) -> Iterator[tuple[str, Format]]:
    """The spec's formats, labelled as they were typed, since two files may have formats of one name."""
    definitions = lang.load_all(spec)
    for definition in definitions:
        yield spec if len(definitions) == 1 else f"{spec}:{definition.name}", Format(definition)


def _check_outputs(paths: list[Path], text: Path | None) -> None:
    """Refuses, before the work, a path that could not be written after it."""
    for path in paths:
        if [other.resolve() for other in (*paths, text) if other].count(path.resolve()) > 1:
            raise QdslError(f"{path} is given for two of --text, --json and --plot")
        check_output(path)
