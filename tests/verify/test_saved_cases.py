"""A saved case comes back as it was, and a damaged one is refused."""

import json
from dataclasses import replace

import numpy as np
import pytest

from qdsl import lang
from qdsl.errors import QdslError
from qdsl.verify import fuzzing, saved_cases
from qdsl.verify.cases import Setup, Verb
from qdsl.verify.examples import example
from qdsl.verify.input_limits import Limits
from qdsl.verify.subjects import Kernels
from qdsl.verify.textures import Texture

SPEC = """
type t = table(0, 1, 2)
format f { array book: t[2, 2]  input gain = 1  data: u2 = x * gain * book[x, x]  decode = data }
"""
DEFINITION = lang.parse(SPEC)


class AnyCall(Kernels):
    def cost(self, case):
        return 0


def content(case):
    arrays = [*case.shared.items(), *(item for matrix in case.matrices for item in matrix.grids.items())]
    return case.setup, case.seed, [(name, values.tobytes()) for name, values in arrays]


@pytest.fixture
def path(tmp_path):
    saved_cases.save(example(DEFINITION, Setup(2, 4), Texture(), Limits()), tmp_path / "case.npz")
    return tmp_path / "case.npz"


@pytest.mark.parametrize("spec", ["rms_norm | fp8_per_group", "aqlm_2x8"])
def test_every_kind_of_case_comes_back(spec, tmp_path):
    definition = lang.load(spec)
    cases = {case.setup: case for case in fuzzing.cases(definition, AnyCall("sim:sm_90"), 45, 0, Limits())}
    assert {setup.verb for setup in cases} == set(Verb)
    for case in cases.values():
        saved_cases.save(case, tmp_path / "case")
        assert list(map(content, saved_cases.kept(tmp_path / "case", definition))) == [content(case)]


def test_no_damaged_byte_gives_another_case_or_an_error(path):
    whole, expected = path.read_bytes(), content(saved_cases.load(path))
    outcomes = set()
    for place in range(0, len(whole), 5):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            found = list(map(content, saved_cases.kept(path, DEFINITION)))
            assert found in ([], [expected])
            outcomes.add(len(found))
    assert outcomes == {0, 1}


@pytest.mark.parametrize(
    "changes",
    [
        {"0/x": None},
        {"0/x": np.ones((3, 3), np.float32)},
        {"0/x": np.full((2, 4), "text")},
        {"shared/gain": None},
        {"shared/book": np.full((2, 2), 9, np.uint32)},
        {"rows": []},
        {"rows": [2, 2]},
        {"seed": "one"},
        {"spec": 5},
        {"spec": "format f {"},
        {"spec": SPEC.replace("{", "{ pad 1048576x1048576")},
        {"setup": []},
        {"dtype": "f64"},
        {"cols": -4},
        {"misaligned": [True]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_whole_archive_with_wrong_contents_is_refused(path, changes):
    arrays = dict(np.load(path))
    about = json.loads(str(arrays["about"]))
    ((key, value),) = changes.items()
    next(part for part in (arrays, about, about["setup"]) if key in part)[key] = value
    np.savez(path, **{k: v for k, v in arrays.items() if v is not None} | {"about": json.dumps(about)})
    with pytest.raises(QdslError, match="damaged, or not a case"):
        saved_cases.load(path)


def test_another_formats_case_is_passed_over(path):
    saved_cases.save(replace(saved_cases.load(path), definition=lang.parse(SPEC.replace("u2", "u3"))), path)
    assert saved_cases.kept(path, DEFINITION) == []
