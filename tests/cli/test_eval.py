import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.models import write_llama

TWO_FORMATS = """
format exact { data: dtype = x decode = data }
format broken { data: dtype = x decode = data / 0 }
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def evaluate(llama, tmp_path, monkeypatch, cli):
    """Gives the exit status, the output and the errors."""
    monkeypatch.chdir(tmp_path)

    def run(*args, model=llama):
        return cli("eval", model, "--tokens", "40", *args)

    return run


def test_table_json_and_plot(evaluate):
    pytest.importorskip("matplotlib")
    Path("$_$.qdsl").write_text(TWO_FORMATS)
    status, table, _ = evaluate("mxfp4", "$_$.qdsl", "--layers", "--json", "r.json", "--plot", "r.png")
    assert status == 0
    mxfp4, exact, broken = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)["results"]
    assert (exact["format"], exact["kl_divergence"], exact["snr_db"]) == ("$_$.qdsl:exact", 0, None)
    assert broken["perplexity"] is None
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines() if line}
    assert rows["mxfp4"][:2] == ["nearest", "4.250"] and rows["mxfp4"][5] == f"{mxfp4['perplexity']:.3f}"
    layer = "model.layers.0.mlp.up_proj"
    assert rows[layer][:2] == [f"{mxfp4['layer_snr_db'][layer]:.2f}", "inf"]
    assert Path("r.png").read_bytes().startswith(b"\x89PNG")


def test_only_an_unchanged_report_is_replaced(evaluate):
    assert [evaluate("nf4", "--json", "r.json")[0] for _ in range(2)] == [0, 0]
    Path("r.json").write_text(edited := Path("r.json").read_text().replace("nf4", "mine"))
    assert evaluate("nf4", "--json", "r.json")[:2] == (2, "")
    assert Path("r.json").read_text() == edited


def test_a_text_saved_on_windows_scores_as_the_clean_one(evaluate):
    Path("clean.txt").write_bytes("déjà vu\nagain\n".encode())
    Path("windows.txt").write_bytes("déjà vu\r\nagain\r\n".encode("utf-8-sig"))
    clean, windows = (
        evaluate("nf4", "--activations", "mxfp8", "--text", f"{n}.txt") for n in ("clean", "windows")
    )
    assert clean[:2] == windows[:2]
    assert "inputs in mxfp8; 15 tokens" in clean[1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--text", "latin.txt"], "UTF-8"),
        (["--text", "missing.txt"], "missing.txt"),
        (["--text", "latin.txt", "--json", "./latin.txt"], "given for two"),
        (["--json", "missing/r.json"], "cannot write"),
        (["--plot", "r.doc"], ".png"),
        (["--activations", "nf5"], "unknown format"),
    ],
)
def test_mistakes(args, message, evaluate):
    pytest.importorskip("matplotlib")
    Path("latin.txt").write_bytes("déjà vu".encode("latin-1"))
    status, table, errors = evaluate("nf4", *args)
    assert (status, table) == (2, "") and message in errors


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "novel"}, "cannot load"), ({"num_hidden_layers": 3}, "lacks weights")],
)
def test_a_model_that_transformers_cannot_load_whole(change, message, evaluate, llama):
    config = shutil.copytree(llama, Path("other")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    status, _, errors = evaluate("nf4", model="other")
    assert status == 2 and message in errors


@pytest.mark.parametrize("module", ["transformers", "matplotlib.figure"])
def test_without_the_extra(module, evaluate, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    status, table, errors = evaluate("nf4", "--plot", "r.png")
    assert (status, table) == (2, "") and "pip install '.[eval]'" in errors


def test_methods_checkpoints_layers_and_the_cache(evaluate, llama, cli):
    pytest.importorskip("matplotlib")
    assert cli("convert", llama, "--format", "mxfp8", "--out", "done")[0] == 0
    methods = ["--calibrate", "nearest", "--calibrate", "gptq", "--calibration-tokens", "16"]
    others = ["--layer", "*.mlp.*=mxfp8", "--kv", "fp8_per_tensor", "--plot", "r.png"]
    status, table, _ = evaluate("mxfp4", "done", *methods, *others)
    assert status == 0
    rows = [line.split()[:3] for line in table.splitlines() if " ± " in line]
    bits = f"{(4 * 4.25 + 9 * 8.25) / 13:.3f}"
    assert rows == [["mxfp4", "nearest", bits], ["mxfp4", "gptq", bits], ["done", "nearest", "8.250"]]
    assert "*.mlp.* in mxfp8, the KV cache in fp8_per_tensor" in table and "sees later ones" in table
