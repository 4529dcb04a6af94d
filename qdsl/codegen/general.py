"""The general path, for any job: a thread for each stored code or byte, and a launch for each reduction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from qdsl.codegen import heuristics, ir
from qdsl.codegen.addressing import Addressing, Digit, Shape
from qdsl.codegen.builder import Builder, KernelBody, Unit
from qdsl.codegen.conversion import convert
from qdsl.codegen.coordinates import Coordinates
from qdsl.codegen.expressions import across_32_lanes, each_turn, read_partial, spell
from qdsl.codegen.index import Index, greater, index, symbol, total
from qdsl.codegen.layout import LOOP, ORIGIN, Bit, Fragment, LinearLayout, Order, log2
from qdsl.codegen.nodes import Read, Write, c_type, captured, is_in_memory, name_of, operands, outer_operands
from qdsl.codegen.rewrites import ORDERED
from qdsl.codegen.text import Text, address, bit_slice, call
from qdsl.codegen.values import array
from qdsl.model.calls import SCRATCH
from qdsl.model.graph import (
    Broadcast,
    Constant,
    Decode,
    Final,
    Loop,
    Node,
    Reduce,
    Reduction,
    Transpose,
    walk,
)
from qdsl.model.grids import AXES, COLS, ROWS, TENSOR, ceil_div
from qdsl.model.numbers import F32
from qdsl.model.storage import Stored, extent

THREADS = heuristics.GENERAL_THREADS
CELL = symbol("cell_row"), symbol("cell_col")

_SLOT = symbol("own_slot")

# Lanes that reduce together. Every target's warp has at least so many.
TEAM = 32


def scatter(write: Write, unit: Unit) -> KernelBody:
    """A kernel that stores a plane. Each thread undoes the layout to find the cells that its bytes hold."""
    builder, at, n = Builder(unit), write.at, symbol("n")
    step, live = 1 if at.bits % 8 else at.bits // 8, at.grid.shape(*builder.live)
    if at.mapped:
        count, first_byte, digits, row, destination = _pieces_of_rows(builder, at, step, n)
    else:
        count, first_byte = _pieces(unit.buffers.tensors[at.buffer], at.plane, step, unit.variant.room, n)
        digits, row, destination = at.digits, index(0), symbol("first_byte")

    builder.emit(
        ir.let("u64", "n", in_launch(THREADS)),
        ir.If([f"n >= {count}"], ir.Return()),
        *(_find_slot(builder, row) if at.mapped else ()),
        ir.let("u64", "first_byte", first_byte),
        ir.variable("u32", "word", 0),
    )
    with builder.inside(ir.For("u32", "filled", 0, [f"filled < {8 * step}"], step=0)):
        # `rest` counts bits, down to those inside one code.
        start = {"rest": "first_byte * 8 + filled", "cell_row": str(row), "cell_col": "0", "digit": None}
        builder.emit(ir.Define("u64", start, mutable=True), ir.variable("bool", "inside", "true"))
        for digit in digits:
            builder.emit(*_peeled(digit))
        with builder.inside(ir.If(["inside", *(f"{CELL[axis]} < {live[axis]}" for axis in AXES)])):
            codes = compute(builder, write.codes, Coordinates.of_cell(at.grid, CELL))
            code = bit_slice(codes, write.low, at.bits, write.width)
            builder.emit(ir.Assign("word", f"({code}) >> rest << filled", "|"))
        builder.emit(ir.Assign("filled", f"{at.bits} - rest", "+"))
    plane = address(builder.pointer(at.buffer, written=True), index(at.start) // 8)
    builder.emit(ir.Store(ir.Space.GLOBAL, f"{plane} + {destination}", "&word", step, 1))

    summary = f"{write.name}: a thread for each {'byte' if at.bits % 8 else 'code'}"
    return builder.finish(write.name, summary, THREADS, ceil_div(count, THREADS))


def _pieces(tensor: Stored, number: int, step: int, room: Shape, n: Index) -> tuple[Index, Index]:
    """How many pieces of `step` bytes a plane has, and how far piece `n` lies from the plane's start."""
    path = list(tensor.path(number))
    if not path:
        return tensor.nbytes(*room) // step, n * step
    record, place = path[-1]
    count = record.member_bytes(*room)[place] // step
    offset, rest = n % count * step, n // count
    for (record, _), outer in reversed(list(zip(path, [None, *(r.record for r, _ in path)], strict=False))):
        down, across = extent(record.grid, outer, *room)
        offset = (rest % (down * across) if outer else rest) * total(record.member_bytes(*room)) + offset
        count, rest = count * down * across, rest // (down * across)
    return count, offset


