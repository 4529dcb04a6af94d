"""Where in a format's graph the quantizer lies: the part that gives back its own input, but for error.

In most formats that is everything from `x` to `decode`. One that rotates `x` first has a quantizer that
starts at the rotated values. The many ways of writing a scale and undoing it are told from a change of the
values by evaluating them, and not by their shape.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qdsl.model import graph
from qdsl.model.graph import Butterfly, Decode, Encode, Input, Node, Op, Resize
from qdsl.model.numbers import F32, Float
from qdsl.model.recipe import Recipe
from qdsl.transforms import probes
from qdsl.transforms.unrounding import (
    carriers,
    downstream,
    elementwise_carriers,
    unrounded,
    with_carriers,
    without_rounding,
)


class Quantizer(NamedTuple):
    """`end` stands for `start`, and nothing after it reads `x` in any other way."""

    start: Node
    end: Node


@lru_cache(maxsize=256)
def find_quantizer(recipe: Recipe) -> Quantizer | None:
    """The one that ends last. None if no value of the format stands for an earlier one."""
    decode, x = recipe.decode, recipe.received
    nodes = graph.walk([decode])
    if x.grid != decode.grid:
        x = next((n for n in nodes if isinstance(n, Resize)), Resize(decode.grid, (x,)))
    reached = downstream([x], [decode])
    fields = {field.codes for field in recipe.fields if field.codes in reached}
    if decode not in reached:
        return Quantizer(x, decode)  # its codes are given
    stored, flowing = downstream(fields, [decode]), downstream([x], [decode], elementwise_carriers)
    waists = [node for node in _waists([n for n in nodes if n in reached]) if node.grid == decode.grid]
    starts = [node for node in waists if node in flowing and node not in stored and _is_value(node)]
    carried = set(graph.walk([decode], carriers))
    ends = [
        node for node in waists if node in carried and _is_value(node) and fields <= set(graph.walk([node]))
    ]
    unstaged: dict[Node, Node] = {x: Input(x.grid, (), "x", F32)}  # stages may yield values of any size
    for end in reversed(ends):
        errors = {start: _error(*graph.substitute([start, end], unstaged)) for start in starts}
        # Of starts that are as good as each other, the first.
        start = min(errors, key=errors.__getitem__)
        if errors[start] < np.inf:
            return Quantizer(start, end)
    if decode in downstream([x], [decode], carriers):
        return None
    # The codes only index something, such as a given codebook, that a probe cannot guess.
    rotated = any(isinstance(node, Butterfly) and node is not x for node in reached & set(graph.walk(starts)))
    return Quantizer(starts[-1] if rotated else x, decode)


@lru_cache(maxsize=256)
def ideal(recipe: Recipe) -> tuple[Node, ...]:
    """What each stage yields, and then the decoded values, if the quantizer made no error."""
    quantizer = find_quantizer(recipe)
    exact = {quantizer.end: quantizer.start} if quantizer else {}
    return tuple(graph.substitute([*recipe.yields, recipe.decode], exact))


def _waists(nodes: list[Node]) -> list[Node]:
    """Of nodes in order, those through which every path from the first to the last passes."""
    places = {node: place for place, node in enumerate(nodes)}
    found, earliest = [], len(nodes)
    for place, node in reversed(list(enumerate(nodes))):
        if earliest >= place:
            found.append(node)
        earliest = min([earliest, *(places[arg] for arg in node.args if arg in places)])
    return found[::-1]


def _is_value(node: Node) -> bool:
    return not isinstance(node, Encode) and not graph.is_truth(node)


@np.errstate(all="ignore")
def _error(start: Node, end: Node) -> float:
    """How far `end` is from `start`, or Inf if it does not follow it.

    It follows if, with the scales held still and no rounding, a small change comes through whole wherever it
    is not clipped or pruned. Through a search or a sign none comes, and there the values must correlate.
    """
    base, nudge = (Input(start.grid, (), name, F32) for name in (".base", ".nudge"))
    (real,) = graph.substitute([end], {start: base})
    moved = graph.apply(Op.ADD, base, graph.apply(Op.MULTIPLY, base, _small(nudge)))
    nodes = [base, moved, _held_still(real, base, base), _held_still(real, base, moved)]
    cols = probes.width_for([end])
    before, after, decoded_before, decoded_after = probes.sample(nodes, cols)
    change = after - before
    slopes = ((decoded_after - decoded_before) / change)[np.abs(change) > 0.01]
    whole, blocked = np.abs(slopes - 1) < 2e-3, np.abs(slopes) < 2e-3
    wanted, found = probes.sample([start, end], cols)
    if whole.any():
        follows = np.all(np.abs(slopes - 0.5) < 0.502) and np.mean(whole | blocked) > 0.9
    else:
        follows = blocked.all() and np.vdot(wanted, found) > 0.5 * _norm(wanted) * _norm(found)
    return _norm(np.nan_to_num(found - wanted)) if follows else np.inf


def _norm(values: probes.Values) -> float:
    return float(np.linalg.norm(values))


def _small(node: Node) -> Node:
    return graph.apply(Op.MULTIPLY, node, graph.constant(node.grid, 1 / 64))


def _held_still(end: Node, start: Node, values: Node) -> Node:
    """`end`, unrounded, for other values than those of `start`, which still decide scales and branches."""
    flowing = downstream([start], [end], elementwise_carriers)
    # Some encoders divide by a scale before it is rounded to the float that is stored.
    scales = unrounded([end], lambda node: isinstance(node, Decode) and isinstance(node.type, Float))

    def change(old: Node, new: Node) -> Node:
        if old not in flowing:
            return scales[old]
        return values if old is start else without_rounding(with_carriers(old, new))

    return graph.rebuild([end], change)[0]
