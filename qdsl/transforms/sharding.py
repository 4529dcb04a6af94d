"""A job on one shard of `x`: where it may be cut, and the reductions that the shards must then share."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, NoReturn

from qdsl.errors import QdslError
from qdsl.model import graph, jobs
from qdsl.model.graph import (
    Butterfly,
    Count,
    Encode,
    Extent,
    Final,
    Input,
    Node,
    Op,
    Pick,
    Position,
    Reduce,
    Reduction,
)
from qdsl.model.grids import AXES, COLS, ROWS, TENSOR, WHOLE, Block, Flip, Frame, Pad, Range, Split
from qdsl.model.jobs import Job
from qdsl.model.numbers import F32, Mode
from qdsl.transforms.unrolling import unroll

# The inputs that stand for something of the whole tensor start with this.
WHOLE_TENSOR = "whole."


class Cut(NamedTuple):
    """A cut along one axis of `x`. Every shard starts at a sum of multiples of `lengths`."""

    lengths: frozenset[int]
    interleaved: bool = False  # a shard is several runs, as when a folded dimension but the first is cut
    own_seeds: bool = False  # each shard draws its own random bits, which are not the whole tensor's


class Partial(NamedTuple):
    """A partial reduction. The results of `job`, reduced across shards, are the input `name`."""

    name: str
    job: Job
    kind: Reduction
    axis: int  # of `x`


class ShardedJob(NamedTuple):
    """The jobs that each shard runs: the partial reductions in order, and then the rest."""

    extents: dict[str, Extent]  # inputs that are `rows` or `cols` of the whole tensor
    partials: list[Partial]
    last: Job


@lru_cache(maxsize=256)
def shard(job: Job, axes: frozenset[int]) -> ShardedJob:
    """The job for one shard of an `x` that is cut along `axes`."""
    extents: dict[str, Extent] = {}
    partials: list[Partial] = []

    def share(_: Node, node: Node) -> Node:
        flipped = node.grid.frame.flipped
        if isinstance(node, Extent) and node.axis ^ flipped in axes:
            name = f"{WHOLE_TENSOR}size{len(extents)}"
            extents[name] = node
            return Input(node.grid, (), name, None)
        spanned = _spanned(node, axes)
        if isinstance(node, Count) and spanned:
            size = share(node, Extent(node.grid.per(TENSOR), (), spanned[0]))
            side = graph.constant(node.grid, float(node.cell[spanned[0]]))
            cell = Block(*(WHOLE if axis == spanned[0] else node.cell[axis] for axis in AXES))
            cells = graph.apply(Op.CEIL, graph.apply(Op.DIVIDE, size, side))
            return graph.apply(Op.MULTIPLY, cells, share(node, replace(node, cell=cell)))
        if not (isinstance(node, Reduce) and spanned):
            return node
        if node.loops:
            raise QdslError(f"cannot quantize in shards: they would share a {node.kind} in too long a loop")
        # Along the rows and then down them, which is the order that defines `sum` and `peak`.
        (value,) = node.args
        for axis in spanned:
            grid = node.grid if axis == ROWS else node.grid.per(Block(value.grid.block.rows, WHOLE))
            name = f"{WHOLE_TENSOR}{node.kind}{len(partials)}"
            local = jobs.dense(f"{job.name}_partial{len(partials)}", Reduce(grid, (value,), node.kind), F32)
            partials.append(Partial(name, local, node.kind, axis ^ flipped))
            value = Input(grid, (), name, F32)
        return value if value.grid == node.grid else replace(node, args=(value,))

    def shares_in_each_turn(final: Final) -> bool:
        return any(isinstance(n, Reduce) and n.loops and _spanned(n, axes) for n in graph.walk([final]))

    roots = unroll(job.roots, shares_in_each_turn)
    return ShardedJob(extents, partials, job.with_roots(graph.rebuild(roots, share)))


def check_cuts(job: Job, cuts: Mapping[int, Cut]) -> None:
    """Refuses cuts under which a shard's codes would not be those of the whole tensor."""
    for x_axis, cut in cuts.items():
        for node in job.nodes:
            _Seen.through(node.grid.frame, x_axis, cut).check(node)
        for tensor in (output.tensor for output in job.outputs if output.tensor.record):
            seen = _Seen.through(tensor.grid.frame, x_axis, cut)
            seen.keep_whole(tensor.grid.block[seen.axis], f"the blocks of record '{tensor.name}'")