def _pieces_of_rows(
    builder: Builder, at: Addressing, step: int, n: Index
) -> tuple[Index, Index, tuple[Digit, ...], Index, Index]:
    """`_pieces` for the rows that a row map chooses, as if each lay alone and without gaps.

    It also gives the digits of such a row, the row of piece `n`, and how far that truly lies from the start.
    """
    digits, stride, bit = [], index(at.bits), symbol("first_byte") * 8
    offset = total(digit.of(_SLOT) * digit.stride for digit in at.along(ROWS)) + bit % at.bits
    for digit in reversed(at.along(COLS)):
        digits.append(replace(digit, stride=stride))
        offset, stride = offset + bit // stride % digit.size * digit.stride, stride * digit.size
    across = ceil_div(stride, 8) // step
    return across * builder.live[ROWS], n % across * step, tuple(digits[::-1]), n // across, offset // 8


def _find_slot(builder: Builder, row: Index) -> tuple[ir.Statement, ...]:
    place = builder.with_slot(Coordinates((row, index(0))))
    return ir.let("u64", str(_SLOT), str(place.slot)), ir.If([f"{_SLOT} >= {place.slots}"], ir.Return())


def _peeled(digit: Digit) -> tuple[ir.Statement, ...]:
    """The statements that move a digit from the address `rest` to the cell."""
    taken = (
        ir.Assign("digit", f"rest / ({digit.stride})"),
        ir.Assign("rest", digit.stride, "%"),
        ir.Assign("inside", f"digit < {digit.size}", "&"),
    )
    value = f"({digit.size} - 1 - digit)" if digit.backwards else "digit"
    cells = value if digit.step == 1 else f"{value} * ({digit.step})"
    return ir.Together(taken), ir.Assign(CELL[digit.axis], cells, "+")


