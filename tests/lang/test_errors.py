"""The text of errors. In each case `@` marks the place that the message must point at."""

import pytest

from qdsl.lang import INTERFACE_NAMES, SpecError, parse
from tests.support.located import assert_located

FORMAT = "format ok { d: u8 = x decode = d }"


def error(text, name=None):
    with pytest.raises(SpecError) as caught:
        parse(text, name)
    return str(caught.value)


def test_errors_come_all_at_once_with_a_caret_and_a_hint():
    text = """format f {
\tscale: f16 per 1x32 = x / 3
  data: e4m4 round nearest = x / scael + sqr(x)
  decode = data * scale
}"""
    assert (
        error(text)
        == """\
<spec>:2:24: 'x' varies inside the 1x32 block of 'scale'
 scale: f16 per 1x32 = x / 3
                       ^ reduce it, as in amax(x)
<spec>:3:9: unknown name 'e4m4'
  data: e4m4 round nearest = x / scael + sqr(x)
        ^ did you mean 'e4m3'?
<spec>:3:20: unknown name 'nearest'
  data: e4m4 round nearest = x / scael + sqr(x)
                   ^ the modes that round to nearest are even, away and toward
<spec>:3:34: unknown name 'scael'
  data: e4m4 round nearest = x / scael + sqr(x)
                                 ^ did you mean 'scale'?
<spec>:3:42: unknown name 'sqr'
  data: e4m4 round nearest = x / scael + sqr(x)
                                         ^ did you mean 'sqrt'?"""
    )


def test_parsing_resumes_after_a_syntax_error():
    text = "format f {\n  a: u8 = x;\n  b: u8 = (x\n  decode = a\n\nformat g = f(\nfn h(v) = v +\n"
    assert [line for line in error(text).split("\n") if line.startswith("<spec>")] == [
        "<spec>:2:12: unexpected character ';'",
        "<spec>:4:3: unexpected 'decode'",
        "<spec>:6:1: unexpected 'format'",
        "<spec>:7:1: unexpected 'fn'",
        "<spec>:7:14: unexpected end",
    ]


def test_a_mistake_that_shows_in_the_library_names_the_users_line(use_library):
    use_library(a="format q(t = i8) { d: t round up = x decode = d }")
    lines = error("type mine = table(0, 1)\nformat f = q(t = mine)").split("\n")
    assert lines[0] == "specs/a.qdsl:1:31: the table 'mine' takes no rounding mode"
    assert lines[3] == "  note: 'q' is used at <spec>:2:12"


def test_a_mistake_for_some_types_of_x_says_which():
    text = "layout l = R (C c:1) -> R C c as i32 format f { d: dtype in l = x decode = d }"
    assert error(text).endswith("'as i32' needs a multiple of 32\n  note: when x is bf16 or f16")


def check(marked, message, hint):
    first, _, caret, *notes = error(marked.replace("@", "")).split("\n")
    assert first.startswith(f"<spec>:1:{marked.index('@') + 1}: {message}")
    assert hint in caret
    assert all(note.startswith("  note: ") for note in notes), "one mistake must give one error"


