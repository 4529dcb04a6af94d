"""Constant folding in the graph, for the generator and for graph transforms."""

import operator
from collections.abc import Callable
from math import frexp, isfinite, ldexp
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qdsl.model.graph import COMPARISONS, Apply, Broadcast, Constant, Node, Op, Position, walk

_FOLDS: dict[Op, Callable[..., float]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.truediv,
    Op.NEGATE: operator.neg,
    Op.POW2_FLOOR: lambda v: ldexp(0.5, frexp(v)[1]) if v else 0.0,
}


def fold_constants(node: Node) -> Node:
    """The node as a constant, if it is arithmetic on finite constants with a finite float32 result."""
    values = [arg.value for arg in node.args if isinstance(arg, Constant) and isfinite(arg.value)]
    if isinstance(node, Apply) and node.op in _FOLDS and len(values) == len(node.args):
        with np.errstate(all="ignore"):
            result = float(_FOLDS[node.op](*map(np.float32, values)))
        if isfinite(result):
            return Constant(node.grid, (), result)
    return node


_BY_COLUMN: dict[Op, Callable[..., Any]] = {
    **{op: _FOLDS[op] for op in (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.NEGATE)},
    **dict(
        zip(
            COMPARISONS,
            (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
            strict=True,
        )
    ),
    Op.FLOOR: np.floor,
    Op.WHERE: np.where,
}


@np.errstate(all="ignore")
def by_column(root: Node, count: int) -> NDArray[np.float32] | None:
    """The values in the first `count` columns, if they are plain arithmetic on `pos` and constants."""
    values: dict[Node, Any] = {}
    for node in walk([root]):
        match node:
            case Constant():
                values[node] = np.full(count, node.value, np.float32)
            case Position() if (side := node.grid.block.cols) <= count:
                values[node] = (np.arange(count) // side * side % node.period).astype(np.float32)
            case Broadcast():
                values[node] = values[node.args[0]]
            case Apply() if node.op in _BY_COLUMN:
                values[node] = _BY_COLUMN[node.op](*(values[arg] for arg in node.args))
            case _:
                return None
    return np.asarray(values[root], np.float32)
