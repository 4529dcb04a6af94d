"""The format's part of the GEMM's producers: from global memory to a stage."""

from dataclasses import replace
from functools import partial

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder, Maps
from qdsl.codegen.gemm import staging
from qdsl.codegen.gemm.configs import Tiling
from qdsl.codegen.gemm.decoding import tile_bits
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
    builder.emit(ir.variable("bool", "is_unusual", "false"))
    with builder.inside(ir.For("u32", "turn", 0, [f"turn < {tiling.slabs.size}"], unroll=1)):
        corner = cursor.corner[ROWS] + tiling.slabs.coordinate(ROWS, staging.TURN), cursor.corner[COLS]
        _emit_slab(
            builder,
            tiling,
            replace(cursor, corner=corner).moved(builder, tiling.producer, "row", "col"),
            weights,
        )
    builder.emit(ir.Return("is_unusual"))


def _emit_slab(builder: Builder, tiling: Tiling, cursor: Cursor, weights: Grid) -> None:
    decoding, packed = tiling.decoding, tiling.decoding.packed
    write = partial(staging.write, builder, tiling.producer, tiling.slabs)
    lowering = Lowering(builder, cursor, decoding.coarse, reads_of(decoding.coarse))
    for _ in lowering.run():
        pass
    builder.emit(ir.Evaluate(call("claim")))
    if decoding.scale and tiling.scales:
        scales, periods = lowering.values[decoding.scale], weights.per(Block(1, decoding.period))

        def scale(loop: LinearLayout) -> Text:
            """Past K it must be finite. A stage's first period never lies there."""
            axes = [COLS] * (decoding.period < staging.DEPTH)
            inside = cursor.place(loop).inside(periods, periods.shape(*builder.live), axes)
            return guarded(inside, call("as_bits", scales.at(loop)), "0u")

        write(tiling.scales, "sum_scales", scale)
    for each in (each for each in decoding.handed if each in tiling.contents):
        values = partial(_word, each.form, lowering.values[each.node])
        words = write(tiling.contents[each], f"{each.name}_handed", values)
        if packed and packed.has_marks and each == packed.factor:
            test = call(f"{packed.kind}::is_unusual", words.extract(words.order))
            builder.emit(ir.Each(words.order.size, ir.Assign("is_unusual", test, "|")))


def _word(form: str, value: Value, loop: LinearLayout) -> Text:
    return Text(form.format(value.at(loop).within(SUM)), CHOICE)
