"""Blocks whose sides are not powers of two, as smaller ones whose sides are.

A stage's edges cut through a block of 96 columns, but never through one of 32. So the decode gets a value
for each 32, and three of those gather the same code.
"""

from dataclasses import replace

from qdsl.codegen.nodes import (
    CoveringOrdinal,
    DecodeMinusZero,
    Gather,
    Invert,
    Join,
    MultiplyAdd,
    OnePlusExp,
    Read,
    Round,
)
from qdsl.model import graph
from qdsl.model.graph import Apply, Constant, Decode, Encode, Lookup, Node, Reinterpret
from qdsl.model.grids import WHOLE, Block
from qdsl.model.numbers import Mode

_CELLWISE = (
    *(Apply, Constant, Decode, Encode, Lookup, Reinterpret, graph.Broadcast),
    *(DecodeMinusZero, Invert, Join, MultiplyAdd, OnePlusExp, Read, Round),
)


def dividing(block: Block) -> Block:
    """The largest block of powers of two that divides a block."""
    return Block(*(side if side == WHOLE else side & -side for side in block))


def with_even_blocks(root: Node) -> Node:
    """The same weights from blocks of powers of two, unless something depends on where an odd one begins."""
    nodes = graph.walk([root])
    odd = {node for node in nodes if dividing(node.grid.block) != node.grid.block}
    touched = (node for node in nodes if node in odd or not odd.isdisjoint(node.args))
    if not all(map(_is_cellwise, touched)):
        return root
    return graph.rebuild([root], lambda original, node: _divided(node) if original in odd else node)[0]


def _is_cellwise(node: Node) -> bool:
    return type(node) in _CELLWISE and not (isinstance(node, Encode) and node.mode is Mode.STOCHASTIC)


def _divided(node: Node) -> Node:
    grid = node.grid.per(dividing(node.grid.block))
    if not isinstance(node, Read):
        return replace(node, grid=grid)
    row = Block(node.grid.block.rows, WHOLE)
    columns = grid.per(Block(WHOLE, grid.block.cols))
    return Gather(
        grid, (CoveringOrdinal(columns, (), node.grid, row, label="ordinal"), node), label=node.label
    )
