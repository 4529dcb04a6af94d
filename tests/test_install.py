"""Installed outside the checkout, the package has its templates and specs with it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from qdsl import __version__

ROOT = Path(__file__).parents[1]
SHIPPED = "pyproject.toml", "README.md", "qdsl", "specs", "templates"
PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"

# It uses the library, so that the specs must have travelled too.
SPEC = "format mine = mx(element = e2m3)\n"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(copy):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", copy.parent, copy)
    return next(copy.parent.glob("*.whl"))


def as_git_url(copy):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*identity, "commit", "--message=copy"]):
        run("git", *command, cwd=copy)
    return f"git+{copy.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.full)])
def test_build_and_fuzz_work_on_a_users_file_anywhere(tmp_path, package):
    copy, environment, home = tmp_path / "copy", tmp_path / "environment", tmp_path / "my $work: today"
    copy.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    shutil.copy(ROOT / ".gitignore", copy)

    # A path in a .pth file lends this environment's packages, but not its editable install of the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, qdsl = environment / "bin/python", environment / "bin/qdsl"
    run(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", "--no-compile", package(copy))
    shutil.rmtree(copy)

    home.mkdir()
    (home / "mine.qdsl").write_text(SPEC)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    there = {"cwd": home, "env": variables}
    assert run(python, "-c", "import qdsl.specs as s; print(s.__file__)", **there).startswith(str(packages))
    modules = [{path.relative_to(top) for path in top.glob("qdsl/**/*.py")} for top in (ROOT, packages)]
    assert modules[0] <= modules[1]
    assert (packages / f"qdsl_kernels-{__version__}.dist-info").is_dir()
    run(qdsl, "build", "mine.qdsl", "--target", "sm_90", **there)
    assert (home / "generated/sm_90/quantize_mine_bf16_4096.cubin").read_bytes().startswith(b"\x7fELF")
    assert "mine" in run(qdsl, "fuzz", "mine.qdsl", "--backend", "sim:sm_90", "--examples", "3", **there)
