import pytest

from qdsl.lang import SpecError, load, load_all, parse, restore
from tests.support.examples import FILES, meaning


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_example_survives_export(path):
    for definition in load_all(path):
        restored = restore(definition.export())
        assert (restored.name, restored.export()) == (definition.name, definition.export())
        assert meaning(restored) == meaning(definition)


def test_an_export_has_what_the_format_uses_and_nothing_else(use_library):
    use_library(
        a="fn unused(v) = v\nformat base(k=1){ # note\n scale:t=half(x)*k\n decode=scale}\nfn scale(v) = v",
        b="type t = table(0,\n 1)\nfn half(v) = v/2\nstage s { yield -x }",
    )
    assert load("s|base( k=2e0 )").export() == (
        "stage s { yield - x }\n"
        "type t = table(0, 1)\n"
        "fn half(v) = v / 2\n"
        "format base(k = 1) { scale: t = half(x) * k decode = scale }\n"
        "format s_base_2e0 = s | base(k = 2e0)\n"
    )


def test_names_that_clash_between_scopes_keep_their_meanings(use_library):
    use_library(
        a="fn _k(v) = v + 1\nfn f(v) = max(_k(v), g(v))\n"
        "format q(r = f) { f_2: e4m3 = r(f(x)) decode = f_2 }",
        b="array _k = [2]\nfn g(v) = hadamard(v, 2) * _k[0]",
        c="stage hadamard { yield g(x) }",
    )
    definition = parse("""
        fn early(v) = min(v, 3)
        fn min(a, b) = a - b
        fn max(a, b) = a + b
        type e4m3 = float(exp = 3, man = 1)
        fn f(v) = e4m3(max(min(v, 4), early(v)))
        format q = hadamard | q(r = f)""")
    restored = restore(definition.export())
    assert (restored.name, meaning(restored)) == ("q", meaning(definition))


def test_restoring_does_not_use_the_library():
    with pytest.raises(SpecError, match="unknown name 'mxfp8'"):
        restore("format f = mxfp8")
