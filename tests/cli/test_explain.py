"""The sizes here are worked out by hand from the specs."""

from functools import partial

import pytest

import qdsl
from qdsl import lang
from qdsl.codegen import Tuning
from qdsl.codegen.targets import TARGETS
from qdsl.model.numbers import BF16
from qdsl.runtime.aot.kernel_sets import dense_call, plain_jobs
from qdsl.runtime.compile import tunings
from tests.support.operands import fitting

SPEC = """
type levels = table(-2, 0, 0.5)
layout mirrored = R (C c:4) -> R C -c
format first { data: levels in mirrored = x  decode = data }
format second(block = 1x24) = mxfp8(block = block)
"""


@pytest.fixture
def explain(said, tmp_path, monkeypatch):
    (tmp_path / "two.qdsl").write_text(SPEC)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QDSL_CACHE_DIR", str(tmp_path / "cache"))
    return partial(said, "explain")


@pytest.mark.parametrize(
    ("args", "lines"),
    [
        (
            ["mxfp4"],  # 4 + 8 / 32 bits
            [
                "mxfp4 on bf16 [4096, 4096]: 8,912,896 bytes, 4.25 bits an element",
                "  data: e2m1 per 1x1, magnitudes 0.5 to 6, round even",
                "  scale: float8_e8m0fnu [4096, 128], 524,288 bytes",
                "Kernels for sm_90",
                "  quantize: tiled path",
                "  dequantize: tiled path",
            ],
        ),
        (
            ["gguf_q5_0", "--shape", "2x64", "--dtype", "f16", "--target", "gfx950"],  # 4 blocks of 22 bytes
            [
                "gguf_q5_0 on f16 [2, 64]: 88 bytes, 5.5 bits an element",
                "  data: u5 per 1x1, 0 to 31, round zero",
                "    data[4:5] in linear",
                "Kernels for gfx950",
            ],
        ),
        (
            ["rms_norm | fp8_per_token"],
            ["  input weight per column", "  input bound per tensor, inf if left out"],
        ),
        (
            ["silu_mul | mxfp8", "--shape", "1,64"],  # 32 values come out, with one scale
            ["silu_mul_mxfp8 on bf16 [1, 64]: 33 bytes, 8.25 bits an element"],
        ),
        (
            ["two.qdsl", "--shape", "2,48"],
            [
                "first on bf16 [2, 48]: 24 bytes, 2 bits an element",
                "  data: levels per 1x1, 3 values from -2 to 0.5",
                "    data in mirrored = R (C c:4) -> R C -c",
                "second on bf16 [2, 48]: 100 bytes, 8.333 bits an element",
            ],
        ),
        (["mxfp8", "--shape", "0,0"], ["mxfp8 on bf16 [0, 0]: 0 bytes"]),
    ],
)
def test_bits_ranges_tensors_and_layouts(explain, args, lines):
    shown = explain(*args).splitlines()
    assert [line for line in lines if line not in shown] == []


def test_a_format_without_an_encoder_has_no_kernel_to_quantize(explain):
    text = explain("aqlm_2x8")
    assert "codebooks: float16 [2, 256, 1, 8], 8,192 bytes" in text and ", given" in text
    assert "  dequantize: " in text and "  quantize: " not in text


def test_the_general_path_comes_with_its_reason(explain):
    assert "  quantize: general path, because " in explain("mxfp4(block = 1x25)")


def test_the_matmul_lists_its_kernels_or_says_why_it_is_slow(explain):
    assert "matmul by these weights: tensor cores\n    out: tiles of 8 tokens by" in explain("mxfp4")
    assert "matmul by these weights: scalar kernel, because" in explain("mxfp4", "--dtype", "f32")


def test_the_plan_is_the_tuned_one(explain):
    job = next(plain_jobs(lang.load("mxfp8").recipe(BF16), BF16))
    assert "512 threads of 16 values" not in explain("mxfp8")
    site = tunings.Site(job, dense_call(job, 4096, 4096), TARGETS["sm_90"])
    tunings.keep(site, Tuning(threads=512, elements=16))
    assert "512 threads of 16 values" in explain("mxfp8")


@pytest.mark.full
def test_every_library_format(explain):
    for name in qdsl.formats():
        assert explain(name).startswith(f"{name} on bf16 {list(fitting(name, 4096, 4096))}: ")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["mxfp88"], "unknown format 'mxfp88'; did you mean 'mxfp8'?"),
        (["mxfp8", "--shape", "4096"], "a shape is ROWS,COLS"),
        (["mxfp8", "--dtype", "f64"], "unknown dtype 'f64'"),
        (["mxfp8", "--target", "sm_20"], "sm_20"),
        (["gguf_q4_0", "--shape", "3,33"], "needs a multiple of 32 columns, and has 33"),
    ],
)
def test_bad_input_is_named(explain, args, message):
    assert message in explain(*args, status=2)
