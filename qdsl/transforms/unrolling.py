"""Loops written out turn by turn, for the transforms that follow values from node to node."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import cast

from qdsl.model import graph
from qdsl.model.graph import Apply, Carried, Constant, Encode, Final, Loop, Node, Op, Turn
from qdsl.model.grids import ELEMENT
from qdsl.model.recipe import Recipe
from qdsl.transforms.integer_sums import unbroadcast

# A loop that would unroll to more nodes stays as it is. No spec without loops may be larger.
MOST_NODES = 20_000


@lru_cache(maxsize=256)
def unrolled(recipe: Recipe) -> Recipe:
    """The recipe without the loops that the elements pass through. The rest give statistics or indices."""
    roots = [recipe.decode, *recipe.yields, *(field.codes for field in recipe.fields)]
    decode, *rest = new = unroll(roots, lambda final: final.grid.block == ELEMENT and not is_a_turn(final))
    if new == roots:
        return recipe
    yields, codes = rest[: len(recipe.yields)], rest[len(recipe.yields) :]
    fields = (replace(f, codes=cast(Encode, c)) for f, c in zip(recipe.fields, codes, strict=True))
    return replace(recipe, decode=decode, yields=tuple(yields), fields=tuple(fields))


def unroll(roots: Sequence[Node], wanted: Callable[[Final], bool]) -> list[Node]:
    """The roots with the `wanted` results of loops computed without one, where that is not too long."""
    results: dict[Node, list[Node]] = {}

    def change(old: Node, node: Node) -> Node:
        if not (isinstance(old, Final) and wanted(old)):
            return node
        loop = cast(Loop, node.args[0])
        if loop not in results:
            results[loop] = _turns(loop)
        return results[loop][old.place] if results[loop] else node

    return graph.rebuild(roots, change)


def is_a_turn(final: Final) -> bool:
    """Whether the result only says in which turn something happened."""
    loop = cast(Loop, final.args[0])
    match loop.updates[final.place]:
        case Apply(op=Op.WHERE, args=(_, Turn(), Carried(slot=slot, level=level))):
            starts_constant = isinstance(unbroadcast(loop.initial[final.place]), Constant)
            return starts_constant and (slot, level) == (loop.slots[final.place], loop.level)
    return False


def _turns(loop: Loop) -> list[Node]:
    """The slots' values after the last turn, or none if the loop is too long."""

    def changes(node: Node) -> bool:
        return bool(node.loops >> loop.level & 1)

    body = list(filter(changes, graph.walk(loop.updates, lambda node: node.args if changes(node) else ())))
    if len(body) * loop.turns > MOST_NODES:
        return []
    carried = list(loop.initial)
    for turn in range(loop.turns):
        new = loop.bind(graph.constant(loop.grid, float(turn)), carried)
        for node in (node for node in body if node not in new):
            new[node] = replace(node, args=tuple(new.get(arg, arg) for arg in node.args))
        carried = [new.get(update, update) for update in loop.updates]
    return carried
