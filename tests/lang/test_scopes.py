"""Names, parameters, aliases and the library."""

import warnings

import pytest

from qdsl import cli
from qdsl.lang import SpecError, catalogue, formats, load, parse, restore
from qdsl.lang.builtins import BUILT_IN, FUNCTIONS
from qdsl.lang.scopes import library
from qdsl.model.grids import ROW, Block
from qdsl.model.numbers import BF16, DTYPES, TYPES, Mode
from tests.support.examples import meaning

EVERY_KIND = """
layout swapped = R C -> C R
fn twice(v) = v * 2
format base(element = e4m3, top = largest(element), mode = even, block = 1x32, order = linear, rule = abs) {
  scale: f32 per block in order = rule(amax(x)) / top
  data: element round mode = x / scale
  decode = data * scale
}
"""


def test_parameters_of_every_kind():
    scale, data = (
        parse(EVERY_KIND, "base(element = i4, mode = up, block = row, order = swapped, rule = twice)")
        .recipe(BF16)
        .fields
    )
    assert (data.codes.type, data.codes.mode, scale.codes.grid.block) == (TYPES["i4"], Mode.UP, ROW)
    doubled, top = scale.codes.args[0].args
    assert (doubled.op, top.value) == ("*", 7)


def test_an_alias_keeps_its_targets_parameters_and_defaults_follow_them():
    text = EVERY_KIND + "format a = base(element = e2m1, block = 1x16)  format b = a(element = e3m2)"
    assert meaning(parse(text)) == meaning(parse(EVERY_KIND, "base(element = e3m2, top = 28, block = 1x16)"))


def test_an_alias_can_add_parameters_and_a_chain_keeps_those_of_its_links():
    text = (
        EVERY_KIND
        + """stage scaled(k = 1) { yield x * k }
        stage both(j = 2) = scaled(k = j)
        format a(side = 1x8) = both | base(block = side)"""
    )
    chain = parse(text, "a(side = 2x2, j = 3, mode = down)")
    assert meaning(chain) == meaning(parse(text, "scaled(k = 3) | base(block = 2x2, mode = down)"))


def test_modes_blocks_and_functions_make_good_names():
    recipe = parse("""format f {
        row: f32 per row = amax(x)
        zero: i8 round zero per row = row
        min: f16 round up per 1x4 = min(lowest(x), i8(zero, zero))
        up: i8 = x - min
        decode = up }""").recipe(BF16)
    assert [(field.codes.mode, field.codes.grid.block) for field in recipe.fields] == [
        (Mode.EVEN, ROW),
        (Mode.ZERO, ROW),
        (Mode.UP, Block(1, 4)),
        (Mode.EVEN, Block(1, 1)),
    ]


def test_keywords_of_other_languages_and_prefixes_of_our_own_are_names():
    names = ["int", "class", "float", "letter", "input_scale", "period", "order", "table"]
    text = f"format f {{ {' '.join(f'{name}: u8 = x' for name in names)} decode = int }}"
    assert [tensor.name for tensor in parse(text).recipe(BF16).tensors] == names


def constant(definition):
    return definition.recipe(BF16).fields[0].codes.args[0].value


def test_a_format_hides_its_file_which_hides_the_library(use_library):
    use_library(a="fn k() = 1\nfn other() = 3\nformat theirs { d: u8 = k() decode = d }")
    assert constant(parse("format f { d: u8 = k() decode = d }")) == 1
    assert constant(parse("fn k() = 2 format f { d: u8 = k() decode = d }")) == 2
    assert constant(parse("fn k() = 2 format f(k = other) { d: u8 = k() decode = d }")) == 3
    assert constant(parse("fn k() = 2 format theirs = theirs")) == 1
    with pytest.raises(SpecError, match="'k' is used before it is defined"):
        parse("format f { d: u8 = k() decode = d } fn k() = 2")


def test_the_library_is_one_scope_but_underscores_stay_in_their_file(use_library):
    use_library(
        a="fn _k() = 1\nformat f { d: u8 = later() decode = _k() }",
        b="fn _k() = 2\nfn later() = _k()\nformat _hidden = f",
    )
    assert constant(load("f")) == 2
    assert formats() == ["f"]
    with pytest.raises(SpecError, match="unknown name '_k'"):
        parse("format g { d: u8 = _k() decode = d }")


def test_only_the_library_files_in_use_are_parsed(use_library):
    use_library(good="format f { d: u8 = 1 decode = d }", bad="format g { ? }")
    assert constant(load("f")) == 1
    with pytest.raises(SpecError, match=r"specs/bad\.qdsl:1:12"):
        load("g")


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ("format f = g", "format g = f", "aliases are nested too deeply"),
        ("fn p() = q()\nformat f { d: u8 = p() decode = d }", "fn q() = p()", "nested too deeply"),
        ("format f = g", "format f = g", "the library defines 'f' twice"),
    ],
)
def test_cycles_and_clashes_between_library_files_are_refused(use_library, a, b, message):
    use_library(a=a, b=b)
    with pytest.raises(SpecError, match=message):
        load("f")


def test_a_deprecated_format_warns_once_leaves_the_list_and_keeps_working(use_library):
    use_library(a='format new { d: u8 = 1 decode = d }\ndeprecated "use new # now"\nformat old = new')
    assert formats() == ["new"]
    with pytest.warns(FutureWarning, match="the format 'old' is deprecated: use new # now"):
        parse("format mine = old")
    with warnings.catch_warnings(action="error"):
        assert meaning(restore(load("old").export())) == meaning(load("new"))


def test_the_list_command(use_library, capsys):
    use_library(
        a="# The file.\n\n# Eight [bits].\n# More.\nformat q(t=i8,\n b=1x2) { d: t = x decode = d }\n"
        'format p = s | q(t = u8)\n# Halves.\nstage s { yield x / 2 }\ndeprecated "no"\nformat old = q'
    )
    with pytest.raises(SystemExit, match="0"):
        cli.main(["list"])
    assert capsys.readouterr().out.splitlines() == [
        "Formats:",
        "  p = s | q(t = u8)",
        "  q(t = i8, b = 1x2)",
        "      Eight [bits].",
        "Stages:",
        "  s",
        "      Halves.",
    ]


def test_every_public_name_in_the_library_is_found_and_hides_nothing_built_in():
    for entry in library().entries():
        assert library().find(entry.name) is entry, "a declaration must start its line"
        assert entry.name not in BUILT_IN or (entry.name in FUNCTIONS and entry.kind not in ("fn", "type"))


def test_the_library_has_formats_and_stages():
    assert {listing.kind for listing in catalogue()} == {"format", "stage"}


@pytest.mark.parametrize("name", formats())
@pytest.mark.sampled(3)
def test_every_library_format_checks_and_survives_export(name):
    definition = load(name)
    restored = restore(definition.export())
    assert (restored.name, restored.export()) == (name, definition.export())
    assert all(meaning(restored, dtype) == meaning(definition, dtype) for dtype in DTYPES)
