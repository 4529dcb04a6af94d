"""Divisions of each weight by a coarse value, as products with a reciprocal that the producers compute.

Those round as a true division does while nothing overflows or underflows. So a stage is unusual, and divides,
if a coarse value that its type does not bound lies far from 1, or if a divisor is 0.
"""

from dataclasses import replace
from functools import cache
from math import inf, isinf, log2

from qdsl.codegen.gemm.coarse import Coarseness
from qdsl.codegen.gemm.digits import digits
from qdsl.codegen.gemm.rewrites import factors_of, is_exact, negated
from qdsl.codegen.nodes import MultiplyAdd, Round
from qdsl.model import graph
from qdsl.model.graph import Apply, Constant, Decode, Encode, Node, Op
from qdsl.model.numbers import BF16, F16, F32, Float, Specials, Table

_USUAL = 32  # the binades from 1 that gemm_codes.h's Magnitudes allows
_SAFE = 100  # and those within which a quotient's last digit is a normal number
# A quotient lies 2^-(25 + the divisor's digits) from every tie. A reciprocal in two parts errs by 2^-46.
_MOST_DIGITS = 20


class Quotients:
    """The `root` of a decode for usual stages, and the coarse values that must be `bounded` there."""

    def __init__(self, root: Node, coarse: Coarseness, operand: Float) -> None:
        self._coarse, self._rewritten = coarse, cache(self._rewrite)
        self._last = root.args[0] if operand == BF16 else None
        self.bounded: dict[Node, bool] = {}  # each with whether it may be 0
        self.root = self._rewritten(root)

    def _rewrite(self, node: Node) -> Node:
        """A product may give a zero the other sign, so this follows only steps to which that is nothing."""
        if self._coarse.holds(node):
            return node
        match node:
            case Apply(op=Op.DIVIDE, args=(dividend, divisor)) if self._coarse.holds(divisor):
                unbounded: list[Node] = []
                if self._binades(node, unbounded) <= _SAFE:
                    self.bounded = dict.fromkeys(unbounded, True) | self.bounded | {divisor: False}
                    return self._quotient(dividend, divisor, node is self._last)
            case (
                Apply(op=Op.ADD | Op.SUBTRACT | Op.MULTIPLY | Op.NEGATE)
                | Encode()
                | MultiplyAdd()
                | graph.Resize()
                | Round()
            ):
                args = tuple(map(self._rewritten, node.args))
                return node if args == node.args else replace(node, args=args)
        return node

    def _quotient(self, dividend: Node, divisor: Node, ends_in_bf16: bool) -> Node:
        one, factors = graph.constant(divisor.grid, 1.0), factors_of(dividend)
        reciprocal = graph.apply(Op.DIVIDE, one, divisor)
        # No such dividend is a multiple of a tie of bf16, so the quotient lies over 2^-20 from every one.
        if ends_in_bf16 and digits(dividend).bits <= BF16.man + 1 and digits(divisor).bits <= F16.man + 1:
            return graph.apply(Op.MULTIPLY, self._rewritten(dividend), reciprocal)
        if digits(divisor).bits > _MOST_DIGITS:
            return _corrected(self._rewritten(dividend), divisor, reciprocal)
        if factors and self._coarse.holds(factors[1]) and is_exact(*factors):
            return _in_two_parts(self._rewritten(factors[0]), factors[1], divisor)
        return _in_two_parts(self._rewritten(dividend), one, divisor)

    def _binades(self, node: Node, unbounded: list[Node]) -> float:
        """How far from 1 a number other than 0 can lie, if the values that join `unbounded` are usual."""
        if isinstance(node, Constant):
            return abs(log2(abs(node.value))) if 0 < abs(node.value) < inf else inf
        known = digits(node)
        own = max(abs(log2(known.grain)), log2(max(known.largest, 1)))
        if own <= _USUAL and not any(map(_has_infinity, graph.walk([node]))):
            return own
        if self._coarse.holds(node):
            unbounded.append(node)
            return min(own, _USUAL)
        if isinstance(node, Apply) and node.op in (Op.MULTIPLY, Op.DIVIDE):
            return sum(self._binades(arg, unbounded) for arg in node.args)
        if isinstance(node, Apply) and node.op in (Op.ADD, Op.SUBTRACT):
            return max(self._binades(arg, unbounded) for arg in node.args) + F32.man
        return inf


def _has_infinity(node: Node) -> bool:
    match node:
        case Decode(type=Float() as type) | Round(type=Float() as type):
            return type.specials is Specials.IEEE
        case Decode(type=Table(values=values)):
            return any(map(isinf, values))
    return isinstance(node, Constant) and isinf(node.value)


def _in_two_parts(a: Node, numerator: Node, divisor: Node) -> Node:
    """a * numerator / divisor, from the coarse quotient and what that leaves over."""
    high = replace(graph.apply(Op.DIVIDE, numerator, divisor), label="high")
    low = graph.apply(Op.DIVIDE, _multiply_add(negated(high), divisor, numerator), divisor)
    return _multiply_add(a, high, graph.apply(Op.MULTIPLY, a, replace(low, label="low")))


def _corrected(a: Node, divisor: Node, reciprocal: Node) -> Node:
    """a / divisor, as division.h's `quotient` finds it."""
    estimate = graph.apply(Op.MULTIPLY, a, reciprocal)
    return _multiply_add(_multiply_add(negated(estimate), divisor, a), reciprocal, estimate)


def _multiply_add(*args: Node) -> Node:
    return MultiplyAdd(graph.finest(args), args)
