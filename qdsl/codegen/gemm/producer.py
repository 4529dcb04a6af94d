"""The format's part of the GEMM's producers: from global memory to a stage."""

from dataclasses import replace
from functools import partial

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder, Maps
from qdsl.codegen.gemm import staging
from qdsl.codegen.gemm.configs import Tiling
from qdsl.codegen.gemm.decoding import tile_bits
from qdsl.codegen.index import lesser, symbol
from qdsl.codegen.layout import LinearLayout
from qdsl.codegen.text import CHOICE, SUM, Text, call, guarded
from qdsl.codegen.tiled.access import reads_of
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.codegen.values import Value
from qdsl.model.grids import COLS, ROWS, Block, Grid


def emit_runs(builder: Builder, tiling: Tiling, cursor: Cursor, before: list[ir.Statement]) -> Maps:
    """The body of `runs`, and the maps that it uses. What it needs defined goes to `before`."""
    maps, tile = {}, tile_bits(tiling.config.rows)
    for read, access in tiling.decoding.staged.items():
        if staging.is_one_run(access, tile):
            builder.emit(staging.run_of(builder, access, tiling.contents[read], cursor))
        elif staging.is_box(access, tile, tiling.target):
            name, pointer = (builder.fresh(f"{read.label}_{word}") for word in ("map", "map_ptr"))
            copy, sizes = staging.box_of(access, tiling.contents[read], cursor, pointer)
            before.append(ir.let("Gemm::TensorMap*", pointer, f"&{name}"))
            builder.emit(copy)
            maps[name] = access.at.buffer.key, sizes
    return maps


def emit_copies(builder: Builder, tiling: Tiling, cursor: Cursor) -> bool:
    """The body of `scatter`. Returns whether any codes land later."""
    tile = tile_bits(tiling.config.rows)
    late = [
        staging.copy_by_lanes(builder, access, tiling.contents[read], cursor, read.label)
        for read, access in tiling.decoding.staged.items()
        if not (staging.is_one_run(access, tile) or staging.is_box(access, tile, tiling.target))
    ]
    return any(late)


def emit_scales(builder: Builder, tiling: Tiling, cursor: Cursor, weights: Grid) -> None:
    """The body of `hand_over`, which computes the coarse values."""
    check = tiling.decoding.check
    builder.emit(*[ir.variable("u32", "marks", 0)] * bool(check))
    with builder.inside(ir.For("u32", "turn", 0, [f"turn < {tiling.slabs.size}"], unroll=1)):
        _emit_slab(builder, tiling, _in_slab(builder, tiling, cursor, weights), weights)
    builder.emit(ir.Return(call(f"{check}::is_unusual", call("Gemm::kept", "marks")) if check else "false"))


def _in_slab(builder: Builder, tiling: Tiling, cursor: Cursor, weights: Grid) -> Cursor:
    """A lane's cursor. Past the last rows it repeats them if it can, so that no load needs a test."""
    fragment, rows = tiling.producer, weights.shape(*builder.live)[ROWS]
    corner = cursor.corner[ROWS] + tiling.slabs.coordinate(ROWS, staging.TURN), cursor.corner[COLS]
    cursor = replace(cursor, corner=corner).moved(builder, fragment, "row", "col")
    own = fragment.registers.only(lambda bit: bit.axis == ROWS).size
    if cursor.bounds[ROWS] == rows or rows.multiple % own:
        return cursor
    name = builder.fresh("row_inside")
    builder.emit(ir.let("u64", name, lesser(cursor.origin[ROWS], rows - own)))
    return replace(
        cursor, origin=(symbol(name, own), cursor.origin[COLS]), bounds=(rows, cursor.bounds[COLS])
    )


def _emit_slab(builder: Builder, tiling: Tiling, cursor: Cursor, weights: Grid) -> None:
    decoding = tiling.decoding
    write = partial(staging.write, builder, tiling.producer, tiling.slabs)
    lowering = Lowering(builder, cursor, decoding.coarse, reads_of(decoding.coarse))
    for _ in lowering.run():
        pass
    builder.emit(ir.Evaluate(call("claim")))
    if decoding.scale and tiling.scales:
        scales, periods = lowering.values[decoding.scale], weights.per(Block(1, decoding.period))

        def scale(loop: LinearLayout) -> Text:
            """A scale's bits, or 0 past K, where it must be finite. A first period never lies there."""
            axes = [COLS] * (decoding.period < staging.DEPTH)
            inside = cursor.place(loop).inside(periods, periods.shape(*builder.live), axes)
            return guarded(inside, call("as_bits", scales.at(loop)), "0u")

        write(tiling.scales, "sum_scales", scale)
    for each in (each for each in decoding.handed if each in tiling.contents):
        values = partial(_word, each.form, lowering.values[each.node])
        words = write(tiling.contents[each], f"{each.name}_handed", values)
        if each.check:
            merged = call(f"{each.check}::merged", "marks", words.extract(words.order))
            builder.emit(ir.Each(words.order.size, ir.Assign("marks", merged)))


def _word(form: str, value: Value, loop: LinearLayout) -> Text:
    return Text(form.format(value.at(loop).within(SUM)), CHOICE)
