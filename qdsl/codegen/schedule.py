"""Cuts a job into passes, each one launch, which hand values on through scratch memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from qdsl.codegen import addressing, ranges
from qdsl.codegen.addressing import Addressing, KernelBuffer
from qdsl.codegen.buffers import BufferTable
from qdsl.codegen.exchanges import as_exchange, ordinal_of
from qdsl.codegen.index import symbol
from qdsl.codegen.layout import ceil_pow2
from qdsl.codegen.nodes import (
    Gather,
    HalfWord,
    Join,
    LaunchedTurn,
    Ordinal,
    Read,
    Total,
    Widen,
    Write,
    is_in_memory,
    operands,
)
from qdsl.codegen.program import Repeat
from qdsl.codegen.rewrites import ORDERED, drop_trivial_reduction, last_position, simplify
from qdsl.model.graph import (
    Butterfly,
    Codes,
    Concat,
    Constant,
    Decode,
    Encode,
    Final,
    Input,
    Loop,
    Node,
    Op,
    Part,
    Pick,
    Position,
    Reduce,
    Slice,
    Transpose,
    apply,
    outer_args,
    rebuild,
    walk,
)
from qdsl.model.grids import TENSOR, WHOLE, Block
from qdsl.model.jobs import Job
from qdsl.model.layouts import LINEAR, Axis, Layout
from qdsl.model.numbers import F32, I64, TYPES, Integer, Number

_DOWN, _ACROSS = (Axis("R"), Axis("r", 32)), (Axis("C"),)
_BY_COLUMNS = Layout("by_columns", (_DOWN, _ACROSS), (_ACROSS, _DOWN))


@dataclass(frozen=True)
class TileLimits:
    """What one thread block can do without going through memory."""

    block: Callable[[Reduce], Block]  # the part of a reduction's block that it can reduce
    picks: Callable[[Pick], bool]
    butterflies: bool
    totals: bool = False  # whether every warp finishes a reduction of the tensor itself, to spare a launch


NO_TILE = TileLimits(lambda node: node.args[0].grid.block, lambda _: False, butterflies=False)


@dataclass(frozen=True)
class Pass:
    """One launch: writes that do not depend on each other. A fold has one, of a reduction of any size."""

    writes: tuple[Write, ...]
    is_fold: bool = False
    repeats: tuple[Repeat, ...] = ()  # the host's loops around it


def schedule(job: Job, buffers: BufferTable, limits: TileLimits) -> tuple[list[Pass], Job]:
    """The passes that must come first, and the job as the last pass computes it."""
    cutter = _Cutter(buffers, limits)
    roots = rebuild(simplify(job.roots), lambda _, node: last_position(node, buffers.variant))
    if limits.butterflies:
        roots = rebuild(roots, lambda _, node: as_exchange(node, buffers.variant))
    lowered = job.with_roots(cutter.lowered(roots, {}))
    return cutter.passes(), lowered


def storing(job: Job, buffers: BufferTable) -> Pass:
    """The pass that writes a job's outputs."""
    return Pass(
        tuple(
            Write(buffers.plane(output.tensor, number), codes, plane.field, plane.type.bits, plane.low)
            for output in job.outputs
            for number, (plane, codes) in enumerate(zip(output.tensor.planes, output.codes, strict=True))
            if output.writes(plane)
        )
    )


def relay(write: Write, buffers: BufferTable) -> tuple[Write, Write]:
    """The write in two steps: to scratch memory, and from there to its place."""
    at = buffers.scratch(write.name, write.at.grid)
    return Write(at, write.codes, write.name), replace(write, codes=Read(at.grid, (), at, label=write.name))


def _read(at: Addressing, name: str, type: Number = F32) -> Decode:
    return Decode(at.grid, (Read(at.grid, (), at, label=name),), type, label=name)


def needs_a_tile(nodes: Iterable[Node]) -> bool:
    """Whether any of the nodes combines values in registers, which the general path's kernels cannot do."""
    return any(isinstance(node, Reduce | Pick | Butterfly | Total) for node in nodes)


def _widened(type: Number) -> Number:
    """A type that reads the same codes alike, if there is one whose codes never straddle bytes."""
    if isinstance(type, Integer) and not type.signed:
        return TYPES[f"u{ceil_pow2(type.bits)}"]
    return type


