"""How a thread block finds its matrix, in a batch or among groups of rows.

For groups, a first kernel fills a table in scratch memory. Each group has a line: its first row, its first
byte in each tensor, and its first thread block in each later kernel. One more line holds the totals.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder, KernelBody, Unit
from qdsl.codegen.index import lesser, symbol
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
    yield from _opening(unit)
    if stacking is Stacking.OFFSETS:
        columns = table_columns(unit, bodies)
        yield from _find_group(unit.target.wave, columns, columns - len(bodies) + number)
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


def _opening(unit: Unit) -> Iterator[ir.Statement]:
    """The first statements of every kernel, before which none touches memory or returns."""
    if unit.target.dependent_launch:
        yield ir.Evaluate(call("take_turn_in_stream"))
    yield _THREAD


def _find_group(lanes: int, columns: int, own: int) -> Iterator[ir.Statement]:
    """The statements that search the table's column `own` for the thread block's group."""
    found = call(f"find_group<{lanes}, {columns}>", f"groups + {own}", "matrices + 1", "workgroup_x()")
    yield ir.let("u64", "matrix", found)
    yield ir.If(["matrix == matrices"], ir.Return())
    yield ir.let("u64*", "group", f"groups + matrix * {columns}")
    yield ir.let("u64", "rows", f"group[{columns}] - group[0]")
    yield ir.let("u32", "workgroup", f"workgroup_x() - group[{own}]")


def locator(unit: Unit, bodies: Sequence[KernelBody]) -> KernelBody:
    """The kernel that fills the table, and clears each output's bytes after the last group."""
    builder, tensors = Builder(unit), unit.buffers.tensors
    threads, elements = heuristics.GENERAL_THREADS, symbol("all_rows") * symbol("cols")
    blocks = lesser(elements // heuristics.ELEMENTS_OF_A_CLEARING_BLOCK + 1, heuristics.CLEARING_BLOCKS)
    sizes = (tensor.nbytes(*unit.variant.room) for tensor in tensors.values())
    line = [symbol("rows"), *sizes, *(body.blocks for body in bodies)]

    builder.emit(*_opening(unit), _BLOCK, ir.DefineArray("u64", "next", (len(line),)))
    with builder.inside(ir.Lambda("count", [("u64*", "group"), ("u64", "rows")])):
        builder.emit(*(ir.Assign(subscript("group", column), size, "+") for column, size in enumerate(line)))
    locate = f"locate_groups<{unit.target.wave}, {threads}, {len(line)}>"
    builder.emit(ir.Evaluate(call(locate, "groups", "next", "offsets", "matrices", "all_rows", "count")))

    written = {buffer for body in bodies for buffer, writes in body.pointers.items() if writes}
    for column, (buffer, tensor) in enumerate(tensors.items(), 1):
        if buffer in written and buffer.key != SCRATCH:
            size = unit.buffers.size(f"{tensor.name}_bytes", partial(Call.nbytes, tensor=tensor))
            builder.sizes.append(size)
            tail = builder.pointer(buffer, written=True), subscript("next", column), size
            own = f"workgroup * {threads} + thread"
            builder.emit(ir.Evaluate(call("clear_bytes", *tail, own, blocks * threads)))
    return builder.finish("groups", "groups: where each begins", threads, blocks)
