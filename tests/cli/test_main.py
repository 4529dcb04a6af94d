import subprocess
import sys

import numpy as np
import pytest

import qdsl
from qdsl import lang

SPEC_TAKERS = "bench", "build", "build nf4", "check", "eval model", "explain", "fuzz"


def test_the_version(said):
    assert said("--version") == f"qdsl {qdsl.__version__}\n"


def test_importing_the_package_imports_nothing_heavy():
    script = "import sys, qdsl; qdsl.__version__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "torch", "lark"}.isdisjoint(modules) and set(qdsl.__all__) <= set(dir(qdsl))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("b", "bench build"),
        ("fuzz --ex", "--examples --exhaustive"),
        *((f"{command} mxfp8", "mxfp8 mxfp8_swizzled mxfp8_mine.qdsl") for command in SPEC_TAKERS),
        ("build mxfp8 --target gfx94", "gfx942"),
        ("fuzz --backend sim:sm_9", "sim:sm_90"),
        ("explain --dtype f", "f16 f32"),
    ],
)
def test_completion(said, monkeypatch, tmp_path, typed, offered):
    (tmp_path / "mxfp8_mine.qdsl").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("_QDSL_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"qdsl {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert said().split() == offered.split()


def test_help_has_each_commands_whole_summary(said):
    text = " ".join(said("--help").split())
    assert "eval Measure what formats do to a language model: bits, noise, perplexity and KL" in text


def test_a_missing_file_is_named(said, tmp_path):
    path = tmp_path / "case.npz"
    assert said("fuzz", "--replay", path, status=2) == f"{path}: No such file or directory\n"


def test_running_out_of_memory_is_not_taken_for_a_mismatch(said, monkeypatch):
    monkeypatch.setattr(lang, "load_all", lambda spec: np.empty(1 << 60, np.uint8))
    assert said("fuzz", "mxfp8", status=2).startswith("out of memory. Unable to allocate")
