"""The build cache, under races, crashes, damage and change."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import filelock
import pytest

from qdsl.codegen.targets import TARGETS
from qdsl.errors import QdslError
from qdsl.runtime.compile import cache
from qdsl.runtime.compile.builds import Build, Command, MissingCompiler
from qdsl.runtime.compile.cache import fetch
from qdsl.runtime.compile.compilers import compile_source
from tests.support import toys

# A compiler that logs its runs, waits while a file `hold` exists, and joins its inputs.
SCRIPT = """#!/bin/sh
[ "$1" = --version ] && exec echo "{version}"
echo $$ >> "{folder}/runs"
while [ -e "{folder}/hold" ]; do sleep 0.02; done
cat a.c a.h > binary
"""
CHILD = """
import sys
from qdsl.runtime.compile.builds import Build, Command
from qdsl.runtime.compile.cache import fetch
build = Build("toy", {"a.c": "source "}, {"a.h": "header"}, ("-O2",), lambda: Command.find("cc", sys.argv[1]))
print("ready", flush=True)
print(fetch(build).decode(), end="")
"""
BINARY = b"source header"
KERNEL = "KERNEL(64) void k(u32* out) { *out = 1; }"


class Shop:
    def __init__(self, folder):
        self.folder, self.cache, self.compiler = folder, folder / "a cache: $HOME", folder / "cc"
        self.install("1.0")
        find = lambda: Command.find("cc", str(self.compiler))  # noqa: E731
        self.build = Build("toy", {"a.c": "source "}, {"a.h": "header"}, ("-O2",), find)
        (folder / "runs").touch()

    def install(self, version):
        self.compiler.write_text(SCRIPT.format(version=version, folder=self.folder))
        self.compiler.chmod(0o755)

    def runs(self):
        return len((self.folder / "runs").read_text().split())

    def child(self, *wrapper):
        command = [*wrapper, sys.executable, "-c", CHILD, self.compiler]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    def wait_for_a_run(self):
        deadline = time.monotonic() + 120
        while not self.runs():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def listing(self):
        return {path: path.stat().st_mtime_ns for path in self.cache.rglob("*")}


@pytest.fixture
def shop(tmp_path, monkeypatch):
    shop = Shop(tmp_path)
    monkeypatch.setenv("QDSL_CACHE_DIR", str(shop.cache))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    yield shop
    (tmp_path / "hold").unlink(missing_ok=True)


def test_eight_processes_on_a_cold_cache_build_once(shop):
    (shop.folder / "hold").touch()
    children = [shop.child() for _ in range(8)]
    assert [child.stdout.readline() for child in children] == [b"ready\n"] * 8
    shop.wait_for_a_run()
    (shop.folder / "hold").unlink()
    assert [child.communicate()[0] for child in children] == [BINARY] * 8
    assert shop.runs() == 1


def test_a_killed_builder_holds_nobody_up(shop):
    (shop.folder / "hold").touch()
    with shop.child() as child:
        shop.wait_for_a_run()
        child.kill()
    (shop.folder / "hold").unlink()
    start = time.monotonic()
    assert fetch(shop.build) == BINARY
    assert time.monotonic() - start < cache.LOCK_WAIT_SECONDS / 2


def test_a_stuck_builder_is_waited_for_only_so_long(shop, monkeypatch):
    fetch(shop.build)
    (file,) = shop.cache.rglob("*.bin")
    file.unlink()
    monkeypatch.setattr(cache, "LOCK_WAIT_SECONDS", 0.1)
    with filelock.FileLock(file.with_name("lock")):
        assert fetch(shop.build) == BINARY
    assert file.exists()


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b"S" + b[1:]])
def test_a_damaged_artifact_is_rebuilt(shop, damage):
    fetch(shop.build)
    (file,) = shop.cache.rglob("*.bin")
    file.write_bytes(damage(file.read_bytes()))
    assert [fetch(shop.build), fetch(shop.build)] == [BINARY] * 2
    assert shop.runs() == 2


def test_a_change_of_source_header_flag_or_compiler_rebuilds(shop):
    assert [fetch(shop.build), fetch(shop.build), shop.runs()] == [BINARY, BINARY, 1]
    assert fetch(replace(shop.build, sources={"a.c": "other "})) == b"other header"
    assert fetch(replace(shop.build, headers={"a.h": "other"})) == b"source other"
    fetch(replace(shop.build, flags=("-O3",)))
    shop.install("1.1")
    fetch(shop.build)
    assert shop.runs() == 5


def test_a_moved_cache_hits_with_any_compiler_or_none_and_writes_nothing(shop, monkeypatch):
    def none():
        raise MissingCompiler("none")

    fetch(shop.build)
    shop.cache = shop.cache.rename(shop.folder / "moved")
    monkeypatch.setenv("QDSL_CACHE_DIR", str(shop.cache))
    before = shop.listing()
    for find in (shop.build.find_compiler, lambda: Command.find("other", str(shop.compiler)), none):
        assert fetch(replace(shop.build, find_compiler=find)) == BINARY
    assert (shop.runs(), shop.listing()) == (1, before)


def test_a_read_only_cache_serves_hits_and_lets_misses_build(shop):
    fetch(shop.build)
    for path in [shop.cache, *shop.cache.rglob("*")]:
        path.chmod(0o555)
    # Permissions bind root only once it has given up the right to override them.
    wrapper = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if wrapper and subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("root cannot give up its rights here")
    before = shop.listing()
    assert (shop.child(*wrapper).communicate()[0], shop.runs()) == (b"ready\n" + BINARY, 1)
    shop.install("2.0")
    assert (shop.child(*wrapper).communicate()[0], shop.runs()) == (b"ready\n" + BINARY, 2)
    assert shop.listing() == before


def test_a_cache_that_cannot_exist_gives_a_warning(shop, monkeypatch):
    monkeypatch.setenv("QDSL_CACHE_DIR", str(shop.compiler / "under a file"))
    with pytest.warns(UserWarning, match=r"cannot write to .*under a file.*QDSL_CACHE_DIR"):
        assert fetch(shop.build) == BINARY


def test_compiling_can_be_forbidden(shop, monkeypatch):
    fetch(shop.build)
    shop.install("2.0")
    monkeypatch.setenv("QDSL_NO_COMPILE", "1")
    assert fetch(shop.build) == BINARY
    with pytest.raises(QdslError, match=r"toy is not in the cache .* QDSL_NO_COMPILE"):
        fetch(replace(shop.build, flags=()))
    assert shop.runs() == 1


def test_each_target_has_its_own_entry(shop):
    ampere, hopper = (compile_source(toys.source(target, KERNEL)) for target in ("sm_80", "sm_90"))
    assert (b"sm_80" in ampere, b"sm_90" in ampere, b"sm_90" in hopper) == (True, False, True)


@pytest.mark.parametrize(("target", "flag"), [("sm_90", "--fmad=false"), ("gfx950", "-ffp-contract=off")])
def test_a_failed_build_keeps_its_source_and_shows_the_command(shop, target, flag):
    toys.need_compiler(target)
    with pytest.raises(QdslError, match=f"(?s)did not compile.*{flag}.*misspelt") as raised:
        compile_source(toys.source(target, "KERNEL(64) void k() { misspelt(); }"))
    kept = Path(str(raised.value).splitlines()[0].partition("kept in ")[2])
    assert "misspelt" in next(kept.glob("kernels.*")).read_text()
    assert not list(shop.cache.rglob("*.bin"))


def test_a_missing_compiler_is_named(shop, monkeypatch):
    monkeypatch.setenv("QDSL_CXX", "no-such-c++")
    with pytest.raises(QdslError, match=r"needs a C\+\+ compiler and found no 'no-such-c\+\+'"):
        toys.simulate(toys.program("sm_90", KERNEL, toys.launch("k", 0)))
    monkeypatch.setenv("QDSL_CLANG", shutil.which("false"))
    with pytest.raises(
        QdslError, match=r"QDSL_CLANG is .*false', which is not a clang that builds for gfx950"
    ):
        compile_source(toys.source("gfx950", KERNEL))
    monkeypatch.delenv("QDSL_CLANG")
    with pytest.raises(QdslError, match="no compiler for gfx999: install"):
        compile_source(toys.source(replace(TARGETS["gfx950"], name="gfx999"), KERNEL))
    assert not shop.cache.exists()
