import subprocess
import sys

import pytest
import torch

import qdsl
from qdsl.verify import deadlines
from qdsl.verify.overflows import witnesses

UNGUARDED = "format f { scale: f32 per row = amax(x) / 448  data: e4m3 = x / scale  decode = data * scale }"


@pytest.fixture
def check(tmp_path, said):
    def check(*texts, status=0):
        paths = [tmp_path / f"{i}.qdsl" for i in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return said("check", *paths, status=status)

    return check


def test_a_sound_format_is_ok_and_torch_is_not_imported():
    script = "import sys, qdsl.cli\ntry: qdsl.cli.main()\nfinally: print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "check", "mxfp8"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "mxfp8: ok\nFalse\n")


def test_every_file_is_checked_and_errors_have_their_place(check):
    text = check("format a {\n  data: i8 = y\n  decode = data\n}", "format b = mxfp8", "format c {", status=2)
    assert "0.qdsl:2:14" in text and "^" in text and "b: ok" in text and "2.qdsl:1:" in text


def test_an_error_for_one_dtype_only_is_found(check):
    spec = "format f { data: dtype = x  plane all = data[0:16]  decode = data }"
    assert "no plane holds bit 16" in check(spec, status=2)


def test_a_zero_row_that_decodes_to_nan_is_a_warning(check):
    assert "f: warning: bf16 [1, 64] filled with 0.0 decodes to NaN" in check(UNGUARDED)


@pytest.mark.parametrize(
    "name", ["gguf_q4_0", "nvfp4(least_outer = 0)", "int8_per_token_azp", "silu_mul | mxfp8"]
)
def test_a_witness_does_what_it_says(name):
    format = qdsl.load(name)
    found = witnesses(format.definition)
    assert found
    for witness in found:
        dtype = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}[witness.dtype.name]
        x = torch.full(witness.shape, float(witness.rest), dtype=dtype)
        x[0, 0] = float(witness.first)
        decoded = format.quantize(x).dequantize(torch.float32)
        assert x.isfinite().all() and (decoded.isnan() if witness.result == "NaN" else decoded.isinf()).any()


def test_the_general_path_is_a_note_with_its_reason(check):
    text = check("format f = mxfp4(block = 1x25)")
    assert "f: note: quantize takes the slow general path on [4096, 4096], because " in text


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("format f { pad 1024x1024  data: u8 = x  decode = data }", "has 1,048,576 elements once padded"),
        ("format f { data: f32 = hadamard(x, 1048576)  decode = data }", "has 1,048,576 elements"),
        ("stage s { split a, b = x  yield a + b }  format f = " + "s | " * 30 + "mxfp8", "the limit is"),
        ("format f { data: i8  decode = data }", "does not depend on x"),
    ],
)
def test_a_search_that_is_skipped_says_why_and_is_not_ok(check, spec, reason):
    text = check(spec)
    assert "f: note: the search for NaN and Inf was skipped, because " in text
    assert reason in text and ": ok" not in text


def test_a_kernel_that_takes_too_long_to_generate_is_given_up(check, monkeypatch):
    monkeypatch.setattr(deadlines, "GENERATION_SECONDS", 0.05)
    steps = " ".join(f"let v{i + 1} = pick(v{i}, v{i}, 1x32) + v{i}" for i in range(40))
    text = check(f"format f {{ pad 1024x1024  let v0 = x  {steps}  data: e4m3 = v40  decode = data }}")
    assert "the search for slow kernels was skipped, because generating a kernel takes more than" in text


@pytest.mark.parametrize(
    ("spec", "hint"),
    [
        ("MXFP8", "did you mean 'mxfp8'?"),
        ("mx(element = E4M3)", "did you mean 'e4m3'?"),
        ("mx(element = e4m4)", "did you mean 'e4m3'?"),
    ],
)
def test_a_misspelt_name_gets_the_one_that_was_meant(said, spec, hint):
    assert hint in said("check", spec, status=2)


def test_a_reduction_that_gathers_nothing_is_warned_of(check):
    said = check("format f {\n  m: f16 per 1x32 = sum(x) / sum(1)\n  decode = m\n}")
    assert "f: warning: " in said and ".qdsl:2:30: 'sum' gathers nothing" in said
    assert said.count("gathers nothing") == 1
