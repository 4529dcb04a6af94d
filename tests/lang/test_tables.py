import lark
import pytest

from qdsl.lang import load, tables


def test_the_saved_tables_are_those_of_this_grammar():
    (saved,) = tables.GRAMMAR.parent.glob("*.tables")
    if not saved.stem.endswith(lark.__version__):
        pytest.skip("the tables are for another version of lark")
    assert saved == tables.saved_path(), "run `make tables`"
    assert tables.grammar_parser().rules == tables.build().rules


def test_another_version_of_lark_builds_its_own_tables(monkeypatch):
    expected = load("rms_norm | mxfp8").export()
    monkeypatch.setattr(lark, "__version__", "0")
    tables.grammar_parser.cache_clear()
    assert load("rms_norm | mxfp8").export() == expected
    tables.grammar_parser.cache_clear()
