import numpy as np

from qdsl import lang


def test_help_has_each_commands_whole_summary(said):
    text = " ".join(said("--help").split())
    assert "eval Measure what formats do to a language model: bits, noise, perplexity and KL" in text


def test_a_missing_file_is_named(said, tmp_path):
    path = tmp_path / "case.npz"
    assert said("fuzz", "--replay", path, status=2) == f"{path}: No such file or directory\n"


def test_running_out_of_memory_is_not_taken_for_a_mismatch(said, monkeypatch):
    monkeypatch.setattr(lang, "load_all", lambda spec: np.empty(1 << 60, np.uint8))
    assert said("fuzz", "mxfp8", status=2).startswith("out of memory. Unable to allocate")
