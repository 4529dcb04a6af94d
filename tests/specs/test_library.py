"""What holds for every format of the library."""

import re
from importlib.resources import files
from pathlib import Path

import pytest
import torch

import qdsl
from qdsl import lang
from qdsl.model.numbers import BF16
from tests.support.library import assert_same, decoded, normal, quantize, varied

ROOT = Path(__file__).parents[2]
TEXT = "\n".join(file.read_text() for file in files("qdsl.specs").iterdir() if file.name.endswith(".qdsl"))
EXAMPLES = [
    f"{path}:{name}"
    for path in sorted((ROOT / "tests" / "data" / "examples").rglob("*.qdsl"))
    for name in re.findall(r"^format (\w+)", path.read_text(), re.M)
    if name in qdsl.formats()
]


def encodes(spec):
    return not any(field.must_be_given for field in lang.load(spec).recipe(BF16).fields)


SELF_CONTAINED = list(filter(encodes, qdsl.formats()))


def test_every_format_has_a_comment_and_a_place_in_the_manual():
    commented = re.findall(r"^#.*\n(?:format|stage) ([a-z]\w*)", TEXT, re.M)
    assert set(qdsl.formats()) <= set(commented)
    manual = (ROOT / "docs" / "library.md").read_text()
    assert [name for name in commented if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_a_format_decodes_close_to_its_input_and_zeros_to_zeros(name):
    x = normal(20, 256, torch.float16)
    if "2of4" in name:
        x[:, ::2] = 0
    if "hadamard" not in name:  # decode leaves a rotation in
        error = (decoded(name, x, seed=0) - x).norm() / x.float().norm()
        assert error < (0.6 if name == "gptq_int2" else 0.27)
    if name != "nvfp4_torchao":
        assert not decoded(name, torch.zeros_like(x), seed=0).any()


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_an_empty_matrix(name):
    assert decoded(name, torch.ones(0, 256), seed=0).shape == (0, 256)


@pytest.mark.parametrize(
    "spec", [*(n for n in qdsl.formats() if n.endswith("_2d")), "fp8_block", "int8_block"]
)
def test_with_2d_blocks_the_column_half_is_the_transpose_of_the_row_half(spec):
    rowwise, colwise = quantize(spec, varied(144, 160, binades=4), dual=True)
    assert_same(colwise.dequantize(torch.float32), rowwise.dequantize(torch.float32).T)


@pytest.mark.parametrize("example", [*filter(encodes, EXAMPLES)], ids=lambda spec: spec.rpartition(":")[2])
def test_a_name_that_an_example_shares_gives_the_same_bytes(example):
    x = varied(24, 256, binades=30)
    x[1], x[2, 3], x[3, 40] = 0, torch.nan, torch.inf
    for part in x, x[4:]:
        theirs, ours = quantize(example, part), quantize(example.rpartition(":")[2], part)
        assert {name: ours.tobytes(name) for name in ours} == {name: theirs.tobytes(name) for name in theirs}