@pytest.mark.parametrize(
    ("statements", "message", "hint"),
    [
        ("let a = 1 + @}", "unexpected '}'", "expected an expression"),
        ("let a @perrow = 1", "unexpected 'perrow'", "did you mean 'per'?"),
        ("let a = @let b = 1", "unexpected 'let'", "reserved word"),
        ("let a = x @^ 2", "unexpected character '^'", "no power operator"),
        ("let @rows = 1", "'rows' is a reserved word", "another name"),
        ("let @d = 1", "'d' is already defined", "line 1"),
        ("let a = @b let b = 1", "'b' is used before it is defined", "line 1"),
        ("let a = @a", "'a' is used before it is defined", "cannot use itself"),
        ("let a = @amax(x)", "'amax' reduces, but 'a' has no block", "per 1x32"),
        ("let a per row = 1 + @pos(4)", "'pos' varies inside the row block of 'a'", "amax(...)"),
        ("let a per 1x4 = 1 let b per 4x4 = amax(x) * @a", "'a' varies inside the 4x4 block", "amax(a)"),
        ("let a per 1x32 = 1 let b per @1x48 = 1", "the blocks 1x48 and 1x32 do not nest", "32 columns"),
        ("let a per @0x4 = 1", "a block's side cannot be 0", "from 1 to"),
        ("let a per @e4m3 = 1", "'e4m3' is a type, but a block is needed", "1x32"),
        ("let a = @x > 0", "a comparison can only be the condition", "where("),
        ("let a = where(@x < 1 < 2, 1, 0)", "a comparison can only be the condition", "where("),
        ("let a = where(@x, 1, 0)", "'x' is a number, but a comparison is needed", "v > 0"),
        ("let a = where(given(@x), 1, 0)", "'given' takes a field", "earlier"),
        ("let a = @min(x)", "'min' takes 2 arguments, and has 1", "min(a, b)"),
        ("let a = @d(x)", "'d' is a number, and cannot be called", "operator missing"),
        ("let a = e4m3(x, @1)", "this is a number, but a rounding mode is needed", "even, away"),
        ("let a = hadamard(x, @12)", "the order of 'hadamard' cannot be 12", "power of two"),
        ("let a = pos(@2 * 2)", "the period of 'pos' must be a plain number", "literal"),
        ("array a: f16[2, 2] let b = @a[0]", "'a' needs an index for each", "[2, 2]"),
        ("input a = @cols", "an input's default must be a plain number", "literal"),
        ("@pad 1x32", "'pad' must come first in a format", "move it"),
        ("@yield d", "a format cannot have 'yield'", "'decode'"),
        ("plane @a = d[0:4]", "no plane holds bit 4 of 'd'", "each of its bits once"),
        ("plane a = d[0:5] plane @b = d[4:8]", "bit 4 of 'd' is already in a plane", "once"),
        ("plane a = d[4:@4]", "a plane's end cannot be 4", "from 5 to 32"),
        ("plane a = @x[0:8]", "'x' is not a field", "earlier field"),
        ("plane a = d[0:8] record r per row = @d", "'d' is stored as planes", "list the planes"),
        ("record r per row = d, @d", "'d' is already in the record 'r'", "stored once"),
        ("s: f16 per row = 1 record r per 1x8 = @s, d", "'s' is per row, which does not fit", "leave it out"),
        ("s: u4 per 1x8 = 1 record r per 1x8 = @s, d", "a 1x8 block of 's' is not whole bytes", "wider"),
        (
            "e: u8 in by_group = x record r per 2x8 = @e",
            "the layout 'by_group' does not keep each 2x8 block",
            "whole tiles",
        ),
        ("record r per row = d let a = @r", "'r' is a stored tensor, but a number is needed", "a field"),
    ],
)
def test_mistakes_in_statements(statements, message, hint):
    check(f"format f {{ d: u8 = x {statements} decode = d }}", message, hint)