def fold(write: Write, unit: Unit) -> KernelBody:
    """A kernel in which a team of threads reduces each block, of any size."""
    builder, at, node = Builder(unit), write.at, write.codes.args[0]
    assert isinstance(node, Reduce)
    source, (down, across), live = node.args[0], at.extent, at.grid.shape(*builder.live)
    cells = source.grid.cells(node.grid.block)
    is_small = cells.rows * cells.cols <= heuristics.MOST_VALUES_FOR_A_THREAD
    is_serial = is_small or node.kind is Reduction.SUM_IN_ORDER
    team = 1 if is_serial else TEAM * TEAM if node.grid.block == TENSOR else TEAM
    threads, n = max(team, THREADS), symbol("n")
    block = Coordinates.of_cell(at.grid, CELL)
    (top, left), (height, width) = block.window(source.grid, node.grid.block, builder.live)
    cell = (top, left + n) if height == 1 else (top + n // width, left + n % width)

    row_length, is_live = greater(across, 1), " && ".join(f"{CELL[axis]} < {live[axis]}" for axis in AXES)
    builder.emit(
        ir.Define("u64", {"cell": f"({in_launch(threads)}) / {team}", "member": f"thread % {team}"}),
        ir.Define("u64", {"cell_row": f"cell / ({row_length})", "cell_col": f"cell % ({row_length})"}),
        ir.let("u64", "count", f"{is_live} ? {height * width} : 0"),
    )
    value = partial(compute, builder, source, Coordinates.of_cell(source.grid, cell))
    if node.grid.block == TENSOR and (parts := _in_a_run(source, unit.variant.room)):
        value = partial(read_partial, builder, parts)
    _reduce_own_share(builder, node, value, team)
    if team > 1:
        builder.emit(ir.Assign("result", across_32_lanes(node.kind, "result")))
    if team > TEAM:
        builder.emit(ir.Assign("result", across_32_lanes(node.kind, _result_of_each_warp(builder))))
    target = address(builder.pointer(at.buffer, written=True), at.offset(CELL) // 8)
    builder.emit(
        ir.let("u32", "word", "count ? as_bits(result) : 0"),
        ir.If(["member == 0", f"cell < {down * across}"], ir.Store(ir.Space.GLOBAL, target, "&word", 4, 4)),
    )

    summary = f"{write.name}: {node.kind} per {node.grid.block}, by teams of {team}"
    return builder.finish(write.name, summary, threads, ceil_div(down * across * team, threads))


def _in_a_run(node: Node, room: Shape) -> Addressing | None:
    """The addressing of a node whose values an earlier pass has left one after another, in row order."""
    match node:
        case Decode(args=(Read(at=Addressing(digits=(down, across)) as at),), type=type) if type == F32:
            is_dense = across.axis == COLS and across.stride == 32 and down.stride == across.size * 32
            is_whole = at.start == 0 and at.extent == node.grid.shape(*room)
            return at if at.buffer.key == SCRATCH and is_dense and is_whole else None
    return None


def _reduce_own_share(builder: Builder, node: Reduce, value: Callable[[], Text], team: int) -> None:
    """Defines a member's `result`, from `value` for each `n`. Where order counts, it has an aligned run."""
    kind, identity = node.kind.name, call(f"identity<{node.kind.name}>")
    builder.emit(
        ir.variable(
            *(("Tree", "tree", "{}") if node.kind is Reduction.SUM else ("float", "result", identity))
        )
    )
    begin, end, step = "member", "count", team
    if node.kind in ORDERED and node.kind is not Reduction.SUM_IN_ORDER:
        doubling = ir.While([f"share * {team} < count"], ir.Assign("share", 2, "*"))
        begin, end, step = "member * share", "end", 1
        builder.emit(
            ir.variable("u64", "share", 1), doubling, ir.let("u64", end, f"lesser(count, {begin} + share)")
        )

    # Values that only have to be loaded are taken in batches, so that the loads are in flight together.
    batch = heuristics.REDUCTION_BATCH if team > 1 and is_in_memory(node.args[0]) else 1
    first = "first" if batch > 1 else "n"
    unroll = heuristics.REDUCTION_UNROLL if batch == 1 and end == "count" else False
    with builder.inside(ir.For("u64", first, begin, [f"{first} < {end}"], step * batch, unroll)):
        if batch > 1:
            builder.emit(ir.DefineArray("float", "batch", (batch,)))
            with builder.inside(ir.unrolled(batch)):
                builder.emit(ir.let("u64", "n", LOOP * step + symbol(first)), ir.Assign("batch[i]", identity))
                with builder.inside(ir.If([f"n < {end}"])):
                    builder.emit(ir.Assign("batch[i]", value()))
        found = call(f"fold<{kind}, {batch}>", "batch") if batch > 1 else value()
        combined = call(f"combine<{kind}>", "result", found)
        if node.kind is Reduction.SUM:
            builder.emit(ir.Evaluate(call("add_leaf", "tree", found)))
        elif node.kind is Reduction.PEAK:  # as the first of equals, the identity's +0 would beat a -0
            builder.emit(ir.Assign("result", f"{first} == {begin} ? {found} : {combined}"))
        else:
            builder.emit(ir.Assign("result", combined))
    if node.kind is Reduction.SUM:
        builder.emit(ir.variable("float", "result", call("tree_sum", "tree")))


def _result_of_each_warp(builder: Builder) -> Text:
    """For lane k of any 32, the `result` of the kth 32 threads."""
    warps, lanes = Order(Bit(COLS, k) for k in range(log2(TEAM))).bases, (ORIGIN,) * log2(TEAM)
    result, target = array("result", Order()), Fragment(Order(), LinearLayout(warps + lanes))
    return convert(builder, "result", result, LinearLayout(lanes + warps), target).at(Order())


def in_launch(threads: int) -> str:
    """A thread's number among all those of its matrix."""
    return f"workgroup * {threads}ull + thread"


def compute(builder: Builder, root: Node, place: Coordinates) -> Text:
    """Defines all that a node needs at one place, and returns the node's value."""
    known: dict[Node, Text] = {}
    _define(builder, walk([root], outer_operands), place, known)
    return known[root]


def _define(builder: Builder, nodes: Sequence[Node], place: Coordinates, known: dict[Node, Text]) -> None:
    finals: dict[Node, list[Text]] = {}
    for node in (node for node in nodes if node not in known):
        if isinstance(node, Loop):
            finals[node] = _repeat(builder, node, place, known)
        elif isinstance(node, Final):
            known[node] = finals[node.args[0]][node.place]
        else:
            known[node] = spell(node, [known[arg] for arg in operands(node)], place, builder)
            if not isinstance(node, Constant | Broadcast | Transpose):
                known[node] = _named(builder, name_of(node), known[node], c_type(node))


def _repeat(builder: Builder, loop: Loop, place: Coordinates, known: dict[Node, Text]) -> list[Text]:
    """Emits a loop whose turns work cell by cell, and returns its variables."""
    carried = [Text(builder.fresh(name)) for name in loop.names]
    builder.emit(
        *(ir.variable("float", v.text, known[n]) for v, n in zip(carried, loop.initial, strict=True))
    )
    with each_turn(builder, loop) as turn:
        inner = {node: known[node] for node in captured(loop)} | loop.bind(turn, carried)
        _define(builder, loop.body, place, inner)
        updates = [_named(builder, f"next_{v}", inner[n]) for v, n in zip(carried, loop.updates, strict=True)]
        builder.emit(*map(ir.Assign, carried, updates))
    return carried


def _named(builder: Builder, stem: str, value: Text, type: str = "float") -> Text:
    name = builder.fresh(stem)
    builder.emit(ir.let(type, name, value))
    return Text(name)
