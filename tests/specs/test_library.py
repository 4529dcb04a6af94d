"""What holds for every format of the library."""

import re
from importlib.resources import files
from pathlib import Path

import pytest
import torch

import qdsl
from qdsl.model.numbers import BF16
from tests.support import stages
from tests.support.library import assert_same, decoded, hadamard, quantize, varied
from tests.support.operands import fitting, inputs_of, load
from tests.support.tensors import normal

ROOT = Path(__file__).parents[2]
TEXT = "\n".join(file.read_text() for file in files("qdsl.specs").iterdir() if file.name.endswith(".qdsl"))
EXAMPLES = [
    f"{path}:{name}"
    for path in sorted((ROOT / "tests" / "data" / "examples").rglob("*.qdsl"))
    for name in re.findall(r"^format (\w+)", path.read_text(), re.M)
    if name in qdsl.formats()
]


def encodes(spec):
    recipe = load(spec).definition.recipe(BF16)
    return not recipe.arrays and not any(field.must_be_given for field in recipe.fields)


SELF_CONTAINED = list(filter(encodes, qdsl.formats()))
ROTATIONS = {
    "primus_mxfp4_hadamard": lambda x: hadamard(x, 16) / 4,
    "te_nvfp4_hadamard": stages.LIBRARY["signed_hadamard"][1],
}


def test_every_format_has_a_comment_and_a_place_in_the_manual():
    commented = re.findall(r"^#.*\n(?:format|stage) ([a-z]\w*)", TEXT, re.M)
    assert set(qdsl.formats()) <= set(commented)
    manual = (ROOT / "docs" / "library.md").read_text()
    assert [name for name in commented if f"`{name}`" not in manual] == []


def ordinary_data(height, width):
    """Matrices that real models hold, by kind."""
    n = normal(height, width, dtype=torch.float32)
    u = torch.rand(height, width, generator=torch.Generator().manual_seed(0))
    holes = n * (torch.arange(height)[:, None] % 2) * (torch.arange(width) >= 128)
    rows = torch.tensor([1, -1, 0.3, 0, -3, 0.02, 11, -0.7])[:, None].repeat(height // 8, width)
    return {
        "normal": n,
        "small": n * 2e-3,
        "tiny": n * 1e-5,
        "large": n * 1e4,
        "holes": holes,
        "zero": n * 0,
        "one sign": (u + 1) * rows.sign(),
        "narrow": (u / 100 + 100) * rows.sign(),
        "constant": rows,
    }


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        *(pytest.param(each, marks=pytest.mark.full) for each in (torch.bfloat16, torch.float32)),
    ],
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * ("_imatrix" in name)) for name in SELF_CONTAINED]
)
def test_a_format_keeps_ordinary_data(name, dtype):
    """Each kind is a matrix of a batch, so it has its own scale for the tensor."""
    data = ordinary_data(*fitting(name, 8, 256))
    if name == "fp4_four_or_six":  # its one e4m3 scale has no such range
        data |= {"small": data["small"] * 1.5, "tiny": data["small"] * 5, "large": data["large"] / 20}
    if re.match(r"gguf_(q\d_k|iq4)", name):  # as in llama.cpp, the unit of their scales is an f16
        data |= {"tiny": data["small"] * 2}
    if name in ("fp4_ue5m3", "hqq"):  # the least of UE5M3 is 8e-6, and hqq takes a span of 1e-4 for none
        data |= {"tiny": data["small"] / 5}
    if "turboquant" in name:  # its norm is an f16, and its rotation gathers a row's mean into one element
        data = {kind: data[kind] for kind in ("normal", "small", "tiny", "holes", "zero")}
    x = torch.stack(list(data.values())) * (torch.arange(256) % 2 if "2of4" in name else 1)
    found = quantize(name, x.to(dtype), batched=True, seed=0, **inputs_of(name, x)).dequantize().double()
    wanted = ROTATIONS.get(name, lambda x: x)(x.to(dtype).double())
    errors = (found - wanted).norm(dim=(1, 2)) / wanted.norm(dim=(1, 2)).clamp(min=1e-30)
    assert errors[0] < (0.6 if re.search(r"int2|q2_k", name) else 0.85 if "_tq" in name else 0.27)
    # The standard's MX scale clips the top of a binade by an eighth, or for e2m1 by a quarter.
    bound = max(1.6 * errors[0], 0.12 if "mx" in name else 0.03)
    assert {kind: error.item() for kind, error in zip(data, errors, strict=True) if not error < bound} == {}
    assert decoded(name, x[0, :0], seed=0, **inputs_of(name, x)).shape == x[0, :0].shape


@pytest.mark.parametrize(
    "spec", [*(n for n in qdsl.formats() if n.endswith("_2d")), "fp8_block", "int8_block"]
)
def test_with_2d_blocks_the_column_half_is_the_transpose_of_the_row_half(spec):
    rowwise, colwise = quantize(spec, varied(144, 160, binades=4), dual=True)
    assert_same(colwise.dequantize(torch.float32), rowwise.dequantize(torch.float32).T)


@pytest.mark.parametrize("example", [*filter(encodes, EXAMPLES)], ids=lambda spec: spec.rpartition(":")[2])
def test_a_name_that_an_example_shares_gives_the_same_bytes(example):
    x = varied(
        24, 256, binades=6 if example.endswith("four_or_six") else 30
    )  # the example loses small blocks
    x[1], x[2, 3], x[3, 40] = 0, torch.nan, torch.inf
    for part in x, x[4:]:
        theirs, ours = quantize(example, part), quantize(example.rpartition(":")[2], part)
        assert {name: ours.tobytes(name) for name in ours} == {name: theirs.tobytes(name) for name in theirs}
