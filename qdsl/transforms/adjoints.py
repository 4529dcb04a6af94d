"""Reverse-mode differentiation of a graph, in nodes of the same graph. Roundings pass straight through."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import reduce

from qdsl.errors import QdslError
from qdsl.model import graph
from qdsl.model.graph import (
    Apply,
    Constant,
    Final,
    Input,
    Node,
    Op,
    Position,
    Reduce,
    Reduction,
    apply,
    broadcast,
)
from qdsl.model.grids import ROW, Block, Frame, Grid, Range
from qdsl.model.numbers import F32, Exponent, Float, Integer, Number
from qdsl.model.storage import Array
from qdsl.transforms.unrolling import MOST_NODES, is_a_turn
from qdsl.transforms.unrounding import TO_INTEGERS, TO_POWERS, carriers, downstream

# The buffers that a backward pass adds start with this.
PREFIX = "backward."

# The inputs that number the rows of all the matrices of a call, and how far float32 counts.
ROW_NUMBERS, MOST_PLACES = f"{PREFIX}rows", 1 << 24

_LN2 = 0.6931471824645996  # a float32


@dataclass(frozen=True, eq=False)
class Join(Node):
    """The elements whose parts are the arguments. It undoes a split, and only storing can do that."""


@dataclass(frozen=True, eq=False)
class Scatter(Node):
    """Zeros, with each value of the first argument added at the place that the others give.

    The place is a row number and a column of the node's elements, or else the indices of the array.
    """

    array: Array | None = None


def adjoints(
    root: Node, gradient: Node, leaves: Collection[Node], stop: Node | None = None
) -> dict[Node, Node]:
    """The gradient of each node between the leaves and the root, on its grid. None passes through `stop`."""

    def args(node: Node) -> list[Node]:
        return [] if node is stop else carriers(node)

    reached = downstream(set(leaves) - {stop}, [root], lambda node: () if node is stop else node.args)
    _require_unrolled(graph.walk([root], args), reached)
    wanted = downstream(leaves, [root], args) - {stop}
    terms: dict[Node, list[Node]] = defaultdict(list, {root: [gradient]})
    parts: dict[Node, dict[int, Node]] = defaultdict(dict)
    found = {}
    for node in reversed(graph.walk([root], args)):
        if node in parts:
            terms[node].append(_joined(node, parts[node]))
        if node not in wanted or not terms[node]:
            continue
        found[node] = _total(terms[node], node.grid)
        if isinstance(node, graph.Part):
            parts[node.args[0]][node.index] = found[node]
            continue
        for arg, term in _pulled_back(node, found[node]):
            terms[arg].append(term)
    return found


def _require_unrolled(carried: list[Node], reached: set[Node]) -> None:
    """Refuses a loop that was too long to unroll, if a gradient would pass through it."""
    for node in carried:
        if isinstance(node, Final) and node in reached and not is_a_turn(node):
            raise QdslError(
                f"a gradient cannot pass through a loop of over {MOST_NODES} operations once unrolled"
            )


def _total(terms: list[Node], grid: Grid) -> Node:
    """The terms' sum on a grid. They are added before they are reduced, since a scale's nearly cancel."""
    by_grid = defaultdict(list)
    for term in terms:
        by_grid[term.grid].append(term)
    sums = (reduce(_add, alike) for alike in by_grid.values())
    return reduce(
        _add, (each if each.grid == grid else Reduce(grid, (each,), Reduction.SUM) for each in sums)
    )


def _joined(whole: Node, parts: dict[int, Node]) -> Node:
    grid = next(iter(parts.values())).grid
    zero = broadcast(graph.constant(grid, 0), grid)
    return Join(Grid(whole.grid.frame), tuple(parts.get(i, zero) for i in range(grid.frame.split.parts)))


def _pulled_back(node: Node, g: Node) -> Iterator[tuple[Node, Node]]:
    """Each argument and its share of the node's gradient, on a grid that is at least as fine as its own."""
    match node:
        case Apply():
            yield from zip(carriers(node), _through_operation(node, g), strict=True)
        case graph.Encode(args=(value,)):
            yield value, _unless_saturated(value, node.type, g)
        case graph.Decode(args=(value,)) | graph.Broadcast(args=(value,)):
            yield value, g
        case graph.Butterfly(args=(value,)):
            yield value, graph.Butterfly(node.grid, (g,), node.stride)
        case graph.Resize(args=(value,)):
            yield value, graph.Resize(Grid(value.grid.frame), (g,))
        case graph.Concat():
            yield from ((part, graph.Slice(part.grid, (g,))) for part in node.args)
        case graph.Slice(args=(value,)):
            yield value, _among_zeros(g, value.grid.frame)
        case Reduce(args=(value,)):
            yield value, _through_reduction(node, value, g)
        case graph.Pick(args=(value, index)):
            places = (graph.Pick(node.grid, (place, index), node.block) for place in _places(value.grid))
            yield value, Scatter(Grid(value.grid.frame), (g, *places))


