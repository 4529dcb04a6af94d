"""generated/ is what the generator renders today. `make generated` runs this file to refresh it."""

from pathlib import Path

import pytest

from qdsl.codegen.targets import TARGETS
from tests.support.programs import job_of, multiplying, program_of

FOLDER = Path(__file__).parents[2] / "generated"

SHOWN = [
    ("mxfp8", "quantize", "sm_90"),
    ("mxfp8", "quantize", "gfx950"),
    ("mxfp8_swizzled", "dual", "sm_90"),
    ("primus_mxfp4_hadamard", "quantize", "gfx950"),
    ("nvfp4_swizzled", "quantize", "sm_100a"),
    ("fp8_per_token", "quantize", "sm_90"),
    ("fp8_block", "quantize", "gfx942"),
    ("add_rms_norm | fp8_per_group", "quantize", "sm_90"),
    ("gguf_q4_0", "quantize", "sm_90"),
    ("marlin_int4", "dequantize", "sm_90"),
    ("nf4", "dequantize", "sm_90"),
    ("mxfp4", "multiply", "sm_90"),
]


def rendered():
    programs = (
        multiplying(spec, target) if verb == "multiply" else program_of(job_of(spec, verb), target)
        for spec, verb, target in SHOWN
    )
    return {
        f"{source.name}_{source.target.name}{source.target.family.suffix}": source.text
        for source in (program.source for program in programs)
    }


def checked_in():
    suffixes = {target.family.suffix for target in TARGETS.values()}
    return [path for path in FOLDER.iterdir() if path.suffix in suffixes]


def test_the_sources_are_current():
    if {path.name: path.read_text() for path in checked_in()} != rendered():
        pytest.fail("generated/ is out of date: run `make generated`, and read the diff")


if __name__ == "__main__":
    for path in checked_in():
        path.unlink()
    for name, text in rendered().items():
        (FOLDER / name).write_text(text)
