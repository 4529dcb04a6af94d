"""qdsl bench: device time, share of a copy's bandwidth and host cost."""

import json
from dataclasses import asdict
from itertools import chain
from typing import Annotated

import typer

from qdsl import lang
from qdsl.cli.options import Dtype, Specs, find_dtype, parse_shape
from qdsl.errors import QdslError

DEFAULT_SHAPES = [f"{rows},8192" for rows in (1, 128, 2048, 16384)]


def command(
    specs: Specs,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="R,C", help=f"Default: {' '.join(DEFAULT_SHAPES)}.")
    ] = None,
    dtype: Dtype = "bf16",
    given: Annotated[list[str] | None, typer.Option(metavar="FIELD", help="Pass this field in.")] = None,
    dual: Annotated[bool, typer.Option("--dual", help="Time quantize_dual too.")] = False,
    matmul: Annotated[bool, typer.Option(help="Time the matmul of x by weights in the format too.")] = True,
    rows: Annotated[int, typer.Option(min=1, help="The rows of those weights.")] = 4096,
    tune: Annotated[
        bool, typer.Option("--tune", help="Try other tiles, and keep the best in the cache.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON and not a table.")] = False,
) -> None:
    """Time formats on the GPU. --shape and --given may be repeated."""
    shapes, type = [parse_shape(text) for text in shape or DEFAULT_SHAPES], find_dtype(dtype)
    definitions = [definition for spec in specs for definition in lang.load_all(spec)]
    if not all(map(all, shapes)):
        raise QdslError("an empty shape has nothing to time")

    from qdsl.api.formats import Format
    from qdsl.dispatch.tasks import FLOATS_BY_NAME
    from qdsl.timing.sweep import card, sweep, within_memory
    from qdsl.timing.workloads import TimedCall

    verbs = [verb for verb in TimedCall if {TimedCall.DUAL: dual, TimedCall.MATMUL: matmul}.get(verb, True)]
    formats, name, results = list(map(Format, definitions)), card(), []
    width = max(len("format"), *(len(fmt.name) for fmt in formats))
    # The rows of the table double as progress, so beside JSON they go to the other stream.
    typer.echo(f"{name}, {type}", err=as_json)
    typer.echo(f"{'format':{width}}  call          rows    cols  device us  of copy  host us", err=as_json)
    sweeps = (
        sweep(formats, verbs, size, FLOATS_BY_NAME[type.name], given or (), tune, rows) for size in shapes
    )
    with within_memory():
        for m in chain.from_iterable(sweeps):
            figures = f"{m.rows:7} {m.cols:7} {m.device_us:10.1f} {m.of_copy:8.0%} {m.host_us:8.1f}"
            typer.echo(f"{m.format:{width}}  {m.call:10} {figures}", err=as_json)
            results.append(asdict(m))
    if as_json:
        print(json.dumps({"card": name, "dtype": type.name, "results": results}, indent=2))
