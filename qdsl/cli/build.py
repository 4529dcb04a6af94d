"""qdsl build: kernels ahead of time, with no GPU and no torch."""

from collections.abc import Iterator
from itertools import chain, product, starmap
from pathlib import Path
from typing import Annotated

import typer

from qdsl import lang
from qdsl.cli.options import Indexed, Specs, complete_dtype, complete_target, find_dtype
from qdsl.codegen.targets import TARGETS, Target, find_target
from qdsl.model.numbers import Float

DEFAULT_TARGET, DEFAULT_DTYPE = "sm_90", "bf16"


def command(
    specs: Specs,
    target: Annotated[
        list[str] | None,
        typer.Option(
            help=f"One of {', '.join(TARGETS)}. Default: this machine's GPU, or {DEFAULT_TARGET}.",
            autocompletion=complete_target,
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help=f"bf16, f16 or f32. Default: {DEFAULT_DTYPE}.", autocompletion=complete_dtype),
    ] = None,
    cols: Annotated[
        list[int] | None,
        typer.Option(min=1, max=2**40, help="The width of x. Default: 4096, or the format's own."),
    ] = None,
    indexed: Indexed = False,
    matmul: Annotated[bool, typer.Option(help="Build the matmul too.")] = True,
    rows: Annotated[
        list[int] | None,
        typer.Option(min=1, max=2**31, help="Build every matmul for weights of so many rows, prepacked too."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("generated"),
) -> None:
    """Render and compile the kernels to quantize, dequantize and multiply, and fill the cache.

    --target, --dtype, --cols and --rows may each be repeated.
    """
    from rich.console import Console
    from rich.progress import track

    from qdsl.runtime.aot.gemm_sets import ALL_BATCHES, TWO_BATCHES, gemm_sets
    from qdsl.runtime.aot.kernel_sets import KernelSet, kernel_sets, usual_width
    from qdsl.runtime.aot.project import Project
    from qdsl.runtime.compile.cache import cache_dir
    from qdsl.runtime.gpu.hardware import machine_target
    from qdsl.transforms.prepacking import prepacked

    def sets_of(format: lang.Definition, type: Float, width: int, gpu: Target) -> Iterator[KernelSet]:
        recipe = format.recipe(type)
        width = width or usual_width(recipe)
        yield from kernel_sets(recipe, type, width, gpu, indexed)
        if matmul and rows:
            for each, height in product((format, prepacked(format, gpu)), rows):
                yield from gemm_sets(each.recipe(type), type, height, width, gpu, ALL_BATCHES)
        elif matmul:
            yield from gemm_sets(recipe, type, None, width, gpu, TWO_BATCHES)

    targets = (
        [find_target(name) for name in target] if target else [machine_target() or TARGETS[DEFAULT_TARGET]]
    )
    dtypes = [find_dtype(name) for name in dtype or [DEFAULT_DTYPE]]
    definitions = [definition for spec in specs for definition in lang.load_all(spec)]
    cases = list(product(definitions, dtypes, cols or [0], targets))
    console = Console(stderr=True)
    shown = track(cases, "Rendering", console=console, transient=True, disable=not console.is_terminal)
    project = Project(chain.from_iterable(starmap(sets_of, shown)))
    project.build(out, lambda backup: typer.echo(f"Kept {backup}, which may hold your edits", err=True))
    print(f"{len(project.steps)} sets of kernels are in {out}, and in the cache at {cache_dir()}")