@pytest.mark.parametrize("name", sorted(INTERFACE_NAMES - {"dtype"}))
@pytest.mark.parametrize("statement", ["@{}: u8", "input @{}", "array @{}: u8[1]", "record @{} per row = d"])
def test_the_interfaces_own_arguments_are_refused_by_name(statement, name):
    check(f"format f {{ d: u8 {statement.format(name)} decode = d }}", f"'{name}' cannot name", "argument")


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("@fromat f = ok", "unexpected 'fromat'", "did you mean 'format'?"),
        ("format @ok = mxfp8", "'ok' is already defined", "line 1"),
        ("format @f { d: u8 = x }", "the format 'f' has no 'decode'", "decode ="),
        ("format @f { decode = 1 }", "the format 'f' stores nothing", "add a field"),
        ("format f { d: u8 decode = d @decode = d }", "'f' already has a 'decode'", "line 1"),
        ("format f { d: u8 decode = d * @x }", "'x' is not stored", "only the fields"),
        ("format f { d: u8 input w decode = @w }", "'w' is not stored", "only the fields"),
        ("format f { d: u8 let a = x + d decode = d + @a }", "'a' depends on 'x', which is not", "fields"),
        ("format f { d: u8 decode = @i4(d, stochastic) }", "'i4' depends on 'seed', which", "fields"),
        ("format f { d: u8 decode = where(@given(d), d, 0) }", "'given' is not stored", "only the fields"),
        ("format f = ok(@k = 1)", "'ok' has no parameter 'k'", "it has none"),
        ("format f = mx(element = @1x32)", "this is a block, but a type is needed", "e4m3"),
        ("format f = mx(element = i8, @element = i4)", "'element' is set twice", "remove"),
        ("format f(k = @x) = ok", "'x' is not in scope here", "a parameter cannot"),
        ("format f(k = @pos(2)) = ok", "a parameter cannot vary", "let"),
        ("format f = @ok | ok", "'ok' is a format, but a stage is needed", "STAGE | FORMAT"),
        ("stage s { d: u8 = x yield x } format f { @d: u8 decode = d } format g = s | f", "the chain", "1:"),
        ("stage s(k = 1) { yield x } format f = s | s | ok format g = f(@k = 2)", "several links", "chain"),
        ("stage @s { let a = x }", "the stage 's' has no 'yield'", "yield x"),
        ("stage s { @yield x let a = x }", "'yield' must come last", "move it"),
        ("stage s { split a, b = x yield @x }", "'x' is not in scope here", "'split'"),
        ("stage s { @split a = x yield a }", "'split' makes 2 to 64 parts", "gate, up"),
        ("fn unused(v) = v + @wrong", "unknown name 'wrong'", ""),
        ("fn unused(v) = @clamp(v, 1)", "'clamp' takes 3 arguments, and has 2", "clamp(v, lo, hi)"),
        ("fn unused(v) = @dtype(v)", "'dtype' is not in scope here", "argument"),
        ("fn unused(v, @v) = v", "'v' is already defined", "line 1"),
        ("fn again(v) = @again(v)", "'again' is used before it is defined", "cannot use itself"),
        ("type @t = float(exp = 4)", "a float needs 'exp' and 'man'", "man = 3"),
        ("type t = float(exp = @0, man = 3)", "'exp' cannot be 0", "from 1 to 8"),
        ("type t = float(exp = 4, man = 3, @special = fn)", "a float has no 'special'", "'specials'"),
        ("type t = float(exp = 4, man = 3, signed = @no)", "'signed' cannot be 'no'", "true or false"),
        ("type @t = float(exp = 8, man = 8, specials = ieee)", "'t' has 17 bits", "at most 16"),
        ("type @t = float(exp = 8, man = 1)", "the values of 't' do not fit float32", "'bias'"),
        ("type @t = float(exp = 4, man = 3, bias = 148)", "the values of 't' do not fit float32", "'bias'"),
        ("type @t = float(exp = 4, man = 0, specials = ieee)", "'t' has no mantissa", "fn"),
        ("type @t = float(exp = 1, man = 0, specials = fn)", "'t' has no finite value but zero", "bit"),
        ("type @t = float(exp = 4, man = 3, specials = fnuz, signed = false)", "'t' has no sign", "fn"),
        ("type @t = table(1)", "a table has 2 to 256 values", "has 1"),
        ("type t = table(1, @1.00000001)", "the table already has 1", "float32"),
        ("type t = table(1, @1e39)", "this value does not fit float32", "finite"),
        ("layout l = (@R S) C -> R S C", "the rows need exactly one axis without a size", "the rest"),
        ("layout l = R (C @R:2) -> R C", "there is already an axis 'R'", "another name"),
        ("layout l = R (C @c:2) -> R C", "the axis 'c' is not placed", "once"),
        ("layout l = R C -> R C @R", "the axis 'R' is placed twice", "once"),
        ("layout l = R C -> R @K", "'K' is not an axis", "R and C"),
        ("layout l = R C -> (R C) as @transposed", "'transposed' needs two dimensions", "parentheses"),
        ("layout l = R (C c:2) -> R C c, or flat if @c == 1", "'c' is not an axis that takes", "R and C"),
        ("layout l = R C -> C R, or @flat if C == 1", "'flat' must differ from 'l' only inside", "tiles"),
        (
            "layout l = R C -> R C, or @marlin_scales if C > 1",
            "'marlin_scales' has an alternative",
            "without",
        ),
        ("layout l = R C -> R C, or @e4m3 if C == 1", "'e4m3' is a type, but a layout is needed", "linear"),
        ("layout l = R C -> R C, or flat if C == @0.5", "a number of tiles cannot be 0.5", "whole"),
        ("layout l = R C -> R C as @u4", "'u4' cannot be a word", "8, 16 or 32"),
        ("layout k = R C -> R C layout l = R C -> R C as @k", "'k' is a layout, but a type", "e4m3"),
        ("layout l = R (C c:4) -> R C c as i32 format f { d: u4 in @l decode = d }", "the last dim", "32"),
        (
            "layout l = R C -> C R format f { d: u4 in l plane p = @d[0:4] decode = d }",
            "'d' has a lay",
            "in l",
        ),
    ],
)
def test_mistakes_in_declarations(text, message, hint):
    check(f"{FORMAT} {text}", message, hint)


@pytest.mark.parametrize(
    ("statement", "message", "hint"),
    [
        ("a: @int4 = x", "unknown name 'int4'", "did you mean 'i4'?"),
        ("a: @uint8_t = x", "unknown name 'uint8_t'", "did you mean 'u8'?"),
        ("a: @FP16 = x", "unknown name 'FP16'", "did you mean 'f16'?"),
        ("a: @float8_e4m3fn = x", "unknown name 'float8_e4m3fn'", "did you mean 'e4m3'?"),
        ("a: @fp8 = x", "unknown name 'fp8'", "e4m3 and e5m2"),
        ("let a = @fp4(x)", "unknown name 'fp4'", "e2m1"),
        ("a: @mxfp8 = x", "'mxfp8' is a format, but a type is needed", "e4m3"),
        ("@// the codes", "unexpected '//'", "a comment starts with '#'"),
        ("a: u8 = x @// the codes", "unexpected '//'", "a comment starts with '#'"),
        ("a: u8 per row @/* given */", "unexpected '/*'", "a comment starts with '#'"),
    ],
)
def test_what_people_guess_gets_a_hint(statement, message, hint):
    assert_located(f"format f {{ d: u8 = x record r per row = d {statement} decode = d }}", message, hint)
