"""qdsl explain: what a format stores, and how its kernels work."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Annotated

import typer

from qdsl import lang
from qdsl.cli.options import Dtype, Indexed, complete_spec, complete_target, find_dtype, parse_shape
from qdsl.cli.plots import save_plot
from qdsl.codegen.targets import Target, find_target
from qdsl.dispatch.shapes import Geometry, array_view, tensor_view
from qdsl.model.calls import ROW_INDEX
from qdsl.model.layouts import Axis, Layout
from qdsl.model.numbers import Float, Integer, Number, Table
from qdsl.model.recipe import Recipe
from qdsl.model.storage import Plane

USUAL_ROWS = 4096


def command(
    spec: Annotated[
        str, typer.Argument(metavar="SPEC", help="A format, or a file of them.", autocompletion=complete_spec)
    ],
    shape: Annotated[
        str | None,
        typer.Option(metavar="R,C", help="The shape of x. Default: 4096,4096, or the format's own width."),
    ] = None,
    dtype: Dtype = "bf16",
    target: Annotated[
        str, typer.Option(help="The GPU to plan for.", autocompletion=complete_target)
    ] = "sm_90",
    indexed: Indexed = False,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the format in this file, such as format.png.")
    ] = None,
) -> None:
    """Show a format's bits, range, tensors, layouts and kernel plan."""
    from qdsl.runtime.aot.kernel_sets import usual_width

    size, type, gpu = None if shape is None else parse_shape(shape), find_dtype(dtype), find_target(target)
    recipes = [definition.recipe(type) for definition in lang.load_all(spec)]
    formats = [(recipe, size or (USUAL_ROWS, usual_width(recipe))) for recipe in recipes]
    text = "\n\n".join("\n".join(_explain(*each, type, gpu, indexed)) for each in formats)
    if plot:
        save_plot(formats, plot)
    print(text)


def _explain(
    recipe: Recipe, shape: tuple[int, int], dtype: Float, target: Target, indexed: bool
) -> Iterator[str]:
    from qdsl.runtime.aot.kernel_sets import dense_call, indexed_jobs, plain_jobs
    from qdsl.runtime.compile.tunings import tuned_program

    views = {tensor.name: tensor_view(tensor, Geometry(shape)) for tensor in recipe.tensors}
    views |= {array.name: array_view(array) for array in recipe.arrays}
    nbytes, elements = sum(view.nbytes for view in views.values()), prod(recipe.frame.shape(*shape))
    bits = f", {8 * nbytes / elements:.4g} bits an element" if elements else ""
    yield f"{recipe.name} on {dtype} {list(shape)}: {nbytes:,} bytes{bits}"
    yield "\nFields"
    for field in recipe.fields:
        codes = field.codes
        rounding = "" if isinstance(codes.type, Table) else f", round {codes.mode}"
        given = ", given" if field.must_be_given else ""
        yield f"  {field.name}: {codes.type} per {codes.grid.block}, {_range(codes.type)}{rounding}{given}"
    for node in recipe.inputs:
        default = f", {recipe.defaults[node.name]:g} if left out" if node.name in recipe.defaults else ""
        yield f"  input {node.name} per {node.grid.block}{default}"
    yield from (
        f"  input {table.name}[{', '.join(str(n or '_') for n in table.shape)}]" for table in recipe.tables
    )
    yield "\nTensors"
    planes = {tensor.name: tensor.planes for tensor in recipe.tensors}
    for name, view in views.items():
        yield f"  {name}: {view}, {view.nbytes:,} bytes"
        yield from (f"    {_plane(plane)}" for plane in planes.get(name, ()))
    yield f"\nKernels for {target.name}"
    for job in (*plain_jobs(recipe, dtype), *(indexed_jobs(recipe, dtype, shape[1]) if indexed else ())):
        job.check_shape(*shape)
        program = tuned_program(job, dense_call(job, *shape), target)
        verb = job.name.partition("_")[0] + " with rows=" * bool(job.index and job.index.name == ROW_INDEX)
        path = f"general path, because {program.general_because}" if program.general_because else "tiled path"
        yield f"  {verb}: {path}"
        yield from (f"    {line}" for line in program.summary)
    if all(shape):
        yield from _explain_matmul(recipe, shape, dtype, target)


def _explain_matmul(recipe: Recipe, shape: tuple[int, int], dtype: Float, target: Target) -> Iterator[str]:
    from qdsl.runtime.aot.gemm_sets import ALL_BATCHES, gemm_sets

    sets = list(gemm_sets(recipe, dtype, *shape, target, ALL_BATCHES))
    because = sets[0].program.general_because
    yield f"  matmul by these weights: {f'scalar kernel, because {because}' if because else 'tensor cores'}"
    yield from (f"    {line}" for kernels in sets for line in kernels.program.summary)


def _range(type: Number) -> str:
    match type:
        case Table(values=values):
            return f"{len(values)} values from {min(values):g} to {max(values):g}"
        case Integer():
            return f"{type.lowest} to {type.largest}"
    return f"magnitudes {type.smallest:g} to {type.largest:g}"


def _plane(plane: Plane) -> str:
    return f"{plane.label} in {plane.layout}{_pattern(plane.layout)}"


def _pattern(layout: Layout) -> str:
    def group(axes: tuple[Axis, ...], sized: bool) -> str:
        words = [
            f"{a.name}:{a.size}" if sized and a.size else "-" * (a.backwards > sized) + a.name for a in axes
        ]
        return words[0] if len(words) == 1 else f"({' '.join(words)})"

    left = " ".join(group(split, sized=True) for split in layout.splits)
    right = " ".join(group(dimension, sized=False) for dimension in layout.dimensions)
    if other := layout.alternative:
        condition = f"{layout.open_axes[other.axis].name} {other.sign} {other.tiles}"
        right += f", or if {condition} {other.layout}{_pattern(other.layout)}"
    return "" if layout.rows_start_on_bytes else f" = {left} -> {right}"
