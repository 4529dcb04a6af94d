import subprocess
import sys
from pathlib import Path

import pytest

from qdsl.errors import QdslError
from qdsl.lang import SpecError, load, load_all, parse
from qdsl.model.numbers import BF16, TYPES

TEXT = """stage half { yield x / 2 }
format first(t = i8) {
  data: t = x  # a comment
  decode = data
}
format last = first(t = i4)
"""


def stored_type(definition):
    return definition.recipe(BF16).fields[-1].codes.type.name


def test_a_library_name_arguments_and_a_chain():
    assert load("mxfp8").name == "mxfp8"
    chain = load("rms_norm(eps = 1e-5) | mx(element = e2m1)")
    assert (chain.name, stored_type(chain)) == ("rms_norm_1e_5_mx_e2m1", "e2m1")
    assert chain.recipe(BF16) is chain.recipe(BF16)


@pytest.mark.parametrize("folder", ["plain", "with space", "$HOME", "a:b", "a.qdsl:first", "s | f(1)", "é"])
def test_files_in_any_folder(tmp_path, folder):
    path = tmp_path / folder / "my.qdsl"
    path.parent.mkdir()
    path.write_text(TEXT)
    assert load(path).name == load(str(path)).name == "last"
    assert [definition.name for definition in load_all(path)] == ["first", "last"]
    assert [definition.name for definition in load_all(f"{path}:first")] == ["first"]
    assert stored_type(load(f"{path}:half | first(t = u3)")) == "u3"


def test_a_file_does_not_hide_a_library_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mxfp8", "spec.txt"):
        Path(name).write_text(TEXT)
    assert load("mxfp8").name == "mxfp8"
    assert load(Path("mxfp8")).name == load("./mxfp8").name == load("spec.txt").name == "last"


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\ufeff" + TEXT,
        TEXT.replace(" ", "\t"),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}"),
        TEXT.replace("a comment", "échelle ± 尺度 \u2028 \f ?"),
        TEXT.rstrip() + " # no newline",
    ],
    ids=["crlf", "cr", "bom", "tabs", "no-break spaces", "accents", "unfinished line"],
)
def test_files_as_people_save_them(tmp_path, text):
    path = tmp_path / "my.qdsl"
    path.write_bytes(text.encode())
    assert load(path).export() == parse(text).export() == parse(TEXT).export()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mxfp88", "unknown format 'mxfp88'; did you mean 'mxfp8'?"),
        ("zzzz", "unknown format 'zzzz'; `qdsl list` shows the library"),
        ("rms_norm", "'rms_norm' is a stage, but a format is needed"),
        ("mx(elemnt = e2m1)", "<format>:1:4: 'mx' has no parameter 'elemnt'"),
        ("mx(e2m1)", "<format>:1:8: unexpected ')'"),
        ("", "<format>:1:1: unexpected end"),
        ("missing.qdsl", "missing.qdsl: No such file or directory"),
        ("missing.qdsl:f", "missing.qdsl: No such file or directory"),
        ("folder/missing", "folder/missing: No such file or directory"),
        ("./", "./: Is a directory"),
        ("a\0.qdsl", "null byte"),
        ("my.qdsl:frist", "my.qdsl has no format 'frist'; did you mean 'first'?"),
        ("my.qdsl:mxfp8", "my.qdsl has no format 'mxfp8'; it has: first, last"),
        ("empty.qdsl", "empty.qdsl: there is no format in it"),
        ("wide.qdsl", "wide.qdsl: cannot be read as UTF-8 text"),
        (8, "a spec must be a name or a path, and is int"),
    ],
)
def test_what_cannot_be_loaded_says_why(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    Path("my.qdsl").write_text(TEXT)
    Path("empty.qdsl").write_text("# nothing")
    Path("wide.qdsl").write_text(TEXT, encoding="utf-16")
    with pytest.raises(SpecError) as caught:
        load(spec)
    assert message in str(caught.value)


def test_x_has_one_of_three_types():
    with pytest.raises(QdslError, match="x must be bf16, f16 or f32, and is e4m3"):
        load("mxfp8").recipe(TYPES["e4m3"])


def test_loading_does_not_import_torch():
    code = "import sys, qdsl.lang; qdsl.lang.load('mxfp8'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