class _Cutter:
    """Lowers nodes to reads of memory, and spills to an earlier pass what a tile cannot compute."""

    def __init__(self, buffers: BufferTable, limits: TileLimits) -> None:
        self._buffers = buffers
        self._limits = limits
        self._spilled: dict[tuple[Node, Layout], Decode] = {}
        self._depths: dict[KernelBuffer, int] = {}
        self._pairs: dict[Addressing, Read] = {}
        self._writes: list[tuple[int, bool, Write]] = []
        self._repeated: list[tuple[int, Pass]] = []
        self._launched: dict[Loop, bool] = {}
        self._finals: dict[Loop, list[Node]] = {}

    def passes(self) -> list[Pass]:
        passes: list[tuple[int, Pass]] = []
        ordered = sorted(self._writes, key=lambda entry: entry[:2])
        for (depth, is_fold), entries in groupby(ordered, key=lambda entry: entry[:2]):
            writes = tuple(write for *_, write in entries)
            passes += [(depth, Pass(own, is_fold)) for own in (zip(writes) if is_fold else [writes])]
        return [step for _, step in sorted(passes + self._repeated, key=lambda entry: entry[0])]

    def lowered(self, roots: Sequence[Node], known: dict[Node, Node]) -> list[Node]:
        """The roots as a pass computes them. `known` has the nodes that are lowered already."""

        def args(node: Node) -> Sequence[Node]:
            return () if node in known else outer_args(node) if self._is_launched(node) else node.args

        for node in (node for node in walk(roots, args) if node not in known):
            if isinstance(node, Loop) and self._is_launched(node):
                known[node], self._finals[node] = node, self._launch(node, known)
            elif (
                isinstance(node, Final) and isinstance(loop := node.args[0], Loop) and self._is_launched(loop)
            ):
                known[node] = self._finals[loop][node.place]
            else:
                own = tuple(known[arg] for arg in node.args)
                known[node] = self._lower(node if own == node.args else replace(node, args=own))
        return [known[root] for root in roots]

    def _is_launched(self, node: Node) -> bool:
        """Whether the node is a loop that the host must run, since each turn goes through memory."""
        if not isinstance(node, Loop):
            return False
        if node not in self._launched:
            changing = walk(node.updates, lambda each: each.args if node.changes(each) else ())
            sources = (each.args[0] for each in changing if node.changes(each) and self._spills(each))
            inner = (each for each in node.body if self._is_launched(each))
            self._launched[node] = any(map(node.changes, (*sources, *inner)))
        return self._launched[node]

    def _spills(self, node: Node) -> bool:
        """Whether the node reads its first argument from memory."""
        match node:
            case Reduce():
                return self._limits.block(node) != node.grid.block
            case Pick():
                return not self._limits.picks(node)
        return isinstance(node, Butterfly) and not self._limits.butterflies

    def _launch(self, loop: Loop, known: dict[Node, Node]) -> list[Node]:
        """Schedules a loop of passes, and returns its results. A turn reads one grid and writes another."""
        repeat = Repeat(symbol(self._buffers.names.fresh("turn")), loop.turns)
        pairs = [
            self._buffers.scratch_pair(name, n.grid) for name, n in zip(loop.names, loop.initial, strict=True)
        ]
        captured = {node: known[node] for node in loop.captured}
        before = map(self._write, (known[n] for n in loop.initial), (pair(0) for pair in pairs), loop.names)
        depth = max(1 + max(before), self._depth_after(captured.values()))

        inner, turn = _Cutter(self._buffers, self._limits), LaunchedTurn(loop.grid.per(TENSOR), (), repeat)
        carried = [_read(pair(repeat.counter), name) for pair, name in zip(pairs, loop.names, strict=True)]
        updates = inner.lowered(loop.updates, captured | loop.bind(turn, carried))
        last = max(inner._depth_after([update]) for update in updates)
        for update, pair, name in zip(updates, pairs, loop.names, strict=True):
            inner._write(update, pair(repeat.counter + 1), name, last)
        self._repeated += [(depth, replace(step, repeats=(repeat, *step.repeats))) for step in inner.passes()]

        results = [pair(loop.turns) for pair in pairs]
        self._depths |= {at.buffer: depth for at in results}
        return list(map(_read, results, loop.names))

    def _write(self, node: Node, at: Addressing, name: str, least_depth: int = 0) -> int:
        """Schedules a write of a node's values to scratch memory, and returns its depth."""
        depth = max(self._depth_after([node]), least_depth)
        self._writes.append((depth, False, Write(at, Encode(at.grid, (node,), F32, label=name), name)))
        return depth

    def _depth_after(self, nodes: Iterable[Node]) -> int:
        """The first pass that can compute the nodes."""
        needs = (self._depths.get(read.at.buffer, 0) for read in walk(nodes) if isinstance(read, Read))
        return 1 + max(needs, default=0)

    def _lower(self, node: Node) -> Node:
        match node:
            case Input(type=type) if type == I64:
                low = replace(self._buffers.input(node), bits=32)
                words = (Read(node.grid, (), at, label=node.name) for at in (low, replace(low, start=32)))
                return Widen(node.grid, tuple(words), label=node.name)
            case Input(type=type) if type:
                read = Read(node.grid, (), self._buffers.input(node), label=node.name)
                return Decode(node.grid, (read,), type, label=node.name)
            case Codes():
                return self._codes(node)
            case Part():
                return self._part(node)
            case Slice():
                return ranges.lower_slice(node, lambda values: self._spill(values, values.label or "whole"))
            case Concat():
                return ranges.lower_concat(node, lambda values: self._spill(values, values.label or "range"))
            case Reduce() if (block := self._limits.block(node)) != node.grid.block:
                parts = drop_trivial_reduction(replace(node, grid=node.grid.per(block), label=""))
                if block != node.args[0].grid.block or needs_a_tile(walk([parts], operands)):
                    node = replace(node, args=(self._spill(parts, f"partial_{node.kind}"),))
                    if self._limits.totals and node.grid.block == TENSOR and node.kind not in ORDERED:
                        return Total(node.grid, node.args, node.kind, label=node.label or node.kind)
                return self._spill(node, node.label or node.kind, is_fold=True)
            case Pick() if not self._limits.picks(node):
                gather = self._gather_column if self._picks_columns(node) else self._gather
                return gather(node.args[0], node.args[1], node.block, node.label)
            case Butterfly() if not self._limits.butterflies:
                return self._butterfly(node)
        return node

    def _codes(self, node: Codes) -> Node:
        found = [
            (plane, Read(node.grid, (), self._buffers.plane(tensor, number), label=node.label))
            for tensor in node.tensors
            for number, plane in enumerate(tensor.planes)
            if plane.field == node.name and plane.low < plane.type.bits
        ]
        planes, reads = zip(*found, strict=True)
        if planes[0].bits == planes[0].type.bits and len(planes) == 1:
            return found[0][1]
        return Join(node.grid, reads, tuple(p.low for p in planes), planes[0].type.bits, label=node.label)

    def _part(self, node: Part) -> Node:
        """A part of a split, as a strided read. The whole is spilled first unless it is strided itself."""
        whole = node.args[0]
        match whole:
            case Transpose(args=(Decode(args=(Read(at=at),), type=type),)) if not at.is_unfolded:
                at = addressing.transposed(at, whole.grid)
            case Decode(args=(Read(at=at),), type=type) if len(at.digits) == 2 or at.is_unfolded:
                pass
            case _:
                read = self._spill(whole, "whole").args[0]
                assert isinstance(read, Read)
                at, type = read.at, F32
        grid, label, live = node.grid, node.label, self._buffers.variant.live
        codes: Node = Read(grid, (), addressing.part(at, grid, node.index, live), label=label)
        if pairs := addressing.pairs(at, grid, live):
            both = self._pairs.setdefault(pairs, Read(grid, (), pairs, label="pairs"))
            codes = HalfWord(grid, (both,), is_high=node.index == 1)
        return Decode(grid, (codes,), type, label=label)

    def _gather(self, source: Node, number: Node, block: Block, label: str = "") -> Node:
        ordinal = ordinal_of(source, number, block, self._buffers.variant)
        stored = source if is_in_memory(source) else self._spill(source, source.label or "choices")
        return Gather(ordinal.grid, (ordinal, stored), label=label)

    def _picks_columns(self, node: Pick) -> bool:
        """Whether every row takes the same of its values."""
        source, number = (arg.grid for arg in node.args)
        whole_rows = node.block == (source.block.rows, WHOLE) and source.block.rows < WHOLE
        return whole_rows and number.block.rows == WHOLE and not self._buffers.variant.may_be_empty

    def _gather_column(self, source: Node, number: Node, block: Block, label: str) -> Node:
        """A pick of whole columns, as a gather of codes. Those that must be spilled are stored by columns."""
        if not (isinstance(source, Decode) and isinstance(source.args[0], Read)):
            source = self._spill(source, source.label or "choices", layout=_BY_COLUMNS)
        grid = number.grid.per(number.grid.block.finest(block))
        ordinal = Ordinal(number.grid, (number,), source.grid, block, label="ordinal")
        return replace(
            source, grid=grid, args=(Gather(grid, (ordinal, *source.args), label=label),), label=label
        )

    def _butterfly(self, node: Butterfly) -> Node:
        stride = Constant(node.grid.per(TENSOR), (), float(node.stride))
        pick = partial(self._gather, node.args[0], block=Block(1, 2 * node.stride))
        low = Position(node.grid, (), node.stride)
        a, b = pick(low), pick(apply(Op.ADD, low, stride))
        first = apply(Op.LESS, Position(node.grid, (), 2 * node.stride), stride)
        return apply(Op.WHERE, first, apply(Op.ADD, a, b), apply(Op.SUBTRACT, a, b))

    def _spill(self, node: Node, name: str, is_fold: bool = False, layout: Layout = LINEAR) -> Decode:
        """The node's values, read from scratch memory after an earlier pass has written them."""
        if (node, layout) not in self._spilled:
            if isinstance(node, Decode) and layout != LINEAR:
                codes, type = node.args[0], _widened(node.type)
            else:
                codes, type = Encode(node.grid, (node,), F32, label=name), F32
            at = self._buffers.scratch(name, node.grid, type, layout)
            depth = self._depths[at.buffer] = self._depth_after([node])
            self._writes.append((depth, is_fold, Write(at, codes, name, type.bits)))
            self._spilled[node, layout] = _read(at, name, type)
        return self._spilled[node, layout]
