"""Division as a product with a reciprocal, where that gives the bits of a true one or ends in the same codes.

What decides is how near a quotient can lie to a tie without being one, which depends on the digits of both.
"""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from qdsl.codegen import heuristics, ir
from qdsl.codegen.builder import Builder
from qdsl.codegen.layout import LOOP, Fragment, LinearLayout
from qdsl.codegen.nodes import EncodePlusZero, Round
from qdsl.codegen.text import PRODUCT, Text, call, subscript
from qdsl.codegen.tiled import halves
from qdsl.codegen.value_ranges import digits, has_few_digits, is_integer_within
from qdsl.codegen.values import Value, Words, array
from qdsl.model.graph import Apply, Constant, Decode, Encode, Node, Op
from qdsl.model.numbers import BF16, F16, Float, Integer, Mode

Users = Mapping[Node, Sequence[Node]]

_NEAR_MODES = Mode.EVEN, Mode.AWAY, Mode.TOWARD, Mode.ZERO
_SAFE_RANGE = 2.0**60  # of the operands that division.h calls tame
_TINY = 2.0**-40  # below which a product with a reciprocal may be inexact
_COARSE_DIGITS = 8


class Method(NamedTuple):
    """How a dividend of few digits is divided without a branch."""

    in_one_product: bool
    rescales: bool


def split_method(node: Node, fragment: Fragment, users: Users) -> Method | None:
    """The method for a division of many values of at most 11 digits by one, if there is any.

    A reciprocal in two parts errs by under 13 * 2^-45 before the one rounding. If the divisor is as short,
    the quotient lies 2^-36 from every tie of float32. Otherwise it still lies further than the error from
    the two ties that enclose a number of 9 digits, but for one case that division.h provides for. So it is
    on the right side of every value and tie of a coarse type, or on it.
    """
    if not (isinstance(node, Apply) and node.op is Op.DIVIDE):
        return None
    dividend, divisor = node.args
    sharing = fragment.registers_for(node.grid).size // fragment.registers_for(divisor.grid).size
    if sharing < heuristics.VALUES_FOR_A_RECIPROCAL or not has_few_digits(dividend):
        return None
    if not (ignores_tiny_values(node, users) and (has_few_digits(divisor) or _ends_coarse(node, users))):
        return None
    in_one_product = has_few_digits(divisor) and all(
        _meets_no_tie(dividend, user, users) for user in users[node]
    )
    return Method(in_one_product, rescales=not _is_in_safe_range(divisor))


def _ends_coarse(node: Node, users: Users) -> bool:
    """Whether all that counts of the values is where they lie among the numbers of 9 digits."""

    def is_coarse(user: Node) -> bool:
        match user:
            case EncodePlusZero(type=type, args=(_, zero)):
                return type.bits < _COARSE_DIGITS and is_integer_within(zero, 1 << _COARSE_DIGITS - 1)
            case Encode(type=Integer(bits=bits)):
                return bits <= _COARSE_DIGITS
            case Encode(type=Float(man=man)) | Round(type=Float(man=man)):
                return man < _COARSE_DIGITS
            case Apply(op=Op.MIN | Op.MAX, args=(_, Constant())):
                return _ends_coarse(user, users)
        return False

    return all(map(is_coarse, users[node]))


def _meets_no_tie(dividend: Node, user: Node, users: Users) -> bool:
    """Whether the user rounds a short quotient to a 16-bit float, whose ties one product cannot reach.

    A tie has a digit more than the type, so no dividend that fits the type is a multiple of one. Those
    between subnormals have fewer, and must not matter.
    """
    match user:
        case Round(type=Float() as type, mode=Mode.EVEN) if type in (BF16, F16):
            return digits(dividend) <= type.man + 1 and _negligible(user, users) > type.smallest * 2 ** (
                type.man + 1
            )
    return False


def ignores_tiny_values(node: Node, users: Users) -> bool:
    """Whether all values below 2^-40 of one sign end the same."""
    return _negligible(node, users) >= _TINY


def ignores_signs_of_zeros(node: Node, users: Users) -> bool:
    return bool(users[node]) and _negligible(node, users, either_sign=True) > 0


