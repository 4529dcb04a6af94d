"""A quantization cut in two for error feedback: the statistics of `x`, and the rounding that they steer.

The statistics are all that gathers many values, as scales and searches do. Once they are fixed, each column
rounds by itself, and its values may be changed first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from math import lcm
from typing import NamedTuple

from qdsl.errors import QdslError
from qdsl.model import graph, jobs
from qdsl.model.graph import Butterfly, Codes, Encode, Input, Loop, Node, Op, Pick, Reduce
from qdsl.model.grids import WHOLE, Block, Frame, Grid, Range
from qdsl.model.jobs import Job, Output
from qdsl.model.numbers import F32, Mode
from qdsl.model.recipe import Recipe
from qdsl.model.storage import plain

ROTATES = "it rotates the weights, which spreads a column's error over those before it"


class Step(NamedTuple):
    """How the columns from `start` up to `stop` round. `job` writes what some of them decode to, as `out`.

    It takes each statistic repeated for every row, so that its rows may be those of several matrices.
    """

    start: int
    stop: int
    width: int  # of the runs of columns that are encoded together, which `job` takes one at a time
    job: Job


class RoundingSteps(NamedTuple):
    """A quantization's jobs. The outputs of `statistics` are, by name, the others' inputs beside `x`."""

    statistics: Job
    steps: list[Step]
    encoding: Job  # writes the format's tensors


@lru_cache(maxsize=64)
def rounding_steps(recipe: Recipe, job: Job) -> RoundingSteps:
    """The parts of `job`, which quantizes to the recipe. A stochastic rounding of `x` goes to the nearest."""
    codes = {p.field: c for out in job.outputs for p, c in zip(out.tensor.planes, out.codes, strict=True)}
    (decoded,) = graph.rebuild(
        jobs.dequantize(recipe, F32).roots,
        lambda old, new: codes[old.name] if isinstance(old, Codes) else new,
    )
    if any(isinstance(node, Butterfly) for node in graph.walk([decoded])):
        raise QdslError(ROTATES)
    roots = [decoded, *job.roots]
    # No reduction is repeated, unless the codes are themselves one, as the index of a vector is.
    reaches = {node.grid.block.cols for node in graph.walk(roots) if isinstance(node, Reduce)} - {WHOLE}
    candidates = (_following(roots, reach) for reach in sorted({1, *reaches}))
    live = next((nodes for nodes in candidates if decoded in nodes), None)
    if live is None:
        raise QdslError("none of its codes belongs to a part of one row, and so none can be moved")
    if any(isinstance(node, graph.Part) for node in live):
        raise QdslError("it splits the columns, and so a code does not stand for the weight in its place")
    (decoded, *stored), statistics = _with_statistics_given(roots, live)
    outputs = (
        Output(plain(name, F32, each.grid), (Encode(each.grid, (each,), F32),))
        for name, each in statistics.items()
    )
    return RoundingSteps(
        Job(f"statistics_{recipe.name}", tuple(outputs)),
        list(_steps(recipe.name, decoded)),
        replace(job.with_roots(stored), name=f"encode_{recipe.name}"),
    )


def first_column(grid: Grid) -> int:
    """The column of `x` at which a grid starts."""
    return sum(step.start for step in grid.frame.steps if isinstance(step, Range))


def _following(roots: Sequence[Node], reach: int) -> set[Node]:
    """The nodes that change with `x`, when all is fixed that spans rows or reduces over `reach` columns."""

    def is_fixed(node: Node) -> bool:
        match node:
            case Reduce(grid=grid):
                return grid.block.rows > 1 or grid.block.cols > reach
            case Pick(block=block):
                return block.rows > 1 or block.cols == WHOLE
            case Loop():
                picks = (each for each in node.body if isinstance(each, Pick))
                return any(map(is_fixed, node.body)) or any(each.block.cols > reach for each in picks)
        return False

    live: set[Node] = set()
    for node in graph.walk(roots, graph.outer_args):
        is_x = isinstance(node, Input) and node.name == "x"
        if is_x or not (live.isdisjoint(graph.outer_args(node)) or is_fixed(node)):
            live.add(node)
    return live


def _with_statistics_given(roots: Sequence[Node], live: set[Node]) -> tuple[list[Node], dict[str, Node]]:
    """The roots, with inputs in place of the fixed values that they need, and those values by name."""
    statistics: dict[str, Node] = {}
    new: dict[Node, Node] = {}

    def given(value: Node) -> Node:
        statistics[name := f"statistic{len(statistics)}"] = value
        return Input(value.grid, (), name, F32)

    def is_kept(node: Node) -> bool:
        """Whether a node stays in the graph. Codes are made again, and a loop keeps its variables."""
        return (
            node in live or bool(node.loops) or isinstance(node, Encode | graph.Reinterpret | graph.Constant)
        )

    for node in graph.walk(roots, lambda node: node.args if is_kept(node) else ()):
        zero, one = (graph.constant(node.grid, value) for value in (0.0, 1.0))
        if not is_kept(node) and graph.is_truth(node):
            new[node] = graph.apply(Op.UNEQUAL, given(graph.apply(Op.WHERE, node, one, zero)), zero)
        elif not is_kept(node):
            new[node] = given(node)
        elif isinstance(node, Input):
            new[node] = replace(node, type=F32)
        elif isinstance(node, Encode) and node.mode is Mode.STOCHASTIC and node in live:
            new[node] = replace(node, args=(new[node.args[0]],), mode=Mode.EVEN)
        else:
            new[node] = replace(node, args=tuple(new[arg] for arg in node.args))
    return [new[root] for root in roots], statistics


def _steps(name: str, decoded: Node) -> Iterator[Step]:
    """A step for each range of columns."""
    starts = {first_column(node.grid) for node in graph.walk([decoded])}
    for start, stop in pairwise([*sorted(starts), WHOLE]):
        codes = _at_column(decoded, start)
        blocks = [n.grid.block for n in graph.walk([codes]) if isinstance(n, Reduce)]
        blocks += [n.block for n in graph.walk([codes]) if isinstance(n, Pick)]
        output = Output(plain("out", F32, codes.grid), (codes,))
        yield Step(start, stop, lcm(*(block.cols for block in blocks)), Job(f"round_{name}", (output,)))


def _at_column(root: Node, column: int) -> Node:
    """The graph for an `x` that is a few columns of the range around `column`, and is not padded."""

    def change(old: Node, new: Node) -> Node:
        by_row = isinstance(old, Input) or any(arg.grid.block.rows == 1 for arg in new.args)
        grid = Grid(Frame(), Block(1, old.grid.block.cols) if by_row else old.grid.block)
        if isinstance(old, graph.Concat):
            place = sum(first_column(part.grid) <= column for part in old.args[1:])
            return graph.broadcast(new.args[place], grid)
        if isinstance(old, graph.Slice | graph.Resize):
            return graph.broadcast(new.args[0], grid)
        return replace(new, grid=grid)

    return graph.rebuild([root], change)[0]
