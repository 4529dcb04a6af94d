"""Finds the picks whose index follows from the column alone, and so needs no arithmetic on floats."""

import numpy as np
from numpy.typing import NDArray

from qdsl.codegen.layout import is_pow2
from qdsl.codegen.nodes import CountingOrdinal, Exchange, Ordinal
from qdsl.codegen.variant import Variant
from qdsl.model.folding import by_column
from qdsl.model.graph import Node, Pick, Position, walk
from qdsl.model.grids import COLS, ELEMENT, Block

_WIDEST = 1024


def as_exchange(node: Node, variant: Variant) -> Node:
    """The node as an exchange, if it picks the element whose column differs in one bit, as `rope` does."""
    if not (isinstance(node, Pick) and node.grid.block == node.args[0].grid.block == ELEMENT):
        return node
    if (chosen := _chosen(node.args[0], node.args[1], node.block, variant)) is None:
        return node
    strides = set(chosen ^ np.arange(len(chosen)))
    stride = int(strides.pop())
    is_one_bit = is_pow2(stride) and not strides
    return Exchange(node.grid, node.args[:1], stride, label=node.label) if is_one_bit else node


def ordinal_of(source: Node, number: Node, block: Block, variant: Variant) -> Ordinal:
    """A pick's index. One that counts along a run of the block is a part of the address."""
    grid = number.grid.per(number.grid.block.finest(block))
    if (chosen := _chosen(source, number, block, variant)) is not None:
        own = chosen[:: grid.block.cols]
        first, period = int(own[0]), len(set(own))
        if is_pow2(period) and (own == first + np.arange(len(own)) % period).all():
            return CountingOrdinal(grid, (), source.grid, block, first, period)
    return Ordinal(grid, (number,), source.grid, block, label="ordinal")


def _chosen(source: Node, number: Node, block: Block, variant: Variant) -> NDArray[np.int_] | None:
    """The cell that each column of a block picks, if that is the same in all blocks."""
    height, width = block
    if height > 1 or width > _WIDEST or not is_pow2(width) or width % source.grid.block.cols:
        return None
    if source.grid.frame.shape(*variant.live)[COLS].multiple % width:
        return None
    positions = (each for each in walk([number]) if isinstance(each, Position))
    if any(width % each.period or width % each.grid.block.cols for each in positions):
        return None
    if (chosen := by_column(number, width)) is None:
        return None
    return np.clip(np.nan_to_num(chosen), 0, width // source.grid.block.cols - 1).astype(int)
