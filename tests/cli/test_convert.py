import shutil
import sys

import pytest

import qdsl
from qdsl import checkpoints
from qdsl.calibration import Gptq
from qdsl.checkpoints import load_folder
from tests.support.models import snapshot, write_llama, write_shards


@pytest.fixture
def convert(tmp_path, monkeypatch, cli):
    """Gives the exit status, and all that was printed."""
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "model")

    def run(model, spec, *options):
        status, out, err = cli("convert", model, "--format", spec, "--out", "[b] $out", *options)
        return status, out + err

    return run


def test_options_and_what_is_said(convert):
    status, output = convert("model", "compressed_w8a8", "--skip", "*.0.*", "--skip", "*.1.*")
    assert status == 0
    assert "Wrote [b] $out: 4 layers in compressed_w8a8, as a checkpoint of compressed-tensors W8A8" in output
    assert "66% of the parameters quantized" in output and "by their names" in output
    assert "model-00003-of-00003.safetensors 4/4" in output
    assert convert("model", "compressed_w8a8", "--as", "qdsl")[0] == 2
    status, output = convert("model", "compressed_w8a8", "--as", "qdsl", "--overwrite")
    assert status == 0 and "qdsl's own" in output
    assert load_folder("[b] $out")["model.layers.0.proj.weight"].format.name == "compressed_w8a8"


def test_layers_take_formats_of_their_own(convert):
    options = "--layer", "*.1.*=fp3", "--layer", "*.[12].*=mxfp8", "--layer", "*.1.* = mx(element = e2m1)"
    status, output = convert("model", "nf4", *options)
    assert status == 0 and "4 layers in nf4, 1 in mxfp8, 1 in mx" in output
    for slip in ("*.1.*", "=nf4", "mx(element = e2m1)"):
        status, output = convert("model", "nf4", "--layer", slip)
        assert status == 2 and "--layer takes GLOB=SPEC" in output


@pytest.mark.parametrize(
    ("model", "spec", "message"),
    [
        ("model", "nf5", "unknown format"),
        ("model", "compressed_w4a16", "model.layers.0.proj"),
        ("./modle", "nf4", "not a folder"),
        ("model/config.json", "nf4", "not a folder"),
        ("some/name", "nf4", "extra `eval`"),
    ],
)
def test_mistakes(model, spec, message, convert, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    status, output = convert(model, spec)
    assert status == 2 and message in output


def test_a_failed_download(convert, monkeypatch):
    def offline(*args, **options):
        raise ConnectionError("no network")

    for call in ("list_repo_files", "snapshot_download"):
        monkeypatch.setattr(pytest.importorskip("huggingface_hub"), call, offline)
    assert convert("some/name", "nf4") == (
        2,
        "some/name is not a folder, and cannot be downloaded: no network\n",
    )


def test_a_mirror_that_lists_only_a_branch_serves(convert, tmp_path, monkeypatch):
    hub, mirror, cache = pytest.importorskip("huggingface_hub"), tmp_path / "mirror", tmp_path / "cache"
    (write_shards(mirror) / "pytorch_model.bin").touch()
    cache.mkdir()
    monkeypatch.setattr(hub, "list_repo_files", lambda _: [path.name for path in mirror.iterdir()])
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name: shutil.copy(mirror / name, cache))
    monkeypatch.setattr(hub, "snapshot_download", None)
    assert convert("some/name", "nf4")[0] == 0
    assert not (cache / "pytorch_model.bin").exists()


def test_calibration_on_a_text(tmp_path, said):
    llama, text = write_llama(tmp_path / "llama"), tmp_path / "text.txt"
    text.write_text("A calibration text, of a few words. " * 8)
    command = ["convert", llama, "--format", "mxfp4", "--calibration-text", text, "--out", tmp_path / "out"]
    assert "need --calibrate gptq" in said(*command, status=2)
    assert "Calibrated by GPTQ" in said(*command, "--calibrate", "gptq")
    checkpoints.convert(llama, qdsl.load("mxfp4"), tmp_path / "same", calibrate=Gptq(text.read_text()))
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "same")