def _among_zeros(g: Node, frame: Frame) -> Node:
    """A range's gradient in the whole frame. One value for all its columns goes to the first."""
    columns, block = g.grid.frame.range, Block(g.grid.block.rows, 1)
    if g.grid.block != block:
        first = Position(g.grid.per(block), (), MOST_PLACES)
        g = _only(apply(Op.EQUAL, first, graph.constant(g.grid, 0)), g)
    sides = (
        replace(columns, start=a, stop=b) for a, b in ((0, columns.start), (columns.stop, columns.width))
    )
    before, after = (
        [broadcast(graph.constant(grid := Grid(frame.then(side), block), 0), grid)] * (side.start < side.stop)
        for side in sides
    )
    return graph.Concat(Grid(frame, block), (*before, g, *after))


def _through_operation(node: Apply, g: Node) -> list[Node]:
    a, b = node.args[0], node.args[-1]
    match node.op:
        case Op.ADD:
            return [g, g]
        case Op.SUBTRACT:
            return [g, apply(Op.NEGATE, g)]
        case Op.NEGATE:
            return [apply(Op.NEGATE, g)]
        case Op.MULTIPLY:
            return [_chained(Op.MULTIPLY, g, b), _chained(Op.MULTIPLY, g, a)]
        case Op.DIVIDE:
            share = _chained(Op.DIVIDE, g, b)
            return [share, apply(Op.NEGATE, _chained(Op.MULTIPLY, share, node))]
        case Op.SQRT:
            return [_chained(Op.DIVIDE, g, _add(node, node))]
        case Op.EXP:
            return [_chained(Op.MULTIPLY, g, node)]
        case Op.LOG2:
            return [_chained(Op.DIVIDE, g, apply(Op.MULTIPLY, a, graph.constant(g.grid, _LN2)))]
        case Op.WHERE:
            return [_only(a, g), apply(Op.WHERE, a, graph.constant(g.grid, 0), g)]
        case Op.MIN | Op.MAX:
            return [_through_choice(node, a, b, g), _through_choice(node, b, a, g)]
        case op if op is Op.ABS or op in TO_POWERS:
            return [_with_sign_of(a, g)]
    assert node.op in TO_INTEGERS
    return [g]


def _through_choice(chosen: Node, own: Node, other: Node, g: Node) -> Node:
    """The gradient of an operand of `min` or `max`.

    A tie is shared, as in torch.maximum, unless it is with a constant, as in torch.clamp.
    """
    if not isinstance(other, Constant):
        half = apply(Op.MULTIPLY, g, graph.constant(g.grid, 0.5))
        g = apply(Op.WHERE, apply(Op.EQUAL, own, other), half, g)
    return _only(apply(Op.EQUAL, own, chosen), g)


def _through_reduction(node: Reduce, value: Node, g: Node) -> Node:
    """The gradient of a reduction's argument. The values that tie for an extreme share it."""
    if node.kind in graph.SUMS:
        return broadcast(g, graph.finest([value, node]))
    is_amax = node.kind is Reduction.AMAX
    won = apply(Op.EQUAL, apply(Op.ABS, value) if is_amax else value, node)
    winners = Reduce(node.grid, (_only(won, graph.constant(g.grid, 1)),), Reduction.SUM)
    share = _only(won, apply(Op.DIVIDE, g, winners))
    return _with_sign_of(value, share) if is_amax else share


def _unless_saturated(value: Node, type: Number, g: Node) -> Node:
    match type:
        case Float(saturates=False):
            return g
        case Float():
            lowest = -type.largest * type.signed
        case Integer():
            lowest = type.lowest
        case Exponent():
            lowest = type.smallest
        case _:
            lowest = min(type.values)
    above = apply(Op.AT_LEAST, value, graph.constant(g.grid, float(lowest)))
    below = apply(Op.AT_MOST, value, graph.constant(g.grid, float(type.largest)))
    return _only(apply(Op.AND, above, below), g)


def _places(grid: Grid) -> tuple[Node, Node]:
    """The row number and the column at which each block of a grid starts."""
    rows: Node = Input(grid.per(ROW), (), _row_numbers(grid.frame), F32)
    if grid.block.rows > 1:
        rows = Reduce(grid.per(grid.block.coarsest(ROW)), (rows,), Reduction.LOWEST)
    return broadcast(rows, grid), Position(grid, (), MOST_PLACES)


def _row_numbers(frame: Frame) -> str:
    starts = "".join(f"_{step.start}" for step in frame.steps if isinstance(step, Range))
    return f"{ROW_NUMBERS}{len(frame.steps)}{starts}"


def _chained(op: Op, g: Node, slope: Node) -> Node:
    """The gradient times or over a slope. 0 stays 0, as a branch that was not taken may have Inf or NaN."""
    result = apply(op, g, slope)
    return (
        result
        if isinstance(slope, Constant)
        else _only(apply(Op.UNEQUAL, g, graph.constant(g.grid, 0)), result)
    )


def _with_sign_of(value: Node, g: Node) -> Node:
    zero = graph.constant(g.grid, 0)
    negative = _only(apply(Op.LESS, value, zero), apply(Op.NEGATE, g))
    return apply(Op.WHERE, apply(Op.GREATER, value, zero), g, negative)


def _only(condition: Node, g: Node) -> Node:
    return apply(Op.WHERE, condition, g, graph.constant(g.grid, 0))


def _add(a: Node, b: Node) -> Node:
    return apply(Op.ADD, a, b)
