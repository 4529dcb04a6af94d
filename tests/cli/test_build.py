import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import ninja
import pytest
import torch

import qdsl
from qdsl import codegen
from qdsl.runtime.aot.project import Project
from qdsl.runtime.compile import compilers, tunings
from qdsl.runtime.compile.compilers import compile_source
from qdsl.runtime.gpu import hardware
from qdsl.runtime.simulator.simulation import Simulator
from tests.support.devices import RecordingGpu
from tests.support.toys import need_compiler

SPEC = """
format tiny {
  scale: e8m0 round up per 1x32 = amax(x) / 6  # déjà vu
  data: e2m1 = x / scale
  decode = data * scale
}
"""
NO_ENCODER = "format stored { data: i8 decode = data * 2 }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An awkward working directory, with a cache of its own."""
    folder = tmp_path / "a $HOME: b"
    folder.mkdir()
    (folder / "tiny.qdsl").write_text(SPEC, encoding="utf-8")
    (folder / "stored.qdsl").write_text(NO_ENCODER)
    (folder / "stochastic.qdsl").write_text("format s { data: i8 round stochastic = x  decode = data }")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("QDSL_CACHE_DIR", "the cache")
    monkeypatch.setattr(hardware, "machine_target", lambda: None)
    return folder


@pytest.fixture
def build(said):
    return partial(said, "build", "--no-matmul")


def files(folder="generated"):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("[!.]*") if path.is_file()}


