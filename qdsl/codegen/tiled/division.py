"""Division of many values by one: a reciprocal, and a product that one step corrects."""

from collections.abc import Sequence

from qdsl.codegen.expressions import PRODUCT, Text, call
from qdsl.codegen.nodes import Round
from qdsl.codegen.tiled.builder import Builder, Value, array
from qdsl.model.graph import Apply, Encode, Node, Op
from qdsl.model.numbers import Float, Integer, Mode

_NEAR_MODES = Mode.EVEN, Mode.AWAY, Mode.TOWARD, Mode.ZERO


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


def divide(
    builder: Builder,
    name: str,
    dividend: Value,
    divisor: Value,
    bounds: Sequence[Value],
    users: Sequence[Node],
) -> Value:
    """No dividend is larger in magnitude than the largest of `bounds`."""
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