def _spans(node: Node, axis: int) -> bool:
    inner = (
        node.args[0].grid.block
        if isinstance(node, Reduce)
        else node.cell
        if isinstance(node, Count)
        else None
    )
    return inner is not None and inner[axis] < node.grid.block[axis] == WHOLE


def _spanned(node: Node, cut: frozenset[int]) -> list[int]:
    """The axes of its frame that are cut, and along which the node gathers or counts everything."""
    return [axis for axis in (COLS, ROWS) if axis ^ node.grid.frame.flipped in cut and _spans(node, axis)]


class _Seen(NamedTuple):
    """A cut as a frame sees it."""

    x_axis: int
    cut: Cut
    axis: int
    parts: int = 1

    @staticmethod
    def through(frame: Frame, x_axis: int, cut: Cut) -> "_Seen":
        seen = _Seen(x_axis, cut, x_axis)
        for step in frame.steps:
            match step:
                case Flip():
                    seen = seen._replace(axis=AXES[not seen.axis])
                case Pad(block) if block[seen.axis] != WHOLE:
                    seen.keep_whole(block[seen.axis], f"the {block} blocks that are padded")
                case Range() if seen.axis == COLS:
                    seen.refuse("its ranges of columns need the whole width")
                case Split(parts, run) if seen.axis == COLS:
                    seen.keep_whole(parts * run if run else WHOLE, "the columns that split brings together")
                    seen = seen._replace(parts=seen.parts * parts)
        return seen

    def check(self, node: Node) -> None:
        side = node.grid.block[self.axis]
        if side != WHOLE:
            self.keep_whole(side, f"the {node.grid.block} blocks")
        match node:
            case Pick(block=block):
                self.keep_whole(block[self.axis], f"the {block} blocks of pick")
            case Butterfly(stride=stride) if self.axis == COLS:
                self.keep_whole(2 * stride, "the elements that hadamard mixes")
            case Position(period=period) if self.axis == COLS:
                self.keep_whole(period, f"the runs that pos({period}) counts")
            case Encode(mode=Mode.STOCHASTIC) if side != WHOLE and not self.cut.own_seeds:
                self.refuse("stochastic rounding draws its bits from each value's place in the whole tensor")
            case Reduce(kind=Reduction.SUM_IN_ORDER) if _spans(node, self.axis):
                self.refuse("sum_in_order adds one value at a time, which shards cannot share")
            case Reduce(kind=Reduction.SUM | Reduction.PEAK) if _spans(node, self.axis):
                self._keep_order(node)

    def keep_whole(self, side: int, what: str) -> None:
        if any(length % (side * self.parts) for length in self.cut.lengths):
            self.refuse(f"that cuts through {what}")

    def refuse(self, reason: str) -> NoReturn:
        lengths = " and ".join(map(str, sorted(self.cut.lengths)))
        raise QdslError(
            f"cannot quantize in shards of {lengths} {('rows', 'columns')[self.x_axis]}: {reason}"
        )

    def _keep_order(self, node: Reduce) -> None:
        if self.cut.interleaved:
            self.refuse(f"the shards' rows interleave, which would change the order of {node.kind}")
        cells = (length // (self.parts * node.args[0].grid.block[self.axis]) for length in self.cut.lengths)
        if node.kind is Reduction.SUM and any(count.bit_count() != 1 for count in cells):
            self.refuse("sum adds neighbours level by level, so only shards of a power of two keep its order")
