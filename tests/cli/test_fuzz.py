import re
import resource
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch  # without it, `--against` would fork the process of the tests

from qdsl import codegen
from qdsl.runtime.compile.cache import cache_dir
from qdsl.verify import products

SPEC = "format tiny { scale: f32 per 1x4 = amax(x) / 127  data: i8 = x / scale  decode = data * scale }"
KERNELS = """
import os, sys, pytest, torch

def right(x, rounding=torch.round):
    blocks = x.float().unflatten(1, (-1, 4))
    scale = blocks.abs().amax(2, keepdim=True) / 127
    return {"scale": scale[..., 0], "data": rounding(blocks / scale).to(torch.int8).flatten(1)}

def ties_away(x):
    return right(x, lambda v: (v.double().abs() + 0.5).floor().copysign(v))

def logged(x):
    print("called with", *x.shape)
    return ties_away(x)

def no_dict(x):
    return x

def stray(x):
    return {0: x}

def zeros(x, **given):
    return {"data": torch.zeros(x.shape, dtype=torch.int8)}

def copies(x, data):
    return {"data": data.float().nan_to_num().clamp(-128, 127).round().to(torch.int8)}

def raises(x, **given):
    raise ValueError

def exits(x):
    sys.exit(0)

def skips(x):
    pytest.skip("not today")

def vanishes(x):
    os._exit(0)
"""
WHOLE = "format whole { data: i8 = x  decode = data }"
MODERATE = "--multiple", "1,4", "--magnitudes", "1e-3,1e3"


@pytest.fixture
def fuzz(tmp_path, monkeypatch, said):
    folder = tmp_path / "[red] $HOME: it's"
    folder.mkdir()
    (folder / "tiny.qdsl").write_text(SPEC)
    (folder / "mine.py").write_text(KERNELS)
    (folder / "broken.py").write_text("import what_is_not_installed")
    (folder / "script.py").write_text("raise SystemExit(0)")
    (folder / "whole.qdsl").write_text(WHOLE)
    (folder / "stored.qdsl").write_text("format stored { data: i8  decode = data }")
    # Saved cases are each test's own, and builds are shared.
    (builds := cache_dir() / "builds").mkdir(parents=True, exist_ok=True)
    (folder / "cache").mkdir()
    (folder / "cache" / "builds").symlink_to(builds)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("QDSL_CACHE_DIR", str(folder / "cache"))
    return partial(said, "fuzz")


def replay_command(text):
    return shlex.split(re.search("replay: qdsl fuzz (.*)", text)[1])


def test_kernels_are_clean_and_nothing_is_left_in_the_folder(fuzz):
    before = set(Path().iterdir())
    text = fuzz("tiny.qdsl", "--backend", "sim:gfx950", "--examples", "5", "--random", "1")
    assert "tiny: 5 cases clean on sim:gfx950" in text and "random spec 0: 5 cases clean" in text
    assert set(Path().iterdir()) == before


def test_a_wrong_matmul_is_reported_unless_it_is_left_out(fuzz, monkeypatch):
    monkeypatch.setattr(products, "EXAMPLES_PER_PRODUCT", 2)
    options = "tiny.qdsl", "--backend", "sim:gfx950", "--examples", "2"
    assert "tiny, matmul: 1 cases clean on sim:gfx950" in fuzz(*options)
    monkeypatch.setattr(products, "fault", lambda *_: "row 1, column 2")
    assert "the matmul on sim:gfx950 is wrong\n  multiply_tiny: " in fuzz(*options, status=1)
    assert "matmul" not in fuzz(*options, "--no-matmul")


