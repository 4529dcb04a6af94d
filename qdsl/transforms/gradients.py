"""The backward pass of quantizing and decoding, as jobs.

Gradients reach `x` and the inputs through the unrounded arithmetic of stages and rotations, and pass the
quantizer unchanged. What the quantizer itself reads, such as a given scale, gets the gradient of learned step
sizes (LSQ): through the real codes, with each rounding passed straight through unless it saturates.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from qdsl.model import graph, jobs
from qdsl.model.graph import Broadcast, Encode, Input, Lookup, Node, Reduce, Reduction, Resize
from qdsl.model.grids import WHOLE, Block, Grid
from qdsl.model.jobs import Job, Output
from qdsl.model.numbers import F32, Number
from qdsl.model.recipe import Recipe
from qdsl.model.storage import Stored, plain
from qdsl.transforms.adjoints import PREFIX, Join, Scatter, adjoints
from qdsl.transforms.quantizers import find_quantizer
from qdsl.transforms.unrolling import is_a_turn, unroll, unrolled
from qdsl.transforms.unrounding import downstream, unrounded

# The input that holds the gradient of the decoded values.
GRADIENT = f"{PREFIX}gradient"


class Value(NamedTuple):
    """A tensor that a step makes: its job's one output of that name, or the scatter of several."""

    name: str
    node: Node
    type: Number
    outputs: tuple[str, ...]


class Step(NamedTuple):
    """One job. Its values are inputs of later steps."""

    job: Job
    values: tuple[Value, ...]


class Term(NamedTuple):
    """A value that is part of a buffer's gradient."""

    buffer: str
    grid: Grid | None  # that the buffer is broadcast to; None for an array
    value: str


class Backward(NamedTuple):
    steps: tuple[Step, ...]
    terms: tuple[Term, ...]


def passes_straight_through(recipe: Recipe) -> bool:
    """Whether the gradient of `x` is that of the decoded values."""
    quantizer = find_quantizer(recipe := unrolled(recipe))
    if not quantizer or quantizer.end is not recipe.decode:
        return False
    start = unrounded([quantizer.start])[quantizer.start]
    return (start.args[0] if isinstance(start, Resize) else start) is recipe.x


def reads_x(recipe: Recipe) -> bool:
    """Whether the gradient of `x` depends on `x`, as it does not through a rotation."""
    return any("x" in step.job.inputs for step in backward(recipe, {}, ["x"]).steps)


def backward(recipe: Recipe, given: jobs.Given, wanted: Collection[str], grouped: bool = False) -> Backward:
    """The steps that give the gradients of the `wanted` buffers. One that has no term has a gradient of 0.

    Under offsets, which `grouped` says, one given value serves all the blocks of rows of a group.
    """
    type = recipe.x.type or F32
    found = list(_terms(unrolled(recipe), given, Input(Grid(recipe.frame), (), GRADIENT, type), wanted))
    found = [
        (leaf, _down_group(term) if grouped and isinstance(leaf, Input) else term) for leaf, term in found
    ]
    # The kernel rounds the gradient of `x`. The others stay float32, as they may still be summed.
    summed = {term for leaf, term in found if _buffer(leaf) != "x"}
    types = {term: type for _, term in found if term not in summed}
    steps, names = _in_steps(f"backward_{recipe.name}", [term for _, term in found], types)
    terms = (
        Term(_buffer(leaf), leaf.grid if isinstance(leaf, Input) else None, names[t]) for leaf, t in found
    )
    return Backward(steps, tuple(terms))


