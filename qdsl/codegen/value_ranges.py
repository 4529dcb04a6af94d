"""What is known of a node's values before any input is seen."""

from math import inf

from qdsl.codegen.nodes import DecodeMinusZero, Round
from qdsl.model.graph import Apply, Constant, Decode, Node, Op, Pick, Resize, Transpose, Turn
from qdsl.model.numbers import Exponent, Float, Integer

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


def has_few_digits(node: Node) -> bool:
    """Whether the values have at most f16's 11 significant bits."""
    while True:
        match node:
            case Decode(type=Float(man=man)) | Round(type=Float(man=man)):
                return man <= 10
            case Apply(op=Op.MULTIPLY, args=(value, Decode(type=Exponent()))):
                node = value
            case Apply(op=Op.ADD, args=(value, Constant(value=0))):
                node = value
            case Transpose(args=(value,)) | Resize(args=(value,)):
                node = value
            case _:
                return False
