"""Finds the picks that swap pairs of elements, as a rotary embedding does. A shuffle does those."""

import numpy as np

from qdsl.codegen.layout import is_pow2
from qdsl.codegen.nodes import Exchange
from qdsl.codegen.variant import Variant
from qdsl.model.folding import by_column
from qdsl.model.graph import Node, Pick, Position, walk
from qdsl.model.grids import COLS, ELEMENT

_WIDEST = 1024


def as_exchange(node: Node, variant: Variant) -> Node:
    """The node as an exchange, if it is a pick of the element whose column differs in one bit."""
    if not (isinstance(node, Pick) and node.grid.block == node.args[0].grid.block == ELEMENT):
        return node
    (source, number), (height, width) = node.args, node.block
    if (
        height > 1
        or width > _WIDEST
        or not is_pow2(width)
        or node.grid.shape(*variant.live)[COLS].multiple % width
    ):
        return node
    if any(isinstance(each, Position) and width % each.period for each in walk([number])):
        return node
    if (chosen := by_column(number, width)) is None:
        return node
    strides = set(np.clip(np.nan_to_num(chosen), 0, width - 1).astype(int) ^ np.arange(width))
    stride = int(strides.pop())
    return (
        Exchange(node.grid, (source,), stride, label=node.label) if is_pow2(stride) and not strides else node
    )