def test_a_wrong_kernel_of_ours_is_shrunk_and_replayed(fuzz, monkeypatch):
    def truncating(*args, generate=codegen.generate):
        program = generate(*args)
        headers = {**program.source.headers}
        headers["arithmetic.h"] += "\n#define nearest_int(v) nearest_int(round_zero(v))\n"
        return replace(program, source=replace(program.source, headers=headers))

    Path("whole.qdsl").write_text("format whole { data: i4 = x  decode = data }")
    with monkeypatch.context() as patch:
        patch.setattr(codegen, "generate", truncating)
        text = fuzz("whole.qdsl", "--backend", "sim:sm_90+portable", status=1)
        assert re.search(r"quantize \w+ \[1, 1\]\n", text) and "field 'data', row 0, column 0" in text
        assert fuzz(*replay_command(text), status=1) == text
    assert "the saved case is clean" in fuzz(*replay_command(text))


def test_a_right_function_is_clean_within_its_limits_only(fuzz):
    fuzz("tiny.qdsl", "--against", "mine.py:right", "--examples", "30", *MODERATE)
    text = fuzz("tiny.qdsl", "--against", "mine.py:right", *MODERATE[2:], status=1)
    assert "mine.py:right fails\n" in text and "it raised RuntimeError" in text


def test_a_mismatch_is_small_explained_and_tried_first_next_time(fuzz):
    text = fuzz("tiny.qdsl", "--against", "mine.py:logged", *MODERATE, status=1)
    assert re.search(r"quantize \w+ \[1, 4\]\n  x: \[\[", text)
    expected, found = (
        float(re.search(rf"{who} +code 0x\w+ = (\S+)", text)[1]) for who in ("expected", "found")
    )
    tie = float(re.search(r"data before rounding +(\S+)", text)[1])
    assert expected % 2 == 0 and abs(found) == abs(expected) + 1 and tie == (expected + found) / 2
    assert "amax per 1x4" in text
    again = fuzz("tiny.qdsl", "--against", "mine.py:logged", *MODERATE, "--seed", "9", status=1)
    assert again.startswith("called with 1 4\n")
    Path("tiny.qdsl").unlink()
    assert fuzz(*replay_command(text), status=1).endswith(text[text.index("tiny: ") :])


def test_a_damaged_saved_case_is_passed_over(fuzz):
    text = fuzz("tiny.qdsl", "--against", "mine.py:ties_away", *MODERATE, status=1)
    Path(replay_command(text)[1]).write_text("rubbish")
    assert "not a case that `qdsl fuzz` saved" in fuzz(*replay_command(text), status=2)
    assert fuzz("tiny.qdsl", "--against", "mine.py:ties_away", *MODERATE, status=1) == text


@pytest.mark.parametrize(
    "arguments",
    [
        "whole.qdsl --against mine.py:zeros --magnitudes 1e-30,1e-10 --examples 3",
        "whole.qdsl --against mine.py:zeros --magnitudes 1e-3,1.1e-3 --exhaustive --dtype f16",
        "whole.qdsl --backend sim:sm_90 --magnitudes 0,0.4 --examples 6",  # though dequantize is informative
        "stored.qdsl --exhaustive --dtype bf16",
    ],
)
def test_a_run_that_could_not_fail_is_not_clean(fuzz, arguments):
    text = fuzz(*arguments.split(), status=2)
    assert ": inconclusive, since " in text and "clean" not in text


def test_an_inconclusive_format_does_not_stop_the_next_or_hide_its_mismatch(fuzz):
    Path("huge.qdsl").write_text("format huge { pad 1048576x1048576  data: i8 = x  decode = data }")
    text = fuzz("huge.qdsl", "whole.qdsl", "--against", "mine.py:zeros", "--no-shrink", status=1)
    assert (
        "huge: inconclusive, since it is too large to run" in text and "whole: mine.py:zeros differs" in text
    )


@pytest.mark.parametrize(("function", "error"), [("exits", "SystemExit"), ("skips", "Skipped")])
def test_a_function_that_exits_or_skips_fails(fuzz, function, error):
    assert f"it raised {error}" in fuzz("tiny.qdsl", "--against", f"mine.py:{function}", status=1)


