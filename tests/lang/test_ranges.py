"""Ranges of columns, nested records and indexed inputs: their mistakes and their limits."""

import pytest

from qdsl.lang import SpecError, limits, parse
from tests.support.located import assert_located

A, B = "columns[0:8] { a: u8 = x  decode = a }", "columns[8:12] { b: u8 = x  decode = b }"

MISTAKES = [
    ("columns[@4:8] { a: u8 = x  decode = a }", "starts at 4, and must at 0", "follow each other"),
    (A + " columns[@9:12] { b: u8 = x  decode = b }", "starts at 9, and must at 8", "follow each other"),
    ("columns[0:@0] { a: u8 = x  decode = a }", "a range's end cannot be 0", "from 1 to"),
    ("@columns[0:8] { a: u8 = x }", "this range has no 'decode'", "end it with one"),
    (A + " @decode = 0", "cannot stand beside ranges", "each range has its own"),
    (A + " columns[8:12] { @a: u8 = x  decode = 0 }", "'a' is already defined", "the first is"),
    (A + " columns[8:12] { b: u8 = x  decode = @a }", "not in scope", "other columns"),
    (f"{A} {B} record r per @1x8 = a", "must span their 12 columns", "write per 1x12"),
    (A + " columns[8:12] { b: u8 = x  decode = b  record r per 1x4 = @a }", "not in scope", "columns"),
    (f"{A} {B} record r per 1x12 = a  record p per 4x12 = r, @a", "already in the record 'r'", "stored once"),
    ("a: u8 = x  record r per 4x4 = a  record p per 1x4 = @r  decode = a", "does not fit", "leave it out"),
    ("input t[_, 4]  a: u8 = x  decode = a * @t[0, 0]", "'t' is not stored", "only the fields"),
    ("input t[_, 4]  a: u8 = @t[x]  decode = a", "an index for each of its dimensions", "[_, 4]"),
    ("input t[_, @0]  a: u8 = x  decode = a", "an input's size cannot be 0", "from 1 to"),
    ("input t[_]  a: u8 = x * @t  decode = a", "but a number is needed", "a literal"),
    ("array t: f32[@_]  a: u8 = x  decode = a", "unknown name '_'", "define it"),
]


@pytest.mark.parametrize(("statements", "message", "hint"), MISTAKES)
def test_a_mistake_is_located(statements, message, hint):
    assert_located(f"format f {{ {statements} }}", message, hint)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format @f { columns[0:8] { a: u8 = hadamard(x, 16)  decode = a } }", "multiple of 16 columns"),
        ("format @f = mla_norm_rope | deepseek_v4_kv", "exactly 512 columns, and has 576"),
    ],
)
def test_a_format_that_no_width_suits_is_refused(text, message):
    assert_located(text, message, "change the ranges")


def test_so_is_one_whose_record_fixes_the_width():
    text = "format @f { a: u8 = hadamard(x, 64)  record page per 2x32 = a  decode = a }"
    assert_located(text, "no width suits 'f': hadamard needs a multiple of 64", "the record")


def test_a_stage_splits_or_has_ranges():
    assert_located("stage s { columns[0:8] { @split a, b = x  yield a } }", "does not go with", "its own")


def ranges(count):
    return " ".join(f"columns[{n}:{n + 1}] {{ a{n}: u8 = x  decode = a{n} }}" for n in range(count))


def records(count):
    return "r0: u8 = x  decode = r0 " + " ".join(f"record r{n + 1} per 1x4 = r{n}" for n in range(count))


def axes(count):
    return f"input t[{', '.join('_' * count)}]  a: u8 = x  decode = a"


@pytest.mark.parametrize(
    ("statements", "limit"),
    [(ranges, limits.RANGES), (records, limits.RECORD_NESTING), (axes, limits.ARRAY_AXES)],
)
def test_limits(statements, limit):
    parse(f"format f {{ {statements(limit)} }}")
    with pytest.raises(SpecError, match=f"the limit is {limit}"):
        parse(f"format f {{ {statements(limit + 1)} }}")


def test_no_new_word_is_reserved():
    text = "format f { input all  columns: u8 = x  let _ = all  range: u8 = columns + _  decode = columns }"
    assert "columns" in parse(text).export()
