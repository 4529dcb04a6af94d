"""benchmarks/planted_faults.py takes minutes, so this only checks that its faults can still be planted."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_text_that_each_fault_replaces_occurs_once():
    faults = tomllib.loads((ROOT / "benchmarks/planted_faults.toml").read_text())["fault"]
    stale = [f["what"] for f in faults if (ROOT / f["file"]).read_text().count(f["old"]) != 1]
    assert faults and not stale
