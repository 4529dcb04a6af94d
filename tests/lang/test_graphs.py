"""What expressions and statements elaborate to."""

from zlib import crc32

import pytest

from qdsl.lang import parse
from qdsl.model import graph
from qdsl.model.graph import Apply, Constant, Decode, Encode, Input, Reduce
from qdsl.model.grids import COLUMN, ELEMENT, ROW, TENSOR, Block, Frame, Pad, Split
from qdsl.model.numbers import BF16, DTYPES, F16, F32, TYPES, Float, Mode, Specials


def recipe(text, dtype=BF16):
    return parse(text).recipe(dtype)


def value(expression, per="", before="", outside=""):
    text = f"{outside}\nformat f {{ {before}\n data: f32 {per} = {expression} decode = data }}"
    return recipe(text).fields[-1].codes.args[0]


def show(node):
    if isinstance(node, Constant):
        return f"{node.value:g}"
    if isinstance(node, Input):
        return node.name
    head = getattr(node, "op", None) or getattr(node, "kind", None) or type(node).__name__
    return f"({head} {' '.join(map(show, node.args))})".replace(" )", ")")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x - 1 - 2", "(- (- x 1) 2)"),
        ("x / 2 * 3 + 4 * 5", "(+ (* (/ x 2) 3) (* 4 5))"),
        ("x * (1 / 3)", "(* x (/ 1 3))"),
        ("-x * -2 - -inf", "(- (* (negate x) -2) -inf)"),
        ("x * 0 + x * -0", "(+ (* x 0) (* x -0))"),
        ("x + 1e39 + .5 + 2.", "(+ (+ (+ x inf) 0.5) 2)"),
        ("clamp(x, 1, largest(e2m1))", "(min (max x 1) 6)"),
        ("where(x < 1 or x > 2 and x != 3, 4, 5)", "(where (or (< x 1) (and (> x 2) (!= x 3))) 4 5)"),
        ("where((x <= 1 or x >= 2) and x == 3, 4, 5)", "(where (and (or (<= x 1) (>= x 2)) (== x 3)) 4 5)"),
        ("e4m3(exp(x))", "(Decode (Encode (exp x)))"),
        ("hadamard(1, 4)", "(Butterfly (Butterfly (Broadcast 1)))"),
        ("hadamard(x, 1)", "x"),
        ("pos(4) / cols", "(/ (Position) (Extent))"),
    ],
)
def test_expressions_keep_their_written_order(expression, expected):
    assert show(value(expression)) == expected


def test_literals_are_rounded_to_float32():
    assert value("0.1").value == 13421773 / 2**27
    assert value("largest(i32)").value == 2**31


def test_hadamard_doubles_its_stride():
    assert [node.stride for node in graph.walk([value("hadamard(x, 8)")])[1:]] == [1, 2, 4]


def test_a_reduction_leaves_a_coarser_axis_alone():
    node = value("sum(w)", "per 4x8", "input w per column")
    assert (type(node), node.grid.block) == (Reduce, Block(COLUMN.rows, 8))


def test_a_reduction_with_nothing_to_reduce_is_its_argument():
    assert show(value("amax(w) + sum(w)", "per 1x8", "input w per row")) == "(+ (abs w) w)"


def test_a_fn_reduces_over_the_block_of_the_statement_that_calls_it():
    node = value("a * top(x)", "per 1x8", "let a per row = top(x)", "fn top(v) = amax(v)")
    assert [arg.grid.block for arg in node.args] == [ROW, Block(1, 8)]


def test_names_have_their_statements_grid_and_label():
    node = value("a", "per 1x8", "let a per 1x32 = 2")
    assert (show(node), node.label, node.grid.block) == ("(Broadcast 2)", "a", Block(1, 32))
    assert node.args[0].grid.block == TENSOR


def test_equal_expressions_share_a_node_even_when_one_is_named():
    node = value("a / amax(x)", "per row", "let a per row = amax(x)")
    assert node.args[0] is node.args[1]


