import os

import pytest

from qdsl.errors import QdslError
from qdsl.runtime.outputs import check_output, write_output


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("QDSL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "work").mkdir()
    return tmp_path / "work" / "report.json"


def test_an_output_replaces_an_empty_file_or_an_earlier_output_and_leaves_nothing_else(path):
    path.touch()
    write_output(path, b"first")
    moved = path.rename(path.with_name("moved.json"))
    write_output(moved, b"second")
    assert (moved.read_bytes(), list(path.parent.iterdir())) == (b"second", [moved])


@pytest.mark.parametrize("was_an_output", [False, True])
def test_what_the_user_wrote_or_edited_is_refused(path, was_an_output):
    if was_an_output:
        write_output(path, b"first")
    path.write_bytes(b"First")
    for attempt in (check_output, lambda path: write_output(path, b"second")):
        with pytest.raises(QdslError, match=r"report\.json exists, and qdsl has no record"):
            attempt(path)
    assert path.read_bytes() == b"First"


def test_a_link_is_followed_and_kept(path):
    real = path.with_name("real.json")
    path.symlink_to(real)
    write_output(path, b"first")
    assert path.is_symlink() and real.read_bytes() == b"first"
    real.write_bytes(b"mine")
    with pytest.raises(QdslError, match="no record"):
        write_output(path, b"second")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.parent.rmdir()])
def test_what_is_no_place_for_a_file_is_refused(path, make):
    make(path)
    with pytest.raises(QdslError, match="must be a file in a folder that exists"):
        write_output(path, b"first")


def test_a_cache_that_cannot_be_written_costs_no_output(path, monkeypatch):
    monkeypatch.setenv("QDSL_CACHE_DIR", str(path / "under a file"))
    write_output(path, b"first")
    assert path.read_bytes() == b"first"
