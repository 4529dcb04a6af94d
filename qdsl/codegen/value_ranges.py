"""What is known of a node's values before any input is seen."""

from math import inf, nan

from qdsl.codegen.nodes import DecodeMinusZero, Round
from qdsl.model.graph import Apply, Broadcast, Constant, Decode, Node, Op, Pick, Resize, Transpose, Turn
from qdsl.model.numbers import F16, F32, Exponent, Float, Integer

_DEPTH = 3  # of the sums that are followed, which keeps a large graph quick


def integer_bound(node: Node, depth: int = _DEPTH) -> float | None:
    """The largest magnitude, or None if a value may have a fraction."""
    match node:
        case Constant(value=value) if value.is_integer():
            return abs(value)
        case Decode(type=Integer() as type):
            return max(-type.lowest, type.largest)
        case Turn():
            return inf
        case Apply(op=Op.RINT | Op.FLOOR | Op.CEIL | Op.TRUNC):
            return inf
        case Broadcast(args=(source,)):
            return integer_bound(source, depth)
        case Pick(args=(choices, _)) if depth:
            return integer_bound(choices, depth - 1)
        case DecodeMinusZero(type=type, args=(_, zero)) if depth:
            return _total([max(-type.lowest, type.largest), integer_bound(zero, depth - 1)])
        case Apply(op=Op.ADD | Op.SUBTRACT) if depth:
            return _total([integer_bound(arg, depth - 1) for arg in node.args])
    return None


def _total(bounds: list[float | None]) -> float | None:
    return None if None in bounds else sum(filter(None, bounds))


def is_integer_within(node: Node, most: int) -> bool:
    bound = integer_bound(node)
    return bound is not None and bound <= most


def is_even(node: Node) -> bool:
    """Whether the values are known to be one even number."""
    return _constant(node) % 2 == 0


def _constant(node: Node, depth: int = _DEPTH) -> float:
    """The one value of a sum of small integers, or NaN."""
    match node:
        case Constant(value=value) if is_integer_within(node, 1 << 16):
            return value
        case Broadcast() | Apply(op=Op.ADD) if depth:
            return sum(_constant(arg, depth - 1) for arg in node.args)
    return nan


def digits(node: Node) -> int:
    """The most significant bits that a value has."""
    while True:
        match node:
            case Decode(type=Float(man=man)) | Round(type=Float(man=man)):
                return man + 1
            case Apply(op=Op.MULTIPLY, args=(value, Decode(type=Exponent()))):
                node = value
            case Apply(op=Op.ADD, args=(value, Constant(value=0))):
                node = value
            case Apply(op=Op.WHERE, args=(_, Constant(value=0), value)):
                node = value
            case Transpose(args=(value,)) | Resize(args=(value,)):
                node = value
            case _:
                return F32.man + 1


def has_few_digits(node: Node) -> bool:
    """Whether the values have at most f16's 11 significant bits."""
    return digits(node) <= F16.man + 1
