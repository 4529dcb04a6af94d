"""Rewrites of a decode that keep its bits, and leave less to do for each weight."""

from dataclasses import replace

from qdsl.codegen.gemm.digits import digits
from qdsl.codegen.nodes import MultiplyAdd
from qdsl.model import graph
from qdsl.model.graph import Apply, Constant, Node, Op
from qdsl.model.numbers import F32


def factors_of(node: Node) -> tuple[Node, Node] | None:
    """The factors of a product, the one that changes sooner along a row first."""
    if not (isinstance(node, Apply) and node.op is Op.MULTIPLY):
        return None
    finer, coarser = sorted(node.args, key=lambda arg: arg.grid.block.cols)
    return finer, coarser


def is_exact(a: Node, b: Node) -> bool:
    """Whether the product of two nodes is never rounded."""
    return digits(a).times(digits(b)).fit(F32)


def terms_of(node: Node, cols: int) -> list[Node]:
    """The factors of a product that rounds at most once, finest first. One that spans `cols` stays whole."""

    def split(node: Node, may_round: bool = False) -> list[Node]:
        factors = node.grid.block.cols < cols and factors_of(node)
        return (
            [*split(factors[0]), *split(factors[1])]
            if factors and (may_round or is_exact(*factors))
            else [node]
        )

    return sorted(split(node, may_round=True), key=lambda term: term.grid.block.cols)


def regrouped(root: Node) -> Node:
    """The decode with `a * (b * c)` for `a * b * c`, where `a` is finest and neither order rounds twice."""
    return graph.rebuild([root], lambda _, node: _regrouped(node))[0]


def _regrouped(node: Node) -> Node:
    if not ((outer := factors_of(node)) and (inner := factors_of(outer[0]))):
        return node
    (a, b), c = inner, outer[1]
    if a.grid.block.cols < min(b.grid.block.cols, c.grid.block.cols) and is_exact(a, b) and is_exact(b, c):
        return replace(node, args=(a, _regrouped(graph.apply(Op.MULTIPLY, b, c))))
    return node


def fused(root: Node) -> Node:
    """The decode with one instruction for a product and a sum, where the product is never rounded."""
    return graph.rebuild([root], _fused)[0]


def _fused(original: Node, node: Node) -> Node:
    if not (isinstance(node, Apply) and node.op in (Op.ADD, Op.SUBTRACT)):
        return node
    for side, (product, before) in enumerate(zip(node.args, original.args, strict=True)):
        if (factors := factors_of(product)) and is_exact(*before.args):
            terms = [*factors, node.args[1 - side]]
            if node.op is Op.SUBTRACT:
                terms[2 - side] = negated(terms[2 - side])
            return MultiplyAdd(node.grid, tuple(terms), label=node.label)
    return node


def negated(node: Node) -> Node:
    return replace(node, value=-node.value) if isinstance(node, Constant) else graph.apply(Op.NEGATE, node)
