"""`qdsl explain --plot`. The figure's text is read from its SVG, where matplotlib keeps it in comments."""

import re

import pytest

from qdsl import lang
from qdsl.cli.plots import finite_values, places
from qdsl.model.numbers import BF16, TYPES

pytest.importorskip("matplotlib")


def test_a_plot_has_the_values_the_order_and_the_bytes(said, tmp_path):
    assert "deepseek_v4_kv on bf16 [4096, 512]" in said(
        "explain", "deepseek_v4_kv", "--plot", tmp_path / "a.svg"
    )
    texts = set(re.findall(r"<!-- (.*) -->", (tmp_path / "a.svg").read_text()))
    assert {"data: e4m3", "-448", "448", "Place in memory of scale, in _padded_to_8"} <= texts
    assert {"data: 448", "rope: 128", "scale: 512", "37,376 bytes"} <= texts


def test_what_is_drawn():
    assert finite_values(TYPES["e2m1"]).tolist() == sorted(
        {0, *(s * v for s in (1, -1) for v in (0.5, 1, 1.5, 2, 3, 4, 6))}
    )
    scales = next(t for t in lang.load("mxfp8_swizzled").recipe(BF16).tensors if t.name == "scale")
    order = places(scales.planes[0].layout)
    assert [order[0, 3], order[1, 0], order[32, 0], order[0, 4]] == [3, 16, 4, 512]


@pytest.mark.parametrize("path", ["a.txt", "a"])
def test_a_name_of_no_kind_of_picture_is_refused(said, tmp_path, path):
    assert "must end in .png" in said("explain", "mxfp8", "--plot", tmp_path / path, status=2)
    assert not list(tmp_path.glob("a*"))


@pytest.mark.full
@pytest.mark.parametrize("name", lang.formats())
def test_every_library_format_is_drawn(said, tmp_path, name):
    said("explain", name, "--plot", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
