"""Loops, searches and fns with bodies: what they mean, and how their mistakes read."""

from dataclasses import replace

import numpy as np
import pytest

from qdsl import emulator, lang
from qdsl.model import graph, jobs
from qdsl.model.numbers import F32
from qdsl.verify import specs
from qdsl.verify.cases import Setup, fitted
from qdsl.verify.examples import example
from qdsl.verify.marshalling import lay_out
from qdsl.verify.strategies import drawn
from qdsl.verify.textures import Texture
from tests.support.emulation import assert_same_bits, compute, dequantize, quantize, recipe_of
from tests.support.fuzzing import ANYTHING
from tests.support.located import assert_located
from tests.support.unrolling import unrolled

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


def results(statements, x=X, definitions=""):
    return quantize(recipe_of(f"{statements} decode = v", definitions), x)["v"].view(np.float32)


def test_a_loop_changes_lets_in_the_order_written():
    found = results(
        "let a = x let b = 1 for i in range(3) { let t = a  a = b  b = t * 2 + i } v: f32 = a - b"
    )
    a, b = X, np.ones_like(X)
    for i in range(3):
        a, b = b, a * 2 + np.float32(i)
    assert_same_bits(found, a - b)


def test_an_assignment_reduces_over_the_block_of_its_let():
    found = results("let m per 1x4 = 0 for i in range(2) { m = highest(x - m) } v: f32 per 1x4 = m")
    blocks = X.reshape(-1, 4)
    assert_same_bits(found, (blocks - blocks.max(1, keepdims=True)).max(1))


@pytest.mark.parametrize(("outer", "inner", "total"), [(3, 4, 138), (1, 1, 0), (0, 4, 0), (3, 0, 0)])
def test_nested_loops_count_from_0(outer, inner, total):
    loops = f"for i in range({outer}) {{ for j in range({inner}) {{ s = s + 10 * i + j }} }}"
    assert results(f"let s per tensor = 0 {loops} v: f32 per tensor = s") == total


@pytest.mark.parametrize(
    ("values", "first"),
    [
        ("3, 1, 1, 2", 1),
        ("0, -0, 5, 5", 0),
        ("inf, 7, -inf, -inf", 2),
        ("inf, inf, inf, inf", 0),
        ("inf, inf, 3e38, inf", 2),
    ],
)
def test_argmin_is_the_first_of_the_least(values, first):
    assert (
        compute("argmin(pick(x, i, row) for i in range(4))", [list(map(float, values.split(",")))]).tolist()
        == [first] * 4
    )


def test_nan_never_wins_an_argmin():
    found = compute("argmin(sqrt(i - x) for i in range(4))", [[-1, 1.5, 3, 9, np.nan]])
    assert_same_bits(found, [0, 2, 3, 0, 0])


def test_a_search_may_hold_another():
    inner = "argmin(abs(x - i - j / 4) for j in range(4))"
    assert_same_bits(
        compute(f"argmin(abs(x - i - {inner} / 4) for i in range(5))", [[0.1, 2.7, 3.2]]), [0, 2, 3]
    )


def test_a_fn_may_have_lets_and_loops_and_yield_several_values():
    fit = """fn fit(v, block, turns) {
      let step per block = amax(v) / 7
      for i in range(turns) { step = sum(i4(v / step) * v) / sum(square(i4(v / step))) }
      yield step, i4(v / step)
    }"""
    found = results("let s, q = fit(x, 1x8, 2) top: f32 per 1x8 = s v: f32 = q * s", definitions=fit)
    inline = (
        "let s per 1x8 = amax(x) / 7 for i in range(2) { s = sum(i4(x / s) * x) / sum(square(i4(x / s))) }"
    )
    assert_same_bits(found, results(f"{inline} v: f32 = i4(x / s) * s"))


def test_decode_may_use_the_part_of_a_loop_that_follows_from_fields():
    recipe = recipe_of(
        "d: f32 = x let a = d let b = x for i in range(2) { a = a * 3 b = b + a } e: f32 = b decode = a"
    )
    assert not jobs.dequantize(recipe, F32).inputs
    assert_same_bits(dequantize(recipe, X.shape, quantize(recipe, X)), X * 3 * 3)


def test_the_new_words_are_not_reserved():
    text = "for: f32 = x  range: f32 = for  let code = range  let argmin = code  in: f32 = argmin"
    assert_same_bits(
        results(f"{text} for value in range(2) {{ code = code + value }} v: f32 = code + in"), X + 1 + X
    )


def test_the_graph_does_not_grow_with_the_turns():
    def size(turns):
        return len(
            graph.walk([recipe_of(f"v: u16 = argmin(abs(x - i) for i in range({turns})) decode = v").decode])
        )

    assert size(2) == size(65536)


def test_an_export_keeps_a_counter_apart_from_a_declaration_of_its_name():
    search = "v: f32 = five(0) + argmin(abs(x - i) for i in range(3))"
    text = f"array i = [5] fn five(v) = i[v] format f {{ {search} decode = v }}"
    recipe = lang.restore(lang.parse(text).export()).recipe(F32)
    assert quantize(recipe, [[2.2]])["v"].view(np.float32) == 7


def with_loops(count):
    texts = (drawn(specs(), seed) for seed in range(10 * count))
    return [
        text for text, _ in zip((text for text in texts if " in range(" in text), range(count), strict=False)
    ]


