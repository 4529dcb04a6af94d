"""qdsl convert: a model's weights into a quantized checkpoint."""

from pathlib import Path
from typing import Annotated

import typer

from qdsl.api.formats import load
from qdsl.cli import options
from qdsl.cli.options import Activations, LayerFormats, Model, Skip, complete_spec, parse_layer_formats
from qdsl.cli.progress import show_progress


def command(
    model: Model,
    format: Annotated[
        str, typer.Option(metavar="SPEC", help="The format of the weights.", autocompletion=complete_spec)
    ],
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="The folder to write, or for a GGUF file the file.")
    ],
    kind: Annotated[
        str | None,
        typer.Option(
            "--as",
            metavar="KIND",
            help="compressed-tensors or qdsl. Default: the first, if it is read right.",
        ),
    ] = None,
    activations: Activations = None,
    skip: Skip = None,
    layer: LayerFormats = None,
    calibrate: Annotated[str, options.CALIBRATE_OPTION] = "nearest",
    calibration_text: options.CalibrationText = None,
    calibration_tokens: options.CalibrationTokens = None,
    calibration_context: options.CalibrationContext = None,
    calibration_seed: options.CalibrationSeed = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint at PATH.")] = False,
) -> None:
    """Quantize a model's weights, and write a checkpoint.

    MODEL may be quantized already, or be a GGUF file.
    Run the same command again to resume. Under torchrun, the ranks share the shards.
    """
    weights, inputs = load(format), load(activations) if activations else None
    layers = parse_layer_formats(layer)
    (calibration,) = options.parse_calibrations(
        [calibrate], calibration_text, calibration_tokens, calibration_context, calibration_seed
    )

    from qdsl.checkpoints import convert
    from qdsl.checkpoints.ranks import join_ranks

    with join_ranks() as rank, show_progress(live=rank.count == 1) as progress:
        plan = convert(
            model,
            weights,
            out,
            kind=kind,
            activations=inputs,
            skip=skip or (),
            layers=layers,
            calibrate=calibration,
            overwrite=overwrite,
            rank=rank,
            progress=progress,
        )
    if rank.index == 0:
        print(f"Wrote {out}: {plan}")
