"""Plants faults in copies of the package, and counts those that `qdsl fuzz` catches on its default budget."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Fault(NamedTuple):
    what: str
    file: str
    old: str
    new: str
    spec: str
    backend: str = "sim:sm_90"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="choose faults by their descriptions")
    parser.add_argument("--seed", type=int, default=0, help="the fuzzer's")
    options = parser.parse_args()
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["fault"]
    faults = [Fault(**entry) for entry in listed if any(word in entry["what"] for word in options.words)]
    with tempfile.TemporaryDirectory() as folder:
        sound = copy_package(Path(folder, "sound"))
        if stale := [fault.what for fault in faults if place(sound, fault).read_text().count(fault.old) != 1]:
            sys.exit("\n  ".join(["The text that these faults replace is gone, or is there twice:", *stale]))
        caught = sum(is_caught(f, options.seed, sound, Path(folder, str(n))) for n, f in enumerate(faults))
    print(f"{caught} of {len(faults)} caught")
    return int(caught < len(faults))


def copy_package(folder: Path, checkout: Path = ROOT) -> Path:
    """Copies a checkout's package into a folder, laid out as the wheel is."""
    for source, target in (("qdsl", "qdsl"), ("templates", "qdsl/templates"), ("specs", "qdsl/specs")):
        shutil.copytree(checkout / source, folder / target)
    return folder


def place(package: Path, fault: Fault) -> Path:
    return package / "qdsl" / fault.file.removeprefix("qdsl/")


def is_caught(fault: Fault, seed: int, sound: Path, faulty: Path) -> bool:
    """A catch counts only if the kernels were built, and the sound package passes the same case."""
    file, start = place(shutil.copytree(sound, faulty), fault), time.monotonic()
    file.write_text(file.read_text().replace(fault.old, fault.new))
    report = fuzz(faulty, fault.spec, "--backend", fault.backend, "--seed", str(seed), "--no-shrink")
    replay = re.search("replay: qdsl fuzz (.*)", report)
    if not replay:
        verdict = "MISSED" if "cases clean" in report else f"BROKEN\n{report}"
    elif re.search(r"^  \w+Error: (?!fault in the|a kernel wrote)", report, re.MULTILINE):
        verdict = f"BROKEN\n{report}"
    else:
        verdict = "caught" if "is clean" in fuzz(sound, *shlex.split(replay[1])) else f"NOT PLANTED\n{report}"
    print(
        f"{fault.what} ({fault.spec}, {fault.backend}, {time.monotonic() - start:.0f} s): {verdict}",
        flush=True,
    )
    return verdict == "caught"


def fuzz(package: Path, *arguments: str) -> str:
    """Builds are shared between the copies, but saved mismatches would be tried first, so they go."""
    cache = package.with_name("cache")
    if "--replay" not in arguments:
        shutil.rmtree(cache / "mismatches", ignore_errors=True)
    command = [sys.executable, "-m", "qdsl", "fuzz", *arguments]
    environment = os.environ | {"QDSL_CACHE_DIR": str(cache)}
    done = subprocess.run(command, cwd=package, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


if __name__ == "__main__":
    sys.exit(main())