def _negligible(node: Node, users: Users, either_sign: bool = False) -> float:
    """The magnitude below which all values of one sign, or of `either_sign`, end the same."""

    def later(user: Node, either_sign: bool = either_sign) -> float:
        return _negligible(user, users, either_sign) if users[user] else 0

    def bound(user: Node) -> float:
        match user:
            case Encode(type=Integer(), mode=mode) if mode in _NEAR_MODES:
                return 0.25
            case Apply(op=Op.RINT | Op.TRUNC) if not either_sign:
                return 0.25
            case Encode(type=Float(smallest=smallest), mode=mode) if mode in _NEAR_MODES and not either_sign:
                return smallest / 4
            case Round(type=Float(smallest=smallest), mode=mode) if mode in _NEAR_MODES:
                return max(0 if either_sign else smallest / 4, later(user) / 2 - smallest)
            case Apply(op=Op.MIN | Op.MAX, args=(_, Constant(value=limit))):
                return min(abs(limit), later(user))
            case Apply(op=Op.ADD, args=(_, whole)) if is_integer_within(whole, 1 << 24):
                return min(2.0**-26, later(user, either_sign=True))  # it absorbs them, unless it is 0
        return 0

    return min(map(bound, users[node]), default=inf)


def _is_in_safe_range(divisor: Node) -> bool:
    match divisor:
        case Decode(type=Float() as type) | Round(type=Float() as type):
            return type.smallest >= 1 / _SAFE_RANGE and type.largest <= _SAFE_RANGE
        case Constant(value=value):
            return 1 / _SAFE_RANGE <= abs(value) <= _SAFE_RANGE
    return False


def by_reciprocal(
    builder: Builder,
    fragment: Fragment,
    method: Method,
    dividend: Value,
    pairs: Words | None,
    of_divisor: Callable[[str, Callable[[Text], Text]], Value],
) -> Value:
    """The quotients by a method. `pairs` has the dividends as bf16, and `of_divisor` maps the divisors."""

    def part(name: str) -> Value:
        return of_divisor(
            name.removeprefix("reciprocal_"),
            lambda b: call(name, call("rescaled", b) if method.rescales else b),
        )

    if method.rescales:
        factor = of_divisor("factor", lambda b: call("rescaling", b))
        dividend = halves.scaled(builder, fragment, dividend, pairs, factor)
    parts = (
        [part("reciprocal_sum")]
        if method.in_one_product
        else [part("reciprocal_high"), part("reciprocal_low")]
    )

    def at(loop: LinearLayout) -> Text:
        a, *reciprocal = (each.at(loop) for each in (dividend, *parts))
        if method.in_one_product:
            return Text(f"{a.within(PRODUCT)} * {reciprocal[0]}", PRODUCT)
        return call("split_quotient", a, *reciprocal)

    return Value(fragment.among({*dividend.order.bits, *parts[0].order.bits}), at)


def is_short(dividend: Node, divisor: Node) -> bool:
    """Whether `short_quotient` is as good as a true division, but for tiny quotients."""
    return _is_in_safe_range(divisor) and has_few_digits(dividend) and has_few_digits(divisor)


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
    unsigned_zeros: bool,
) -> Value:
    """The quotients of many values by each divisor. A thread with an extreme operand truly divides.

    The operands are the dividends, the divisors and their reciprocals. No dividend is larger in magnitude
    than the largest of `bounds`. Tiny quotients may be wrong if they are `flushed`. A negative divisor
    may give a zero the wrong sign, so it is tame only with `unsigned_zeros`.
    """
    dividend, divisor, inverse = operands
    order = fragment.among({*dividend.order.bits, *divisor.order.bits})
    a, b, name, safe = dividend.at(order), divisor.at(order), builder.fresh(name), builder.fresh("tame")

    size = (
        Value(divisor.order, lambda loop: call("magnitude", divisor.at(loop))) if unsigned_zeros else divisor
    )
    tests = [("is_tame_divisor", size), *(("is_tame_dividend", bound) for bound in bounds)]
    tests += [] if flushed else [("is_not_tiny", dividend)]
    builder.emit(ir.variable("bool", safe, "true"))
    for test, value in tests:
        builder.emit(ir.Each(value.order.size, ir.Assign(safe, call(test, value.at(value.order)), "&")))

    quotients = call("quotient", a, b, inverse.at(order)), f"{a.within(PRODUCT)} / {b.within(PRODUCT + 1)}"
    fast, slow = ([ir.Each(order.size, ir.Assign(subscript(name, LOOP), each))] for each in quotients)
    builder.emit(ir.DefineArray("float", name, (order.size,)), ir.If([safe], fast, slow))
    return array(name, order)
