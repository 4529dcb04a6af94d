"""Where in a format's graph the quantizer lies: the part that gives back its own input, but for error.

In most formats that is everything from `x` to `decode`. One that rotates `x` first has a quantizer that
starts at the rotated values. The many ways of writing a scale and undoing it are told from a change of the
values by evaluating them, and not by their shape.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qdsl.model import graph
from qdsl.model.graph import (
    Apply,
    Butterfly,
    Concat,
    Constant,
    Decode,
    Encode,
    Input,
    Loop,
    Node,
    Op,
    Reinterpret,
    Resize,
    Slice,
)
from qdsl.model.numbers import F32, Float
from qdsl.model.recipe import Recipe
from qdsl.transforms import probes
from qdsl.transforms.unrolling import unrolled
from qdsl.transforms.unrounding import (
    carriers,
    downstream,
    elementwise_carriers,
    unrounded,
    with_carriers,
    without_rounding,
)


class Quantizer(NamedTuple):
    """A quantizer's ends: `end` stands for `start`, and nothing after it reads `x` in any other way."""

    start: Node
    end: Node


@lru_cache(maxsize=256)
def find_quantizer(recipe: Recipe) -> Quantizer | None:
    """The quantizer that ends last. None if no value of the format stands for an earlier one.

    The recipe must be unrolled.
    """
    return _search(recipe.received, recipe.decode, {field.codes for field in recipe.fields})


def _search(x: Node, decode: Node, fields: set[Node]) -> Quantizer | None:
    if x.grid != decode.grid:
        x = next((n for n in graph.walk([decode]) if isinstance(n, Resize)), Resize(decode.grid, (x,)))
    reached = downstream([x], [decode])
    if decode not in reached:
        return Quantizer(x, decode)  # its codes are given
    starts, ends = _candidates(x, decode, fields & reached)
    unstaged: dict[Node, Node] = {x: Input(x.grid, (), "x", F32)}  # stages may yield values of any size
    for end in reversed(ends):
        errors = {start: _error(*graph.substitute([start, end], unstaged)) for start in starts}
        start = min(errors, key=errors.__getitem__)  # of equals, the first
        if errors[start] < np.inf:
            return Quantizer(start, end)
    if isinstance(decode, Concat) and (by_range := _by_range(x, decode, fields)):
        return by_range
    if decode in downstream([x], [decode], carriers):
        return None
    # The codes only index something that a probe cannot guess, such as a given codebook.
    rotated = any(isinstance(node, Butterfly) for node in downstream([x], starts) - {x})
    return Quantizer(starts[-1] if rotated else x, decode)


def _by_range(x: Node, decode: Concat, fields: set[Node]) -> Quantizer | None:
    """The ranges' own quantizers as one, if each ends its range. Some may start after a rotation."""
    starts = []
    for part in decode.args:
        slices = (n for n in graph.walk([part]) if isinstance(n, Slice) and n.args == (x,))
        found = _search(next(slices, Slice(part.grid, (x,))), part, fields)
        if not found or found.end is not part:
            return None
        starts.append(found.start)
    return Quantizer(Concat(decode.grid, tuple(starts)), decode)


@lru_cache(maxsize=256)
def ideal(recipe: Recipe) -> tuple[Node, ...]:
    """What each stage yields, and then the decoded values, if the quantizer made no error."""
    quantizer = find_quantizer(recipe := unrolled(recipe))
    exact = {quantizer.end: quantizer.start} if quantizer else {}
    return tuple(graph.substitute([*recipe.yields, recipe.decode], exact))


def _candidates(x: Node, decode: Node, fields: set[Node]) -> tuple[list[Node], list[Node]]:
    """The values that all of `x` passes through before any field, and those after all the fields."""
    reached, carried = downstream([x], [decode]), set(graph.walk([decode], carriers))
    waists = _waists([node for node in graph.walk([decode]) if node in reached])
    values = [node for node in waists if node.grid == decode.grid and _has_values(node)]
    early = downstream([x], [decode], elementwise_carriers) - downstream(fields, [decode])
    starts = [node for node in values if node is x or (node in early and not _only_errs(node))]
    return starts, [node for node in values if node in carried and fields <= set(graph.walk([node]))]


def _has_values(node: Node) -> bool:
    """Whether the node is one grid of numbers."""
    return not (node.loops or isinstance(node, Encode | Reinterpret | Loop) or graph.is_truth(node))


def _only_errs(node: Node) -> bool:
    """Whether the node rounds, or clips at a constant. That is the quantizer's own work."""
    clips = isinstance(node, Apply) and node.op in (Op.MIN, Op.MAX)
    return without_rounding(node) is not node or (clips and any(isinstance(a, Constant) for a in node.args))


def _waists(nodes: list[Node]) -> list[Node]:
    """Of nodes in order, those through which every path from the first to the last passes."""
    places = {node: place for place, node in enumerate(nodes)}
    found, earliest = [], len(nodes)
    for place, node in reversed(list(enumerate(nodes))):
        if earliest >= place:
            found.append(node)
        earliest = min([earliest, *(places[arg] for arg in node.args if arg in places)])
    return found[::-1]


@np.errstate(all="ignore")
def _error(start: Node, end: Node) -> float:
    """How far `end` is from `start`, or Inf if it does not follow it.

    It follows if, with the scales held still and no rounding, a small change comes through whole wherever it
    is not clipped or pruned. Through a search or a sign none comes, and there the values must correlate.
    """
    base, nudge = (Input(start.grid, (), name, F32) for name in (".base", ".nudge"))
    (real,) = graph.substitute([end], {start: base})
    step = graph.apply(Op.MULTIPLY, nudge, graph.constant(start.grid, 1 / 64))
    moved = graph.apply(Op.ADD, base, graph.apply(Op.MULTIPLY, base, step))
    nodes = [base, moved, _held_still(real, base, base), _held_still(real, base, moved)]
    cols = probes.width_for([end])
    before, after, decoded_before, decoded_after = probes.sample(nodes, cols)
    change = after - before
    slopes = ((decoded_after - decoded_before) / change)[np.abs(change) > 0.01]
    whole, blocked = np.abs(slopes - 1) < 2e-3, np.abs(slopes) < 2e-3
    wanted, found = probes.sample([start, end], cols)
    if whole.any():
        follows = np.all(whole | blocked | ((slopes > 0) & (slopes < 1))) and np.mean(whole | blocked) > 0.9
    else:
        follows = blocked.all() and np.vdot(wanted, found) > 0.5 * _norm(wanted) * _norm(found)
    is_close = follows or _is_refitted(slopes[~blocked], wanted, found)
    return _norm(np.nan_to_num(found - wanted)) if is_close else np.inf


def _is_refitted(slopes: probes.Values, wanted: probes.Values, found: probes.Values) -> bool:
    """Whether the scales were fitted to the codes once those were chosen.

    A change then comes through a little larger in one block and smaller in another. Each row's decoded values
    have a size between that of the least error and that of no bias.
    """
    products = (wanted * found).sum(1)
    least_error, no_bias = products / (found * found).sum(1), (wanted * wanted).sum(1) / products
    excess = np.maximum(np.maximum(least_error - 1, 1 - no_bias), 0)
    scatter = slopes.size and 0 < slopes.min() < slopes.max() - 2e-3
    return bool(scatter and excess.max() < 0.1 and excess.mean() < 0.02 and np.all(no_bias < 2 * least_error))


def _norm(values: probes.Values) -> float:
    return float(np.linalg.norm(values))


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
