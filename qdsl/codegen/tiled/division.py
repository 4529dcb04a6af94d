"""Division as a reciprocal, and a product that one step corrects."""

from collections.abc import Sequence

from qdsl.codegen.expressions import PRODUCT, Text, call
from qdsl.codegen.facts import has_few_digits
from qdsl.codegen.nodes import Round
from qdsl.codegen.tiled.builder import Builder, Value, array
from qdsl.model.graph import Apply, Decode, Encode, Node, Op
from qdsl.model.numbers import Float, Integer, Mode

_NEAR_MODES = Mode.EVEN, Mode.AWAY, Mode.TOWARD, Mode.ZERO
_TAME = 2.0**60  # as in arithmetic.h


def _ignore_tiny_values(users: Sequence[Node]) -> bool:
    """Whether all values below 2^-40 of one sign, which the corrected product may get wrong, end the same."""

    def flushes(user: Node) -> bool:
        match user:
            case Encode(type=Integer(), mode=mode):
                return mode in _NEAR_MODES
            case (
                Encode(type=Float(smallest=smallest), mode=mode)
                | Round(type=Float(smallest=smallest), mode=mode)
            ):
                return mode in _NEAR_MODES and smallest >= 2.0**-30
        return isinstance(user, Apply) and user.op in (Op.RINT, Op.TRUNC)

    return all(map(flushes, users))


def is_short(dividend: Node, divisor: Node, users: Sequence[Node]) -> bool:
    """Whether `short_quotient` serves the users as well as a true division."""
    match divisor:
        case Decode(type=Float() as type) | Round(type=Float() as type):
            is_tame = type.smallest >= 1 / _TAME and type.largest <= _TAME
            return is_tame and all(map(has_few_digits, (dividend, divisor))) and _ignore_tiny_values(users)
    return False


def divide_each(builder: Builder, dividend: Value, divisor: Value) -> Value:
    """For operands that are short."""
    order = builder.among({*dividend.order.bits, *divisor.order.bits})
    return Value(order, lambda loop: call("short_quotient", dividend.at(loop), divisor.at(loop)))


def divide_by_one(
    builder: Builder,
    name: str,
    dividend: Value,
    divisor: Value,
    bounds: Sequence[Value],
    users: Sequence[Node],
) -> Value:
    """Many values by each divisor. No dividend is larger in magnitude than the largest of `bounds`."""
    fresh = builder.scope.names.fresh
    order = builder.among({*dividend.order.bits, *divisor.order.bits})
    inverse = builder.define(
        "reciprocal", divisor.order, lambda loop: Text(f"1.0f / {divisor.at(loop).within(PRODUCT + 1)}")
    )
    tests = [("is_tame_divisor", divisor), *(("is_tame_dividend", bound) for bound in bounds)]
    tests += [] if _ignore_tiny_values(users) else [("is_not_tiny", dividend)]
    a, b, name = dividend.at(order), divisor.at(order), fresh(name)
    builder.emit(
        "divide",
        name=name,
        size=order.size,
        tame=fresh("tame"),
        tests=[(value.order.size, call(test, value.at(value.order))) for test, value in tests],
        fast=call("quotient", a, b, inverse.at(order)),
        slow=f"{a.within(PRODUCT)} / {b.within(PRODUCT + 1)}",
    )
    return array(name, order)