def test_it_writes_sources_headers_and_binaries_without_torch():
    script = "import sys; sys.modules['torch'] = None; from qdsl.cli import main; main()"
    command = [sys.executable, "-c", script, "build", "tiny.qdsl", "--target", "sm_90"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[1/" in done.stdout
    for verb in ("quantize", "dequantize"):
        stem = Path(f"generated/sm_90/{verb}_tiny_bf16_4096")
        assert "KERNEL(" in stem.with_suffix(".cu").read_text()
        assert f"{stem.name}_sm_90_launch(" in stem.with_suffix(".h").read_text()
        assert stem.with_suffix(".cubin").read_bytes().startswith(b"\x7fELF")
    texts = [path.read_text() for path in Path("generated").rglob("*.cu")]
    assert len(set(texts)) == len(texts)
    products = {path.name for path in Path("generated").rglob("multiply_tiny_bf16_4096_tile16.*")}
    assert len(products) == 3


def test_with_rows_it_builds_what_every_batch_takes(said, monkeypatch):
    built = []
    monkeypatch.setattr(Project, "build", lambda self, *_: built.extend(s.source.text for s in self.steps))
    said("build", "tiny.qdsl", "--cols", "1024", "--rows", "512")
    gpu, w = RecordingGpu(), qdsl.load("tiny.qdsl").quantize(torch.ones(512, 1024, dtype=torch.bfloat16))
    a = torch.empty(9000, 1024, dtype=torch.bfloat16)
    for weights in (w, qdsl.prepack(w)):
        for rows in (1, 2, 15, 17, 70, 129, 700, 9000):
            qdsl.matmul(a[:rows], weights, backend=gpu.backend)
    assert len(gpu.prepared) >= 6 and {program.source.text for program in gpu.prepared} <= set(built)


def test_only_what_differs_is_built_again(build):
    build("stored.qdsl")
    before = files()
    assert not [path for path in before if path.name.startswith("quantize")]
    Path("stored.qdsl").write_text(f"\ufeff# a comment\r\n{NO_ENCODER}", encoding="utf-8")
    assert "no work to do" in build("stored.qdsl")
    assert files() == before

    binary = next(path for path in before if path.suffix == ".cubin")
    content = binary.read_bytes()
    binary.write_bytes(content[:100])
    os.utime(binary, ns=(before[binary], before[binary]))
    assert "[1/1]" in build("stored.qdsl")
    assert binary.read_bytes() == content

    shutil.rmtree("the cache")
    build("stored.qdsl")
    assert list(Path("the cache").rglob("*.bin"))

    Path("stored.qdsl").write_text(NO_ENCODER.replace("2", "3"))
    build("stored.qdsl")
    assert binary.read_bytes() != content
    assert [path.name for path in Path("generated").rglob("*~")] == [f"{binary.name}.~1~"]


def test_ninja_alone_builds_a_moved_folder_with_an_awkward_python(build, folder, monkeypatch):
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    build("stored.qdsl", "--out", "-o: $x y")
    moved = Path("-o: $x y").rename("moved")
    binary = next(moved.rglob("*.cubin"))
    binary.unlink()
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", moved], check=True)
    assert binary.exists()


def test_formats_of_one_name_are_kept_apart_and_repeats_are_built_once(build):
    Path("other.qdsl").write_text(NO_ENCODER.replace("i8", "u8"))
    build("stored.qdsl", "other.qdsl", "stored.qdsl")
    names = {path.stem for path in Path("generated").rglob("*.cubin")}
    assert {"dequantize_stored_bf16_4096", "dequantize_stored_bf16_4096_2"} <= names
    assert "dequantize_stored_bf16_4096_3" not in names


@pytest.mark.parametrize(
    ("spec", "target", "cols"),
    [
        ("rms_norm | fp8_per_token", "sm_90", 2880),
        ("tiny.qdsl", "gfx950", 100),
        ("stochastic.qdsl", "sm_90", 64),
        pytest.param("nvfp4", "sm_100a", 4096, marks=pytest.mark.full),
    ],
)
@pytest.mark.sampled(3)
def test_the_moved_cache_serves_any_number_of_rows_with_no_compiler(build, monkeypatch, spec, target, cols):
    import torch

    need_compiler(target)
    build(spec, "--target", target, "--cols", str(cols), "--dtype", "f16")
    monkeypatch.setenv("QDSL_CACHE_DIR", str(Path("the cache").rename("image")))
    monkeypatch.setenv("QDSL_NO_COMPILE", "1")
    monkeypatch.setattr(compilers, "find_compiler", lambda _: pytest.fail("looked for a compiler"))
    served = []
    monkeypatch.setattr(
        Simulator, "run", lambda _, program, *rest: served.append(compile_source(program.source))
    )
    given = {"weight": torch.empty(cols, dtype=torch.float16)} if "rms_norm" in spec else {}
    given |= {"seed": torch.tensor(1)} if "stochastic" in spec else {}
    for rows in (1, 2, 16, 100, 128, 4096, 30001):
        x = torch.empty(rows, cols, dtype=torch.float16)
        qdsl.load(spec).quantize(x, backend=f"sim:{target}", **given).dequantize(backend=f"sim:{target}")
    assert len(served) == 14


@pytest.mark.parametrize(
    ("args", "environment", "cause"),
    [
        (["tiny.qdsl", "no_such_format"], {}, "no_such_format"),
        (["tiny.qdsl", "--target", "sm_12"], {}, "unknown target 'sm_12'"),
        (["tiny.qdsl", "--dtype", "f64"], {}, "unknown dtype 'f64'"),
        (["tiny.qdsl", "--cols", "0"], {}, "--cols"),
        (["gguf_q4_0", "--cols", "33"], {}, "needs a multiple of 32 columns"),
        (["tiny.qdsl", "--out", "stored.qdsl"], {}, "stored.qdsl"),
        (["tiny.qdsl", "--target", "sm_90", "--target", "gfx942"], {"QDSL_CLANG": "absent"}, "QDSL_CLANG"),
        (["tiny.qdsl"], {"QDSL_NO_COMPILE": "1"}, "QDSL_NO_COMPILE"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(build, monkeypatch, args, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    before = files(".")
    assert cause in build(*args, status=2)
    assert files(".") == before


def test_another_projects_ninja_file_is_left_alone(build):
    Path("build.ninja").write_text("rule mine\n")
    assert "belongs to another build" in build("tiny.qdsl", "--out", ".", status=2)
    assert Path("build.ninja").read_text() == "rule mine\n"


STEM = "generated/sm_90/dequantize_stored_bf16_4096"


def contents(folder="generated"):
    return {str(path): path.read_bytes() for path in files(folder)}


def test_every_edited_file_is_kept_beside_its_new_version(build):
    build("stored.qdsl")
    written = contents()
    names = [
        f"{STEM}.cu",
        f"{STEM}.h",
        f"{STEM}.cubin",
        "generated/include/qdsl/kernel.h",
        "generated/build.ninja",
    ]
    backups = {}
    for number in (1, 2):
        for name in names:
            backups[f"{name}.~{number}~"] = written[name] + b"# edit %d\n" % number
            Path(name).write_bytes(backups[f"{name}.~{number}~"])
        assert f"Kept {STEM}.cu.~{number}~" in build("stored.qdsl")
        assert contents() == written | backups


def test_a_folder_that_has_lost_its_manifest_is_built_again_and_loses_nothing(build):
    build("stored.qdsl")
    written = contents()
    Path("generated/.qdsl.sha256").unlink()
    Path(f"{STEM}.cu").write_text("mine")
    build("stored.qdsl")
    assert contents() == written | {f"{STEM}.cu.~1~": b"mine"}


@pytest.mark.parametrize(
    "name", [f"{STEM}.cu", f"{STEM}.h", f"{STEM}.cubin", "generated/include/qdsl/kernel.h"]
)
@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("nowhere")])
def test_a_file_that_it_never_wrote_is_refused(build, name, make):
    Path(name).parent.mkdir(parents=True)
    make(Path(name))
    before = set(Path().rglob("*"))
    assert f"{name} is in the way" in build("stored.qdsl", status=2)
    assert set(Path().rglob("*")) == before


def test_a_users_file_in_a_built_folder_is_refused_too(build):
    build("stored.qdsl")
    Path("generated/sm_90/quantize_tiny_bf16_4096.h").write_text("mine")
    before = contents()
    assert "is in the way" in build("tiny.qdsl", status=2)
    assert contents() == before


def test_a_cache_that_cannot_be_filled_is_an_error(build, monkeypatch):
    monkeypatch.setenv("QDSL_CACHE_DIR", "tiny.qdsl/cache")
    assert "tiny.qdsl/cache cannot be written" in build("stored.qdsl", status=2)


def test_a_source_that_does_not_compile_shows_why_and_leaves_no_binary(build, monkeypatch, tmp_path):
    def broken(*args, generate=codegen.generate):
        program = generate(*args)
        return replace(program, source=replace(program.source, text="misspelt"))

    monkeypatch.setattr(tunings, "generate", broken)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert "$ nvrtc -arch=sm_90" in build("stored.qdsl", status=2)
    assert not list(Path("generated").rglob("*.cubin"))
