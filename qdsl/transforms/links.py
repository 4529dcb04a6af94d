"""What each link of a chain does to the values besides quantizing them: a rotation, or another function."""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qdsl.model import graph
from qdsl.model.graph import Apply, Broadcast, Butterfly, Constant, Input, Node, Op, Pick, Reduce, Reduction
from qdsl.model.grids import Frame, Grid, Range
from qdsl.model.numbers import F32
from qdsl.model.recipe import Recipe
from qdsl.transforms import probes
from qdsl.transforms.quantizers import ideal
from qdsl.transforms.unrounding import carriers, downstream, elementwise_carriers, unrounded

# What a link receives.
X = Input(Grid(Frame()), (), "x", F32)


class Link(NamedTuple):
    """A stage, or the final format without its quantizer."""

    linear_part: Node  # of X: what is left without rounding, norms and activation functions
    is_linear: bool  # only rounding was left out
    rotates: bool


@lru_cache(maxsize=256)
def links(recipe: Recipe | None) -> tuple[Link, ...]:
    return () if recipe is None else tuple(_link(*pair) for pair in pairwise([recipe.x, *ideal(recipe)]))


def _link(x: Node, result: Node) -> Link:
    def flatten(old: Node, new: Node) -> Node:
        if old is x:
            return X
        if isinstance(old, graph.Resize):
            return new.args[0]
        ranges = tuple(step for step in new.grid.frame.steps if isinstance(step, Range))
        return replace(new, grid=Grid(Frame(ranges), new.grid.block))

    (result,) = graph.rebuild([result], flatten)
    result = unrounded([result])[result]
    varying = downstream([X], [result])
    if result in varying and all(_is_linear(node, varying) for node in varying - {X}):
        return Link(result, True, result is not X and _rotates(result, alone=True))
    part = _linear_part(result, varying)
    return Link(part, False, part is not X and _rotates(part, alone=False))


def _is_linear(node: Node, varying: set[Node]) -> bool:
    varies = [arg in varying for arg in node.args]
    offsets = [arg for arg in carriers(node) if arg not in varying and not _is_zero(arg)]
    match node:
        case (
            Butterfly()
            | Broadcast()
            | graph.Slice()
            | Apply(op=Op.NEGATE)
            | Reduce(kind=Reduction.SUM | Reduction.SUM_IN_ORDER)
        ):
            return True
        case Apply(op=Op.ADD | Op.SUBTRACT) | graph.Concat():
            return not offsets
        case Apply(op=Op.WHERE):
            return not offsets and not varies[0]
        case Apply(op=Op.MULTIPLY):
            return not all(varies)
        case Apply(op=Op.DIVIDE) | Pick():
            return not varies[1]
    return False


def _is_zero(node: Node) -> bool:
    return isinstance(node, Constant) and node.value == 0


def _linear_part(result: Node, varying: set[Node]) -> Node:
    """The linear steps after the last activation function, and before it if they mix elements.

    A norm's factor is dropped, and so is a clip that follows a Hadamard transform.
    """
    flowing = downstream([X], [result], elementwise_carriers)
    parts: dict[Node, Node] = {X: X}
    bases: dict[Node, Node] = {X: X}  # the node that each part takes for X
    mixed: set[Node] = set()
    for node in graph.walk([result]):
        if node is X or node not in flowing:
            continue
        sources = [arg for arg in carriers(node) if arg in flowing]
        statistics = varying.intersection(node.args) - flowing
        kept = [arg for arg in sources if arg in mixed]
        if isinstance(node, graph.Concat):
            own = (graph.broadcast(parts.get(arg) or _x_in(arg.grid.frame), arg.grid) for arg in node.args)
            parts[node] = replace(node, args=tuple(own))
            bases[node] = bases[sources[0]] if len({bases[arg] for arg in sources}) == 1 else node
        elif _is_linear(node, varying) and not statistics and len({bases[arg] for arg in sources}) == 1:
            parts[node] = replace(node, args=tuple(parts.get(arg, arg) for arg in node.args))
            bases[node] = bases[sources[0]]
            kept += [node] * isinstance(node, Butterfly | Pick)
        elif kept or (statistics and len(sources) == 1):
            source = (kept or sources)[0]
            parts[node], bases[node] = parts[source], bases[source]
        else:
            parts[node], bases[node] = _x_in(node.grid.frame), node
        if kept:
            mixed.add(node)
    return graph.broadcast(parts.get(result, X), X.grid)


def _x_in(frame: Frame) -> Node:
    """X, or some range of it."""
    return graph.Slice(Grid(frame), (_x_in(Frame(frame.steps[:-1])),)) if frame.steps else X


@np.errstate(all="ignore")
def _rotates(part: Node, alone: bool) -> bool:
    """Whether a linear map does more than scale each element. `alone` says that it is all of its link."""
    if any(isinstance(node, graph.Lookup) and node.array.is_input for node in graph.walk([part])):
        return False  # it turns each row by what the caller looks up, as a rotary embedding does
    cols = probes.width_for([part])
    (x, y), (other_x, other_y) = (probes.sample([X, part], cols, draw) for draw in "ab")
    if probes.agree(y * other_x, other_y * x):
        # A minus sign on all of an activation function is part of the function.
        return bool((y * x < 0).any() and (alone or (y * x > 0).any()))
    if any(isinstance(node, Butterfly | Pick) for node in graph.walk([part])):
        return True
    # Sums can reflect, which keeps angles, or take off a mean, which does not.
    products, wanted = y[:64] @ other_y[:64].T, x[:64] @ other_x[:64].T
    return probes.agree(products * np.linalg.norm(wanted), wanted * np.linalg.norm(products))
