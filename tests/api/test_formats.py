import copy
import pickle
import subprocess
import sys

import pytest

import qdsl

TWO = """
format coarse { scale: f32 per row = amax(x) / 7  data: i4 = x / scale  decode = data * scale }
format fine { scale: f32 per 1x16 = amax(x) / 7  data: i4 = x / scale  decode = data * scale }
"""


def test_loading_a_format_and_its_shapes_does_not_import_torch():
    script = (
        "import sys, qdsl.dispatch.shapes; qdsl.load('rms_norm | mxfp8'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_parse_takes_the_last_format_unless_one_is_named():
    assert qdsl.parse(TWO).name == "fine"
    assert qdsl.parse(TWO, name="coarse").name == "coarse"


def test_formats_are_equal_by_their_definitions(tmp_path):
    (tmp_path / "two.qdsl").write_text("# a comment\n" + TWO)
    loaded = qdsl.load(f"{tmp_path}/two.qdsl:fine")
    assert loaded == qdsl.parse(TWO) and hash(loaded) == hash(qdsl.parse(TWO))
    assert loaded != qdsl.parse(TWO.replace("1x16", "1x32"))


def test_a_format_survives_pickling_and_copying():
    fmt = qdsl.load("silu_mul | mx(element = e2m1)")
    for twin in (pickle.loads(pickle.dumps(fmt)), copy.deepcopy(fmt)):
        assert (twin, twin.name) == (fmt, fmt.name)


def test_the_library_is_listed():
    assert {"mxfp8", "nvfp4", "awq_int4"} <= set(qdsl.formats())


def test_fp8_type_names_a_type_that_a_spec_can_take():
    assert [qdsl.fp8_type(target) for target in ("sm_90", "gfx942", "gfx950")] == ["e4m3", "e4m3fnuz", "e4m3"]
    assert qdsl.load(f"ptpc_fp8(element = {qdsl.fp8_type('gfx942')})")
    with pytest.raises(qdsl.QdslError, match="unknown target 'gfx9'"):
        qdsl.fp8_type("gfx9")
