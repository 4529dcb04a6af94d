"""Whether a format's decoded values are those of `x`, and whether two formats' rotations cancel in a GEMM.

A rotation is a link of the chain that mixes, moves or negates elements in a fixed way: `hadamard`, `pick`,
signs. Any other stage, such as a norm or a positive factor, is a function that the user asked for. A plain
operand, which has no format, is None.
"""

from functools import lru_cache
from math import lcm

from qdsl.errors import QdslError
from qdsl.model import graph
from qdsl.model.graph import Butterfly, Node
from qdsl.model.recipe import Recipe
from qdsl.transforms import probes
from qdsl.transforms.links import X, links


@lru_cache(maxsize=256)
def keeps_values(recipe: Recipe | None) -> bool:
    """Whether the decoded values stand for `x` itself: nothing rotates them, and no stage changes them."""
    if not all(link.is_linear for link in links(recipe)):
        return False
    decoded = _composed(recipe, all_links=True)
    return decoded is X or probes.agree(*probes.sample([decoded, X], probes.width_for([decoded])))


def is_rotated(recipe: Recipe | None) -> bool:
    """Whether a GEMM with a plain operand would leave a rotation in its result."""
    return not cancel(recipe, None)


@lru_cache(maxsize=1024)
def cancel(a: Recipe | None, w: Recipe | None, width: int | None = None) -> bool:
    """Whether `a @ w.T` is free of the operands' rotations, for rows of any `width` unless one is given."""
    if width is not None and (width % order(a) or width % order(w)):
        return False
    if not any(link.rotates for link in (*links(a), *links(w))):
        return True
    # A stage that only scales may be there to normalise a rotation, or for its own sake.
    return any(_keep_products(_composed(a, every), _composed(w, every), width) for every in (True, False))


def are_exact(a: Recipe | None, w: Recipe | None) -> bool:
    """Whether the product of the decoded operands stands for that of the operands themselves."""
    if not all(link.is_linear for link in (*links(a), *links(w))):
        return False
    return _keep_products(_composed(a, all_links=True), _composed(w, all_links=True))


def require_cancelling(a: Recipe | None, w: Recipe | None, width: int | None = None) -> None:
    """Refuses operands whose product would be that of rotated values, which is unrelated to the right one."""
    if cancel(a, w, width):
        return
    first, second = ("plain values" if recipe is None else recipe.name for recipe in (a, w))
    remedy = "give both operands the same rotation, or neither any"
    if width is not None and cancel(a, w):
        remedy = f"rows must be a multiple of {lcm(order(a), order(w))} wide, and are {width}"
    raise QdslError(f"the rotations of {first} and {second} do not cancel in their product; {remedy}")


def order(recipe: Recipe | None) -> int:
    """The number of neighbours in a row that the format's rotations mix. A row must hold a multiple of it."""
    nodes = graph.walk(link.linear_part for link in links(recipe) if link.rotates)
    return max((2 * node.stride for node in nodes if isinstance(node, Butterfly)), default=1)


def _composed(recipe: Recipe | None, all_links: bool) -> Node:
    values: Node = X
    for link in links(recipe):
        if all_links or link.rotates:
            (values,) = graph.substitute([link.linear_part], {X: values})
    return values


def _keep_products(left: Node, right: Node, width: int | None = None) -> bool:
    if left is right is X:
        return True
    cols = width or probes.width_for([left, right])
    (x, new_x), (y, new_y) = probes.sample([X, left], cols, "a"), probes.sample([X, right], cols, "w")
    return probes.agree(new_x[:64] @ new_y[:64].T, x[:64] @ y[:64].T)