def test_a_function_that_ends_the_process_fails(fuzz):
    def five_gigabytes():
        resource.setrlimit(resource.RLIMIT_AS, (5 << 30,) * 2)

    Path("wide.qdsl").write_text("format wide { data: i8 = hadamard(x, 1048576)  decode = data }")
    command = [
        sys.executable,
        "-m",
        "qdsl",
        "fuzz",
        "wide.qdsl",
        "--against",
        "mine.py:vanishes",
        "--device",
        "cpu",
    ]
    limit = None if torch.cuda.is_available() else five_gigabytes  # CUDA reserves far more
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert (done.returncode, done.stderr) == (1, "")
    assert "mine.py:vanishes fails: the process ended with status 0" in done.stdout


def test_a_format_that_only_decodes_is_tested_on_its_given_fields(fuzz):
    assert "clean" in fuzz("stored.qdsl", "--against", "mine.py:copies", "--examples", "5")
    assert "field 'data'" in fuzz("stored.qdsl", "--against", "mine.py:zeros", status=1)
    text = fuzz("aqlm_2x8", "--against", "mine.py:raises", "--examples", "5", status=1)
    assert "it raised ValueError" in text and fuzz(*replay_command(text), status=1) == text


def test_the_exhaustive_run_finds_a_tie(fuzz):
    arguments = "tiny.qdsl", "--against", "mine.py:ties_away", "--exhaustive", "--dtype", "bf16"
    assert "data before rounding" in fuzz(*arguments, "--magnitudes", "32,127", status=1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp4", "fp8_per_group", "nvfp4", "int8_per_token"])
def test_the_exhaustive_run_on_the_gpu(fuzz, name):
    assert fuzz(name, "--exhaustive", "--dtype", "bf16").count("clean on gpu") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a spec"),
        ("nothing", "unknown format 'nothing'"),
        ("mxfp8 --backend sim:sm_1", "unknown target 'sm_1'"),
        ("mxfp8 --backend emulator", "choose 'gpu' or 'sim:TARGET'"),
        ("mxfp8 --dtype f64", "the dtypes are bf16, f16, f32"),
        ("mxfp8 --multiple 32", "--multiple takes two numbers"),
        ("mxfp8 --multiple 0,32", "multiples must be from 1"),
        ("mxfp8 --magnitudes 2,1", "a least and a larger one"),
        ("mxfp8 --dtype f16 --magnitudes 1e-30,1e-10", "hold no value of f16 but 0"),
        ("mxfp8 --dtype f16 --dtype f32 --magnitudes 1e10,inf", "hold no value of f16 but 0"),
        ("mxfp8 --magnitudes 0,1e-50", "hold no value of bf16 or f16 or f32 but 0"),
        ("mxfp8 --exhaustive --dtype f32", "--dtype leaves out both"),
        ("mxfp8 --ignore-padding", "go with --against"),
        ("--replay missing.npz", "missing.npz"),
        ("--replay tiny.qdsl", "not a case"),
        ("mxfp8 --against mine.py", "FILE.py:FUNCTION"),
        ("mxfp8 --against absent.py:f", "absent.py cannot be run"),
        ("mxfp8 --against broken.py:f", "what_is_not_installed"),
        ("mxfp8 --against script.py:f", "script.py cannot be run: SystemExit"),
        ("mxfp8 --against mine.py:stray", "returns 0, but mxfp8 stores only scale, data"),
        ("mxfp8 --against mine.py:absent", "has no function 'absent'"),
        ("mxfp8 --against mine.py:no_dict", "must return a dict"),
        ("mxfp8 --against mine.py:right --multiple 1,32", "'scale' must be"),
        ("mxfp8 --against mine.py:right --device nowhere", "cannot use the device 'nowhere'"),
        ("mxfp8 --against mine.py:right --backend gpu", "neither --backend"),
    ],
)
def test_bad_input_is_named(fuzz, arguments, message):
    assert message in fuzz(*arguments.split(), status=2)


def test_a_missing_compiler_is_not_a_mismatch(fuzz, monkeypatch):
    monkeypatch.setenv("QDSL_CXX", "no-such-compiler")
    monkeypatch.setenv("QDSL_CACHE_DIR", "empty")
    assert "needs a C++ compiler" in fuzz("tiny.qdsl", "--backend", "sim:sm_90", status=2)