def test_a_field_is_never_shared_with_a_cast_because_the_caller_may_give_it():
    node = value("a - e4m3(x)", before="a: e4m3 = x")
    assert [arg.args[0].label for arg in node.args] == ["a", ""]


def test_later_statements_decode_the_very_codes_of_a_field():
    r = recipe("format f { let a per row = amax(x)  s: f16 per row = a  d: i8 = x / s  decode = d * s }")
    stored = [node for node in graph.walk([r.decode]) if isinstance(node, Decode)]
    assert {node.label: node.args[0] for node in stored} == {field.name: field.codes for field in r.fields}
    assert r.x in graph.walk([r.decode])


def test_each_stochastic_rounding_has_its_own_salt():
    r = recipe("""
        fn noisy(v) = e2m1(v, stochastic)
        format f { data: i8 round stochastic = noisy(x) + e4m3(x) + noisy(x)  decode = data }""")
    salts = [node.salt for node in graph.walk([r.decode]) if isinstance(node, Encode)]
    assert salts == [crc32(b"data#1"), 0, crc32(b"data#2"), crc32(b"data")]


def test_pick_has_the_finer_of_the_index_grid_and_its_block():
    node = value("pick(x, i, 1x4)", "per 1x4", "input i per 8x8")
    assert (node.grid.block, node.block) == (Block(1, 4), Block(1, 4))
    assert [arg.grid.block for arg in node.args] == [ELEMENT, Block(8, 8)]


def test_arrays():
    r = recipe("""
        format f(n = 4) {
          array book: f16[n, 2]
          array signs = [1, -1,]
          code: u2 per 1x2
          decode = book[code, pos(2)] * signs[pos(2)]
        }""")
    book, signs = (node.array for node in r.decode.args)
    assert r.arrays == (book,)
    assert (book.type, book.shape, book.values) == (F16, (4, 2), None)
    assert (signs.type, signs.values) == (F32, (1, -1))
    assert r.fields[0].must_be_given and show(r.fields[0].codes) == "(Encode code)"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_chain_accumulates_inputs_and_fields_across_frames(dtype):
    r = recipe(
        """
        stage gate(k = 2 * 3) { split a, b = x by 4  input w per column = -1  kept: dtype = a  yield b * k }
        format padded(k = 5) { pad 1x32  input top per tensor = inf  data: i8 = x * k  decode = k }
        format f = gate | padded""",
        dtype,
    )
    split = Frame((Split(2, 4),))
    padded = split.then(Pad(Block(1, 32)))
    assert (r.x.type, r.fields[0].codes.type, r.frame) == (dtype, dtype, split)
    assert [(node.name, node.grid.frame) for node in r.inputs] == [("w", split), ("top", padded)]
    assert r.defaults == {"w": -1, "top": float("inf")}
    assert [tensor.name for tensor in r.tensors] == ["kept", "data"]
    assert show(r.fields[1].codes) == "(Encode (* (Resize (* (Part x) (* 2 3))) 5))"
    assert (r.decode.grid.frame, r.decode.grid.block) == (padded, ELEMENT)
    for node in graph.walk([r.fields[1].codes]):
        assert not isinstance(node, Apply) or {arg.grid.frame for arg in node.args} == {node.grid.frame}


def test_float_types():
    def declared(settings):
        return recipe(f"type t = float({settings}) format f {{ d: t = x decode = d }}").fields[0].codes.type

    assert declared("exp = 4, man = 3, specials = fn") == TYPES["e4m3"]
    assert declared("man = 2, exp = 5, bias = 16, specials = fnuz") == TYPES["e5m2fnuz"]
    assert declared("exp = 2, man = 0, bias = -3, signed = false") == Float(
        "", 2, 0, -3, Specials.NONE, False
    )


def test_a_table_accepts_a_mode_parameter_left_at_even():
    r = recipe("type t = table(1, -1) format f(mode = even) { d: t round mode = x  decode = d }")
    assert (r.fields[0].codes.type.values, r.fields[0].codes.mode) == ((1, -1), Mode.EVEN)
