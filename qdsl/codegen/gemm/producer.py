"""The format's part of the GEMM's producers: from global memory to a stage."""

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.gemm import staging
from qdsl.codegen.gemm.configs import Tiling
from qdsl.codegen.gemm.decoding import tile_bits
from qdsl.codegen.layout import LinearLayout
from qdsl.codegen.nodes import operands
from qdsl.codegen.text import ATOM, Text, call, guarded
from qdsl.codegen.tiled.access import reads_of
from qdsl.codegen.tiled.cursor import Cursor
from qdsl.codegen.tiled.lowering import Lowering
from qdsl.model.graph import Constant, walk
from qdsl.model.grids import COLS, Block, Grid


def emit_runs(builder: Builder, tiling: Tiling, cursor: Cursor) -> None:
    """The body of `runs`."""
    for read, access in tiling.decoding.staged.items():
        if staging.is_one_run(access, tile_bits(tiling.config.rows)):
            builder.emit(ir.Evaluate(staging.run_of(builder, access, tiling.contents[read], cursor)))


def emit_copies(builder: Builder, tiling: Tiling, cursor: Cursor) -> bool:
    """The part of `fill` that brings in the other codes. Returns whether any land later."""
    late = [
        staging.copy_by_lanes(builder, access, tiling.contents[read], cursor, read.label)
        for read, access in tiling.decoding.staged.items()
        if not staging.is_one_run(access, tile_bits(tiling.config.rows))
    ]
    return any(late)


def emit_scales(builder: Builder, tiling: Tiling, cursor: Cursor, weights: Grid) -> None:
    """The rest of `fill`, which computes the coarse values."""
    decoding, fragment = tiling.decoding, tiling.producer
    handed = [each for each in decoding.handed if not isinstance(each.node, Constant)]
    nodes = walk([*(each.node for each in handed), *filter(None, [decoding.scale])], operands)
    cursor = cursor.moved(builder, fragment, "row", "col")
    lowering = Lowering(builder, cursor, nodes, reads_of(nodes))
    for _ in lowering.run():
        pass
    if decoding.scale and tiling.scales:
        scales, periods = lowering.values[decoding.scale], weights.per(Block(1, decoding.period))

        def scale(loop: LinearLayout) -> Text:
            """Past K it must be finite. A stage's first period never lies there."""
            axes = [COLS] * (decoding.period < staging.DEPTH)
            inside = cursor.place(loop).inside(periods, periods.shape(*builder.live), axes)
            return guarded(inside, call("as_bits", scales.at(loop)), "0u")

        staging.write(builder, tiling.scales, fragment, "sum_scales", scale)
    builder.emit(ir.variable("u32", "marks", 0))
    for each in handed:

        def word(loop: LinearLayout, each=each) -> Text:  # type: ignore[no-untyped-def]
            return Text(each.form.format(lowering.values[each.node].at(loop).within(ATOM)), 0)

        words = staging.write(builder, tiling.contents[each], fragment, "handed", word)
        if decoding.packed and each == decoding.packed.factor:
            builder.emit(ir.Each(words.order.size, ir.Assign("marks", words.extract(words.order), "|")))
    builder.emit(ir.Return("marks"))