def _terms(
    recipe: Recipe, given: jobs.Given, gradient: Node, wanted: Collection[str]
) -> Iterator[tuple[Node, Node]]:
    """Each node that reads a wanted buffer, and a term of its gradient."""
    decode, *quantizer = jobs.with_given([recipe.decode, *(find_quantizer(recipe) or ())], recipe, given)
    decode, *quantizer = _without_loops([decode, *quantizer], wanted)
    if gradient.grid != decode.grid:
        gradient = Resize(decode.grid, (gradient,))
    leaves = [node for node in graph.walk([decode, *quantizer]) if _buffer(node) in wanted]
    start, end = quantizer or (decode, decode)
    # A node of its own, so that its gradient is found even where only the quantizer's inputs are wanted.
    passed = Broadcast(end.grid, (start,))
    (decode,) = graph.substitute([decode], {end: passed})
    exact = unrounded([decode, passed])
    outer = adjoints(exact[decode], gradient, [exact.get(node, node) for node in (*leaves, passed)])
    found = list(outer.items())
    if quantizer and exact[passed] in outer:
        found += adjoints(end, outer[exact[passed]], leaves, stop=start).items()
    for node, term in found:
        if _buffer(node) in wanted:
            if isinstance(node, Lookup):
                indices = (graph.broadcast(index, node.grid) for index in node.args)
                term = Scatter(node.grid, (term, *indices), node.array)
            yield node, term


def _without_loops(roots: list[Node], wanted: Collection[str]) -> list[Node]:
    """The roots with the loops unrolled through which the wanted buffers may get a gradient."""
    reached = downstream((node for node in graph.walk(roots) if _buffer(node) in wanted), roots)
    return unroll(roots, lambda final: (final in reached or bool(final.loops)) and not is_a_turn(final))


def _buffer(node: Node) -> str:
    """The name of the caller's tensor that the node reads, if any."""
    if isinstance(node, Lookup) and node.array.values is None:
        return node.array.name
    return node.name if isinstance(node, Input) else ""


def _down_group(term: Node) -> Node:
    """The term summed down a group's blocks of rows, unless the caller gives a value for each row."""
    grid = term.grid
    if grid.block.rows == WHOLE or (grid.block.rows == 1 and not grid.frame.pads_rows):
        return term
    return Reduce(grid.per(Block(WHOLE, grid.block.cols)), (term,), Reduction.SUM)


def _in_steps(
    name: str, results: list[Node], types: Mapping[Node, Number]
) -> tuple[tuple[Step, ...], dict[Node, str]]:
    """The steps, cut after each join and scatter, and the name of each node that a step stores."""
    names: dict[Node, str] = {}
    depths: dict[Node, int] = {}
    cut: dict[Node, Node] = {}
    outputs: dict[int, list[Output]] = defaultdict(list)
    values: dict[int, list[Value]] = defaultdict(list)
    for node in graph.walk(results):
        depths[node] = max((depths[arg] + isinstance(arg, Join | Scatter) for arg in node.args), default=0)
        cut[node] = replace(node, args=tuple(cut[arg] for arg in node.args)) if node.args else node
        if isinstance(node, Join | Scatter) or node in results:
            names[node], type = f"{PREFIX}value{len(names)}", types.get(node, F32)
            own = _outputs(names[node], cut[node], type)
            outputs[depths[node]] += own
            values[depths[node]].append(Value(names[node], node, type, tuple(o.tensor.name for o in own)))
        if isinstance(node, Join | Scatter):
            cut[node] = Input(node.grid, (), names[node], types.get(node, F32))
    ordered = (Step(Job(name, tuple(outputs[depth])), tuple(values[depth])) for depth in sorted(values))
    return tuple(ordered), names


def _outputs(name: str, node: Node, type: Number) -> list[Output]:
    def stored(name: str, values: Node, type: Number) -> Output:
        return Output(plain(name, type, values.grid), (Encode(values.grid, (values,), type),))

    match node:
        case Scatter():
            return [stored(f"{name}_{place}", arg, F32) for place, arg in enumerate(node.args)]
        case Join():
            # A record of a run of each part lies in memory as the whole does.
            parts = [stored(f"{name}_{place}", part, type) for place, part in enumerate(node.args)]
            run = Block(1, node.args[0].grid.frame.split.run or WHOLE)
            record = Stored(name, tuple(part.tensor.planes[0] for part in parts), run)
            return [Output(record, tuple(part.codes[0] for part in parts))]
    return [stored(name, node, type)]
