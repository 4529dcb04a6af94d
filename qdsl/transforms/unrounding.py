"""A graph's arithmetic without its roundings, and the edges along which values flow."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from qdsl.model import graph
from qdsl.model.graph import Apply, Decode, Encode, Final, Input, Lookup, Node, Op, Pick, Reduce, Reinterpret

TO_INTEGERS = Op.RINT, Op.FLOOR, Op.CEIL, Op.TRUNC
TO_POWERS = Op.POW2_FLOOR, Op.POW2_CEIL


def selectors(node: Node) -> range:
    """The places of the arguments that only choose among values: a condition, indices, codes or a search."""
    match node:
        case Apply(op=Op.WHERE) | Reinterpret() | Final():
            return range(1)
        case Pick():
            return range(1, 2)
        case Lookup():
            return range(len(node.args))
    return range(0)


def carriers(node: Node) -> list[Node]:
    """The arguments whose values flow into the node's."""
    return [arg for place, arg in enumerate(node.args) if place not in selectors(node)]


def elementwise_carriers(node: Node) -> list[Node]:
    """As `carriers`, but a reduction has none: it is a statistic of the values, such as a scale."""
    return [] if isinstance(node, Reduce) else carriers(node)


def downstream(
    sources: Iterable[Node],
    roots: Sequence[Node],
    args: Callable[[Node], Sequence[Node]] = lambda node: node.args,
) -> set[Node]:
    """The sources, and every node under the roots that depends on one through `args`."""
    found = set(sources)
    for node in graph.walk(roots):
        if not found.isdisjoint(args(node)):
            found.add(node)
    return found


def with_carriers(old: Node, new: Node) -> Node:
    """A rebuilt node that chooses as the old one did: its condition or indices are the old ones."""
    args = tuple((old if place in selectors(old) else new).args[place] for place in range(len(old.args)))
    return old if args == old.args else replace(new, args=args)


def without_rounding(node: Node) -> Node:
    """The value that a rounding rounds, on its grid. Any other node is returned as it is."""
    match node:
        case Decode(args=(Encode(args=(value,)),)):
            return graph.broadcast(value, node.grid)
        case Apply(op=op, args=(value,)) if op in TO_INTEGERS:
            return value
        case Apply(op=op, args=(value,)) if op in TO_POWERS:
            return graph.apply(Op.ABS, value)
    return node


def unrounded(roots: Sequence[Node], drops: Callable[[Node], bool] = lambda _: True) -> dict[Node, Node]:
    """Each node's counterpart when the roundings that `drops` accepts do nothing, and do not saturate.

    Some roundings are arithmetic on whole numbers, and stay: those of indices, those that only a condition
    uses, and those that follow from constants and places alone, as in `mod(pos(8), 2)`.
    """
    carried = graph.walk(roots, carriers)
    given = (node for node in carried if isinstance(node, Input | Lookup) and not _is_fixed(node))
    dropped = {node for node in downstream(given, roots, carriers).intersection(carried) if drops(node)}

    def change(old: Node, new: Node) -> Node:
        node = new if isinstance(old, Apply) else with_carriers(old, new)
        return without_rounding(node) if old in dropped else node

    return graph.rebuilt(roots, change)


def _is_fixed(node: Node) -> bool:
    return isinstance(node, Lookup) and node.array.values is not None
