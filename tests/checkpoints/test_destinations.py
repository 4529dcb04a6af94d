import json
import os
import shutil

import pytest
import torch

import qdsl
from qdsl import QdslError
from qdsl.checkpoints import convert, load_folder
from tests.support.models import edit_json, edit_tensors, snapshot

W8A8, NF4 = qdsl.load("compressed_w8a8"), qdsl.load("nf4")
SHARDS = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]


def interrupt(model, format, out, **options):
    """Stops in the second shard."""

    def progress(what, done, total):
        if "00002" in what:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(model, format, out, progress=progress, **options)


def test_an_interrupted_run_is_no_model_and_resumes(model, out, tmp_path):
    interrupt(model, W8A8, out)
    assert [path.name for path in out.iterdir()] == [".unfinished"]
    with pytest.raises(QdslError, match="unfinished"):
        load_folder(out)
    (out / ".unfinished" / ".left-by-a-kill.draft").touch()
    worked = set()
    convert(model, W8A8, out, progress=lambda what, *_: worked.add(what))
    convert(model, W8A8, tmp_path / "whole")
    assert worked == set(SHARDS[1:])
    assert snapshot(out) == snapshot(tmp_path / "whole")


@pytest.mark.parametrize("change", ["format", "skip", "weights"])
def test_another_conversion_is_not_resumed(change, model, out, tmp_path):
    interrupt(model, W8A8, out)
    format = qdsl.load("compressed_fp8_channel") if change == "format" else W8A8
    skip = ["*.0.proj"] if change == "skip" else []
    if change == "weights":
        os.utime(model / "part0.safetensors", (0, 0))
    with pytest.raises(QdslError, match=r"unfinished .* --overwrite"):
        convert(model, format, out, skip=skip)
    for folder in (out, tmp_path / "whole"):
        convert(model, format, folder, skip=skip, overwrite=True)
    assert snapshot(out) == snapshot(tmp_path / "whole")


def test_a_checkpoint_is_replaced_only_when_asked_and_only_by_a_whole_one(model, out):
    convert(model, W8A8, out)
    (out / "notes.md").write_text("mine")
    before = snapshot(out)
    with pytest.raises(QdslError, match="--overwrite"):
        convert(model, NF4, out)
    (model / "tokenizer.json").unlink()
    interrupt(model, NF4, out, overwrite=True)
    assert before.items() <= snapshot(out).items()
    convert(model, NF4, out, overwrite=True)
    shards = [name.replace("model", "qdsl") for name in SHARDS]
    assert set(snapshot(out)) == {
        *shards,
        "qdsl.safetensors.index.json",
        "config.json",
        "qdsl.json",
        "notes.md",
    }


def test_the_model_itself_is_never_replaced(model):
    with pytest.raises(QdslError, match="own folder"):
        convert(model, W8A8, model / ".." / model.name, overwrite=True)


def test_two_conversions_do_not_share_a_folder(model, out):
    with pytest.raises(QdslError, match="another conversion is writing"):
        convert(model, W8A8, out, progress=lambda *_: convert(model, W8A8, out))


def test_a_folder_that_convert_did_not_write(model):
    with pytest.raises(QdslError, match=r"no qdsl\.json"):
        load_folder(model)


def spoil(how, shard, model, tmp_path):
    if how == "cut short":
        shard.write_bytes(shard.read_bytes()[:-1])
    elif how == "a changed byte":
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    elif how == "other tensors":
        qdsl.save_file({"other": torch.ones(1)}, shard)
    else:
        other = shutil.copytree(model, tmp_path / "other")
        edit_tensors(other / "part0.safetensors", lambda state: {key: -state[key] for key in state})
        convert(other, W8A8, other / "out")
        shutil.copy(other / "out" / SHARDS[how == "another place"], shard)


SPOILED = ["cut short", "a changed byte", "other tensors", "another model", "another place"]


@pytest.mark.parametrize("how", SPOILED)
def test_a_spoiled_shard_is_refused_and_a_staged_one_is_made_again(how, model, out, tmp_path):
    interrupt(model, W8A8, out)
    spoil(how, out / ".unfinished" / SHARDS[0], model, tmp_path)
    spoiled = (out / ".unfinished" / SHARDS[0]).read_bytes()
    for folder in (out, tmp_path / "whole"):
        convert(model, W8A8, folder)
    assert snapshot(out) == snapshot(tmp_path / "whole")
    (out / SHARDS[0]).write_bytes(spoiled)
    with pytest.raises(QdslError, match=SHARDS[0]):
        load_folder(out)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("qdsl.json", {"shards": SHARDS[:2]}, "missing from its shards"),
        ("qdsl.json", {"shards": [*SHARDS, SHARDS[0]]}, "so does another shard"),
        ("qdsl.json", {"layers": ["model.layers.0.proj"]}, "disagree on 'model.layers.1.proj'"),
        ("model.safetensors.index.json", {"weight_map": {"lost": SHARDS[0]}}, "lacks 'lost'"),
    ],
)
def test_shards_are_held_to_the_manifest_and_the_index(file, changes, message, model, out):
    convert(model, W8A8, out)
    edit_json(out / file, **changes)
    with pytest.raises(QdslError, match=message):
        load_folder(out)


def as_released(out):
    """Takes out what release 0.1.0 did not record."""
    manifest = json.loads((out / "qdsl.json").read_text())
    del manifest["checksums"]
    (out / "qdsl.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", SHARDS[1], "model.safetensors", "added.py"]
)
def test_overwriting_spares_what_the_user_wrote_or_edited(name, is_released, model, out):
    convert(model, W8A8, out)
    if is_released:
        as_released(out)
    (model / "added.py").write_text("theirs")
    (out / name).write_text('{"mine": true}')
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(QdslError, match=f"did not write .*{name}"):
        convert(model, NF4, out, overwrite=True)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    (out / name).unlink()
    convert(model, NF4, out, overwrite=True)
    assert not list(out.glob("model*"))


def test_an_edited_file_that_is_not_in_the_way_stays(model, out, tmp_path):
    convert(model, W8A8, out)
    (model / "tokenizer.json").unlink()
    (out / "tokenizer.json").write_text("mine")
    (tmp_path / "outside").write_text("mine")
    edit_json(out / "qdsl.json", files=[*SHARDS, "tokenizer.json", "../../outside"])
    convert(model, NF4, out, overwrite=True)
    assert (out / "tokenizer.json").read_text() == (tmp_path / "outside").read_text() == "mine"


def test_overwriting_spares_the_files_behind_a_source_of_links(model, tmp_path):
    (links := tmp_path / "links").mkdir()
    for path in model.iterdir():
        (links / path.name).symlink_to(path)
    before = snapshot(model)
    with pytest.raises(QdslError, match="did not write"):
        convert(links, W8A8, model, overwrite=True)
    assert snapshot(model) == before


@pytest.mark.parametrize("moves", [0, 2, 5])
def test_a_run_that_stopped_among_its_last_moves_resumes(moves, model, out, tmp_path):
    for folder in (out, tmp_path / "whole"):
        convert(model, W8A8, folder)
    (out / ".unfinished").mkdir()
    for name in [*SHARDS, "tokenizer.json", "model.safetensors.index.json", "config.json", "qdsl.json"][
        moves:
    ]:
        (out / name).rename(out / ".unfinished" / name)
    convert(model, W8A8, out)
    assert snapshot(out) == snapshot(tmp_path / "whole")
