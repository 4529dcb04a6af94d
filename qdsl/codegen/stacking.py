"""How a thread block finds its matrix, in a batch or among groups of rows.

For groups, a first kernel fills a table in scratch memory. Each group has a line: its first row, its first
byte in each tensor, and its first thread block in each later kernel. One more line holds the totals.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder, KernelBody, Unit
from qdsl.codegen.index import index, symbol
from qdsl.codegen.text import call, subscript
from qdsl.model.calls import SCRATCH, Call, Stacking

# The most thread blocks along y.
GRID_HEIGHT = 65535

_THREAD = ir.let("u32", "thread", call("thread_index"))
_BLOCK = ir.let("u32", "workgroup", call("workgroup_x"))


def table_columns(unit: Unit, bodies: Sequence[KernelBody]) -> int:
    return 1 + len(unit.buffers.tensors) + len(bodies)


def prologue(unit: Unit, bodies: Sequence[KernelBody], number: int) -> Iterator[ir.Statement]:
    """The statements that come before one of the bodies. They move its pointers to its matrix."""
    stacking = unit.variant.stacking
    yield _THREAD
    if stacking is Stacking.OFFSETS:
        columns = table_columns(unit, bodies)
        yield from _find_group(columns, columns - len(bodies) + number)
    else:
        yield _BLOCK
    if stacking in (Stacking.BATCH, Stacking.COUNTS):
        yield ir.let("u64", "matrix", f"workgroup_y() + {GRID_HEIGHT}ull * workgroup_z()")
        yield ir.If(["matrix >= matrices"], ir.Return())
    if stacking is Stacking.COUNTS:
        yield ir.let("u64", "rows", call("read_offset", "counts", "matrix", "all_rows"))
    for buffer in bodies[number].pointers:
        if buffer.advance != 0:
            yield ir.Assign(buffer.pointer, buffer.advance, "+")


def _find_group(columns: int, own: int) -> Iterator[ir.Statement]:
    """The statements that search the table's column `own` for the thread block's group."""
    yield ir.If([f"workgroup_x() >= groups[matrices * {columns} + {own}]"], ir.Return())
    found = call(f"find_group<{columns}>", f"groups + {own}", "matrices", "workgroup_x()")
    yield ir.let("u64", "matrix", found)
    yield ir.let("u64*", "group", f"groups + matrix * {columns}")
    yield ir.let("u64", "rows", f"group[{columns}] - group[0]")
    yield ir.let("u32", "workgroup", f"workgroup_x() - group[{own}]")


def locator(unit: Unit, bodies: Sequence[KernelBody]) -> KernelBody:
    """The kernel that fills the table, and clears each output's bytes after the last group."""
    builder, tensors = Builder(unit), unit.buffers.tensors
    threads, blocks = heuristics.GENERAL_THREADS, heuristics.CLEARING_BLOCKS
    sizes = (tensor.nbytes(*unit.variant.room) for tensor in tensors.values())
    line = [symbol("rows"), *sizes, *(body.blocks for body in bodies)]

    builder.emit(_THREAD, _BLOCK, ir.DefineArray("u64", "next", (len(line),), zeroed=True))
    with builder.inside(ir.For("u64", "matrix", 0, ())):
        note = ir.Each(len(line), ir.Assign(f"groups[matrix * {len(line)} + i]", "next[i]"))
        builder.emit(
            ir.If(["workgroup == 0", "thread == 0"], note),
            ir.If(["matrix == matrices"], ir.Break()),
            ir.let("u64", "end", call("read_offset", "offsets", "matrix", "all_rows")),
            ir.let("u64", "rows", "greater(end, next[0]) - next[0]"),
            *(ir.Assign(subscript("next", column), size, "+") for column, size in enumerate(line)),
        )

    builder.emit(ir.let("u32", "word", 0))
    written = {buffer for body in bodies for buffer, writes in body.pointers.items() if writes}
    for column, (buffer, tensor) in enumerate(tensors.items(), 1):
        if buffer in written and buffer.key != SCRATCH:
            size = unit.buffers.size(f"{tensor.name}_bytes", partial(Call.nbytes, tensor=tensor))
            builder.sizes.append(size)
            start = f"next[{column}] + workgroup * {threads} + thread"
            clear = ir.Store(ir.Space.GLOBAL, f"{builder.pointer(buffer, written=True)} + n", "&word", 1, 1)
            builder.emit(ir.For("u64", "n", start, [f"n < {size}"], threads * blocks, body=clear))
    return builder.finish("groups", "groups: where each begins", threads, index(blocks))
