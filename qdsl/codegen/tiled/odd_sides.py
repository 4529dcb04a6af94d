"""Sides of blocks and layouts that are not powers of two.

A pass may have one odd side on each axis, such as 96. Its tile numbers the elements as if each run of 96 had
128: the low bits give a place in the run, and the places from 96 on are masked, as those past an edge are.
Every other side must then nest in that numbering: a power of two that divides 96, or 96 times a power of two.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import gcd

from qdsl.codegen.addressing import Addressing
from qdsl.codegen.builder import UntiledError
from qdsl.codegen.layout import is_pow2
from qdsl.model.graph import Butterfly, Node, Pick, Reduce, Reduction
from qdsl.model.grids import AXES, WHOLE, Block, Grid


def least_odd(sides: Iterable[int]) -> int:
    """The least of some sides that is not a power of two, or else 1."""
    return min((side for side in sides if not is_pow2(side)), default=1)


def nests(side: int, odd: int) -> bool:
    """Whether each run of `side` is the elements that some low bits number."""
    return side == WHOLE or (is_pow2(side // odd) and side % odd == 0) or gcd(side, odd & -odd) == side


def odd_sides(nodes: Sequence[Node], planes: Iterable[Addressing] = ()) -> Block:
    """The odd side of each axis of `x`, or 1."""
    blocks = [block for node in nodes for block in _blocks(node)]
    blocks += [block for at in planes for block in _steps(at)]
    return Block(*(least_odd(block[axis] for block in blocks) for axis in AXES))


def require_nesting(nodes: Sequence[Node], odd: Block) -> None:
    """Raises UntiledError if a tile with those odd sides cannot compute the nodes."""
    for node in nodes:
        for block in _blocks(node):
            if not all(map(nests, block, odd)):
                others = " or ".join(str(side) for side in odd if side > 1)
                raise UntiledError(
                    f"its {block} blocks and its side of {others} do not differ by powers of two"
                    if others
                    else f"the sides of its {block} blocks are not powers of two"
                )
        if isinstance(node, Reduce) and node.kind is Reduction.SUM:
            inner, outer = (along_x(each.grid, each.grid.block) for each in (node.args[0], node))
            if any(inner[axis] < odd[axis] < outer[axis] for axis in AXES):
                raise UntiledError("its sum pairs values across the edges of blocks with an odd side")


def along_x(grid: Grid, block: Block) -> Block:
    """A block of the grid's frame, with its sides in the order of the axes of `x`."""
    return Block(*block[::-1]) if grid.frame.flipped else block


def _blocks(node: Node) -> Iterator[Block]:
    """The blocks that a node has values for, or combines values in."""
    yield along_x(node.grid, node.grid.block)
    if isinstance(node, Pick):
        yield along_x(node.grid, node.block)
    if isinstance(node, Butterfly):
        yield along_x(node.grid, Block(1, 2 * node.stride))


def _steps(at: Addressing) -> Iterator[Block]:
    """The elements that each digit of an address steps over."""
    for digit in at.digits:
        if digit.step.constant and at.grid.block[digit.axis] != WHOLE:
            side = at.grid.block[digit.axis] * digit.step.constant
            yield along_x(at.grid, Block(*(side if axis == digit.axis else 1 for axis in AXES)))
