"""Division as a product with a reciprocal, which one step corrects."""

from collections.abc import Mapping, Sequence

from qdsl.codegen import ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.layout import LOOP, Fragment
from qdsl.codegen.nodes import Round
from qdsl.codegen.text import PRODUCT, Text, call, subscript
from qdsl.codegen.value_ranges import has_few_digits
from qdsl.codegen.values import Value, array
from qdsl.model.graph import Apply, Constant, Decode, Encode, Node, Op
from qdsl.model.numbers import BF16, Float, Integer, Mode

_NEAR_MODES = Mode.EVEN, Mode.AWAY, Mode.TOWARD, Mode.ZERO
_SAFE_RANGE = 2.0**60  # of the operands that arithmetic.h calls tame


def ignores_tiny_values(node: Node, users: Mapping[Node, Sequence[Node]]) -> bool:
    """Whether all values below 2^-40 of one sign, which the corrected product may get wrong, end the same."""

    def flushes(user: Node) -> bool:
        match user:
            case Encode(type=Integer(), mode=mode):
                return mode in _NEAR_MODES
            case Round(type=type, mode=Mode.EVEN) if type == BF16:  # which leaves them tiny, and their sign
                return bool(users[user]) and ignores_tiny_values(user, users)
            case (
                Encode(type=Float(smallest=smallest), mode=mode)
                | Round(type=Float(smallest=smallest), mode=mode)
            ):
                return mode in _NEAR_MODES and smallest >= 2.0**-30
            case Apply(op=Op.MIN | Op.MAX, args=(_, Constant(value=bound))) if abs(bound) >= 2.0**-30:
                return bool(users[user]) and ignores_tiny_values(user, users)
        return isinstance(user, Apply) and user.op in (Op.RINT, Op.TRUNC)

    return all(map(flushes, users[node]))


def is_short(dividend: Node, divisor: Node) -> bool:
    """Whether `short_quotient` is as good as a true division, but for tiny quotients."""
    match divisor:
        case Decode(type=Float() as type) | Round(type=Float() as type):
            in_safe_range = type.smallest >= 1 / _SAFE_RANGE and type.largest <= _SAFE_RANGE
            are_short = has_few_digits(dividend) and has_few_digits(divisor)
            return in_safe_range and are_short
    return False


def divide_each(fragment: Fragment, dividend: Value, divisor: Value) -> Value:
    """The quotients of operands that are short, with no branch."""
    order = fragment.among({*dividend.order.bits, *divisor.order.bits})
    return Value(order, lambda loop: call("short_quotient", dividend.at(loop), divisor.at(loop)))


def reciprocal(divisor: Text) -> Text:
    return Text(f"1.0f / {divisor.within(PRODUCT + 1)}")


def divide_by_one(
    builder: Builder,
    fragment: Fragment,
    name: str,
    operands: Sequence[Value],
    bounds: Sequence[Value],
    flushed: bool,
) -> Value:
    """The quotients of many values by each divisor. A thread with an extreme operand truly divides.

    The operands are the dividends, the divisors and their reciprocals. No dividend is larger in magnitude
    than the largest of `bounds`. Tiny quotients may be wrong if they are `flushed`.
    """
    dividend, divisor, inverse = operands
    order = fragment.among({*dividend.order.bits, *divisor.order.bits})
    a, b, name, safe = dividend.at(order), divisor.at(order), builder.fresh(name), builder.fresh("tame")

    tests = [("is_tame_divisor", divisor), *(("is_tame_dividend", bound) for bound in bounds)]
    tests += [] if flushed else [("is_not_tiny", dividend)]
    builder.emit(ir.variable("bool", safe, "true"))
    for test, value in tests:
        builder.emit(ir.Each(value.order.size, ir.Assign(safe, call(test, value.at(value.order)), "&")))

    quotients = call("quotient", a, b, inverse.at(order)), f"{a.within(PRODUCT)} / {b.within(PRODUCT + 1)}"
    fast, slow = ([ir.Each(order.size, ir.Assign(subscript(name, LOOP), each))] for each in quotients)
    builder.emit(ir.DefineArray("float", name, (order.size,)), ir.If([safe], fast, slow))
    return array(name, order)
