"""Constant folding in the graph, for the generator and for graph transforms."""

import operator
from collections.abc import Callable
from math import frexp, isfinite, ldexp

import numpy as np

from qdsl.model.graph import Apply, Constant, Node, Op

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
