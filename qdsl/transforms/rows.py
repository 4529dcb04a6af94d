"""Jobs whose rows an index chooses: quantizing or decoding some rows, and writing rows into a cache.

Such a job has a row for each entry of its index, and computes it as any job does. Only its reads and writes
of the indexed buffers go to other rows.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod
from typing import NoReturn

from qdsl.errors import QdslError
from qdsl.model import graph, jobs
from qdsl.model.graph import Codes, Count, Extent, HasRow, Input, Node, Op, Pick, Reduce
from qdsl.model.grids import COLS, ROW, ROWS, WHOLE, Block, ceil_div
from qdsl.model.jobs import Job, Output, RowIndex
from qdsl.model.numbers import F32, Number
from qdsl.model.recipe import Recipe
from qdsl.model.storage import Plane, extent
from qdsl.transforms.given_fields import require_followed


def gathering(job: Job, index: RowIndex) -> Job:
    """A quantization of the rows of `x` that the index names."""
    x = job.inputs.get("x")
    roots = graph.substitute(job.roots, {x: replace(x, indexed=True)}) if x else job.roots
    return replace(job, name=f"{job.name}_rows", index=index).with_roots(roots)


def decodes_rows_apart(recipe: Recipe) -> bool:
    """Whether a row can be decoded without those around it."""
    return not any(_mixes_rows(node) or _counts_rows(node) for node in jobs.dequantize(recipe, F32).nodes)


def taking(recipe: Recipe, type: Number, index: RowIndex) -> Job:
    """The job that decodes the rows that the index names. The recipe must decode rows apart."""
    (values,) = _row_by_row(jobs.dequantize(recipe, type).roots[0].args, ())
    exists = graph.apply(Op.UNEQUAL, HasRow(values.grid.per(ROW), ()), zero := graph.constant(values.grid, 0))
    job = jobs.dense(f"dequantize_{recipe.name}_rows", graph.apply(Op.WHERE, exists, values, zero), type)
    return replace(job, index=index)


def spanning_fields(recipe: Recipe) -> list[str]:
    """The fields that several rows of a cache share, and that a write therefore reads."""
    return [f.name for f in recipe.fields if f.codes.grid.block.rows > 1 and f.name not in recipe.of_stages]


def writing(recipe: Recipe, given: jobs.Given, index: RowIndex, of_stages: Collection[str] = ()) -> Job:
    """The job that quantizes each row of `x` into a cache, and stores these tensors of the stages too."""
    spanning, written = spanning_fields(recipe), recipe.by_row
    for name in (name for name in spanning if name in given):
        raise QdslError(f"'{name}' spans rows, so write reads it from the quantized tensor; set it there")
    if not written:
        _refuse(recipe, "every field spans rows")
    tensors = [t for t in recipe.tensors if t in written or t.name in of_stages]
    needed = {plane.field for tensor in tensors for plane in tensor.planes} - {*spanning, *given}
    for field in (field for field in recipe.fields if field.must_be_given and field.name in needed):
        raise QdslError(f"{recipe.name} has no expression for '{field.name}', so it must be given")

    known = {**given, **dict.fromkeys(spanning, F32)}
    received, *own = jobs.with_given([recipe.received, *(f.codes for f in recipe.fields)], recipe, known)
    stored = {
        c: jobs.stored_codes(recipe, f) for f, c in zip(recipe.fields, own, strict=True) if f.name in spanning
    }
    staged = (c for f, c in zip(recipe.fields, own, strict=True) if f.name in recipe.of_stages)
    in_stages, own = set(graph.walk([received, *staged])), graph.substitute(own, {**stored})
    _require_row_by_row(
        recipe, dict(zip((f.name for f in recipe.fields), own, strict=True)), in_stages, known
    )
    codes = dict(zip((f.name for f in recipe.fields), _row_by_row(own, in_stages), strict=True))
    outputs = (
        Output(
            replace(tensor, indexed=tensor in written), tuple(codes[plane.field] for plane in tensor.planes)
        )
        for tensor in tensors
    )
    return Job(f"write_{recipe.name}", tuple(outputs), index=index)


def require_separate_bytes(job: Job, rows: int, cols: int) -> None:
    """Refuses a cache of this shape if a byte holds codes of two rows, which would race."""
    for output in (output for output in job.outputs if output.tensor.indexed):
        tensor = output.tensor.fitted(rows, cols)
        for number, plane in enumerate(tensor.planes):
            within = next((record.record for record, _ in reversed(list(tensor.path(number)))), None)
            if output.writes(plane) and _shares_bytes(plane, within, cols):
                raise QdslError(
                    f"cannot write rows of '{plane.field}': in '{plane.layout}' two rows share a byte"
                )


def _shares_bytes(plane: Plane, within: Block | None, cols: int) -> bool:
    layout, across = plane.layout, extent(plane.grid, within, 1, cols)[COLS]
    if layout.rows_start_on_bytes or (within and within.rows == layout.tile[ROWS] == 1):
        return False
    of_rows, run = {axis.name for axis in layout.splits[ROWS]}, []
    for axis in reversed(layout.order):
        if axis.name not in of_rows:
            run.append(axis.size or ceil_div(across, layout.tile[COLS]))
        elif axis.size != 1 and not (axis.size is None and within and within.rows == layout.tile[ROWS]):
            break
    return prod(run) * plane.bits % 8 != 0


def _require_row_by_row(
    recipe: Recipe, codes: dict[str, Node], in_stages: set[Node], known: jobs.Given
) -> None:
    """Refuses a format whose rows, written at different times, would not decode as they were quantized."""
    spanning = spanning_fields(recipe)
    roots = [node for name, node in codes.items() if name not in spanning and name not in recipe.of_stages]
    nodes = [node for node in graph.walk(roots) if node not in in_stages]
    used = {node.name for node in nodes if isinstance(node, Codes)}
    decoded = {node.name for node in jobs.dequantize(recipe, F32).nodes if isinstance(node, Codes)}
    computed = any(recipe.x is node for node in graph.walk(roots))
    for name in (name for name in spanning if computed and name in decoded - used):
        _refuse(recipe, f"its codes ignore '{name}', which spans rows and stays as it is stored")
    try:
        require_followed(recipe, known)
    except QdslError as error:
        _refuse(recipe, str(error))
    if not decodes_rows_apart(recipe):
        _refuse(recipe, "a row is decoded with the help of others")
    if any(map(_counts_rows, nodes)):
        _refuse(recipe, "its codes depend on the number of rows")
    if any(_has_row_blocks(n) and (_mixes_rows(n) or isinstance(n, Input)) for n in nodes):
        _refuse(recipe, "its codes depend on the neighbouring rows, other than through a stored field")


def _refuse(recipe: Recipe, reason: str) -> NoReturn:
    raise QdslError(f"cannot write rows of {recipe.name}: {reason}")


def _row_by_row(roots: Sequence[Node], kept: Collection[Node]) -> list[Node]:
    """The roots with the stored tensors indexed. What several rows share, each now reads for itself."""

    def change(old: Node, new: Node) -> Node:
        if isinstance(new, Codes):
            new = replace(new, tensors=tuple(replace(tensor, indexed=True) for tensor in new.tensors))
        if old in kept:
            return old
        if isinstance(new, Pick):
            new = replace(new, block=_one_row(new.block))
        if isinstance(new, Count):
            new = replace(new, cell=_one_row(new.cell))
        return replace(new, grid=new.grid.per(_one_row(new.grid.block))) if _has_row_blocks(new) else new

    return graph.rebuild(roots, change)


def _one_row(block: Block) -> Block:
    return block if block.rows == WHOLE else Block(1, block.cols)


def _has_row_blocks(node: Node) -> bool:
    blocks = node.grid.block, *(arg.grid.block for arg in node.args), getattr(node, "block", ROW)
    return any(1 < block.rows < WHOLE for block in blocks)


def _mixes_rows(node: Node) -> bool:
    match node:
        case Reduce(grid=grid, args=(source,)):
            return source.grid.block.rows < grid.block.rows
        case Pick(block=block, args=(source, _)):
            return source.grid.block.rows < block.rows
    return isinstance(node, Count) and node.cell.rows < node.grid.block.rows


def _counts_rows(node: Node) -> bool:
    return isinstance(node, Extent) and node.axis == ROWS
