"""Index expressions simplify as they are built. Python's integers say what they must come to."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from qdsl.codegen.index import greater, index, lesser, symbol, weigh

VALUES = {"a": 1, "b": 4, "c": 24}  # each symbol's multiple
GROWING = [(operator.add,) * 2, (operator.mul,) * 2, (operator.xor,) * 2, (lesser, min), (greater, max)]
DIVIDING = [operator.floordiv, operator.mod]


def expressions(values):
    """Pairs of an expression and its value."""

    def combined(parts):
        grown = st.builds(
            lambda f, a, b: (f[0](a[0], b[0]), f[1](a[1], b[1])), st.sampled_from(GROWING), parts, parts
        )
        divided = st.builds(
            lambda f, a, n: (f(a[0], n), f(a[1], n)), st.sampled_from(DIVIDING), parts, st.integers(1, 32)
        )
        return grown | divided

    symbols = st.sampled_from([(symbol(name, VALUES[name]), value) for name, value in values.items()])
    return st.recursive(symbols | st.integers(0, 32).map(lambda n: (index(n), n)), combined, max_leaves=8)


@given(st.data())
def test_an_expression_evaluates_prints_and_divides_as_its_value_does(data):
    values = {name: multiple * data.draw(st.integers(0, 50)) for name, multiple in VALUES.items()}
    expression, value = data.draw(expressions(values))
    assert expression.evaluate(values) == value
    assert eval(str(expression).replace("/", "//"), {"lesser": min, "greater": max}, values) == value
    assert value % expression.multiple == 0 if expression.multiple else value == 0


@given(st.lists(st.sampled_from([0, 1, 2, 4, 8, 12]), min_size=1, max_size=6), st.integers(0, 63))
def test_weighing_adds_the_weights_of_the_bits_that_are_set(weights, number):
    expected = sum(weight for k, weight in enumerate(weights) if number >> k & 1)
    assert weigh(symbol("n"), weights, bounded=False).evaluate({"n": number}) == expected