@pytest.mark.parametrize("count", [8, pytest.param(500, marks=pytest.mark.full)])
def test_random_specs_with_loops_equal_their_unrolled_text(count):
    compared = 0
    # A stochastic cast's salt has the name of its statement, and an unrolled let has another.
    for text in (text.replace(", stochastic)", ")") for text in with_loops(count)):
        try:
            definitions = lang.parse(text), lang.parse(unrolled(text))
        except lang.SpecError as error:
            assert "limit" in str(error)
            continue
        for verb in ANYTHING.verbs:
            found = []
            for definition in definitions:
                case = example(
                    definitions[0], fitted(definitions[0], Setup(5, 40, verb)), Texture(), ANYTHING
                )
                call, buffers = lay_out(case)
                job = replace(case, definition=definition).job
                emulator.run(job, call, buffers)
                found.append([buffers[output.tensor.name].tobytes() for output in job.outputs])
            assert found[0] == found[1], text
        compared += 1
    assert compared > 0.8 * count


@pytest.mark.parametrize(
    ("statements", "message", "hint"),
    [
        ("for i in range(2) { @d = x }", "'d' is not an earlier let", "only a let"),
        ("let step = x for i in range(2) { @stop = x }", "'stop' is not an earlier let", "'step'?"),
        ("for i in range(2) { @i = 1 }", "'i' is not an earlier let", "only a let"),
        ("let a = x a @= 2", "unexpected '='", "only a loop changes a value"),
        (
            "let a per row = 0 for i in range(2) { a = @x }",
            "'x' varies inside the row block of 'a'",
            "amax(x)",
        ),
        ("let a = 0 for i in range(2) { a = @sum(x) }", "'sum' reduces, but 'a' has no block", "per 1x32"),
        ("for i in range(2) { @e: u8 = x }", "'e' cannot stand inside a loop", "lets"),
        ("for i in range(2) { let t = x } let u = @t", "'t' is not in scope here", "line 1"),
        ("for i in range(2) { } let u = @i", "'i' is not in scope here", "line 1"),
        ("for i in range(2) { for @i in range(2) { } }", "'i' is already defined", "line 1"),
        ("for i in range(@cols) { }", "the number of turns must be a plain number", "a literal"),
        ("for i in range(2) { for j in range(@i) { } }", "the number of turns must be a plain", "a literal"),
        ("for i in range(@2.5) { }", "the number of turns cannot be 2.5", "0 to 65536"),
        ("for i in range(@65537) { }", "the number of turns cannot be 65537", "0 to 65536"),
        ("for i in range(256) { let k = argmin(x for j in range(@257)) }", "65792 turns", "limit is 65536"),
        ("for i in @steps(2) { }", "a loop cannot go through 'steps'", "range(N)"),
        ("for @i range(2) { }", "unexpected 'i'", "for i in range(8)"),
        ("for i in range(2) { let t = u8(x, @stochastic) }", "no stochastic rounding inside", "same bits"),
        ("let k = argmin(code(u8, x, @stochastic) for i in range(2))", "no stochastic rounding", "same bits"),
        ("let k = @argmin(x)", "'argmin' needs something to count", "for i in range(N)"),
        ("let k = @sum(x for i in range(2))", "only 'argmin' takes a 'for'", "in a loop"),
        ("let a, b = @x", "the let names 2 values, and this gives 1", "each value"),
        ("let a = @two(x)", "'two' yields 2 values", "let a, b = two(...)"),
        ("let a, b per @row = two(x)", "a let with several names takes no block", "in the fn"),
        ("let c = code(@f32, x)", "'code' cannot take 'f32', which has 32 bits", "16"),
        ("let c = @value(u4)", "'value' takes 2 arguments", "value(TYPE, c)"),
    ],
)
def test_mistakes_are_located(statements, message, hint):
    assert_located(
        f"fn two(v) {{ yield v, v }} format f {{ d: u8 = x {statements} decode = d }}", message, hint
    )


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        (
            "format f { d: u8 let a = d for i in range(2) { a = a + x } decode = @a }",
            "depends on 'x'",
            "fields",
        ),
        ("fn @g(v) { let a = v }", "the fn 'g' does not end with 'yield'", "its values"),
        ("fn g(v) { @e: u8 = v yield v }", "'e' cannot stand inside a fn", "lets"),
        ("stage s { yield x, @x }", "a stage yields one value", "only a fn"),
    ],
)
def test_mistakes_in_declarations_are_located(text, message, hint):
    assert_located(text, message, hint)


def test_a_syntax_error_in_a_loop_is_reported_once():
    lines = (
        "let a = x",
        "for i in range(2) {",
        "let b = a;",
        "let c = b",
        "a = c",
        "}",
        "d: u8 = a",
        "decode = d",
    )
    with pytest.raises(lang.SpecError) as caught:
        lang.parse("\n  ".join(["format f {", *lines, "}"]))
    assert str(caught.value).count("<spec>") == 1


@pytest.mark.parametrize(
    ("statements", "limit"),
    [
        ("".join(f"for i{n} in range(1) {{" for n in range(9)) + "}" * 9, "8 levels"),
        ("".join(f"for i{n} in range(1) {{" for n in range(999)) + "}" * 999, "16 levels"),
        (f"let a = x for i in range(65536) {{ a = a{' + x' * 70} }}", "4194304 operations"),
    ],
    ids=["loops", "braces", "operations"],
)
def test_limits(statements, limit):
    with pytest.raises(lang.SpecError, match=f"the limit is {limit}"):
        recipe_of(f"{statements} d: u8 = x decode = d")
